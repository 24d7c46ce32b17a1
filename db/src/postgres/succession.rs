//! Giving up on a primary that has gone silent, once another server has taken over.
//!
//! A host that loses power closes no sockets, so its calls would wait for `network_timeout`. A call
//! that has heard nothing for a second therefore asks two things: whether its server still answers
//! a new connection, and if not, whether a different server among the URL's takes writes.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use selvage_runtime::{Cancelled, cancel, lowlevel, time};

use super::config::Config;
use super::hosts;
use super::link::{Link, Lookout};
use super::startup::Canceller;
use super::wire::Address;
use crate::settings::Settings;

const SILENCE: Duration = Duration::from_secs(1);
/// A statement that is only slow is asked about less and less often, down to this.
const LONGEST_SILENCE: Duration = Duration::from_secs(32);

/// What a pool's connections have found out, so that each need not ask for itself.
#[derive(Default)]
pub(super) struct Findings(Mutex<Vec<Finding>>);

struct Finding {
    server: SocketAddr,
    asked_at: Instant,
    answers: bool,
    /// Sessions that were opened before this are lost.
    replaced_at: Option<Instant>,
}

impl Findings {
    fn with<T>(&self, server: SocketAddr, work: impl FnOnce(&mut Finding) -> T) -> Option<T> {
        let mut all = lowlevel::lock(&self.0);
        all.iter_mut().find(|f| f.server == server).map(work)
    }

    /// Whether it is the caller's turn to ask about `server`.
    fn claim(&self, server: SocketAddr) -> bool {
        let (mut all, now) = (lowlevel::lock(&self.0), time::now());
        let Some(finding) = all.iter_mut().find(|f| f.server == server) else {
            all.push(Finding {
                server,
                asked_at: now,
                answers: false,
                replaced_at: None,
            });
            return true;
        };
        let due = now >= finding.asked_at + SILENCE;
        if due {
            finding.asked_at = now;
        }
        due
    }
}

/// Looks out for the successor of one session's server.
pub(super) struct Succession {
    config: Arc<Config>,
    settings: Settings,
    server: SocketAddr,
    started: String,
    opened_at: Instant,
}

impl Succession {
    /// Watches a session that takes writes, unless its URL can mean only one address.
    pub(super) fn watch(link: &mut Link, config: &Arc<Config>, settings: &Settings, started: &str) {
        let fixed = matches!(&config.hosts[..], [host] if host.name.parse::<IpAddr>().is_ok());
        if let (&Address::Tcp(server), false) = (&link.canceller.address, fixed) {
            link.lookout = Some(Box::new(Self {
                config: config.clone(),
                settings: settings.clone(),
                server,
                started: started.into(),
                opened_at: time::now(),
            }));
        }
    }
}

impl Lookout for Succession {
    fn first_silence(&self) -> Duration {
        SILENCE
    }

    fn after_silence(&self, server: &Canceller, silence: Duration) -> Duration {
        let (config, findings) = (&self.config, &self.config.findings);
        if findings.claim(self.server) {
            let answers =
                !cancel::with_timeout(SILENCE, || server.greet()).is_err_and(|e| is_silence(&e));
            let replaced = !answers
                && hosts::has_successor(config, &self.settings, self.server, &self.started);
            findings.with(self.server, |finding| {
                finding.answers = answers;
                finding.replaced_at = replaced.then(time::now).or(finding.replaced_at);
            });
        }
        match findings.with(self.server, |finding| finding.answers) {
            Some(true) => (silence * 2).min(LONGEST_SILENCE),
            _ => SILENCE / 10,
        }
    }

    fn is_replaced(&self) -> bool {
        let since = |finding: &mut Finding| finding.replaced_at >= Some(self.opened_at);
        self.config.findings.with(self.server, since) == Some(true)
    }
}

/// A refusal is an answer: that host is up, and would have closed a dead session's socket. Hanging
/// up without a word is what a proxy does when nothing is behind it.
fn is_silence(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    let kind = error.kind();
    Cancelled::find(error).is_some()
        || matches!(kind, HostUnreachable | NetworkUnreachable | TimedOut)
        || matches!(kind, UnexpectedEof | ConnectionReset | BrokenPipe)
}
