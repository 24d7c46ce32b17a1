//! The time crate's dates and times, by way of jiff's.

use ::time::{OffsetDateTime, PrimitiveDateTime, UtcOffset};
use jiff::SignedDuration;

use super::adapt::{adapts, instant};
use super::*;

type Converted<T> = Result<T, BoxDynError>;

fn from_date(date: ::time::Date) -> Converted<Date> {
    Ok(Date::new(
        date.year().try_into()?,
        date.month() as i8,
        date.day() as i8,
    )?)
}

fn to_date(date: Date) -> Converted<::time::Date> {
    Ok(::time::Date::from_ordinal_date(
        date.year().into(),
        date.day_of_year() as u16,
    )?)
}

fn from_time(time: ::time::Time) -> Converted<Time> {
    let (hour, minute, second, nanosecond) = time.as_hms_nano();
    Ok(Time::new(
        hour as i8,
        minute as i8,
        second as i8,
        nanosecond as i32,
    )?)
}

fn to_time(time: Time) -> Converted<::time::Time> {
    Ok(::time::Time::MIDNIGHT + std::time::Duration::try_from(time.duration_since(Time::MIN))?)
}

fn from_datetime(at: PrimitiveDateTime) -> Converted<DateTime> {
    Ok(from_date(at.date())?.to_datetime(from_time(at.time())?))
}

fn to_datetime(at: DateTime) -> Converted<PrimitiveDateTime> {
    Ok(to_date(at.date())?.with_time(to_time(at.time())?))
}

fn from_instant(at: OffsetDateTime) -> Converted<instant::Utc> {
    let at = (at.checked_to_offset(UtcOffset::UTC)).ok_or("it is out of range")?;
    from_datetime(at.date().with_time(at.time())).map(instant::Utc)
}

adapts!(::time::Date as Date: from_date, to_date);
adapts!(::time::Time as Time: from_time, to_time);
adapts!(PrimitiveDateTime as DateTime: from_datetime, to_datetime);
adapts!(OffsetDateTime as instant::Utc:
    from_instant,
    |at: instant::Utc| to_datetime(at.0).map(PrimitiveDateTime::assume_utc));
adapts!(::time::Duration as SignedDuration:
    |length: ::time::Duration| Converted::Ok(SignedDuration::new(length.whole_seconds(), length.subsec_nanoseconds())),
    |length: SignedDuration| Converted::Ok(::time::Duration::new(length.as_secs(), length.subsec_nanos())));
