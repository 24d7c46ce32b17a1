//! The types that are not built in, as the server describes them.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use fallible_iterator::FallibleIterator;
use postgres_protocol::Oid;
use postgres_protocol::message::backend::RowDescriptionBody;
use postgres_types::{Field, Kind, Type};

use super::link::Link;
use crate::Result;
use crate::driver::{Column, TypeInfo};

#[derive(Default)]
pub(super) struct Types(HashMap<Oid, Type>);

impl Types {
    pub(super) fn get(&self, oid: Oid) -> Type {
        let known = Type::from_oid(oid).or_else(|| self.0.get(&oid).cloned());
        known
            .unwrap_or_else(|| Type::new(format!("type {oid}"), oid, Kind::Simple, "public".into()))
    }

    pub(super) fn columns(&self, description: &RowDescriptionBody) -> io::Result<Arc<[Column]>> {
        let columns = description.fields().enumerate().map(|(ordinal, field)| {
            Ok(Column {
                ordinal,
                name: field.name().into(),
                ty: TypeInfo::postgres(&self.get(field.type_oid())),
            })
        });
        columns.collect::<Vec<_>>().map(Arc::from)
    }

    /// The types in `description` that have yet to be looked up.
    pub(super) fn unknown(&self, description: &RowDescriptionBody) -> io::Result<Vec<Oid>> {
        let oids = description.fields().map(|field| Ok(field.type_oid()));
        oids.filter(|&oid| Ok(!self.knows(oid))).collect()
    }

    /// Learns whether `oid` is an enum, a domain, an array or a composite, and of what.
    pub(super) fn look_up(&mut self, link: &mut Link, oid: Oid) -> Result<()> {
        if self.knows(oid) {
            return Ok(());
        }
        selvage_runtime::cancel::check()?;
        link.check()?;
        let sql = format!(
            "SELECT typname, typtype, typcategory, typbasetype, typelem \
             FROM pg_catalog.pg_type WHERE oid = {oid}"
        );
        let fields = link.rows(&sql)?.pop().unwrap_or_default();
        let [name, sort, category, base, element] = &fields[..] else {
            return Ok(());
        };
        let mut inner = |link: &mut Link, oid: &str| -> Result<Type> {
            let oid = oid.parse().unwrap_or(0);
            self.look_up(link, oid)?;
            Ok(self.get(oid))
        };
        let kind = match (sort.as_str(), category.as_str()) {
            ("e", _) => Kind::Enum(Vec::new()),
            ("d", _) => Kind::Domain(inner(link, base)?),
            ("c", _) => {
                let sql = format!(
                    "SELECT attname, atttypid FROM pg_catalog.pg_attribute \
                     JOIN pg_catalog.pg_type ON attrelid = typrelid \
                     WHERE pg_type.oid = {oid} AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
                );
                let mut fields = Vec::new();
                for row in link.rows(&sql)? {
                    if let [name, oid] = &row[..] {
                        fields.push(Field::new(name.clone(), inner(link, oid)?));
                    }
                }
                Kind::Composite(fields)
            }
            (_, "A") => Kind::Array(inner(link, element)?),
            _ => Kind::Simple,
        };
        let ty = Type::new(name.clone(), oid, kind, "public".into());
        self.0.insert(oid, ty);
        Ok(())
    }

    fn knows(&self, oid: Oid) -> bool {
        Type::from_oid(oid).is_some() || self.0.contains_key(&oid)
    }
}
