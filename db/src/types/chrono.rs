//! chrono's dates and times, by way of jiff's.

use ::chrono::{Datelike, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Timelike, Utc};
use jiff::SignedDuration;

use super::adapt::{adapts, instant};
use super::*;

type Converted<T> = Result<T, BoxDynError>;
type Instant = ::chrono::DateTime<Utc>;

fn from_date(date: NaiveDate) -> Converted<Date> {
    Ok(match date {
        NaiveDate::MAX => Date::MAX,
        NaiveDate::MIN => Date::MIN,
        _ => Date::new(
            date.year().try_into()?,
            date.month() as i8,
            date.day() as i8,
        )?,
    })
}

fn to_date(date: Date) -> Converted<NaiveDate> {
    let date = NaiveDate::from_ymd_opt(date.year().into(), date.month() as u32, date.day() as u32);
    Ok(date.ok_or("it is out of range")?)
}

fn from_time(time: NaiveTime) -> Converted<Time> {
    // A leap second becomes the last instant before it.
    let nanosecond = time.nanosecond().min(999_999_999) as i32;
    Ok(Time::new(
        time.hour() as i8,
        time.minute() as i8,
        time.second() as i8,
        nanosecond,
    )?)
}

fn to_time(time: Time) -> Converted<NaiveTime> {
    Ok(NaiveTime::MIN + TimeDelta::from_std(time.duration_since(Time::MIN).try_into()?)?)
}

fn from_datetime(at: NaiveDateTime) -> Converted<DateTime> {
    Ok(from_date(at.date())?.to_datetime(from_time(at.time())?))
}

fn to_datetime(at: DateTime) -> Converted<NaiveDateTime> {
    Ok(match at {
        DateTime::MAX => NaiveDateTime::MAX,
        DateTime::MIN => NaiveDateTime::MIN,
        _ => to_date(at.date())?.and_time(to_time(at.time())?),
    })
}

adapts!(NaiveDate as Date: from_date, to_date);
adapts!(NaiveTime as Time: from_time, to_time);
adapts!(NaiveDateTime as DateTime: from_datetime, to_datetime);
adapts!(Instant as instant::Utc:
    |at: Instant| from_datetime(at.naive_utc()).map(instant::Utc),
    |at: instant::Utc| to_datetime(at.0).map(|at| at.and_utc()));
adapts!(TimeDelta as SignedDuration:
    |length: TimeDelta| Converted::Ok(SignedDuration::new(length.num_seconds(), length.subsec_nanos())),
    |length: SignedDuration| Converted::Ok(TimeDelta::microseconds(length.as_micros().try_into()?)));
