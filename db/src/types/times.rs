//! Dates, times and lengths of time. Every instant passes through a `DateTime` in UTC, which unlike
//! a `Timestamp` reaches the end of the year 9999.

use std::time::Duration;

use jiff::SignedDuration;
use jiff::civil::date;
use jiff::tz::TimeZone;
use postgres_protocol::types as wire;
use postgres_types::Type as Pg;
use sqlx_core::from_row::FromRow;

use super::decode::{Decoded, decode, native_or_parsed, reads, text};
use super::encode::{Encoded, encode};
use super::*;
use crate::driver::Class::{Integer, Real, Text};
use crate::driver::SqlType::{Postgres, Sqlite};
use crate::driver::arguments::Argument;
use crate::{Arguments, Row};

/// Where PostgreSQL counts from.
pub(crate) const EPOCH: DateTime = date(2000, 1, 1).at(0, 0, 0, 0);
const UNIX_EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);
const DAY: i64 = 86_400_000_000;

/// Reads any column that holds a date, in UTC. An infinity is the greatest or least `DateTime`.
pub(super) fn civil(value: ValueRef) -> Decoded<DateTime> {
    let after = |epoch: DateTime, microseconds: Option<i64>| {
        let at = microseconds.and_then(|n| epoch.checked_add(SignedDuration::from_micros(n)).ok());
        at.ok_or_else(|| "it is not between the years -9999 and 9999".into())
    };
    match value.parts()? {
        (Postgres(Pg::DATE), raw) => match wire::date_from_sql(raw)? {
            i32::MAX => Ok(DateTime::MAX),
            i32::MIN => Ok(DateTime::MIN),
            days => after(EPOCH, i64::from(days).checked_mul(DAY)),
        },
        (Postgres(_), raw) => match wire::timestamp_from_sql(raw)? {
            i64::MAX => Ok(DateTime::MAX),
            i64::MIN => Ok(DateTime::MIN),
            microseconds => after(EPOCH, Some(microseconds)),
        },
        (Sqlite(Integer | Real), _) => {
            // A column may have made a Julian day an integer, so only the size tells the two apart.
            let seconds = match <f64 as Decode<Db>>::decode(value)? {
                julian @ 1_721_059.5..5_373_484.5 => (julian - 2_440_587.5) * 86_400.0,
                unix => unix,
            };
            // SQLite keeps milliseconds.
            after(
                UNIX_EPOCH,
                ((seconds * 1e3).round() as i64).checked_mul(1000),
            )
        }
        (Sqlite(_), _) => {
            let text = text(value)?;
            match text.parse::<Timestamp>() {
                Ok(instant) => Ok(TimeZone::UTC.to_datetime(instant)),
                Err(_) => Ok(text.trim_end_matches('Z').parse()?),
            }
        }
    }
}

/// A local time is read as it is written, whatever offset follows it.
pub(super) fn local(value: ValueRef) -> Decoded<DateTime> {
    let written = matches!(value.ty.0, Sqlite(Text)).then(|| text(value).ok()?.parse().ok());
    written.flatten().map_or_else(|| civil(value), Ok)
}

reads!(Timestamp: TIMESTAMPTZ, Postgres(Pg::TIMESTAMPTZ) | Sqlite(Text | Integer | Real));
decode!(Timestamp => |value| {
    let at = civil(value)?;
    // A `Timestamp` stops a day or two short of either end, where only sentinels are found.
    Ok(match TimeZone::UTC.to_timestamp(at) {
        Ok(instant) if instant.as_microsecond() < Timestamp::MAX.as_microsecond() => instant,
        _ if at > EPOCH => Timestamp::MAX,
        _ => Timestamp::MIN,
    })
});
encode!([] Timestamp => |value, arguments| Argument::Timestamp(TimeZone::UTC.to_datetime(*value)));

reads!(DateTime: TIMESTAMP, Postgres(Pg::TIMESTAMP) | Sqlite(Text | Integer | Real));
reads!(Date: DATE, Postgres(Pg::DATE) | Sqlite(Text | Integer | Real));
reads!(Time: TIME, Postgres(Pg::TIME) | Sqlite(Text));
decode!(DateTime => |value| local(value));
decode!(Date => |value| Ok(local(value)?.date()));
decode!(Time => |value| native_or_parsed(value));
encode!([] DateTime => |value, arguments| Argument::DateTime(*value));
encode!([] Date => |value, arguments| Argument::Date(*value));
encode!([] Time => |value, arguments| Argument::Time(*value));

reads!(Interval, SignedDuration, Duration: INTERVAL, Postgres(Pg::INTERVAL) | Sqlite(Text));
decode!(Interval => |value| match value.parts()? {
    (Postgres(_), raw) if raw.len() == 16 => Ok(Interval {
        microseconds: wire::int8_from_sql(&raw[..8])?,
        days: wire::int4_from_sql(&raw[8..12])?,
        months: wire::int4_from_sql(&raw[12..])?,
    }),
    _ => Ok(Interval::parse(text(value)?).ok_or("it is not written as in P1M2DT3.000000S")?),
});
decode!(SignedDuration => |value| match <Interval as Decode<Db>>::decode(value)? {
    Interval { months: 0, days, microseconds } => {
        Ok(SignedDuration::from_hours(24 * i64::from(days)) + SignedDuration::from_micros(microseconds))
    }
    _ => Err("months have no fixed length; read it as an Interval".into()),
});
decode!(Duration => |value| Ok(<SignedDuration as Decode<Db>>::decode(value)?.try_into()?));
encode!([] Interval => |value, arguments| Argument::Interval(*value));
encode!([] SignedDuration, [] Duration => |value, arguments| Argument::Interval(Interval {
    microseconds: value.as_micros().try_into().map_err(|_| "it is too long for an interval")?,
    ..Interval::default()
}));
