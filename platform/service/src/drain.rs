//! The steps from a stop to exit. They run on an OS thread of their own, so stuck carriers cannot delay them.
//!
//! | Step | Then waits for |
//! |---|---|
//! | `/readyz` fails | `drain.delay` |
//! | Accepting stops and idle connections close | requests to finish, `drain.timeout` at most |
//! | Requests and workers are cancelled | them to end: `drain.grace`, and any shield, such as a commit's |
//! | The threads that remain are logged, and the process exits with status 1 | |

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError, Sender},
    time::{Duration, Instant},
};

use selvage_runtime::{
    cancel::{Reason, Token},
    lowlevel::lock,
    runtime::Dump,
};
use tracing::{error, info, warn};

use crate::{
    settings,
    state::{Phase, State},
    telemetry::Telemetry,
};

const TARGET: &str = "selvage::service";
/// One shield may follow another, as closing a pool follows a commit. A loop of them must not hold off the exit.
const MAX_SHIELDS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Event {
    Stop,
    Terminate,
    Interrupt,
    /// The application's `main` has returned, and all its threads have ended.
    Finished,
}

/// Stops a service from inside the process, as SIGTERM does from outside.
///
/// The [crate's page](crate) has an example.
#[derive(Clone, Debug)]
pub struct Stopper(pub(crate) Sender<Event>);

impl Stopper {
    /// Starts the drain and returns at once. Further calls do nothing.
    pub fn stop(&self) {
        let _ = self.0.send(Event::Stop);
    }
}

pub(crate) struct Drain<'a> {
    pub(crate) state: &'a State,
    pub(crate) settings: &'a settings::Drain,
    pub(crate) inbox: Receiver<Event>,
    /// Covers the whole of the application's `main`; cancelled only if it has not begun to serve.
    pub(crate) start_up: &'a Token,
    /// Covers workers and checks.
    pub(crate) background: &'a Token,
    pub(crate) telemetry: &'a Telemetry,
}

impl Drain<'_> {
    /// Returns once the application has finished; exits the process if it does not.
    pub(crate) fn supervise(self) {
        let Some(dump) = self.steps() else { return };
        error!(target: TARGET, threads = %dump, "exiting without the threads that ignored cancellation");
        self.telemetry.flush();
        std::process::exit(1);
    }

    /// The threads that would not end, or `None` as soon as the application has finished.
    fn steps(&self) -> Option<Dump> {
        let signal = match self.inbox.recv().ok()? {
            Event::Finished => return None,
            Event::Stop => None,
            Event::Terminate => Some("SIGTERM"),
            Event::Interrupt => Some("SIGINT"),
        };
        let server = &self.state.server;
        let was = std::mem::replace(&mut *lock(&self.state.phase), Phase::Draining);
        info!(target: TARGET, signal, in_flight = server.stats().in_flight, "draining");
        if was == Phase::Starting {
            self.start_up.cancel(Reason::Shutdown);
        } else if self.wait(self.settings.delay)? == Wait::Elapsed {
            server.shutdown(self.settings.timeout);
            self.wait(self.settings.timeout)?;
            warn!(target: TARGET, "cancelling what is left");
        }
        server.shutdown(Duration::ZERO);
        self.background.cancel(Reason::Shutdown);
        self.grace()
    }

    /// Waits out shields, and gives up once a whole grace has passed without one. It looks halfway too,
    /// so that a thread which leaves its shield late in the grace still has time to end.
    fn grace(&self) -> Option<Dump> {
        let half = self.settings.grace / 2;
        let (mut next, mut shields, mut unshielded) = (half, 0, 0);
        loop {
            let wait = self.wait(next)?;
            let dump = self.state.runtime.dump();
            match dump.shielded_for() {
                _ if wait == Wait::Interrupted => return Some(dump),
                Some(left) if shields < MAX_SHIELDS => {
                    let at_most_ms = left.as_millis() as u64;
                    info!(target: TARGET, at_most_ms, "waiting for shielded work, such as a commit");
                    (next, shields, unshielded) = (left.saturating_add(half), shields + 1, 0);
                }
                _ if unshielded == 0 => (next, unshielded) = (half, 1),
                // Taking the dump took time too.
                _ => return self.wait(Duration::ZERO).map(|_| dump),
            }
        }
    }

    /// Ctrl-C cuts a wait short. A repeated SIGTERM does not: `timeout` and process groups send two.
    fn wait(&self, limit: Duration) -> Option<Wait> {
        let start = Instant::now();
        loop {
            let left = limit.saturating_sub(start.elapsed());
            match self.inbox.recv_timeout(left) {
                Ok(Event::Finished) | Err(RecvTimeoutError::Disconnected) => return None,
                Ok(Event::Stop | Event::Terminate) => {}
                Ok(Event::Interrupt) => return Some(Wait::Interrupted),
                Err(RecvTimeoutError::Timeout) => return Some(Wait::Elapsed),
            }
        }
    }
}

#[derive(PartialEq)]
enum Wait {
    Elapsed,
    Interrupted,
}
