//! Learns which keys a type has by asking its `Deserialize` impl.
//!
//! A probe feeds the impl one path of keys and notes what it asks for at the end. That is what lets
//! `SHOP_HTTP_MAX_BODY` find `http.max_body`, and a misspelt key be refused, with nothing to derive.

use std::{cell::Cell, iter};

use serde::de::{
    DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor,
    value::{Error, MapDeserializer, SeqDeserializer},
};

use super::sections::Shell;

/// What a type expects at some path. It is displayed after the word "expected".
#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq)]
pub(super) enum Shape {
    #[display("a table, whose keys are {}", _0.join(", "))]
    Table(&'static [&'static str]),
    #[display("one of {}", _0.join(", "))]
    Enum(&'static [&'static str]),
    #[display("a table")]
    Map,
    #[display("a list")]
    List,
    #[display("a whole number")]
    Integer,
    #[display("a number")]
    Number,
    #[display("true or false")]
    Bool,
    #[display("text in quotes")]
    Text,
    /// The type decides once it sees the value.
    Any,
}

/// The shell's keys together with the application's.
#[derive(Clone, Copy)]
pub(super) struct Schema {
    app: fn(&[String]) -> Shape,
}

impl Schema {
    pub(super) fn of<A: DeserializeOwned>() -> Self {
        Self { app: probe::<A> }
    }

    pub(super) fn shell_keys() -> &'static [&'static str] {
        fields(probe::<Shell>(&[]))
    }

    pub(super) fn app_keys(&self) -> &'static [&'static str] {
        fields((self.app)(&[]))
    }

    /// A step into a list may be any text.
    pub(super) fn shape(&self, path: &[String]) -> Shape {
        match path.first() {
            Some(first) if Self::shell_keys().contains(&first.as_str()) => probe::<Shell>(path),
            _ => (self.app)(path),
        }
    }

    /// The named keys of the table at `path`.
    pub(super) fn keys(&self, path: &[String]) -> Vec<&'static str> {
        match path {
            [] => [self.app_keys(), Self::shell_keys()].concat(),
            _ => fields(self.shape(path)).to_vec(),
        }
    }

    /// Whether the table at `path` takes keys of the user's choosing.
    pub(super) fn is_open(&self, path: &[String]) -> bool {
        matches!(self.shape(path), Shape::Map | Shape::Any)
    }

    /// Finds the key that `name`, already normalised, spells below `parent`.
    pub(super) fn resolve(&self, parent: &[String], name: &str) -> Option<Vec<String>> {
        let mut keys = self.keys(parent);
        keys.sort_by_key(|key| std::cmp::Reverse(key.len()));
        let named = keys.into_iter().find_map(|key| {
            let path = child(parent, key);
            match name.strip_prefix(&normalise(key))? {
                "" => Some(path),
                rest => self.resolve(&path, rest.strip_prefix("__").or(rest.strip_prefix('_'))?),
            }
        });
        named.or_else(|| {
            self.is_open(parent).then_some(())?;
            match name.split_once("__") {
                Some((key, rest)) => self.resolve(&child(parent, key), rest),
                None => Some(child(parent, name)),
            }
        })
    }

    /// Every key that holds a value, in the order of declaration.
    pub(super) fn leaves(&self, parent: &[String]) -> Vec<Vec<String>> {
        const DEEPEST: usize = 6; // a type may contain itself
        let below = |path: Vec<String>| match self.shape(&path) {
            Shape::Table(_) if path.len() < DEEPEST => self.leaves(&path),
            _ => vec![path],
        };
        let keys = self.keys(parent).into_iter();
        keys.flat_map(|key| below(child(parent, key))).collect()
    }

    /// The key that an unknown `name` most likely meant: misspelt, or in the wrong table.
    pub(super) fn nearest(&self, name: &str) -> Option<String> {
        let name = normalise(name);
        let tables = self.keys(&[]).into_iter().map(|key| vec![key.to_owned()]);
        let distance = |path: &[String]| {
            let whole = strsim::osa_distance(&name, &normalise(&path.join("_")));
            let misplaced = path
                .last()
                .is_some_and(|last| format!("_{name}").ends_with(&format!("_{}", normalise(last))));
            if misplaced { whole.min(2) } else { whole }
        };
        let paths = self.leaves(&[]).into_iter().chain(tables);
        let nearest = paths.min_by_key(|path| distance(path))?;
        (distance(&nearest) <= 2).then(|| dotted(&nearest))
    }
}

/// One spelling for `Max-Body`, `max.body` and `MAX_BODY`.
pub(super) fn normalise(name: &str) -> String {
    name.to_lowercase().replace(['-', '.', ' '], "_")
}

pub(super) fn flag_name(key: &str) -> String {
    format!("--{}", normalise(key).replace('_', "-"))
}

pub(super) fn variable_name(service: &str, key: &str) -> String {
    normalise(&format!("{service}_{key}")).to_uppercase()
}

/// A path as errors show it: `checks[0].url`.
pub(super) fn dotted(path: &[String]) -> String {
    path.join(".").replace(".[", "[")
}

pub(super) fn child(parent: &[String], key: &str) -> Vec<String> {
    [parent, &[key.to_owned()]].concat()
}

fn fields(shape: Shape) -> &'static [&'static str] {
    match shape {
        Shape::Table(fields) => fields,
        _ => &[],
    }
}

fn probe<T: DeserializeOwned>(path: &[String]) -> Shape {
    let found = &Cell::new(Shape::Any);
    // A probe always fails: it has no value to give.
    let _ = T::deserialize(Probe { path, found });
    found.get()
}

#[derive(Clone, Copy)]
struct Probe<'a> {
    path: &'a [String],
    found: &'a Cell<Shape>,
}

impl Probe<'_> {
    fn report<T>(self, shape: Shape) -> Result<T, Error> {
        self.found.set(shape);
        Err(Error::custom("probed"))
    }

    fn enter<'de, V: Visitor<'de>>(self, shape: Shape, visitor: V) -> Result<V::Value, Error> {
        let Some((key, path)) = self.path.split_first() else {
            return self.report(shape);
        };
        let inner = Probe { path, ..self };
        match shape {
            Shape::List => visitor.visit_seq(SeqDeserializer::new(iter::once(inner))),
            _ => visitor.visit_map(MapDeserializer::new(iter::once((key.as_str(), inner)))),
        }
    }
}

impl<'de> IntoDeserializer<'de, Error> for Probe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! report {
    ($shape:expr => $($method:ident)*) => {
        $(fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
            self.report($shape)
        })*
    };
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Error;

    report!(Shape::Any => deserialize_any);
    report!(Shape::Bool => deserialize_bool);
    report!(Shape::Number => deserialize_f32 deserialize_f64);
    report!(Shape::Text => deserialize_char deserialize_str deserialize_string);
    report!(Shape::Table(&[]) => deserialize_unit);
    report!(Shape::Integer => deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.enter(Shape::List, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.enter(Shape::Map, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.enter(Shape::Table(fields), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        _: V,
    ) -> Result<V::Value, Error> {
        match self.path {
            [] => self.report(Shape::Enum(variants)),
            _ => self.report(Shape::Any),
        }
    }

    serde::forward_to_deserialize_any! {
        bytes byte_buf unit_struct tuple tuple_struct identifier ignored_any
    }
}
