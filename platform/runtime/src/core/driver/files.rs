//! The process's io_uring for files, on an OS thread of its own.
//!
//! A file operation stays in flight, and ends through the OS thread that submitted it. On a carrier,
//! a thread that blocked would hold up its neighbours' files, and they would interrupt its call.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, LazyLock, mpsc};
use std::{io, ptr};

use io_uring::types::Fd;
use io_uring::{IoUring, cqueue, opcode, squeue};
use rustix::event::{PollFd, PollFlags};

use super::uring::tolerate;
use crate::core::task::{Bell, Task, TaskRef};
use crate::primitive::SpinLock;

/// User data that is not the address of an operation.
const IGNORED: u64 = 0;
const BELL: u64 = 1;
const PENDING: i64 = i64::MIN;
/// How many of the kernel's threads may wait for disks at once.
const WORKERS: u32 = 64;

pub(crate) struct FileRing {
    queued: SpinLock<Vec<squeue::Entry>>,
    bell: Bell,
}

/// It lives on the stack of the thread that waits for it, and its address is the entry's user data.
pub(crate) struct Operation {
    waiter: TaskRef,
    result: AtomicI64,
}

impl Operation {
    pub(crate) fn new(waiter: &Task) -> Self {
        Self {
            waiter: waiter.retain(),
            result: AtomicI64::new(PENDING),
        }
    }

    pub(crate) fn result(&self) -> Option<i32> {
        // Acquire pairs with the release in `serve`.
        self.result.load(Acquire).try_into().ok()
    }

    fn address(&self) -> u64 {
        ptr::from_ref(self).expose_provenance() as u64
    }
}

impl FileRing {
    /// Starts it on first use. It is `None` if the system refuses, as before Linux 6.1.
    pub(crate) fn get() -> Option<&'static Self> {
        static RING: LazyLock<Option<Arc<FileRing>>> = LazyLock::new(|| FileRing::start().ok());
        RING.as_deref()
    }

    fn start() -> io::Result<Arc<Self>> {
        let this = Arc::new(Self {
            queued: SpinLock::default(),
            bell: Bell::new()?,
        });
        let (shared, (started, outcome)) = (this.clone(), mpsc::channel());
        let os_thread = std::thread::Builder::new().name("selvage-ring".to_owned());
        os_thread.spawn(move || {
            let mut ring = IoUring::builder();
            ring.setup_single_issuer()
                .setup_defer_taskrun()
                .setup_submit_all();
            match ring.setup_cqsize(4096).build(256) {
                Ok(ring) => drop((started.send(Ok(())), shared.serve(ring))),
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        outcome.recv().map_err(io::Error::other)?.map(|()| this)
    }

    /// Queues `entry`. Its completion sets the operation's result and wakes its waiter.
    ///
    /// # Safety
    ///
    /// The operation, and all that `entry` names, stay valid until then.
    pub(crate) unsafe fn begin(&self, entry: squeue::Entry, operation: &Operation) {
        self.queue(entry.user_data(operation.address()));
    }

    /// Asks the kernel to complete an operation early. It only compares the address, and takes
    /// entries in order, so this cannot meet a later operation at the same address.
    pub(crate) fn withdraw(&self, operation: &Operation) {
        let cancel = opcode::AsyncCancel::new(operation.address());
        self.queue(cancel.build().user_data(IGNORED));
    }

    fn queue(&self, entry: squeue::Entry) {
        let mut queued = self.queued.lock();
        queued.push(entry);
        let is_first = queued.len() == 1;
        drop(queued);
        if is_first {
            self.bell.ring();
        }
    }

    /// The caller then looks at the queue, so the ring need not hear of what this takes.
    fn await_bell(&self) {
        let _ = rustix::event::poll(&mut [PollFd::new(&self.bell, PollFlags::IN)], None);
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }

    fn serve(&self, mut ring: IoUring) {
        let _ = ring
            .submitter()
            .register_iowq_max_workers(&mut [WORKERS, 0]);
        let watch = opcode::PollAdd::new(Fd(self.bell.as_fd().as_raw_fd()), libc::POLLIN as u32);
        let watch = watch.multi(true).build().user_data(BELL);
        let (mut batch, mut in_flight) = (vec![watch.clone()], 0);
        loop {
            batch.append(&mut self.queued.lock());
            // A wait in the ring counts as iowait, so it is only for when a file is being waited for.
            if batch.is_empty() && in_flight == 0 {
                self.await_bell();
                continue;
            }
            for entry in batch.drain(..) {
                in_flight += usize::from(entry.get_user_data() != BELL);
                // SAFETY: `begin` vouches for its entries, and the others name no memory.
                while unsafe { ring.submission().push(&entry) }.is_err() {
                    tolerate(ring.submit());
                }
            }
            tolerate(ring.submit_and_wait(in_flight.min(1)));
            for completion in ring.completion() {
                in_flight -= usize::from(completion.user_data() != BELL);
                match completion.user_data() {
                    BELL if !cqueue::more(completion.flags()) => batch.push(watch.clone()),
                    IGNORED | BELL => {}
                    // SAFETY: `begin` asks that it lives until the store.
                    address => unsafe {
                        let operation = ptr::with_exposed_provenance::<Operation>(address as usize);
                        let waiter = (*operation).waiter.clone();
                        (*operation)
                            .result
                            .store(completion.result().into(), Release);
                        waiter.wake();
                    },
                }
            }
        }
    }
}
