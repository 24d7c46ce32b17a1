//! Checks each source against the schema, has `config` merge them, and traces faults back to their source.

use std::{collections::BTreeMap, mem};

use config::{Config, ConfigBuilder, ConfigError, Map, Value, ValueKind, builder::DefaultState};
use serde::de::DeserializeOwned;

use super::{
    Error,
    schema::{Schema, Shape, child, dotted, normalise, variable_name},
    sections::Shell,
};

pub(super) struct Layers {
    schema: Schema,
    config: ConfigBuilder<DefaultState>,
    /// The strongest file, variable or flag that gave each key, by its dotted name.
    origins: BTreeMap<String, String>,
    /// The `*_FILE` variables. A type's own complaint might quote such a value, so is not shown.
    pub(super) secret_origins: Vec<String>,
}

impl Layers {
    pub(super) fn new(schema: Schema) -> Self {
        Self {
            schema,
            config: Config::builder(),
            origins: BTreeMap::new(),
            secret_origins: Vec::new(),
        }
    }

    /// Lays `value` over whatever `path` held.
    pub(super) fn set(&mut self, path: &[String], value: Value, from: &str) -> Result<(), Error> {
        let nest = |inner, key: &String| Map::from([(key.clone(), inner)]).into();
        let mut layer = Config::default();
        layer.cache = path.iter().rfold(self.check(path, value, from)?, nest);
        self.config = mem::take(&mut self.config).add_source(layer);
        Ok(())
    }

    /// Splits the merged keys between the shell and the application.
    pub(super) fn finish<A: DeserializeOwned>(self, service: &str) -> Result<(Shell, A), Error> {
        let explain = |error| self.explain(error, service);
        let merged = self.config.build_cloned().map_err(explain)?;
        let (shell, app): (Map<_, _>, Map<_, _>) = (merged.cache.into_table().map_err(explain)?)
            .into_iter()
            .partition(|(key, _)| Schema::shell_keys().contains(&key.as_str()));
        // `()` cannot be read from an empty table, and a struct of optional keys only from one.
        let keyless = self.schema.shape(&[]) == Shape::Table(&[]);
        let app = match Value::default().try_deserialize() {
            Ok(unit) if keyless => Ok(unit),
            _ => Value::from(app).try_deserialize(),
        };
        let shell = Value::from(shell).try_deserialize().map_err(explain)?;
        Ok((shell, app.map_err(explain)?))
    }

    /// Respells keys as the schema has them, and refuses what `config` would round or coerce.
    fn check(&mut self, path: &[String], value: Value, from: &str) -> Result<Value, Error> {
        use ValueKind::{Array, Boolean, Float, I64, String as Text, Table};
        self.origins.insert(dotted(path), from.to_owned());
        let kind = match (self.schema.shape(path), value.kind) {
            (Shape::Table(_) | Shape::Map | Shape::Any, Table(table)) => {
                Table(self.check_table(path, table, from)?)
            }
            (Shape::List, Array(items)) => {
                let item = |(n, item)| self.check(&child(path, &format!("[{n}]")), item, from);
                let items: Result<_, _> = items.into_iter().enumerate().map(item).collect();
                Array(items?)
            }
            (Shape::List, Text(text)) => {
                let items = text.split([',', '\n']).map(str::trim);
                let items: Vec<_> = items.filter(|item| !item.is_empty()).collect();
                return self.check(path, items.into(), from);
            }
            (Shape::Integer, Text(text)) if text.trim().parse::<i128>().is_ok() => {
                text.trim().into()
            }
            (Shape::Number, Text(text)) if let Ok(number) = text.trim().parse() => Float(number),
            (Shape::Bool, Text(text)) => text.trim().into(),
            (Shape::Enum(names), kind) if let Some(name) = spelling(names, &kind.to_string()) => {
                name.into()
            }
            (Shape::Integer | Shape::Number, kind @ I64(_))
            | (Shape::Number, kind @ Float(_))
            | (Shape::Bool, kind @ (Boolean(_) | I64(0 | 1)))
            | (Shape::Enum(_), kind @ Table(_))
            // As text, the TOML number 1.10 would silently become "1.1".
            | (Shape::Text, kind @ (Text(_) | I64(_) | Boolean(_)))
            | (Shape::Any, kind) => kind,
            (shape, _) => return Err(Error::at(dotted(path), from, format!("expected {shape}"))),
        };
        Ok(Value::new(None, kind))
    }

    fn check_table(
        &mut self,
        parent: &[String],
        table: Map<String, Value>,
        from: &str,
    ) -> Result<Map<String, Value>, Error> {
        let keys = self.schema.keys(parent);
        let mut checked = Map::new();
        // Sorted, so that the same file always gives the same error.
        for (given, value) in BTreeMap::from_iter(table) {
            let known = spelling(&keys, &given);
            let key = known.unwrap_or(&given);
            let path = child(parent, key);
            let fault = |problem: String| Err(Error::at(dotted(&path), from, problem));
            if known.is_none() && !self.schema.is_open(parent) {
                return fault(match self.schema.nearest(&dotted(&path)) {
                    Some(near) => format!("no such setting; did you mean `{near}`?"),
                    None => format!("no such setting; the keys here are {}", keys.join(", ")),
                });
            }
            if checked.contains_key(key) {
                return fault("given twice, in two spellings".to_owned());
            }
            checked.insert(key.to_owned(), self.check(&path, value, from)?);
        }
        Ok(checked)
    }

    fn explain(&self, error: ConfigError, service: &str) -> Error {
        let (key, mut problem) = match error {
            ConfigError::NotFound(key) if key.contains('[') => {
                (Some(key), "missing from the settings file".to_owned())
            }
            ConfigError::NotFound(key) => {
                let variable = variable_name(service, &key);
                let problem = format!("missing; give it in the settings file or as {variable}");
                (Some(key), problem)
            }
            ConfigError::Type { key, expected, .. } => (key, format!("expected {expected}")),
            ConfigError::At { key, error, .. } => (key, error.to_string()),
            other => (None, other.to_string()),
        };
        // `config` leaves out the dot after an index.
        let key = key.map(|key| dotted(&Vec::from_iter(key.split_inclusive(']').map(Into::into))));
        let origin = key.as_ref().and_then(|key| self.origins.get(key));
        if origin.is_some_and(|origin| self.secret_origins.contains(origin)) {
            problem = "the file does not hold a valid value".to_owned();
        }
        Error {
            key,
            origin: origin.cloned(),
            problem,
        }
    }
}

fn spelling(names: &[&'static str], given: &str) -> Option<&'static str> {
    let loose = normalise(given.trim());
    let alike = names.iter().filter(|name| normalise(name) == loose);
    alike.min_by_key(|name| **name != given).copied()
}
