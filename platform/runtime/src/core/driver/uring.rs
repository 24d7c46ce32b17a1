//! The io_uring driver: one ring for each carrier, entered once for each batch.
//!
//! An operation lives on the stack of the thread that waits for it, and its address is the entry's
//! user data. That thread stays parked until the completion arrives, cancelled or not, so the
//! kernel never holds a buffer, a descriptor or that address for longer than they live.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};

use crate::core::task::{Bell, Task, TaskPtr};

/// User data that is not the address of an operation.
const IGNORED: u64 = 0;
const BELL: u64 = 1;

pub(crate) struct Ring {
    ring: RefCell<IoUring>,
    /// The carrier keeps this open.
    bell: RawFd,
    bell_armed: Cell<bool>,
    in_flight: Cell<usize>,
}

pub(crate) struct Operation {
    waiter: TaskPtr,
    pub(crate) result: Cell<Option<i32>>,
}

impl Operation {
    #[inline]
    pub(crate) fn new(waiter: &Task) -> Self {
        Self {
            waiter: waiter.ptr(),
            result: Cell::new(None),
        }
    }

    #[inline]
    fn address(&self) -> u64 {
        std::ptr::from_ref(self).expose_provenance() as u64
    }
}

impl Ring {
    pub(super) fn new(entries: u32, bell: &Bell) -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(entries * 8)
            .build(entries)?;
        // A sandbox may allow the set-up and refuse the rest.
        ring.submit()?;
        Ok(Self {
            ring: RefCell::new(ring),
            bell: bell.as_fd().as_raw_fd(),
            bell_armed: Cell::new(false),
            in_flight: Cell::new(0),
        })
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.in_flight.get() > 0
    }

    /// Queues `entry`. Its completion sets the operation's result and wakes its waiter.
    ///
    /// # Safety
    ///
    /// The operation, and all that `entry` names, stay valid until then.
    #[inline]
    pub(crate) unsafe fn start(&self, entry: squeue::Entry, operation: &Operation) {
        // SAFETY: by the caller's promise.
        unsafe { self.push(&entry.user_data(operation.address())) };
        self.in_flight.set(self.in_flight.get() + 1);
    }

    /// Asks the kernel to complete an operation early.
    #[cold]
    pub(crate) fn withdraw(&self, operation: &Operation) {
        let address = operation.address();
        if operation.result.get().is_none() {
            // SAFETY: the kernel only compares the address. It takes entries in order, so this
            // cannot meet a later operation at the same address.
            unsafe { self.push(&opcode::AsyncCancel::new(address).build().user_data(IGNORED)) };
        }
    }

    /// # Safety
    ///
    /// All that `entry` names stays valid until its completion.
    #[inline]
    unsafe fn push(&self, entry: &squeue::Entry) {
        // SAFETY: by the caller's promise.
        while unsafe { self.ring.borrow_mut().submission().push(entry) }.is_err() {
            self.enter(Some(Duration::ZERO));
        }
    }

    #[inline]
    pub(super) fn poll(&self, limit: Option<Duration>) {
        if !self.bell_armed.replace(true) {
            let watch = opcode::PollAdd::new(Fd(self.bell), libc::POLLIN as u32).multi(true);
            // SAFETY: the entry names no memory.
            unsafe { self.push(&watch.build().user_data(BELL)) };
            // That push may have reaped completions, so this is no time to wait.
            return self.enter(Some(Duration::ZERO));
        }
        let due = {
            let mut ring = self.ring.borrow_mut();
            let queue = ring.submission();
            !queue.is_empty() || queue.taskrun() || queue.cq_overflow()
        };
        if due || limit != Some(Duration::ZERO) {
            self.enter(limit);
        }
    }

    #[inline(never)]
    fn enter(&self, limit: Option<Duration>) {
        let mut ring = self.ring.borrow_mut();
        let entered = match limit {
            None => ring.submit_and_wait(1),
            Some(Duration::ZERO) => {
                let queued = ring.submission().len() as u32;
                let flags = io_uring::EnterFlags::GETEVENTS.bits();
                // SAFETY: no argument is passed, and `push` vouches for the entries.
                unsafe {
                    ring.submitter()
                        .enter::<libc::sigset_t>(queued, 0, flags, None)
                }
            }
            Some(limit) => {
                let limit = Timespec::from(limit);
                ring.submitter()
                    .submit_with_args(1, &SubmitArgs::new().timespec(&limit))
            }
        };
        if let Err(error) = entered {
            let passing = [
                libc::ETIME,
                libc::EINTR,
                libc::EBUSY,
                libc::EAGAIN,
                libc::ENOMEM,
            ];
            if !passing.contains(&error.raw_os_error().unwrap_or(0)) {
                // Unwinding would free buffers that the kernel may still write to.
                let _ = writeln!(io::stderr(), "selvage: io_uring_enter failed: {error}");
                std::process::abort();
            }
        }
        for completion in ring.completion() {
            match completion.user_data() {
                IGNORED => {}
                BELL => self.bell_armed.set(cqueue::more(completion.flags())),
                address => {
                    let operation =
                        std::ptr::with_exposed_provenance::<Operation>(address as usize);
                    // SAFETY: `start` asks that it lives until now.
                    let operation = unsafe { &*operation };
                    operation.result.set(Some(completion.result()));
                    operation.waiter.wake();
                    self.in_flight.set(self.in_flight.get() - 1);
                }
            }
        }
    }
}
