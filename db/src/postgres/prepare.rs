//! The prepared-statement cache, and the types that statements mention.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use fallible_iterator::FallibleIterator;
use hashlink::LruCache;
use postgres_protocol::Oid;
use postgres_protocol::message::backend::{Message, RowDescriptionBody};
use postgres_protocol::message::frontend;
use postgres_types::{Kind, Type};

use super::link::{Link, unsendable};
use super::reply;
use crate::Result;
use crate::driver::{Column, TypeInfo};
use crate::request::Statement;

/// How many descriptions are remembered when the server is to keep no statements.
const DESCRIPTIONS: usize = 256;

/// A statement as the server described it.
pub(super) struct Plan {
    /// Empty if the server keeps no copy, so that each use must send the SQL.
    pub(super) name: String,
    pub(super) parameters: Vec<Type>,
    pub(super) columns: Arc<[Column]>,
}

pub(super) struct Cache {
    plans: LruCache<Box<str>, Arc<Plan>>,
    named: bool,
    next_name: u64,
    /// Statements that left the cache and still exist on the server.
    evicted: Vec<String>,
    /// Types that are not built in.
    types: HashMap<Oid, Type>,
}

/// A plan whose types have yet to be looked up.
struct Described {
    parameters: Vec<Oid>,
    columns: Option<RowDescriptionBody>,
}

impl Cache {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            plans: LruCache::new(if capacity == 0 {
                DESCRIPTIONS
            } else {
                capacity
            }),
            named: capacity > 0,
            next_name: 0,
            evicted: Vec::new(),
            types: HashMap::new(),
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
        // Only now is no request using them. The Close messages ride with whatever is sent next.
        for name in self.evicted.drain(..) {
            frontend::close(b'S', &name, link.output()).map_err(unsendable)?;
        }
        plans.clear();
        plans.extend(
            statements
                .iter()
                .map_while(|statement| self.plans.get(statement.sql).cloned()),
        );
        if plans.len() == statements.len() {
            return Ok(true);
        }

        let (mut found, mut missing) = (HashMap::new(), Vec::new());
        for statement in statements {
            found.entry(statement.sql).or_insert_with(|| {
                let plan = self.plans.get(statement.sql).cloned();
                missing.extend(plan.is_none().then_some(statement.sql));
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
        plans.extend(
            statements
                .iter()
                .filter_map(|statement| found[statement.sql].clone()),
        );
        Ok(cached)
    }

    /// Forgets everything, since a schema change seldom touches just one statement.
    pub(super) fn clear(&mut self) {
        while !self.plans.is_empty() {
            self.evict();
        }
        self.types.clear();
    }

    pub(super) fn forget(&mut self, sql: &str) {
        let plan = self.plans.remove(sql).filter(|_| self.named);
        self.evicted.extend(plan.map(|plan| plan.name.clone()));
    }

    pub(super) fn columns(&self, description: &RowDescriptionBody) -> io::Result<Arc<[Column]>> {
        let columns = description.fields().enumerate().map(|(ordinal, field)| {
            let ty = TypeInfo::postgres(&self.type_of(field.type_oid()));
            Ok(Column {
                ordinal,
                name: field.name().into(),
                ty,
            })
        });
        columns.collect::<Vec<_>>().map(Arc::from)
    }

    fn evict(&mut self) {
        let plan = self.plans.remove_lru().filter(|_| self.named);
        self.evicted.extend(plan.map(|(_, plan)| plan.name.clone()));
    }

    fn name(&mut self) -> String {
        self.next_name += 1;
        if self.named {
            format!("selvage_{}", self.next_name)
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
        link.queue(|output| {
            sql.iter().zip(names).try_for_each(|(sql, name)| {
                frontend::parse(name, sql, [], output).map_err(unsendable)?;
                frontend::describe(b'S', name, output).map_err(unsendable)
            })
        })?;
        link.sync();
        let mut described: Vec<Described> = Vec::new();
        let mut mentioned: Vec<Oid> = Vec::new();
        while let Some(message) = link.next()? {
            let read = match (message, described.last_mut()) {
                (Message::ParseComplete | Message::NoData, _) => Ok(()),
                (Message::ParameterDescription(body), _) => {
                    body.parameters().collect().map(|parameters: Vec<Oid>| {
                        mentioned.extend(&parameters);
                        described.push(Described {
                            parameters,
                            columns: None,
                        });
                    })
                }
                (Message::RowDescription(body), Some(last)) => {
                    last.columns.insert(body).fields().for_each(|field| {
                        mentioned.push(field.type_oid());
                        Ok(())
                    })
                }
                _ => Err(reply::out_of_turn()),
            };
            read.map_err(|error| link.lose(&error))?;
        }
        if described.len() != sql.len() {
            return Err(link.lose(&reply::out_of_turn()));
        }
        for oid in mentioned {
            self.look_up(link, oid)?;
        }
        let plans = described.into_iter().zip(names).map(|(described, name)| {
            let columns = described
                .columns
                .map(|body| self.columns(&body))
                .transpose()?;
            let parameters = described
                .parameters
                .iter()
                .map(|&oid| self.type_of(oid))
                .collect();
            Ok(Arc::new(Plan {
                name: name.clone(),
                parameters,
                columns: columns.unwrap_or_default(),
            }))
        });
        plans
            .collect::<io::Result<_>>()
            .map_err(|error| link.lose(&error))
    }

    /// Learns whether `oid` is an enum, a domain or an array, and of what.
    fn look_up(&mut self, link: &mut Link, oid: Oid) -> Result<()> {
        if Type::from_oid(oid).is_some() || self.types.contains_key(&oid) {
            return Ok(());
        }
        selvage_runtime::cancel::check()?;
        let sql = format!(
            "SELECT typname, typtype, typcategory, typbasetype, typelem \
             FROM pg_catalog.pg_type WHERE oid = {oid}"
        );
        let mut fields: Vec<String> = Vec::new();
        link.query(&sql, |message| {
            if let Message::DataRow(row) = message {
                let text = |range: Option<_>| &row.buffer()[range.unwrap_or(0..0)];
                fields = row
                    .ranges()
                    .map(|range| Ok(String::from_utf8_lossy(text(range)).into()))
                    .collect()?;
            }
            Ok(())
        })?;
        let [name, sort, category, base, element] = &fields[..] else {
            return Ok(());
        };
        let mut inner = |oid: &str| -> Result<Type> {
            let oid = oid.parse().unwrap_or(0);
            self.look_up(link, oid)?;
            Ok(self.type_of(oid))
        };
        let kind = match (sort.as_str(), category.as_str()) {
            ("e", _) => Kind::Enum(Vec::new()),
            ("d", _) => Kind::Domain(inner(base)?),
            (_, "A") => Kind::Array(inner(element)?),
            _ => Kind::Simple,
        };
        self.types
            .insert(oid, Type::new(name.clone(), oid, kind, "public".into()));
        Ok(())
    }

    fn type_of(&self, oid: Oid) -> Type {
        let known = Type::from_oid(oid).or_else(|| self.types.get(&oid).cloned());
        known
            .unwrap_or_else(|| Type::new(format!("type {oid}"), oid, Kind::Simple, "public".into()))
    }
}
