//! Arguments, held in an engine-neutral form until the parameter types are known.

use std::fmt;
use std::ops::Range;

use ipnet::IpNet;
use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use rust_decimal::Decimal;
use sqlx_core::encode::{Encode, IsNull};
use sqlx_core::error::BoxDynError;
use uuid::Uuid;

use self::sealed::{Sealed, Target};
use super::{Db, Interval};
use crate::{Error, ErrorKind, Result};

/// The values for a statement's `$1`, `$2`, …: a tuple of up to 16, or [`Arguments`].
#[diagnostic::on_unimplemented(note = "pass `()`, `(value,)` or a longer tuple of database values")]
pub trait Params: Sealed {}

mod sealed {
    pub trait Sealed {
        fn append_to(self, target: Target<'_>);
    }

    /// Other crates cannot make one, so they cannot call `append_to`.
    pub struct Target<'a>(pub(super) &'a mut super::Arguments);
}

/// A list of arguments built at run time.
///
/// ```
/// # use selvage_db::{Arguments, Pool};
/// # let pool = Pool::connect("sqlite::memory:")?;
/// let mut arguments = Arguments::new();
/// let mut sql = String::from("SELECT 0");
/// for term in [1, 2, 3] {
///     arguments.push(term);
///     sql += &format!(" + ${}", arguments.len());
/// }
/// assert_eq!(pool.fetch_one::<i64>(&sql, &arguments)?, 6);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Default)]
pub struct Arguments {
    pub(crate) values: Vec<Argument>,
    /// The members of every array and record.
    pub(crate) elements: Vec<Argument>,
    /// The contents of every string, byte string and JSON document.
    pub(crate) bytes: Vec<u8>,
    error: Option<Error>,
}

#[derive(Clone)]
pub(crate) enum Argument {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(Range<usize>),
    Bytes(Range<usize>),
    Json(Range<usize>),
    Uuid(Uuid),
    /// In UTC.
    Timestamp(DateTime),
    DateTime(DateTime),
    Date(Date),
    Time(Time),
    Decimal(Decimal),
    Interval(Interval),
    Network(IpNet),
    Array(Range<usize>),
    /// Each field's name, and then its value.
    Record(Range<usize>),
}

impl Arguments {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a value. If it cannot be encoded, the statement that uses this list fails.
    pub fn push<'q>(&mut self, value: impl Encode<'q, Db>) -> &mut Self {
        if let Err(cause) = self.try_push(value) {
            let message = format!("cannot encode an argument: {cause}");
            self.error
                .get_or_insert(Error::new(ErrorKind::Encode, message));
            self.values.push(Argument::Null);
        }
        self
    }

    /// How many values it holds, which is also the number of the last one's placeholder.
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Whether it holds no values.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub(crate) fn with_capacity(values: usize, bytes: usize) -> Self {
        Self {
            values: Vec::with_capacity(values),
            bytes: Vec::with_capacity(bytes),
            ..Self::default()
        }
    }

    pub(crate) fn try_push<'q>(&mut self, value: impl Encode<'q, Db>) -> Result<(), BoxDynError> {
        if let IsNull::Yes = value.encode(self)? {
            self.values.push(Argument::Null);
        }
        Ok(())
    }

    pub(crate) fn store(&mut self, bytes: &[u8]) -> Range<usize> {
        self.bytes.extend_from_slice(bytes);
        self.bytes.len() - bytes.len()..self.bytes.len()
    }

    /// Makes the values from `first` on the members of an array or a record.
    pub(crate) fn gather(&mut self, first: usize) -> Range<usize> {
        let start = self.elements.len();
        self.elements.extend(self.values.drain(first..));
        start..self.elements.len()
    }

    /// Appends `params` and says where they went.
    pub(crate) fn append(&mut self, params: impl Params) -> Range<usize> {
        let start = self.len();
        params.append_to(Target(self));
        start..self.len()
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }

    /// Empties it for reuse, without holding on to the memory of one huge statement.
    pub(crate) fn clear(&mut self) {
        self.values.clear();
        self.values.shrink_to(256);
        self.elements.clear();
        self.elements.shrink_to(256);
        self.bytes.clear();
        self.bytes.shrink_to(16 * 1024);
        self.error = None;
    }
}

impl fmt::Debug for Arguments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.values.iter().map(Argument::describe))
            .finish()
    }
}

impl Argument {
    pub(crate) fn describe(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a bool",
            Self::Integer(_) => "an integer",
            Self::Float(_) => "a float",
            Self::Text(_) => "a string",
            Self::Bytes(_) => "bytes",
            Self::Json(_) => "Json",
            Self::Uuid(_) => "a Uuid",
            Self::Timestamp(_) => "a Timestamp",
            Self::DateTime(_) => "a DateTime",
            Self::Date(_) => "a Date",
            Self::Time(_) => "a Time",
            Self::Decimal(_) => "a Decimal",
            Self::Interval(_) => "an interval",
            Self::Network(_) => "an IP address",
            Self::Array(_) => "an array",
            Self::Record(_) => "a struct",
        }
    }
}

/// PostgreSQL's spelling of the infinity that the greatest or least value of a time type stands for.
pub(crate) fn infinity(at: DateTime) -> Option<i64> {
    let is = |civil, instant| at == civil || at == TimeZone::UTC.to_datetime(instant);
    match at.year() {
        9999 if is(DateTime::MAX, Timestamp::MAX) => Some(i64::MAX),
        -9999 if is(DateTime::MIN, Timestamp::MIN) => Some(i64::MIN),
        _ => None,
    }
}

pub(crate) fn check_count(parameters: usize, arguments: usize) -> Result<()> {
    if parameters == arguments {
        return Ok(());
    }
    let message = format!("the statement takes {parameters} arguments but got {arguments}");
    Err(Error::new(ErrorKind::Encode, message))
}

impl Params for () {}
impl Params for Arguments {}
impl Params for &Arguments {}

impl Sealed for &Arguments {
    fn append_to(self, Target(target): Target<'_>) {
        let (bytes, elements) = (target.bytes.len(), target.elements.len());
        let shift = |range: &Range<usize>, by: usize| range.start + by..range.end + by;
        let moved = |argument: &Argument| match argument {
            Argument::Text(range) => Argument::Text(shift(range, bytes)),
            Argument::Bytes(range) => Argument::Bytes(shift(range, bytes)),
            Argument::Json(range) => Argument::Json(shift(range, bytes)),
            Argument::Array(range) => Argument::Array(shift(range, elements)),
            Argument::Record(range) => Argument::Record(shift(range, elements)),
            other => other.clone(),
        };
        target.values.extend(self.values.iter().map(moved));
        target.elements.extend(self.elements.iter().map(moved));
        target.bytes.extend_from_slice(&self.bytes);
        target.error = target.error.take().or_else(|| self.error.clone());
    }
}

impl Sealed for Arguments {
    fn append_to(self, target: Target<'_>) {
        (&self).append_to(target);
    }
}

impl Sealed for () {
    fn append_to(self, _: Target<'_>) {}
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<'q, $first: Encode<'q, Db>, $($rest: Encode<'q, Db>),*> Params for ($first, $($rest),*) {}

        impl<'q, $first: Encode<'q, Db>, $($rest: Encode<'q, Db>),*> Sealed for ($first, $($rest),*) {
            #[expect(non_snake_case)]
            fn append_to(self, Target(arguments): Target<'_>) {
                let ($first, $($rest),*) = self;
                arguments.push($first)$(.push($rest))*;
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);
