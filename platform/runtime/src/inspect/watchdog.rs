//! The pinning watchdog: an OS thread that reports any thread that holds its carrier too long.
//!
//! It samples each carrier's count of switches, so carriers pay nothing for it. Only time that a
//! thread spends computing or blocked counts. Time that the kernel gives to other processes does
//! not, so a busy machine causes no reports. While every carrier sleeps, so does the watchdog.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;

use super::trace;
use crate::lowlevel::{Carrier, Handle, ThreadId, lock};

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

/// A thread that held its carrier past the threshold.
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
    /// The carrier that it held.
    pub carrier: usize,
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
        write!(
            f,
            "thread {name:?} #{thread} pinned carrier {carrier} for {} ms",
            self.duration.as_millis()
        )?;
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
    asleep: AtomicBool,
    total: AtomicU64,
    /// Each report, and whether its carrier is still pinned.
    recent: Mutex<VecDeque<(Pinning, bool)>>,
}

/// One thread's unbroken run on a carrier.
struct Run {
    switches: u64,
    seen: Instant,
    /// When it was last sampled, and the carrier's processor time then.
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
            asleep: false.into(),
            total: 0.into(),
            recent: Mutex::default(),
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

    pub(crate) fn pinned_for(&self, carrier: usize) -> Option<Duration> {
        let recent = lock(&self.recent);
        let ongoing = recent
            .iter()
            .find(|(pinning, ongoing)| *ongoing && pinning.carrier == carrier);
        ongoing.map(|(pinning, _)| pinning.duration)
    }

    /// Called by a carrier that has just stopped counting as a sleeper.
    #[inline]
    pub(crate) fn wake_if_asleep(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            self.wake();
        }
    }

    /// Makes the watchdog look up, for instance to see that the runtime has stopped.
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
        let mut runs: Vec<Run> = runtime.carriers().map(|_| Run::new(0)).collect();
        let mut logged = None;
        while !runtime.is_stopped() {
            let mut active = false;
            for (index, (carrier, run)) in runtime.carriers().zip(&mut runs).enumerate() {
                let switches = carrier.switches();
                let stuck = switches == run.switches && carrier.is_running();
                active |= switches != run.switches;
                if run.reported {
                    self.follow(index, stuck.then(|| run.seen.elapsed()));
                }
                if !stuck {
                    *run = Run::new(switches);
                } else if !run.reported
                    && let Some(pinning) = self.examine(index, carrier, run)
                {
                    run.reported = true;
                    self.publish(&pinning, &mut logged);
                    on_pinning(&pinning);
                }
            }
            // Either a waking carrier sees this flag, or we see that it no longer sleeps.
            self.asleep.store(!active, SeqCst);
            if !active && runtime.sleeping_carriers() == runs.len() {
                std::thread::park();
                runs.iter_mut().for_each(|run| run.seen = Instant::now());
            } else {
                self.asleep.store(false, Relaxed);
                std::thread::park_timeout(tick);
            }
        }
    }

    /// Samples a carrier whose thread has not changed, and reports it once it is past the threshold.
    fn examine(&self, index: usize, carrier: Carrier<'_>, run: &mut Run) -> Option<Pinning> {
        let syscall = blocking_call(carrier.os_thread());
        let (now, used) = (Instant::now(), carrier.processor_time());
        run.held += match run.sample.replace((now, used)) {
            Some((_, before)) if syscall.is_none() => used.saturating_sub(before),
            Some((then, _)) => now - then,
            None => (now - run.seen).min(self.threshold / 4),
        };
        if run.held < self.threshold {
            return None;
        }
        let ((thread, scopes), duration) = (carrier.running()?, run.seen.elapsed());
        let addresses = (self.report == PinningReport::Full).then(|| carrier.backtrace());
        (carrier.switches() == run.switches).then(|| Pinning {
            thread: thread.id(),
            name: super::label(&thread).to_owned(),
            scope_path: scopes.join("/"),
            spawned_at: thread.spawned_at().to_string(),
            carrier: index,
            duration,
            at: SystemTime::now(),
            syscall,
            stack: trace::name(&addresses.unwrap_or_default()),
        })
    }

    fn publish(&self, pinning: &Pinning, logged: &mut Option<Instant>) {
        let mut recent = lock(&self.recent);
        if recent.len() >= KEPT
            && let Some(oldest) = recent.iter().position(|(_, ongoing)| !ongoing)
        {
            recent.remove(oldest);
        }
        recent.push_back((pinning.clone(), true));
        drop(recent);
        self.total.fetch_add(1, Relaxed);
        if logged.is_none_or(|last| last.elapsed() >= LOG_EVERY) {
            *logged = Some(Instant::now());
            tracing::warn!("{pinning}");
        }
    }

    /// Brings a carrier's open report up to date, or closes it.
    fn follow(&self, carrier: usize, duration: Option<Duration>) {
        for (pinning, ongoing) in lock(&self.recent).iter_mut() {
            if *ongoing && pinning.carrier == carrier {
                pinning.duration = duration.unwrap_or(pinning.duration);
                *ongoing = duration.is_some();
            }
        }
    }
}

impl Default for Watchdog {
    fn default() -> Self {
        Self::new(Self::THRESHOLD, PinningReport::default())
    }
}

impl Run {
    fn new(switches: u64) -> Self {
        Self {
            switches,
            seen: Instant::now(),
            sample: None,
            held: Duration::ZERO,
            reported: false,
        }
    }
}

/// The system call that an OS thread is blocked in, if it is blocked.
fn blocking_call(os_thread: i32) -> Option<String> {
    const NAMES: [(libc::c_long, &str); 20] = [
        (libc::SYS_futex, "futex"),
        (libc::SYS_clock_nanosleep, "clock_nanosleep"),
        (libc::SYS_nanosleep, "nanosleep"),
        (libc::SYS_read, "read"),
        (libc::SYS_write, "write"),
        (libc::SYS_readv, "readv"),
        (libc::SYS_writev, "writev"),
        (libc::SYS_pread64, "pread"),
        (libc::SYS_pwrite64, "pwrite"),
        (libc::SYS_recvfrom, "recvfrom"),
        (libc::SYS_sendto, "sendto"),
        (libc::SYS_connect, "connect"),
        (libc::SYS_accept4, "accept"),
        (libc::SYS_ppoll, "ppoll"),
        (libc::SYS_openat, "openat"),
        (libc::SYS_fsync, "fsync"),
        (libc::SYS_fdatasync, "fdatasync"),
        (libc::SYS_flock, "flock"),
        (libc::SYS_wait4, "wait4"),
        (libc::SYS_waitid, "waitid"),
    ];
    let read = |file| std::fs::read_to_string(format!("/proc/self/task/{os_thread}/{file}"));
    let Ok(text) = read("syscall") else {
        // Some sandboxes hide that file, but still give the state, which follows the name.
        let asleep = read("stat")
            .ok()?
            .rsplit_once(") ")?
            .1
            .starts_with(['S', 'D']);
        return asleep.then(|| "a system call".to_owned());
    };
    let number: libc::c_long = text.split_whitespace().next()?.parse().ok()?;
    Some(match NAMES.iter().find(|(known, _)| *known == number) {
        Some((_, name)) => (*name).to_owned(),
        None if number < 0 => "a page fault".to_owned(),
        None => format!("system call {number}"),
    })
}
