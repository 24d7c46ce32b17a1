//! Arguments to the parameter types that the server described.
//!
//! A description outlives `ALTER COLUMN`, and the server then casts from the old type without a
//! word. So a value that its type would alter, as `float4` rounds 0.1, goes as text with no type,
//! and the server reads it as whatever the column is by then.

use std::fmt::Write;

use bytes::{BufMut, BytesMut};
use postgres_protocol::IsNull;
use postgres_protocol::message::frontend::{self, BindError};
use postgres_protocol::types::{self as wire, ArrayDimension};
use postgres_types::{Field, Kind, ToSql, Type};
use sqlx_core::error::BoxDynError;

use super::link::unsendable;
use super::prepare::Plan;
use crate::driver::arguments::{Argument, check_count, infinity};
use crate::driver::{TypeInfo, base};
use crate::request::Statement;
use crate::types::numeric::{in_range, narrow};
use crate::types::times::EPOCH;
use crate::types::{Date, DateTime, Decimal};
use crate::{Arguments, Error, ErrorKind, Result};

const TEXT: i16 = 0;
const BINARY: i16 = 1;

/// The protocol counts parameters in 16 bits.
pub(super) fn check_size(statement: &Statement) -> Result<()> {
    let count = statement.arguments.len();
    if count <= u16::MAX.into() {
        return Ok(());
    }
    let message = format!(
        "a statement can have 65,535 parameters, and this has {count}; bind arrays, or use COPY"
    );
    Err(Error::new(ErrorKind::Encode, message))
}

/// Writes the messages that bind `statement` to the unnamed portal. Returns whether the server will
/// describe its columns afresh.
pub(super) fn bind(
    statement: &Statement,
    plan: &Plan,
    arguments: &Arguments,
    output: &mut BytesMut,
) -> Result<bool> {
    let values = &arguments.values[statement.arguments.clone()];
    check_count(plan.parameters.len(), values.len())?;
    let pairs = || values.iter().zip(&plan.parameters);
    let untyped = |value, ty| is_altered(value, ty, arguments);
    let any_untyped = pairs().any(|(value, ty)| untyped(value, ty));
    let untyped = |value, ty| any_untyped && untyped(value, ty);
    let name = if any_untyped { "" } else { &plan.name };
    if name.is_empty() {
        let types = pairs().map(|(value, ty)| if untyped(value, ty) { 0 } else { ty.oid() });
        frontend::parse("", statement.sql, types, output).map_err(unsendable)?;
    }
    let is_text = |value, ty| is_literal(value, ty) || untyped(value, ty);
    let formats = pairs().map(|(value, ty)| if is_text(value, ty) { TEXT } else { BINARY });
    let write = |(index, (value, ty)): (usize, _), output: &mut BytesMut| {
        let as_text = untyped(value, ty);
        let written = match value {
            Argument::Text(text) if is_literal(value, ty) => {
                string(&arguments.bytes[text.clone()], output)
            }
            // The binary form is made only to check the value against the type.
            _ if as_text => encode(value, ty, arguments, &mut BytesMut::new())
                .and_then(|_| numbers_as_text(value, arguments, output)),
            _ => encode(value, ty, arguments, output),
        };
        written.map_err(|cause| {
            let (number, rust, sql) = (index + 1, value.describe(), TypeInfo::postgres(ty));
            format!("cannot bind {rust} to ${number} of SQL type {sql}: {cause}").into()
        })
    };
    let numbered = pairs().enumerate();
    let bound = frontend::bind("", name, formats, numbered, write, [BINARY], output);
    bound.map_err(|error| match error {
        BindError::Conversion(cause) => Error::new(ErrorKind::Encode, cause),
        BindError::Serialization(cause) => unsendable(cause),
    })?;
    if name.is_empty() {
        // Nothing on the server checks that the remembered columns still hold.
        frontend::describe(b'P', "", output).map_err(unsendable)?;
    }
    Ok(name.is_empty())
}

/// Whether passing through `ty` could make the value another.
fn is_altered(value: &Argument, ty: &Type, arguments: &Arguments) -> bool {
    match (value, base(ty)) {
        (&Argument::Float(x), &Type::FLOAT4) => f64::from(x as f32) != x && !x.is_nan(),
        (Argument::Integer(_), &Type::FLOAT4 | &Type::FLOAT8) => true,
        // A domain brings its own precision.
        (Argument::Decimal(_), _) => matches!(ty.kind(), Kind::Domain(_)),
        (Argument::Text(text), &Type::BPCHAR) => arguments.bytes[text.clone()].ends_with(b" "),
        // `inet`, `interval` and the like keep only a canonical form.
        (Argument::Text(_), ty) => {
            !is_string(ty)
                && *ty != Type::JSONB
                && is_literal(value, ty)
                && Type::from_oid(ty.oid()).is_some()
        }
        (Argument::Array(members), ty) if let Kind::Array(element) = ty.kind() => {
            let altered = |member| {
                !matches!(member, &Argument::Text(_)) && is_altered(member, element, arguments)
            };
            arguments.elements[members.clone()].iter().any(altered)
        }
        _ => false,
    }
}

fn numbers_as_text(
    value: &Argument,
    arguments: &Arguments,
    output: &mut BytesMut,
) -> Result<IsNull, BoxDynError> {
    match value {
        Argument::Integer(n) => write!(output, "{n}")?,
        Argument::Float(x) => write!(output, "{x:?}")?,
        Argument::Decimal(value) => write!(output, "{value}")?,
        Argument::Null => output.put_slice(b"NULL"),
        Argument::Array(members) => {
            for (index, member) in arguments.elements[members.clone()].iter().enumerate() {
                output.put_u8(if index == 0 { b'{' } else { b',' });
                numbers_as_text(member, arguments, output)?;
            }
            output.put_u8(b'}');
        }
        _ => return Err("the types do not match".into()),
    }
    Ok(IsNull::No)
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
    match (value, ty) {
        (A::Null, _) => return Ok(IsNull::Yes),
        (&A::Bool(value), &Type::BOOL) => wire::bool_to_sql(value, output),
        (&A::Integer(n), &Type::INT8) => wire::int8_to_sql(n, output),
        (&A::Integer(n), &Type::INT4) => wire::int4_to_sql(in_range(n)?, output),
        (&A::Integer(n), &Type::INT2) => wire::int2_to_sql(in_range(n)?, output),
        (&A::Integer(n), &Type::OID) => wire::oid_to_sql(in_range(n)?, output),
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
        (&A::Timestamp(at), &Type::TIMESTAMPTZ) | (&A::DateTime(at), &Type::TIMESTAMP) => {
            wire::timestamp_to_sql(microseconds(at), output);
        }
        (&A::Date(Date::MIN), &Type::DATE) => wire::date_to_sql(i32::MIN, output),
        (A::Date(value), &Type::DATE) => return native(value, ty, output),
        (A::Interval(value), &Type::INTERVAL) => {
            output.put_i64(value.microseconds);
            output.put_i32(value.days);
            output.put_i32(value.months);
        }
        (A::Network(value), &Type::INET | &Type::CIDR) => {
            wire::inet_to_sql(value.addr(), value.prefix_len(), output);
        }
        (A::Record(given), _) if let Kind::Composite(fields) = ty.kind() => {
            record(
                &arguments.elements[given.clone()],
                fields,
                arguments,
                output,
            )?;
        }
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

fn microseconds(at: DateTime) -> i64 {
    infinity(at).unwrap_or_else(|| at.duration_since(EPOCH).as_nanos().div_euclid(1000) as i64)
}

/// Writes a composite value from `given`, which has each field's name and then its value.
fn record(
    given: &[Argument],
    fields: &[Field],
    arguments: &Arguments,
    output: &mut BytesMut,
) -> Result<(), BoxDynError> {
    let (given, _) = given.as_chunks();
    if given.len() != fields.len() {
        return Err(format!("it has {} fields, not {}", given.len(), fields.len()).into());
    }
    output.put_i32(fields.len().try_into()?);
    for field in fields {
        let (name, ty) = (field.name(), field.type_());
        let is_it = |[given, _]: &&[Argument; 2]| matches!(given, Argument::Text(text) if arguments.bytes[text.clone()] == *name.as_bytes());
        let [_, value] =
            (given.iter().find(is_it)).ok_or_else(|| format!("it has no field {name:?}"))?;
        output.put_u32(ty.oid());
        let start = output.len();
        output.put_i32(-1);
        let written = encode(value, ty, arguments, output);
        if let IsNull::No = written.map_err(|cause| format!("in its field {name:?}: {cause}"))? {
            let length = i32::try_from(output.len() - start - 4)?;
            output[start..start + 4].copy_from_slice(&length.to_be_bytes());
        }
    }
    Ok(())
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
