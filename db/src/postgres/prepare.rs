//! The prepared-statement cache.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fallible_iterator::FallibleIterator;
use hashlink::LruCache;
use postgres_protocol::Oid;
use postgres_protocol::escape::escape_literal;
use postgres_protocol::message::backend::{Message, RowDescriptionBody};
use postgres_protocol::message::frontend;
use postgres_types::Type;
use selvage_runtime::time;

use super::effects::{Effects, possible_calls};
use super::link::{Link, command, unsendable};
use super::reply;
use super::types::Types;
use crate::Result;
use crate::driver::Column;
use crate::request::Statement;

/// How many descriptions are remembered when the server is to keep no statements.
const DESCRIPTIONS: usize = 256;

/// How long descriptions are trusted. A changed column can change how a parameter compares, as
/// `citext` does, and the server reports nothing.
const LIFETIME: Duration = Duration::from_mins(1);

/// A statement as the server described it.
pub(super) struct Plan {
    /// Empty if the server keeps no copy, so that each use must send the SQL.
    pub(super) name: String,
    pub(super) parameters: Vec<Type>,
    pub(super) columns: Arc<[Column]>,
    pub(super) effects: Effects,
}

pub(super) struct Cache {
    plans: LruCache<Box<str>, Arc<Plan>>,
    /// Whether the server keeps the statements.
    pub(super) named: bool,
    /// It starts at random, so that no name can mean another client's statement.
    next_name: u64,
    /// Statements that left the cache and still exist on the server.
    evicted: Vec<String>,
    expires_at: Instant,
    pub(super) types: Types,
    /// Whether each name that has been looked up is that of a function that could do anything.
    functions: HashMap<String, bool>,
}

/// The parameters and columns of a plan, whose types have yet to be looked up.
type Described = (Vec<Oid>, Option<RowDescriptionBody>);

impl Cache {
    pub(super) fn new(capacity: usize, pooled: bool) -> Self {
        let size = NonZero::new(capacity).map_or(DESCRIPTIONS, NonZero::get);
        Self {
            plans: LruCache::new(size),
            named: capacity > 0 && !pooled,
            next_name: RandomState::new().hash_one(std::process::id()),
            evicted: Vec::new(),
            expires_at: time::after(LIFETIME),
            types: Types::default(),
            functions: HashMap::new(),
        }
    }

    /// Fills `plans` with one for each statement, preparing the new ones in one round trip.
    /// Returns whether any came from the cache, and so may be stale.
    pub(super) fn resolve(
        &mut self,
        link: &mut Link,
        statements: &[Statement],
        plans: &mut Vec<Arc<Plan>>,
    ) -> Result<bool> {
        if time::now() >= self.expires_at {
            self.clear();
        }
        // Only now is no request using them. The Close messages ride with whatever is sent next.
        for name in self.evicted.drain(..) {
            frontend::close(b'S', &name, link.output()).map_err(unsendable)?;
        }
        plans.clear();
        let sql = || statements.iter().map(|statement| statement.sql);
        plans.extend(sql().map_while(|sql| self.plans.get(sql).cloned()));
        if plans.len() == statements.len() {
            return Ok(true);
        }

        let (mut found, mut missing) = (HashMap::new(), Vec::new());
        for sql in sql() {
            found.entry(sql).or_insert_with(|| {
                let plan = self.plans.get(sql).cloned();
                missing.extend(plan.is_none().then_some(sql));
                plan
            });
        }
        let cached = missing.len() < found.len();
        let names: Vec<String> = missing.iter().map(|_| self.name()).collect();
        let prepared = self.prepare(link, &missing, &names);
        let prepared = prepared.inspect_err(|_| {
            self.evicted
                .extend(names.into_iter().filter(|_| self.named))
        })?;
        for (sql, plan) in missing.into_iter().zip(prepared) {
            if self.plans.len() == self.plans.capacity() {
                self.evict();
            }
            self.plans.insert(sql.into(), plan.clone());
            found.insert(sql, Some(plan));
        }
        plans.clear();
        plans.extend(sql().filter_map(|sql| found[sql].clone()));
        Ok(cached)
    }

    /// Forgets everything, since a schema change seldom touches just one statement.
    pub(super) fn clear(&mut self) {
        while !self.plans.is_empty() {
            self.evict();
        }
        self.types = Types::default();
        self.functions.clear();
        self.expires_at = time::after(LIFETIME);
    }

    pub(super) fn forget(&mut self, sql: &str) {
        let plan = self.plans.remove(sql).filter(|_| self.named);
        self.evicted.extend(plan.map(|plan| plan.name.clone()));
    }

    fn evict(&mut self) {
        let plan = self.plans.remove_lru().filter(|_| self.named);
        self.evicted.extend(plan.map(|(_, plan)| plan.name.clone()));
    }

    fn name(&mut self) -> String {
        self.next_name = self.next_name.wrapping_add(1);
        if self.named {
            format!("selvage_{:016x}", self.next_name)
        } else {
            String::new()
        }
    }

    fn prepare(
        &mut self,
        link: &mut Link,
        sql: &[&str],
        names: &[String],
    ) -> Result<Vec<Arc<Plan>>> {
        let calls = sql.iter().flat_map(|sql| possible_calls(sql));
        let new_calls: BTreeSet<String> = calls
            .filter(|name| !self.functions.contains_key(name))
            .collect();
        link.queue(|output| {
            sql.iter().zip(names).try_for_each(|(sql, name)| {
                frontend::parse(name, sql, [], output).map_err(unsendable)?;
                frontend::describe(b'S', name, output).map_err(unsendable)
            })?;
            match new_calls.is_empty() {
                true => Ok(()),
                false => command(&volatile_functions(&new_calls), output),
            }
        })?;
        link.sync();
        let mut described: Vec<Described> = Vec::new();
        let mut volatile = Vec::new();
        while let Some(message) = link.next()? {
            let read = match message {
                Message::ParseComplete | Message::NoData => Ok(()),
                Message::ParameterDescription(body) => {
                    let parameters = body.parameters().collect();
                    parameters.map(|parameters| described.push((parameters, None)))
                }
                Message::RowDescription(body) if let Some((_, columns)) = described.last_mut() => {
                    *columns = Some(body);
                    Ok(())
                }
                Message::BindComplete | Message::CommandComplete(_) => Ok(()),
                Message::DataRow(row) => reply::texts(&row).map(|name| volatile.extend(name)),
                _ => Err(reply::out_of_turn()),
            };
            read.map_err(|error| link.lose(&error))?;
        }
        if described.len() != sql.len() {
            return Err(link.lose(&reply::out_of_turn()));
        }
        for name in new_calls {
            let is_volatile = volatile.contains(&name);
            self.functions.insert(name, is_volatile);
        }
        let statements = sql.iter().zip(names).zip(described);
        statements
            .map(|((sql, name), described)| self.plan(link, sql, name, described))
            .collect()
    }

    fn plan(
        &mut self,
        link: &mut Link,
        sql: &str,
        name: &str,
        (parameters, columns): Described,
    ) -> Result<Arc<Plan>> {
        let unknown = columns.as_ref().map(|body| self.types.unknown(body));
        let unknown = unknown.transpose().map_err(|error| link.lose(&error))?;
        for &oid in parameters.iter().chain(unknown.iter().flatten()) {
            self.types.look_up(link, oid)?;
        }
        let columns = columns.map(|body| self.types.columns(&body)).transpose();
        let mut effects = Effects::of_statement(sql);
        if possible_calls(sql).any(|name| self.functions[&name]) {
            effects |= Effects::UNKNOWN;
        }
        Ok(Arc::new(Plan {
            name: name.into(),
            parameters: parameters.iter().map(|&oid| self.types.get(oid)).collect(),
            columns: columns.map_err(|e| link.lose(&e))?.unwrap_or_default(),
            effects,
        }))
    }
}

/// The query for those of `names` that are volatile functions and not built in (namespace 11). The
/// generators of uuid-ossp and pgcrypto are common, and known to be harmless.
fn volatile_functions(names: &BTreeSet<String>) -> String {
    let names: Vec<String> = names.iter().map(|name| escape_literal(name)).collect();
    format!(
        "SELECT proname FROM pg_catalog.pg_proc WHERE proname IN ({}) \
         AND provolatile = 'v' AND pronamespace <> 11 AND NOT (prolang = 13 AND proname ~ '^(uuid_generate|gen)_')",
        names.join(", ")
    )
}
