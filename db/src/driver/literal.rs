//! Arguments as the text that PostgreSQL parses.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::fmt::Display;

use jiff::civil::{Date, Era};

use super::Arguments;
use super::arguments::{Argument, infinity};
use crate::{Error, ErrorKind, Result};

/// Writes every argument as a column of one row, in the text format of `COPY`.
pub(crate) fn write_copy_row(arguments: &Arguments, output: &mut VecDeque<u8>) -> Result<()> {
    let mut all = arguments.values.iter().chain(&arguments.elements);
    if all.any(|value| matches!(value, Argument::Record(_))) {
        let message = "COPY cannot match a struct's fields by name; bind it in a statement";
        return Err(Error::new(ErrorKind::Encode, message));
    }
    for (index, value) in arguments.values.iter().enumerate() {
        output.extend((index > 0).then_some(b'\t'));
        let Some(text) = literal(value, arguments) else {
            output.extend(br"\N");
            continue;
        };
        for byte in text.bytes() {
            match byte {
                b'\\' => output.extend(br"\\"),
                b'\t' => output.extend(br"\t"),
                b'\n' => output.extend(br"\n"),
                b'\r' => output.extend(br"\r"),
                _ => output.push_back(byte),
            }
        }
    }
    output.push_back(b'\n');
    Ok(())
}

/// The text of a value, or `None` for null.
fn literal<'a>(value: &Argument, arguments: &'a Arguments) -> Option<Cow<'a, str>> {
    Some(Cow::Owned(match value {
        Argument::Null | Argument::Record(_) => return None,
        Argument::Text(range) | Argument::Json(range) => {
            return Some(String::from_utf8_lossy(&arguments.bytes[range.clone()]));
        }
        Argument::Bool(value) => value.to_string(),
        Argument::Integer(value) => value.to_string(),
        Argument::Float(value) => format!("{value:?}"),
        Argument::Bytes(range) => {
            let digits = arguments.bytes[range.clone()]
                .iter()
                .flat_map(|b| [b >> 4, b & 15]);
            let digits = digits.filter_map(|digit| char::from_digit(digit.into(), 16));
            r"\x".chars().chain(digits).collect()
        }
        Argument::Uuid(value) => value.to_string(),
        Argument::Timestamp(at) | Argument::DateTime(at) if let Some(end) = infinity(*at) => {
            if end > 0 { "infinity" } else { "-infinity" }.into()
        }
        Argument::Timestamp(at) => dated(at.date(), format_args!(" {:.6}+00", at.time())),
        Argument::DateTime(at) => dated(at.date(), format_args!(" {:.6}", at.time())),
        Argument::Date(Date::MIN) => "-infinity".into(),
        Argument::Date(date) => dated(*date, ""),
        Argument::Time(time) => format!("{time:.6}"),
        Argument::Interval(interval) => interval.to_string(),
        Argument::Network(network) => network.to_string(),
        Argument::Decimal(value) => value.to_string(),
        Argument::Array(range) => {
            let quoted = |member| match literal(member, arguments) {
                Some(text) => format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"")),
                None => "NULL".to_owned(),
            };
            let members: Vec<_> = arguments.elements[range.clone()]
                .iter()
                .map(quoted)
                .collect();
            format!("{{{}}}", members.join(","))
        }
    }))
}

fn dated(date: Date, time: impl Display) -> String {
    let ((year, era), month, day) = (date.era_year(), date.month(), date.day());
    let era = if era == Era::BCE { " BC" } else { "" };
    format!("{year:04}-{month:02}-{day:02}{time}{era}")
}
