//! Checks each source against the schema, has `config` merge them, and traces faults back to their source.

use config::{
    Config, ConfigBuilder, ConfigError, Map, Source, Value, ValueKind, builder::DefaultState,
};
use serde::de::DeserializeOwned;

use super::{
    Error,
    schema::{Schema, Shape, child, plain},
    sections::Shell,
};

/// Where a value came from, as an error names it.
#[derive(Clone)]
pub(super) enum Origin {
    Plain(String),
    /// A `*_FILE` variable. Another type's complaint about its value might quote it, so is not shown.
    Secret(String),
}

impl Origin {
    fn name(&self) -> &str {
        let (Self::Plain(name) | Self::Secret(name)) = self;
        name
    }
}

pub(super) struct Layers<'a> {
    schema: &'a Schema,
    config: ConfigBuilder<DefaultState>,
    /// Every dotted key that was set, weakest first.
    origins: Vec<(String, Origin)>,
}

impl<'a> Layers<'a> {
    pub(super) fn new(schema: &'a Schema) -> Self {
        Self {
            schema,
            config: Config::builder(),
            origins: Vec::new(),
        }
    }

    /// Lays `value` over whatever `path` held.
    pub(super) fn set(
        &mut self,
        path: &[String],
        value: Value,
        origin: &Origin,
    ) -> Result<(), Error> {
        let checked = self.check(path, value, origin)?;
        let nested = path.iter().rev().fold(checked, |inner, key| {
            Map::from([(key.clone(), inner)]).into()
        });
        self.config = std::mem::take(&mut self.config).add_source(Layer(nested));
        Ok(())
    }

    /// Splits the merged keys between the shell and the application. `prefix` starts a variable's name.
    pub(super) fn finish<A: DeserializeOwned>(self, prefix: &str) -> Result<(Shell, A), Error> {
        let explain = |error| explain(error, &self.origins, prefix);
        let merged = self
            .config
            .build()
            .and_then(|config| config.collect())
            .map_err(explain)?;
        let (shell, app): (Map<_, _>, Map<_, _>) = merged
            .into_iter()
            .partition(|(key, _)| Schema::shell_keys().contains(&key.as_str()));
        let shell = Value::from(shell).try_deserialize().map_err(explain)?;
        let keyless = self.schema.app_root() == Shape::Table(&[]);
        let unit = keyless
            .then(|| Value::new(None, ValueKind::Nil).try_deserialize().ok())
            .flatten();
        Ok((
            shell,
            unit.map_or_else(|| Value::from(app).try_deserialize(), Ok)
                .map_err(explain)?,
        ))
    }

    /// Respells keys as the schema has them, and refuses what `config` would round or coerce.
    fn check(&mut self, path: &[String], value: Value, origin: &Origin) -> Result<Value, Error> {
        use ValueKind::{Array, Boolean, Float, I64, String as Text, Table};
        let wrong =
            |expected: &str| Error::at(dotted(path), origin.name(), format!("expected {expected}"));
        self.origins.push((dotted(path), origin.clone()));
        let kind = match (self.schema.shape(path), value.kind) {
            (Shape::Table(_) | Shape::Map | Shape::Any, Table(table)) => {
                Table(self.check_table(path, table, origin)?)
            }
            (Shape::Table(keys), _) => {
                return Err(wrong(&format!(
                    "a table, whose keys are {}",
                    keys.join(", ")
                )));
            }
            (Shape::Map, _) => return Err(wrong("a table")),
            (Shape::List, Array(items)) => Array(self.check_list(path, items, origin)?),
            (Shape::List, Text(text)) => {
                let items = text
                    .split([',', '\n'])
                    .map(str::trim)
                    .filter(|item| !item.is_empty());
                Array(self.check_list(path, items.map(Value::from).collect(), origin)?)
            }
            (Shape::List, _) => return Err(wrong("a list")),
            (Shape::Integer, I64(number)) => I64(number),
            (Shape::Integer, Text(text)) if text.trim().parse::<i128>().is_ok() => {
                Text(text.trim().to_owned())
            }
            (Shape::Integer, _) => return Err(wrong("a whole number")),
            (Shape::Number, number @ (I64(_) | Float(_))) => number,
            (Shape::Number, Text(text)) => {
                Float(text.trim().parse().map_err(|_| wrong("a number"))?)
            }
            (Shape::Number, _) => return Err(wrong("a number")),
            (Shape::Bool, Text(text)) => Text(text.trim().to_owned()),
            (Shape::Bool, flag @ (Boolean(_) | I64(0 | 1))) => flag,
            (Shape::Bool, _) => return Err(wrong("true or false")),
            (Shape::Choice(_), Table(table)) => Table(table),
            (Shape::Choice(names), kind) => {
                let text = kind.to_string();
                let name = spelling(names, text.trim())
                    .ok_or_else(|| wrong(&format!("one of {}", names.join(", "))))?;
                Text(name.to_owned())
            }
            // As text, the TOML number 1.10 would silently become "1.1".
            (Shape::Text, Float(_)) => return Err(wrong("text in quotes")),
            (Shape::Text | Shape::Any, kind) => kind,
        };
        Ok(Value::new(None, kind))
    }

    fn check_table(
        &mut self,
        path: &[String],
        table: Map<String, Value>,
        origin: &Origin,
    ) -> Result<Map<String, Value>, Error> {
        let keys = self.schema.keys(path);
        let mut entries: Vec<_> = table.into_iter().collect();
        entries.sort_by(|a, b| a.0.cmp(&b.0)); // the same file always gives the same error
        let mut checked = Map::new();
        for (given, value) in entries {
            let key = match spelling(&keys, &given) {
                Some(key) => key,
                None if self.schema.is_open(path) => &given,
                None => {
                    let key = dotted(&child(path, &given));
                    let hint = match self.schema.nearest(&key) {
                        Some(near) => format!("did you mean `{}`?", dotted(&near)),
                        None => format!("the keys here are {}", keys.join(", ")),
                    };
                    return Err(Error::at(
                        key,
                        origin.name(),
                        format!("no such setting; {hint}"),
                    ));
                }
            };
            let path = child(path, key);
            if checked
                .insert(key.to_owned(), self.check(&path, value, origin)?)
                .is_some()
            {
                return Err(Error::at(
                    dotted(&path),
                    origin.name(),
                    "given twice, in two spellings",
                ));
            }
        }
        Ok(checked)
    }

    fn check_list(
        &mut self,
        path: &[String],
        items: Vec<Value>,
        origin: &Origin,
    ) -> Result<Vec<Value>, Error> {
        let numbered = items.into_iter().enumerate();
        numbered
            .map(|(index, item)| self.check(&child(path, &format!("[{index}]")), item, origin))
            .collect()
    }
}

fn spelling(names: &[&'static str], given: &str) -> Option<&'static str> {
    let loose = || names.iter().find(|name| plain(name) == plain(given));
    names
        .iter()
        .find(|name| **name == given)
        .or_else(loose)
        .copied()
}

/// A path as errors show it: `checks[0].url`.
pub(super) fn dotted(path: &[String]) -> String {
    path.join(".").replace(".[", "[")
}

fn explain(error: ConfigError, origins: &[(String, Origin)], prefix: &str) -> Error {
    // `config` leaves out the dot after an index.
    let mend = |key: String| {
        key.replace(']', "].")
            .replace(".[", "[")
            .trim_end_matches('.')
            .to_owned()
    };
    let (key, problem) = match error {
        ConfigError::NotFound(key) => {
            let key = mend(key);
            let variable = format!("{prefix}{}", plain(&key).to_uppercase());
            let problem = match key.contains('[') {
                true => "missing from the settings file".to_owned(),
                false => format!("missing; give it in the settings file or as {variable}"),
            };
            return Error {
                key: Some(key),
                origin: None,
                problem,
            };
        }
        ConfigError::Type { key, expected, .. } => (key, format!("expected {expected}")),
        ConfigError::At { key, error, .. } => (key, error.to_string()),
        other => (None, other.to_string()),
    };
    let key = key.map(mend);
    let origin = origins
        .iter()
        .rfind(|(set, _)| Some(set) == key.as_ref())
        .map(|(_, origin)| origin);
    let problem = match origin {
        Some(Origin::Secret(_)) => "the file does not hold a valid value".to_owned(),
        _ => problem,
    };
    Error {
        key,
        origin: origin.map(|origin| origin.name().to_owned()),
        problem,
    }
}

#[derive(Clone, Debug)]
struct Layer(Value);

impl Source for Layer {
    fn clone_into_box(&self) -> Box<dyn Source + Send + Sync> {
        Box::new(self.clone())
    }

    fn collect(&self) -> Result<Map<String, Value>, ConfigError> {
        self.0.clone().into_table()
    }
}
