//! Rust values to arguments.

use std::net::IpAddr;

use serde::Serialize;

use super::*;
use crate::Arguments;
use crate::driver::arguments::Argument;

pub(super) type Encoded = Result<IsNull, BoxDynError>;

macro_rules! encode {
    ($([$($generics:tt)*] $ty:ty),+ => |$value:ident, $arguments:ident| $argument:expr) => {$(
        impl<'q, $($generics)*> Encode<'q, Db> for $ty {
            fn encode_by_ref(&self, $arguments: &mut Arguments) -> Encoded {
                let $value = self;
                let argument = $argument;
                $arguments.values.push(argument);
                Ok(IsNull::No)
            }
        }
    )+};
}
pub(super) use encode;

encode!([] bool => |value, arguments| Argument::Bool(*value));
encode!([] i16, [] i32, [] u16, [] u32 => |value, arguments| Argument::Integer((*value).into()));
encode!([] i64 => |value, arguments| Argument::Integer(*value));
encode!([] u64, [] usize => |value, arguments| Argument::Integer(
    i64::try_from(*value).map_err(|_| format!("{value} is too large for a 64-bit signed integer"))?
));
encode!([] f32 => |value, arguments| Argument::Float((*value).into()));
encode!([] f64 => |value, arguments| Argument::Float(*value));
encode!([] &str, [] String => |value, arguments| Argument::Text(arguments.store(value.as_bytes())));
encode!([] &[u8], [] Vec<u8>, [const N: usize] [u8; N] => |value, arguments| {
    Argument::Bytes(arguments.store(value))
});
encode!([] Uuid => |value, arguments| Argument::Uuid(*value));
encode!([] IpAddr => |value, arguments| Argument::Network((*value).into()));
encode!([] IpNet => |value, arguments| Argument::Network(*value));
encode!([] Decimal => |value, arguments| Argument::Decimal(*value));
encode!([T: Serialize] Json<T> => |value, arguments| {
    let start = arguments.bytes.len();
    serde_json::to_writer(&mut arguments.bytes, &value.0)?;
    Argument::Json(start..arguments.bytes.len())
});
encode!(
    [T: Element + Encode<'q, Db>] &[T],
    [T: Element + Encode<'q, Db>] Vec<T>,
    [T: Element + Encode<'q, Db>, const N: usize] [T; N] => |value, arguments| array(value, arguments)?
);

impl<'q, T: Encode<'q, Db>> Encode<'q, Db> for Option<T> {
    fn encode_by_ref(&self, arguments: &mut Arguments) -> Encoded {
        self.as_ref()
            .map_or(Ok(IsNull::Yes), |value| value.encode_by_ref(arguments))
    }
}

fn array<'q, T: Encode<'q, Db>>(
    members: &[T],
    arguments: &mut Arguments,
) -> Result<Argument, BoxDynError> {
    let first = arguments.len();
    let pushed = members
        .iter()
        .try_for_each(|member| arguments.try_push(member));
    let members = arguments.gather(first);
    pushed.map(|()| Argument::Array(members))
}
