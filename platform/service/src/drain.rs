//! The steps from a stop to exit. They run on an OS thread of their own, so stuck carriers cannot delay them.
//!
//! | Step | Then waits for |
//! |---|---|
//! | `/readyz` fails | `drain.delay` |
//! | Accepting stops and idle connections close | requests to finish, `drain.timeout` at most |
//! | Requests and workers are cancelled | them to end, `drain.grace` at most |
//! | The threads that remain are logged, and the process exits with status 1 | |

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError, Sender},
    time::{Duration, Instant},
};

use selvage_runtime::cancel::{Reason, Token};
use tracing::{error, info, warn};

use crate::{
    run::Telemetry,
    settings,
    state::{Phase, State},
};

const TARGET: &str = "selvage::service";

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
        if self.steps().is_none() {
            return;
        }
        let dump = self.state.runtime.dump();
        error!(target: TARGET, threads = %dump, "exiting without the threads that ignored cancellation");
        self.telemetry.flush();
        std::process::exit(1);
    }

    /// `None` as soon as the application has finished.
    fn steps(&self) -> Option<()> {
        let signal = match self.inbox.recv().ok()? {
            Event::Finished => return None,
            Event::Stop => None,
            Event::Terminate => Some("SIGTERM"),
            Event::Interrupt => Some("SIGINT"),
        };
        let server = &self.state.server;
        let was = std::mem::replace(&mut *self.state.phase.lock(), Phase::Draining);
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
        self.wait(self.settings.grace).map(drop)
    }

    /// Ctrl-C cuts a wait short. A repeated SIGTERM does not: `timeout` and process groups send two.
    fn wait(&self, limit: Duration) -> Option<Wait> {
        let start = Instant::now();
        loop {
            match self
                .inbox
                .recv_timeout(limit.saturating_sub(start.elapsed()))
            {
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
