//! PostgreSQL over Selvage's sockets, from the socket up: `wire` frames messages, `startup`
//! logs in, `link` keeps the conversation in step and stops cancelled statements, `hosts`
//! chooses a server, and `client` runs requests.

mod certificate;
mod client;
mod config;
mod copy;
mod cursor;
mod effects;
mod encode;
mod hosts;
mod link;
mod listener;
mod password;
mod pin;
mod prepare;
mod reachability;
mod reply;
mod startup;
mod state;
mod succession;
mod tls;
mod types;
mod wire;

pub(crate) use config::Config;
pub use listener::{Listener, Notification};
