//! Most of these tests start the service in `fixture` as a real process, and talk to it over loopback.

mod admin;
mod drain;
mod fixture;
mod logs;
#[cfg(feature = "otlp")]
mod otlp;
mod process;
mod settings;
mod start;
mod workers;
