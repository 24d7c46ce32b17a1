//! Arguments to the parameter types that the server described.

use bytes::{BufMut, BytesMut};
use postgres_protocol::IsNull;
use postgres_protocol::message::frontend::{self, BindError};
use postgres_protocol::types::{self as wire, ArrayDimension};
use postgres_types::{Kind, ToSql, Type};
use sqlx_core::error::BoxDynError;

use super::link::unsendable;
use super::prepare::Plan;
use crate::arguments::{Argument, check_count};
use crate::driver::{TypeInfo, base};
use crate::request::Statement;
use crate::types::Decimal;
use crate::{Arguments, Error, ErrorKind, Result};

const TEXT: i16 = 0;
const BINARY: i16 = 1;

/// Writes the messages that bind `statement` to the unnamed portal.
pub(super) fn bind(
    statement: &Statement,
    plan: &Plan,
    arguments: &Arguments,
    output: &mut BytesMut,
) -> Result<()> {
    let values = &arguments.values[statement.arguments.clone()];
    check_count(plan.parameters.len(), values.len())?;
    if plan.name.is_empty() {
        let types = plan.parameters.iter().map(Type::oid);
        frontend::parse("", statement.sql, types, output).map_err(unsendable)?;
    }
    let pairs = || values.iter().zip(&plan.parameters);
    let formats = pairs().map(|(value, ty)| if is_literal(value, ty) { TEXT } else { BINARY });
    let write = |(index, (value, ty)): (usize, (&Argument, &Type)), output: &mut BytesMut| {
        let written = match value {
            Argument::Text(text) if is_literal(value, ty) => {
                string(&arguments.bytes[text.clone()], output)
            }
            _ => encode(value, ty, arguments, output),
        };
        written.map_err(|cause| {
            let (number, rust, sql) = (index + 1, value.describe(), TypeInfo::postgres(ty));
            format!("cannot bind {rust} to ${number} of SQL type {sql}: {cause}").into()
        })
    };
    frontend::bind(
        "",
        &plan.name,
        formats,
        pairs().enumerate(),
        write,
        [BINARY],
        output,
    )
    .map_err(|error| match error {
        BindError::Conversion(cause) => Error::new(ErrorKind::Encode, cause),
        BindError::Serialization(cause) => unsendable(cause),
    })?;
    if plan.name.is_empty() {
        // Nothing on the server checks that the remembered columns still hold.
        frontend::describe(b'P', "", output).map_err(unsendable)?;
    }
    Ok(())
}

/// Whether the server should parse a string, as it does for `inet`, `interval` and every other
/// type that has no Rust counterpart here.
fn is_literal(value: &Argument, ty: &Type) -> bool {
    use Type as T;
    let ty = base(ty);
    let number = matches!(
        *ty,
        T::INT2 | T::INT4 | T::INT8 | T::FLOAT4 | T::FLOAT8 | T::NUMERIC
    );
    let time = matches!(*ty, T::TIMESTAMPTZ | T::TIMESTAMP | T::DATE | T::TIME);
    let other = matches!(*ty, T::BOOL | T::BYTEA | T::UUID) || matches!(ty.kind(), Kind::Array(_));
    matches!(value, Argument::Text(_)) && !(number || time || other)
}

fn encode(
    value: &Argument,
    ty: &Type,
    arguments: &Arguments,
    output: &mut BytesMut,
) -> Result<IsNull, BoxDynError> {
    use Argument as A;
    let ty = base(ty);
    let bytes = |range: &std::ops::Range<usize>| &arguments.bytes[range.clone()];
    let range = |number: i64| format!("{number} is out of range");
    match (value, ty) {
        (A::Null, _) => return Ok(IsNull::Yes),
        (&A::Bool(value), &Type::BOOL) => wire::bool_to_sql(value, output),
        (&A::Integer(n), &Type::INT8) => wire::int8_to_sql(n, output),
        (&A::Integer(n), &Type::INT4) => {
            wire::int4_to_sql(n.try_into().map_err(|_| range(n))?, output)
        }
        (&A::Integer(n), &Type::INT2) => {
            wire::int2_to_sql(n.try_into().map_err(|_| range(n))?, output)
        }
        (&A::Integer(n), &Type::OID) => {
            wire::oid_to_sql(n.try_into().map_err(|_| range(n))?, output)
        }
        (&A::Integer(n), &Type::NUMERIC) => return native(&Decimal::from(n), ty, output),
        (&A::Integer(n), &Type::FLOAT8) => wire::float8_to_sql(n as f64, output),
        (&A::Integer(n), &Type::FLOAT4) => wire::float4_to_sql(n as f32, output),
        (&A::Float(x), &Type::FLOAT8) => wire::float8_to_sql(x, output),
        (&A::Float(x), &Type::FLOAT4) => wire::float4_to_sql(narrow(x)?, output),
        (A::Bytes(value), &Type::BYTEA) => output.put_slice(bytes(value)),
        (A::Text(value) | A::Json(value), &Type::JSONB) => {
            output.put_u8(1);
            return string(bytes(value), output);
        }
        (A::Text(value) | A::Json(value), _) if is_string(ty) => {
            return string(bytes(value), output);
        }
        (A::Uuid(value), &Type::UUID) => return native(value, ty, output),
        (A::Timestamp(value), &Type::TIMESTAMPTZ) => return native(value, ty, output),
        (A::DateTime(value), &Type::TIMESTAMP) => return native(value, ty, output),
        (A::Date(value), &Type::DATE) => return native(value, ty, output),
        (A::Time(value), &Type::TIME) => return native(value, ty, output),
        (A::Decimal(value), &Type::NUMERIC) => return native(value, ty, output),
        (A::Array(members), _) if let Kind::Array(element) = ty.kind() => {
            let members = &arguments.elements[members.clone()];
            let dimension = ArrayDimension {
                len: members.len().try_into()?,
                lower_bound: 1,
            };
            let write = |member, output: &mut BytesMut| encode(member, element, arguments, output);
            wire::array_to_sql([dimension], element.oid(), members, write, output)?;
        }
        _ => return Err("the types do not match".into()),
    }
    Ok(IsNull::No)
}

/// Whether the type's binary form is its text.
fn is_string(ty: &Type) -> bool {
    matches!(
        *ty,
        Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::JSON
    ) || matches!(ty.kind(), Kind::Enum(_))
        || ty.name() == "citext"
}

fn string(text: &[u8], output: &mut BytesMut) -> Result<IsNull, BoxDynError> {
    if text.contains(&0) {
        return Err("PostgreSQL cannot store a NUL character".into());
    }
    output.put_slice(text);
    Ok(IsNull::No)
}

fn native(value: &impl ToSql, ty: &Type, output: &mut BytesMut) -> Result<IsNull, BoxDynError> {
    value.to_sql(ty, output).map(|_| IsNull::No)
}

/// Rounds to single precision, but does not turn a finite number into an infinity.
pub(crate) fn narrow(wide: f64) -> Result<f32, BoxDynError> {
    match wide as f32 {
        narrow if narrow.is_finite() == wide.is_finite() => Ok(narrow),
        _ => Err(format!("{wide:e} is out of range").into()),
    }
}
