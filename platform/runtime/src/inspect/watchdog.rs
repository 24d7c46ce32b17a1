//! The pinning watchdog: an OS thread that reports any thread that keeps an OS thread too long.
//!
//! Only time that a thread spends computing or blocked counts. Time that the kernel gives to other
//! processes does not, so a busy machine causes no reports. It sleeps while no thread is stalled.
//! It is not the monitor's thread, because observers and the log may wait for a stalled thread.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;

use super::syscall::blocking_call;
use super::trace;
use crate::lowlevel::{Handle, Stall, ThreadId, lock};

const KEPT: usize = 64;
/// At most one report is logged in this long. Observers and counters get them all.
const LOG_EVERY: Duration = Duration::from_secs(1);

/// How much a pinning report holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PinningReport {
    /// The thread, its scopes, where it was spawned, and the system call that it is in.
    #[default]
    Short,
    /// Its stack too, taken by `SIGURG`. That can make a foreign timed call return `EINTR`.
    Full,
}

/// A thread that blocked or computed past the threshold, and so kept an OS thread.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pinning {
    /// The thread's id.
    pub thread: ThreadId,
    /// The thread's name.
    pub name: String,
    /// The scopes that it was forked in, outermost first and joined by `/`.
    pub scope_path: String,
    /// The call that started it.
    pub spawned_at: String,
    /// Its carrier.
    pub carrier: usize,
    /// Whether the carrier had moved to a spare OS thread, so that no other thread was kept waiting.
    pub handed_off: bool,
    /// For how long, so far.
    pub duration: Duration,
    /// When it was noticed.
    pub at: SystemTime,
    /// The system call that it was blocked in, unless it was computing.
    pub syscall: Option<String>,
    /// Its stack, in a [full](PinningReport::Full) report.
    pub stack: Vec<String>,
}

impl fmt::Display for Pinning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            thread,
            carrier,
            spawned_at,
            ..
        } = self;
        write!(f, "thread {name:?} #{thread} ")?;
        match self.handed_off {
            true => write!(f, "kept a spare OS thread")?,
            false => write!(f, "pinned carrier {carrier}")?,
        }
        write!(f, " for {} ms", self.duration.as_millis())?;
        match &self.syscall {
            Some(call) => write!(f, ", blocked in {call}")?,
            None => write!(f, ", computing")?,
        }
        write!(f, "; spawned at {spawned_at}")?;
        if !self.scope_path.is_empty() {
            write!(f, " in scope {:?}", self.scope_path)?;
        }
        self.stack
            .iter()
            .try_for_each(|frame| write!(f, "\n    at {frame}"))
    }
}

pub(crate) struct Watchdog {
    threshold: Duration,
    report: PinningReport,
    thread: OnceLock<std::thread::Thread>,
    total: AtomicU64,
    /// Each report, and the run that it is about.
    recent: Mutex<VecDeque<(Pinning, RunId)>>,
    /// The reported runs that still hold a carrier.
    pinned: Mutex<Vec<(usize, Instant)>>,
}

/// One thread's unbroken run.
type RunId = (ThreadId, Instant);

#[derive(Default)]
struct Run {
    /// When it was last sampled, and its processor time then.
    sample: Option<(Instant, Duration)>,
    held: Duration,
    reported: bool,
}

impl Watchdog {
    pub(crate) const THRESHOLD: Duration = Duration::from_millis(20);

    pub(crate) fn new(threshold: Duration, report: PinningReport) -> Self {
        Self {
            threshold,
            report,
            thread: OnceLock::new(),
            total: 0.into(),
            recent: Mutex::default(),
            pinned: Mutex::default(),
        }
    }

    pub(crate) fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    pub(crate) fn recent(&self) -> Vec<Pinning> {
        lock(&self.recent)
            .iter()
            .map(|(pinning, _)| pinning.clone())
            .collect()
    }

    /// Whether a stalled thread may be interrupted for its stack.
    pub(crate) fn takes_stacks(&self) -> bool {
        self.report == PinningReport::Full
    }

    pub(crate) fn pinned_for(&self, carrier: usize) -> Option<Duration> {
        let pinned = lock(&self.pinned);
        let run = pinned.iter().find(|(index, _)| *index == carrier);
        run.map(|(_, since)| since.elapsed())
    }

    /// Makes the watchdog look up: a thread has stalled, or the runtime has stopped.
    pub(crate) fn wake(&self) {
        // Pairs with the fence in `run`.
        std::sync::atomic::fence(SeqCst);
        self.thread.get().inspect(|thread| thread.unpark());
    }

    /// Watches until the runtime stops, and passes each report to `on_pinning`.
    pub(crate) fn run(&self, runtime: &Handle, on_pinning: impl Fn(&Pinning)) {
        let _ = self.thread.set(std::thread::current());
        std::sync::atomic::fence(SeqCst);
        let tick = (self.threshold / 4).clamp(Duration::from_millis(1), Duration::from_secs(1));
        let (mut runs, mut logged) = (HashMap::<RunId, Run>::new(), None);
        while !runtime.is_stopped() {
            let (mut before, mut pinned) = (std::mem::take(&mut runs), Vec::new());
            let mut reports = Vec::new();
            for stall in runtime.stalls() {
                let id = (stall.thread.id(), stall.since);
                let run = runs
                    .entry(id)
                    .or_insert_with(|| before.remove(&id).unwrap_or_default());
                if !run.reported
                    && let Some(pinning) = self.examine(runtime, &stall, run)
                {
                    run.reported = true;
                    reports.push((pinning, id));
                }
                if run.reported && !stall.handed_off {
                    pinned.extend(stall.thread.carrier().map(|index| (index, stall.since)));
                }
            }
            *lock(&self.pinned) = pinned;
            self.publish(&reports, &runs);
            for (pinning, _) in &reports {
                log(pinning, &mut logged);
                on_pinning(pinning);
            }
            match runs.is_empty() {
                true => std::thread::park(),
                false => std::thread::park_timeout(tick),
            }
        }
    }

    /// Samples a run, and reports it once it is past the threshold.
    fn examine(&self, runtime: &Handle, stall: &Stall, run: &mut Run) -> Option<Pinning> {
        let duration = stall.since.elapsed();
        // Reading `/proc` is slow, so most short runs are never sampled.
        if duration < self.threshold / 2 {
            return None;
        }
        let syscall = blocking_call(stall.os_thread);
        let (now, used) = (Instant::now(), stall.os_thread.processor_time());
        run.held += match run.sample.replace((now, used)) {
            Some((_, before)) if syscall.is_none() => used.saturating_sub(before),
            Some((then, _)) => now - then,
            None => duration.min(self.threshold * 3 / 4),
        };
        if run.held < self.threshold {
            return None;
        }
        let addresses = self.takes_stacks().then(|| stall.os_thread.backtrace());
        Some(Pinning {
            scope_path: runtime.scopes_of(stall)?.join("/"),
            thread: stall.thread.id(),
            name: super::label(&stall.thread).to_owned(),
            spawned_at: stall.thread.spawned_at().to_string(),
            carrier: stall.thread.carrier()?,
            handed_off: stall.handed_off,
            duration: stall.since.elapsed(),
            at: SystemTime::now(),
            syscall: syscall.map(str::to_owned),
            stack: trace::name(&addresses.unwrap_or_default()),
        })
    }

    /// Adds the new reports, and brings those of unfinished runs up to date.
    fn publish(&self, reports: &[(Pinning, RunId)], runs: &HashMap<RunId, Run>) {
        let mut recent = lock(&self.recent);
        for (pinning, id) in recent.iter_mut().filter(|(_, id)| runs.contains_key(id)) {
            pinning.duration = id.1.elapsed();
        }
        for report in reports {
            if recent.len() >= KEPT {
                let ended = recent.iter().position(|(_, id)| !runs.contains_key(id));
                recent.remove(ended.unwrap_or(0));
            }
            recent.push_back(report.clone());
        }
        self.total.fetch_add(reports.len() as u64, Relaxed);
    }
}

impl Default for Watchdog {
    fn default() -> Self {
        Self::new(Self::THRESHOLD, PinningReport::default())
    }
}

/// A thread whose carrier has moved on harms no other, so only a pinned carrier is a warning.
fn log(pinning: &Pinning, logged: &mut Option<Instant>) {
    if pinning.handed_off {
        tracing::debug!("{pinning}");
    } else if logged.is_none_or(|last| last.elapsed() >= LOG_EVERY) {
        *logged = Some(Instant::now());
        tracing::warn!("{pinning}");
    }
}
