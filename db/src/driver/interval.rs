//! PostgreSQL's `interval`.

use std::fmt;

/// A length of time as PostgreSQL keeps it. Months and days stay apart, since their lengths vary.
///
/// It displays in ISO 8601, which is also how SQLite stores it. For a fixed length, bind and read a
/// [`Duration`](std::time::Duration) instead.
///
/// ```
/// # mod selvage { pub use selvage_db as db; }
/// use selvage::db::{Pool, types::Interval};
///
/// let notice = Interval { months: 1, days: 2, microseconds: 1_500_000 };
/// assert_eq!(notice.to_string(), "P1M2DT1.500000S");
/// assert_eq!(Pool::connect("sqlite::memory:")?.fetch_one::<Interval>("SELECT $1", (notice,))?, notice);
/// # anyhow::Ok(())
/// ```
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Interval {
    /// Whole months. A year is twelve.
    pub months: i32,
    /// Whole days.
    pub days: i32,
    /// The rest.
    pub microseconds: i64,
}

impl Interval {
    /// Reads what `Display` writes.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (months, rest) = text.strip_prefix('P')?.split_once('M')?;
        let (days, rest) = rest.split_once("DT")?;
        let (seconds, fraction) = rest.strip_suffix('S')?.split_once('.')?;
        let microseconds = (fraction.len() == 6).then(|| format!("{seconds}{fraction}"))?;
        Some(Self {
            months: months.parse().ok()?,
            days: days.parse().ok()?,
            microseconds: microseconds.parse().ok()?,
        })
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (months, days) = (self.months, self.days);
        let sign = if self.microseconds < 0 { "-" } else { "" };
        let all = self.microseconds.unsigned_abs();
        let (seconds, fraction) = (all / 1_000_000, all % 1_000_000);
        write!(f, "P{months}M{days}DT{sign}{seconds}.{fraction:06}S")
    }
}
