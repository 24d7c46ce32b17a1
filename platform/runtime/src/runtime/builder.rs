//! A runtime's settings, and starting its carriers.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{fmt, io};

use crossbeam::deque::Worker;

use super::hooks::{OnEvent, Parts, Placement};
use super::{Driver, Event, Handle, PinningReport, Runtime, cpus};
use crate::core::carrier::{
    Carrier, Monitor, Policy, Remote, Scheduler, Shared, Spares, VirtualTime, Watch,
};
use crate::core::driver::Reactor;
use crate::core::task::{Limit, Mailbox, Registry, TaskPtr};
use crate::core::{self, stack, tls};
use crate::inspect::Watchdog;
use crate::lowlevel::signals;
use crate::offload::{self, Pools};

const MAX_CARRIERS: usize = 4096;

/// Settings for a [`Runtime`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    name: String,
    carriers: Option<usize>,
    driver: Option<Driver>,
    ring_entries: u32,
    stack_size: usize,
    max_threads: Option<usize>,
    offload_threads: usize,
    spare_threads: usize,
    shutdown_timeout: Duration,
    pinning_threshold: Duration,
    pinning_report: PinningReport,
    observers: Vec<OnEvent>,
    policy: Option<Policy>,
    pub(crate) virtual_time: Option<Arc<dyn VirtualTime>>,
}

impl Builder {
    pub(super) fn new() -> Self {
        Self {
            name: "selvage".to_owned(),
            carriers: None,
            driver: None,
            ring_entries: 256,
            stack_size: 1 << 20,
            max_threads: None,
            offload_threads: offload::THREADS,
            spare_threads: 4096,
            shutdown_timeout: Duration::from_secs(30),
            pinning_threshold: Watchdog::THRESHOLD,
            pinning_report: PinningReport::Short,
            observers: Vec::new(),
            policy: None,
            virtual_time: None,
        }
    }

    /// The name in dumps, and the prefix of the carriers' OS thread names.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// How many carriers to run. The default is the number of processors, or the cgroup's quota,
    /// rounded up, if that is less.
    pub fn carriers(mut self, count: usize) -> Self {
        self.carriers = Some(count);
        self
    }

    /// The I/O driver. The default is the `SELVAGE_DRIVER` variable, or else [`Driver::Auto`].
    pub fn driver(mut self, driver: Driver) -> Self {
        self.driver = Some(driver);
        self
    }

    /// How many operations each io_uring takes in one batch, held between 2 and 4,096; 256 by
    /// default. It does not limit how many are in flight.
    pub fn ring_entries(mut self, entries: u32) -> Self {
        self.ring_entries = entries.clamp(2, 4096);
        self
    }

    /// Bytes reserved for each stack, held between 32 KiB and 1 GiB; 1 MiB by default.
    ///
    /// A parked thread holds the pages that it has touched, at least two, plus page tables of 1/512
    /// of this size. Stacks that go unused for a second or two are given back. Each has a guard,
    /// from `MADV_GUARD_INSTALL` or, before Linux 6.13, from `mprotect`.
    pub fn stack_size(mut self, bytes: usize) -> Self {
        self.stack_size = stack::round_size(bytes);
        self
    }

    /// Fails a spawn while this many threads are alive. There is no cap by default.
    pub fn max_threads(mut self, count: usize) -> Self {
        self.max_threads = Some(count);
        self
    }

    /// The most OS threads that [`offload`](crate::offload()) uses; 64 by default.
    pub fn offload_threads(mut self, count: usize) -> Self {
        self.offload_threads = count.max(1);
        self
    }

    /// The most OS threads that are left with threads that block or compute; 4,096 by default.
    ///
    /// While that many are taken, the next such thread pins its carrier. They retire after 5 s idle.
    pub fn spare_threads(mut self, count: usize) -> Self {
        self.spare_threads = count;
        self
    }

    /// How long cancelled threads get to end before the process exits; 30 s by default.
    pub fn shutdown_timeout(mut self, limit: Duration) -> Self {
        self.shutdown_timeout = limit;
        self
    }

    /// How long a thread may keep an OS thread before the watchdog reports it; 20 ms by default.
    pub fn pinning_threshold(mut self, limit: Duration) -> Self {
        self.pinning_threshold = limit;
        self
    }

    /// Whether pinning reports include a stack trace; they do not by default.
    pub fn pinning_report(mut self, report: PinningReport) -> Self {
        self.pinning_report = report;
        self
    }

    /// Adds an observer of [`Event`]s. It runs on the thread concerned or on the watchdog's, so
    /// keep it short.
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::runtime::{Event, Runtime};
    /// use std::sync::atomic::{AtomicU32, Ordering};
    ///
    /// static ENDED: AtomicU32 = AtomicU32::new(0);
    /// let runtime = Runtime::builder().on_event(|event| {
    ///     if let Event::Ended(_) = event {
    ///         ENDED.fetch_add(1, Ordering::Relaxed);
    ///     }
    /// });
    /// runtime.build()?.run(|| Ok(selvage::thread::spawn(|| ()).join()?))?;
    /// assert_eq!(ENDED.load(Ordering::Relaxed), 2);
    /// # anyhow::Ok(())
    /// ```
    pub fn on_event(mut self, observer: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.observers.push(Arc::new(observer));
        self
    }

    /// Chooses the carrier of each new thread, by an index that wraps round. That thread is never
    /// stolen. `None` leaves the choice to the runtime.
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::{Runtime, thread};
    ///
    /// let runtime = Runtime::builder()
    ///     .carriers(2)
    ///     .placement(|thread| (thread.name() == Some("report")).then_some(1))
    ///     .build()?;
    /// let report = thread::Builder::new().name("report").runtime(&runtime.handle());
    /// let carrier = report.spawn(|| thread::current().carrier())?;
    /// assert_eq!(carrier.join()?, Some(1));
    /// # anyhow::Ok(())
    /// ```
    pub fn placement(
        mut self,
        policy: impl Fn(&Placement<'_>) -> Option<usize> + Send + Sync + 'static,
    ) -> Self {
        self.policy = Some(Arc::new(move |runtime, task, here| {
            policy(&Placement {
                runtime,
                task,
                here,
            })
        }));
        self
    }

    /// Starts the carriers.
    pub fn build(self) -> io::Result<Runtime> {
        let invalid = |message| io::Error::new(io::ErrorKind::InvalidInput, message);
        let carriers = self.carriers.unwrap_or_else(cpus::available);
        if !(1..=MAX_CARRIERS).contains(&carriers) {
            return Err(invalid(format!(
                "carriers is {carriers}; it must be from 1 to {MAX_CARRIERS}"
            )));
        }
        if self.name.contains('\0') {
            return Err(invalid(format!(
                "the runtime's name {:?} contains NUL",
                self.name
            )));
        }
        let driver = match (self.driver, std::env::var_os("SELVAGE_DRIVER")) {
            (None, Some(name)) if !name.is_empty() => {
                let parsed = name.to_string_lossy().parse();
                parsed.map_err(|error| invalid(format!("SELVAGE_DRIVER: {error}")))?
            }
            (driver, _) => driver.unwrap_or_default(),
        };
        core::prepare();
        signals::install_handlers();
        if let Err(reason) = tls::blocks() {
            tracing::warn!(
                reason,
                "each virtual thread needs an OS thread here, which is far slower"
            );
        }
        if driver == Driver::Epoll {
            return self.start(carriers, driver);
        }
        self.start(carriers, Driver::IoUring).or_else(|error| {
            let refusals = [
                libc::EPERM,
                libc::ENOSYS,
                libc::EINVAL,
                libc::EACCES,
                libc::ENOMEM,
            ];
            if !refusals.contains(&error.raw_os_error().unwrap_or(0)) {
                Err(error)
            } else if driver == Driver::Auto {
                tracing::info!(%error, "io_uring is unavailable; using epoll");
                self.start(carriers, Driver::Epoll)
            } else {
                let message =
                    format!("io_uring is unavailable: {error}; set the driver to auto or epoll");
                Err(io::Error::new(error.kind(), message))
            }
        })
    }

    fn start(&self, carriers: usize, driver: Driver) -> io::Result<Runtime> {
        let queues: Vec<Worker<TaskPtr>> = (0..carriers).map(|_| Worker::new_lifo()).collect();
        let remote =
            |queue: &Worker<_>| Ok(Arc::new(Remote::new(Mailbox::new()?, queue.stealer())));
        let remotes: Vec<_> = queues.iter().map(remote).collect::<io::Result<_>>()?;
        let bells = remotes
            .iter()
            .map(|remote| remote.mailbox.bell.clone())
            .collect();
        let parts = Arc::new(Parts {
            observers: self.observers.clone(),
            watchdog: Arc::new(Watchdog::new(self.pinning_threshold, self.pinning_report)),
            pools: Arc::new(Pools::new(self.offload_threads)),
        });
        let shared = Arc::new(Scheduler {
            name: self.name.clone(),
            driver,
            stack_size: self.stack_size,
            signal_mask: core::signal_mask(),
            registry: Registry::new(
                parts.clone(),
                !self.observers.is_empty(),
                bells,
                self.limit(),
            ),
            carriers: remotes,
            watch: Watch::new(),
            monitor: Monitor::default(),
            spares: Spares::new(self.spare_threads),
            hooks: parts.clone(),
            policy: self.policy.clone(),
            virtual_time: self.virtual_time.clone(),
            locals: Mutex::new(vec![parts.pools.clone(), parts.watchdog.clone()]),
        });
        // From here on, an early return drops the runtime, which stops the carriers made so far.
        let mut runtime = Runtime {
            handle: Handle(shared.clone()),
            os_threads: Vec::new(),
            shutdown_timeout: self.shutdown_timeout,
        };
        let (started, outcomes) = mpsc::channel();
        for (index, queue) in queues.into_iter().enumerate() {
            let (scheduler, started, entries) =
                (shared.clone(), started.clone(), self.ring_entries);
            let make = move || {
                let bell = &scheduler.carriers[index].mailbox.bell;
                let made = Reactor::new(scheduler.driver, entries, bell)
                    .map(|reactor| Shared::new(Carrier::new(index, scheduler, queue, reactor)));
                let carrier = made.as_ref().ok().cloned();
                let _ = started.send(made);
                carrier
            };
            let name = format!("{}-{index}", self.name);
            runtime.os_threads.push(Spares::start(&shared, name, make)?);
        }
        let carriers = outcomes.iter().take(carriers).collect::<io::Result<_>>()?;
        let (scheduler, monitor) = (shared.clone(), std::thread::Builder::new());
        let monitor = monitor.name("selvage-monitor".to_owned());
        (runtime.os_threads).push(monitor.spawn(move || Monitor::run(&scheduler, carriers))?);
        let os_thread = std::thread::Builder::new().name("selvage-watchdog".to_owned());
        let watch = move || {
            let report = |pinning: &_| parts.emit(Event::Pinned(pinning));
            parts.watchdog.run(&Handle(shared), report);
        };
        runtime.os_threads.push(os_thread.spawn(watch)?);
        Ok(runtime)
    }

    fn limit(&self) -> Option<Limit> {
        // Each carrier's last slab may be partly unused.
        let mappings = stack::mapping_cap().filter(|_| tls::blocks().is_ok()).map(|cap| {
            let cap = cap - cap / 16;
            tracing::warn!(
                cap,
                "stack guards need mprotect here, so vm.max_map_count caps the number of threads"
            );
            (cap, "vm.max_map_count")
        });
        let setting = self.max_threads.map(|most| (most, "max_threads"));
        let (most, setting) = mappings.into_iter().chain(setting).min()?;
        Some(Limit {
            most,
            setting,
            live: 0.into(),
        })
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("Builder");
        builder
            .field("name", &self.name)
            .field("carriers", &self.carriers)
            .finish_non_exhaustive()
    }
}
