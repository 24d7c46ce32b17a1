//! Conversions that must not lose a number: PostgreSQL's `numeric`, SQLite's text, and `f32`.

use std::fmt::Write;

use super::{BoxDynError, Decimal};

const NEGATIVE: u16 = 0x4000;

/// The decimal text of a `numeric` in binary form: a count of digits, the power of 10,000 of the
/// first, a sign and a count of decimals, then the digits in base 10,000.
pub(super) fn text(raw: &[u8]) -> Result<String, BoxDynError> {
    let (pairs, _) = raw.as_chunks();
    let [_, weight, sign, decimals, digits @ ..] = pairs else {
        return Err("it is not a numeric".into());
    };
    let mut text = String::from(match u16::from_be_bytes(*sign) {
        0 => "",
        NEGATIVE => "-",
        0xD000 => return Ok("Infinity".into()),
        0xF000 => return Ok("-Infinity".into()),
        _ => return Ok("NaN".into()),
    });
    let weight = i32::from(i16::from_be_bytes(*weight));
    let digit = |power: i32| {
        let place = usize::try_from(weight - power).ok();
        let pair = place.and_then(|place| digits.get(place));
        pair.map_or(0, |pair| u16::from_be_bytes(*pair))
    };
    write!(text, "{}", digit(weight.max(0)))?;
    for power in (0..weight).rev() {
        write!(text, "{:04}", digit(power))?;
    }
    let decimals = u16::from_be_bytes(*decimals);
    if decimals > 0 {
        text.push('.');
        let end = text.len() + usize::from(decimals);
        for place in 1..=decimals.div_ceil(4) {
            write!(text, "{:04}", digit(-i32::from(place)))?;
        }
        text.truncate(end);
    }
    Ok(text)
}

/// Parses `text` if every digit fits. Only zeros at the end of a fraction may be dropped.
pub(super) fn exact(text: &str) -> Result<Decimal, BoxDynError> {
    let parse = |text: &str| match text.split_once(['e', 'E']) {
        // This parser would round the digits before the exponent.
        Some((digits, _)) => Decimal::from_str_exact(digits).and(Decimal::from_scientific(text)),
        None => Decimal::from_str_exact(text),
    };
    let shortened = || match text.contains('.') && !text.contains(['e', 'E']) {
        true => text.trim_end_matches('0').trim_end_matches('.'),
        false => text,
    };
    parse(text).or_else(|_| parse(shortened())).map_err(|_| {
        "it is not a number that a Decimal, with its 28 digits, holds exactly; \
         round it in the SQL, or read it as text or f64"
            .into()
    })
}

pub(crate) fn in_range<T: TryFrom<i64>>(wide: i64) -> Result<T, BoxDynError> {
    T::try_from(wide).map_err(|_| format!("{wide} is out of range").into())
}

/// Rounds to single precision, but does not turn a finite number into an infinity.
pub(crate) fn narrow(wide: f64) -> Result<f32, BoxDynError> {
    match wide as f32 {
        narrow if narrow.is_finite() == wide.is_finite() => Ok(narrow),
        _ => Err(format!("{wide:e} is out of range").into()),
    }
}
