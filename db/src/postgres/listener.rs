//! LISTEN and NOTIFY.

use std::any::Any;
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use postgres_protocol::escape::escape_identifier;
use postgres_protocol::message::backend::{Message, NotificationResponseBody};
use selvage_runtime::{Cancelled, cancel, time};

use super::config::Wanted;
use super::link::Link;
use super::{Config, hosts, reply};
use crate::backend::{Target, connect_within};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

/// The least time between attempts to connect, so that a loop around `recv` cannot spin.
const RECONNECT: Duration = Duration::from_millis(250);

/// A subscription from [`Pool::listen`](crate::Pool::listen), on a connection of its own.
pub struct Listener {
    config: Arc<Config>,
    settings: Settings,
    /// The LISTEN statements.
    sql: String,
    link: Option<Link>,
    next_attempt: Instant,
}

/// What a `NOTIFY` or `pg_notify` sent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The channel.
    pub channel: String,
    /// The payload, which may be empty.
    pub payload: String,
    /// The server process of the sender.
    pub process_id: i32,
}

impl Listener {
    pub(crate) fn new(
        target: Arc<dyn Target>,
        settings: Settings,
        channels: &[&str],
    ) -> Result<Self> {
        let config = Arc::<dyn Any + Send + Sync>::downcast(target)
            .map_err(|_| Error::new(ErrorKind::Unsupported, "only PostgreSQL has LISTEN"))?;
        let listen = |channel: &&str| format!("LISTEN {};", escape_identifier(channel));
        let mut listener = Self {
            config,
            settings,
            sql: channels.iter().map(listen).collect(),
            link: None,
            next_attempt: time::now(),
        };
        listener.reconnect()?;
        Ok(listener)
    }

    /// Parks until a notification arrives. A cancellation loses none.
    ///
    /// After [`ErrorKind::Disconnected`] or [`ErrorKind::Connect`], the next call connects and
    /// listens again. What was sent in between is lost: call [`reconnect`](Self::reconnect), then
    /// read the state that you were watching.
    pub fn recv(&mut self) -> Result<Notification> {
        self.reconnect()?;
        let link = self.link.as_mut().expect("just connected");
        let received = wait(link, &self.settings);
        let ended = link.is_ended();
        if ended {
            self.link = None;
        }
        let body = received.map_err(|error| match error.kind() {
            // The caller must learn of the gap, even if it was also cancelled.
            ErrorKind::Cancelled if ended => {
                error.wrap(ErrorKind::Disconnected, "stopped listening")
            }
            _ => error,
        })?;
        let unreadable = |cause: std::io::Error| {
            Error::caused(ErrorKind::Decode, "cannot read a notification", &cause)
        };
        Ok(Notification {
            channel: body.channel().map_err(unreadable)?.into(),
            payload: body.message().map_err(unreadable)?.into(),
            process_id: body.process_id(),
        })
    }

    /// Connects and listens again if the connection was lost. Otherwise it does nothing.
    pub fn reconnect(&mut self) -> Result<()> {
        if self.link.is_some() {
            return Ok(());
        }
        time::sleep_until(self.next_attempt)?;
        self.next_attempt = time::after(RECONNECT);
        self.link = Some(connect_within(self.settings.pool.connect_timeout, || {
            let mut link = hosts::connect(&self.config, &self.settings, true)?;
            link.notifications = Some(VecDeque::new());
            link.query(&self.sql)?;
            Ok(link)
        })?);
        Ok(())
    }
}

fn wait(link: &mut Link, settings: &Settings) -> Result<NotificationResponseBody> {
    loop {
        if let Some(body) = link.notifications.as_mut().and_then(VecDeque::pop_front) {
            return Ok(body);
        }
        link.check()?;
        match cancel::with_timeout(settings.pool.keepalive, || link.wire.receive()) {
            Ok(Message::NotificationResponse(body)) => return Ok(body),
            Ok(Message::ErrorResponse(body)) => return Err(link.end(reply::error(&body))),
            Ok(_) => {}
            Err(error) if Cancelled::find(&error).is_some() => {
                cancel::check()?;
                // Silence is a quiet channel, a dead network, or a server that was demoted.
                let check = || hosts::require(link, Wanted::Primary);
                cancel::with_timeout(settings.pool.check_timeout, check)?;
            }
            Err(error) => return Err(link.lose(&error)),
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.sql).finish()
    }
}
