//! Parking a thread until its I/O is done.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use io_uring::squeue;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::carrier::{self, Blocked, Woken};
use super::clock::Nanos;
use super::driver::{Epoll, Interest, Operation, Reactor, Registrations, Ring};
use super::park::{self, WaitError};
use super::task::{self, On};

const WITHDRAW_AGAIN: Duration = Duration::from_millis(50);

/// The reactor of the calling virtual thread's carrier.
#[inline]
pub(crate) fn reactor() -> Option<&'static Reactor> {
    carrier::under_caller().map(|carrier| &carrier.reactor)
}

/// Runs one operation, parking until the kernel is done with it. If `until` or a cancellation
/// comes first the operation is withdrawn, but a result that beats the withdrawal is returned.
///
/// # Safety
///
/// The ring is the caller's [`reactor`], and all that `entry` names stays valid until this returns.
#[inline]
pub(crate) unsafe fn submit(
    ring: &Ring,
    entry: squeue::Entry,
    on: &'static str,
    until: Nanos,
) -> io::Result<u32> {
    let current = task::current();
    let operation = Operation::new(current);
    // SAFETY: the loop below neither returns nor unwinds before the completion.
    unsafe { ring.start(entry, &operation) };
    let on = On::new(on);
    let mut gave_up = None;
    let result = loop {
        if let Some(result) = operation.result.get() {
            break result;
        }
        if gave_up.is_some() {
            await_withdrawal(ring, &operation, &on);
        } else if let Err(why) = park::park_until(current, &on, until) {
            gave_up = Some(why);
            ring.withdraw(&operation);
        }
    };
    match (u32::try_from(result), gave_up) {
        (Ok(count), _) => Ok(count),
        (_, Some(why)) if matches!(-result, libc::ECANCELED | libc::EINTR) => Err(why.into()),
        _ => Err(io::Error::from_raw_os_error(-result)),
    }
}

/// A withdrawal misses an operation that is on its way to a kernel worker, so it is repeated.
#[cold]
fn await_withdrawal(ring: &Ring, operation: &Operation, on: &On<'_>) {
    let until = match Nanos::simulated() {
        // A timer would move a virtual clock.
        Some(_) => Nanos::NEVER,
        None => Nanos::real().after(WITHDRAW_AGAIN),
    };
    if park::block(task::current(), on, until) == Woken::OnTime {
        ring.withdraw(operation);
    }
}

/// Parks until the next edge, for a caller that has just found the descriptor not ready.
pub(crate) fn wait_for_edge(
    epoll: &Epoll,
    fd: BorrowedFd<'_>,
    of: &Registrations,
    interest: Interest,
    until: Nanos,
) -> io::Result<()> {
    let current = task::current();
    epoll.add_waiter(fd, of, interest, current)?;
    let parked = park::park_until(current, &On::new(interest.label()), until);
    match (parked, epoll.remove_waiter(fd, of, interest, current)) {
        // An edge that came along with a timeout wins, as a completion does on a ring.
        (Err(WaitError::TimedOut), true) => Ok(()),
        (parked, _) => Ok(parked?),
    }
}

#[inline(never)]
pub(crate) fn wait_on_os_thread(
    fd: BorrowedFd<'_>,
    interest: Interest,
    until: Nanos,
) -> io::Result<()> {
    let current = task::current();
    let bell = current.bell()?;
    let poll = |left: Option<Duration>| {
        let mut fds = [
            PollFd::new(&fd, interest.flags()),
            PollFd::new(&bell, PollFlags::IN),
        ];
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        // A failure is a spurious wake, and the caller's next try reports any real fault.
        let _ = rustix::event::poll(&mut fds, left.as_ref());
        if !fds[1].revents().is_empty() {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
    };
    Ok(park::cancellable(current, until, |until| {
        park::block_os_thread(current, until, Blocked::InPoll, poll)
    })?)
}
