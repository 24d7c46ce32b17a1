//! A carrier's io_uring, which sends and receives for many threads in one system call.
//!
//! Every operation is non-blocking, so it ends inside the call that submits it. The kernel thus
//! holds nothing while threads run, and another OS thread can take the ring over at any time.
//!
//! A transfer lives on the stack of the thread that waits for it, and its address is the entry's
//! user data. That thread stays parked until the transfer has its result, cancelled or not.

use std::cell::{Cell, RefCell};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::types::Fd;
use io_uring::{IoUring, opcode, squeue};

use crate::core::task::{Task, TaskPtr};

pub(crate) struct Ring {
    ring: RefCell<IoUring>,
    queued: Cell<usize>,
}

/// One send or receive.
pub(crate) struct Transfer {
    waiter: TaskPtr,
    entry: squeue::Entry,
    result: Cell<Option<i32>>,
}

impl Transfer {
    #[inline]
    pub(crate) fn send(waiter: &Task, fd: BorrowedFd<'_>, bytes: &[u8]) -> Self {
        let send = opcode::Send::new(Fd(fd.as_raw_fd()), bytes.as_ptr(), length(bytes));
        Self::new(
            waiter,
            send.flags(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL).build(),
        )
    }

    #[inline]
    pub(crate) fn receive(waiter: &Task, fd: BorrowedFd<'_>, buffer: &mut [u8]) -> Self {
        let receive = opcode::Recv::new(Fd(fd.as_raw_fd()), buffer.as_mut_ptr(), length(buffer));
        Self::new(waiter, receive.flags(libc::MSG_DONTWAIT).build())
    }

    #[inline]
    fn new(waiter: &Task, entry: squeue::Entry) -> Self {
        Self {
            waiter: waiter.ptr(),
            entry,
            result: Cell::new(None),
        }
    }

    /// How many bytes it moved, once it has run.
    #[inline]
    pub(crate) fn result(&self) -> Option<io::Result<usize>> {
        let result = self.result.get()?;
        Some(usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)))
    }
}

/// The kernel moves less than 2 GiB in one call anyway.
pub(crate) fn length(bytes: &[u8]) -> u32 {
    bytes.len().min(i32::MAX as usize) as u32
}

impl Ring {
    pub(super) fn new(entries: u32) -> io::Result<Self> {
        let ring = IoUring::builder().setup_submit_all().build(entries)?;
        // A sandbox may allow the set-up and refuse the rest.
        ring.submit()?;
        Ok(Self {
            ring: RefCell::new(ring),
            queued: Cell::new(0),
        })
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queued.get() == 0
    }

    /// Queues a transfer. The next [`Self::flush`] sets its result and wakes its waiter.
    ///
    /// # Safety
    ///
    /// The transfer, its buffer and its descriptor stay valid until then.
    #[inline]
    pub(crate) unsafe fn push(&self, transfer: &Transfer) {
        let address = std::ptr::from_ref(transfer).expose_provenance();
        let entry = transfer.entry.clone().user_data(address as u64);
        // SAFETY: by the caller's promise.
        while unsafe { self.ring.borrow_mut().submission().push(&entry) }.is_err() {
            self.flush();
        }
        self.queued.set(self.queued.get() + 1);
    }

    /// Runs every queued transfer.
    #[inline(never)]
    pub(super) fn flush(&self) {
        let mut ring = self.ring.borrow_mut();
        while !self.is_empty() {
            tolerate(ring.submit());
            for completion in ring.completion() {
                let address = completion.user_data() as usize;
                // SAFETY: `push` asks that it lives until now.
                let transfer = unsafe { &*std::ptr::with_exposed_provenance::<Transfer>(address) };
                transfer.result.set(Some(completion.result()));
                transfer.waiter.wake();
                self.queued.set(self.queued.get() - 1);
            }
        }
    }
}

/// Ends the process unless `io_uring_enter` worked or is worth calling again.
pub(super) fn tolerate(entered: io::Result<usize>) {
    const PASSING: [i32; 4] = [libc::EINTR, libc::EBUSY, libc::EAGAIN, libc::ENOMEM];
    if let Err(error) = entered
        && !PASSING.contains(&error.raw_os_error().unwrap_or(0))
    {
        // Unwinding would free buffers that the kernel may still write to.
        let _ = writeln!(io::stderr(), "selvage: io_uring_enter failed: {error}");
        std::process::abort();
    }
}
