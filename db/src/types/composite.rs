//! PostgreSQL's composite types, field by field. `derive(SqlType)` is written with these.

use bytes::Buf;
use postgres_types::{Field, Kind, Type as Pg};

use super::*;
use crate::Arguments;
use crate::driver::SqlType::Postgres;
use crate::driver::arguments::Argument;

/// Binds a composite value. Its fields are matched to the SQL type's by name.
///
/// ```
/// # mod selvage { pub use selvage_db as db; }
/// use selvage::db::Arguments;
/// use selvage::db::types::{BoxDynError, Db, Encode, FieldWriter, IsNull};
///
/// struct Pence(i64);
///
/// impl Encode<'_, Db> for Pence {
///     fn encode_by_ref(&self, arguments: &mut Arguments) -> Result<IsNull, BoxDynError> {
///         FieldWriter::new(arguments).field("amount", self.0).field("currency", "GBP").finish()
///     }
/// }
/// # let database = selvage_testkit::Database::new();
/// # let pool = selvage::db::Pool::connect(database.url())?;
/// pool.script("CREATE TYPE price AS (currency text, amount bigint)")?;
/// assert_eq!(pool.fetch_one::<String>("SELECT $1::price::text", (Pence(5),))?, "(GBP,5)");
/// # anyhow::Ok(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct FieldWriter<'a> {
    arguments: &'a mut Arguments,
    first: usize,
    result: Result<(), BoxDynError>,
}

impl<'a> FieldWriter<'a> {
    /// Starts a value with no fields.
    pub fn new(arguments: &'a mut Arguments) -> Self {
        Self {
            first: arguments.len(),
            arguments,
            result: Ok(()),
        }
    }

    /// Adds a field.
    pub fn field<'q>(mut self, name: &str, value: impl Encode<'q, Db>) -> Self {
        self.result = (self.result)
            .and_then(|()| self.arguments.try_push(name))
            .and_then(|()| self.arguments.try_push(value));
        self
    }

    /// Ends the value, and gives what `Encode` returns.
    pub fn finish(self) -> Result<IsNull, BoxDynError> {
        let fields = self.arguments.gather(self.first);
        self.result?;
        self.arguments.values.push(Argument::Record(fields));
        Ok(IsNull::No)
    }
}

/// Reads the fields of a composite value by name.
///
/// ```
/// # mod selvage { pub use selvage_db as db; }
/// use selvage::db::types::{BoxDynError, Db, Decode, FieldReader, Type, TypeInfo, ValueRef};
///
/// struct Amount(i64);
///
/// impl Type<Db> for Amount {
///     fn type_info() -> TypeInfo {
///         FieldReader::type_info()
///     }
///     fn compatible(ty: &TypeInfo) -> bool {
///         FieldReader::compatible(ty)
///     }
/// }
/// impl Decode<'_, Db> for Amount {
///     fn decode(value: ValueRef<'_>) -> Result<Self, BoxDynError> {
///         FieldReader::new(value)?.field("amount").map(Amount)
///     }
/// }
/// # let database = selvage_testkit::Database::new();
/// # let pool = selvage::db::Pool::connect(database.url())?;
/// pool.script("CREATE TYPE price AS (currency text, amount bigint)")?;
/// let (Amount(amount),) = pool.fetch_one("SELECT ('GBP', 5)::price", ())?;
/// assert_eq!(amount, 5);
/// # anyhow::Ok(())
/// ```
#[derive(Debug)]
pub struct FieldReader<'r>(Vec<(&'r Field, Option<&'r [u8]>)>);

impl<'r> FieldReader<'r> {
    /// What a composite's `Type::type_info` returns.
    pub fn type_info() -> TypeInfo {
        TypeInfo::postgres(&Pg::RECORD)
    }

    /// Whether `ty` is a composite type, or a table's row.
    pub fn compatible(ty: &TypeInfo) -> bool {
        fields_of(ty).is_some()
    }

    /// Takes a value apart.
    pub fn new(value: ValueRef<'r>) -> Result<Self, BoxDynError> {
        let fields = fields_of(value.ty).ok_or("it is not of a composite type")?;
        let (mut raw, changed) = (value.parts()?.1, "its type has just been altered");
        // A field that has just been added comes last.
        if raw.try_get_u32()? < fields.len() as u32 {
            return Err(changed.into());
        }
        let field = |field: &'r Field| {
            if raw.try_get_u32()? != field.type_().oid() {
                return Err(changed.into());
            }
            let Ok(length) = usize::try_from(raw.try_get_i32()?) else {
                return Ok((field, None));
            };
            Ok((
                field,
                Some(raw.split_off(..length).ok_or("it is cut short")?),
            ))
        };
        fields.iter().map(field).collect::<Result<_, _>>().map(Self)
    }

    /// The field of this name.
    pub fn field<T: Type<Db> + for<'a> Decode<'a, Db>>(
        &self,
        name: &str,
    ) -> Result<T, BoxDynError> {
        let found = self.0.iter().find(|(field, _)| field.name() == name);
        let &(field, raw) = found.ok_or_else(|| format!("it has no field {name:?}"))?;
        let ty = &TypeInfo::postgres(field.type_());
        if raw.is_some() && !T::compatible(ty) {
            let rust = std::any::type_name::<T>();
            return Err(
                format!("its field {name:?} is of type {ty}, which {rust} cannot read").into(),
            );
        }
        T::decode(ValueRef { ty, raw })
            .map_err(|cause| format!("in its field {name:?}: {cause}").into())
    }
}

fn fields_of(ty: &TypeInfo) -> Option<&[Field]> {
    match &ty.0 {
        Postgres(ty) if let Kind::Composite(fields) = ty.kind() => Some(fields),
        _ => None,
    }
}
