//! Kinds of value that settings are written in.

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    str::FromStr,
    time::Duration,
};

use selvage_runtime::runtime::{Driver, PinningReport};
use serde::{Deserialize, Deserializer, de::Error as _};
use tracing_subscriber::filter::{LevelFilter, Targets};

/// Text that must not be printed: `Debug` and `Display` both give `[secret]`.
///
/// ```
/// # mod selvage { pub mod service { pub use selvage_service::*; } }
/// let password = selvage::service::settings::Secret::from("hunter2");
/// assert_eq!(format!("{password} {password:?}"), "[secret] [secret]");
/// assert_eq!(password.expose(), "hunter2");
/// ```
#[derive(Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    /// The text itself.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[secret]")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A level, with optional exceptions by module: `warn` or `info,shop::payments=debug`.
#[derive(Clone, Debug)]
pub struct LogLevel(pub(crate) Targets);

impl Default for LogLevel {
    fn default() -> Self {
        Self(Targets::new().with_default(LevelFilter::INFO))
    }
}

impl FromStr for LogLevel {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        // `Targets` alone would read a misspelt level as a module's name, and silence the log.
        let level = |word: &str| match word.trim().parse::<LevelFilter>() {
            Ok(level) if !word.trim().is_empty() => Ok(level),
            _ => Err(anyhow::anyhow!(
                "expected off, error, warn, info, debug or trace, then any `,module=level` exceptions"
            )),
        };
        text.split(',')
            .try_fold(Self::default(), |Self(targets), part| {
                Ok(Self(match part.split_once('=') {
                    Some((module, word)) => targets.with_target(module.trim(), level(word)?),
                    None => targets.with_default(level(part)?),
                }))
            })
    }
}

/// Reads a duration such as `250ms`, `1.5s` or `1h 30m`.
///
/// ```
/// # mod selvage { pub mod service { pub use selvage_service::*; } }
/// use selvage::service::settings::{self, Loader};
/// use std::time::Duration;
///
/// #[derive(serde::Deserialize)]
/// struct Cache {
///     #[serde(deserialize_with = "settings::duration")]
///     lifetime: Duration,
///     #[serde(deserialize_with = "settings::size")]
///     capacity: usize,
/// }
///
/// let loader = Loader::new("cache").flag("lifetime", Some("1m 30s")).flag("capacity", Some("2KiB"));
/// let cache = loader.load::<Cache>()?.app;
/// assert_eq!((cache.lifetime, cache.capacity), (Duration::from_secs(90), 2048));
/// # anyhow::Ok(())
/// ```
pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    read(
        input,
        "a duration with its unit, such as \"250ms\", \"30s\" or \"5m\"",
        |text| match text {
            "0" => Some(Duration::ZERO),
            // "1,500ms" is a thousand times longer in London than in Paris.
            _ if text.contains(',') => None,
            _ => text
                .to_ascii_lowercase()
                .parse::<jiff::SignedDuration>()
                .ok()?
                .try_into()
                .ok(),
        },
    )
}

/// Reads a [`duration`] into an `Option`. The field also needs `#[serde(default)]`.
pub fn optional_duration<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    duration(input).map(Some)
}

/// Reads a count of bytes such as `4096`, `64KiB` or `10MB`. See [`duration`] for an example.
pub fn size<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    read(
        input,
        "a whole number of B, kB, KiB, MB, MiB, GB or GiB, such as \"64KiB\"",
        |text| {
            let digits = text.bytes().take_while(u8::is_ascii_digit).count();
            let unit = match text[digits..].trim().to_ascii_lowercase().as_str() {
                "" | "b" => 1,
                "kb" => 1_000,
                "mb" => 1_000_000,
                "gb" => 1_000_000_000,
                "kib" => 1 << 10,
                "mib" => 1 << 20,
                "gib" => 1 << 30,
                _ => return None,
            };
            text[..digits].parse::<usize>().ok()?.checked_mul(unit)
        },
    )
}

pub(super) fn some_size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    above_zero(size(input)?).map(Some)
}

pub(super) fn some_count<'de, D, T>(input: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default + PartialEq,
{
    above_zero(T::deserialize(input)?).map(Some)
}

pub(super) fn period<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    above_zero(duration(input)?)
}

pub(super) fn some_period<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    period(input).map(Some)
}

pub(super) fn ratio<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    let ratio = f64::deserialize(input)?;
    if (0.0..=1.0).contains(&ratio) {
        Ok(ratio)
    } else {
        Err(D::Error::custom("expected a number from 0 to 1"))
    }
}

pub(super) fn some_url<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    read(
        input,
        "a URL that starts with http:// or https://",
        |text| {
            (text.starts_with("http://") || text.starts_with("https://"))
                .then(|| Some(text.to_owned()))
        },
    )
}

pub(super) fn address<'de, D: Deserializer<'de>>(input: D) -> Result<SocketAddr, D::Error> {
    read(
        input,
        "an address and port, such as \"127.0.0.1:8080\" or \"[::]:8080\"",
        resolve,
    )
}

pub(super) fn address_or_off<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<SocketAddr>, D::Error> {
    read(
        input,
        "an address and port, such as \"127.0.0.1:9090\", or \"off\"",
        |text| {
            if text.eq_ignore_ascii_case("off") {
                Some(None)
            } else {
                resolve(text).map(Some)
            }
        },
    )
}

pub(super) fn log_level<'de, D: Deserializer<'de>>(input: D) -> Result<LogLevel, D::Error> {
    String::deserialize(input)?
        .parse()
        .map_err(D::Error::custom)
}

pub(super) fn some_driver<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Driver>, D::Error> {
    read(input, "auto, io_uring or epoll", |text| {
        text.to_ascii_lowercase().parse().ok().map(Some)
    })
}

pub(super) fn some_pinning_report<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<PinningReport>, D::Error> {
    read(input, "short or full", |text| {
        match &*text.to_ascii_lowercase() {
            "short" => Some(Some(PinningReport::Short)),
            "full" => Some(Some(PinningReport::Full)),
            _ => None,
        }
    })
}

fn resolve(text: &str) -> Option<SocketAddr> {
    text.to_socket_addrs().ok()?.next()
}

fn read<'de, D: Deserializer<'de>, T>(
    input: D,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T, D::Error> {
    parse(String::deserialize(input)?.trim())
        .ok_or_else(|| D::Error::custom(format_args!("expected {expected}")))
}

fn above_zero<T: Default + PartialEq, E: serde::de::Error>(value: T) -> Result<T, E> {
    if value == T::default() {
        Err(E::custom("must be more than zero"))
    } else {
        Ok(value)
    }
}
