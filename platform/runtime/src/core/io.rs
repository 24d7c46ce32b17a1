//! Parking a thread until its I/O is done.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use io_uring::squeue;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::carrier::{Blocked, Carrier, Woken};
use super::clock::Nanos;
use super::driver::{FileRing, Interest, Operation, Ring, Transfer, Watched};
use super::park::{self, WaitError};
use super::task::{self, On};

const WITHDRAW_AGAIN: Duration = Duration::from_millis(50);

/// Sends with the carrier's next batch, which is never far off, so this is not cancellable.
#[inline]
pub(crate) fn send_in_batch(
    carrier: &Carrier,
    ring: &Ring,
    fd: BorrowedFd<'_>,
    bytes: &[u8],
) -> io::Result<usize> {
    let current = task::current();
    let transfer = Transfer::send(current, fd, bytes);
    // SAFETY: the loop below neither returns nor unwinds before the transfer has its result.
    unsafe { ring.push(&transfer) };
    loop {
        carrier.park(current, &On::new("write"), Nanos::NEVER);
        if let Some(result) = transfer.result() {
            return result;
        }
    }
}

/// Parks until the next edge, for a caller that knows the descriptor not to be ready. Given a
/// buffer, a carrier with a ring receives into it before it wakes the thread, and this returns how
/// much. A result that beats the deadline or a cancellation is returned.
#[inline]
pub(crate) fn wait_for_edge(
    carrier: &Carrier,
    watched: Watched<'_>,
    interest: Interest,
    buffer: Option<&mut [u8]>,
    until: Nanos,
) -> io::Result<Option<usize>> {
    let (current, epoll) = (task::current(), &carrier.reactor.epoll);
    let buffer = buffer.filter(|_| carrier.reactor.ring.is_some());
    let room = buffer.as_ref().map_or(0, |buffer| buffer.len());
    let transfer = buffer.map(|buffer| Transfer::receive(current, watched.fd, buffer));
    // SAFETY: nothing returns or unwinds before the waiter is removed.
    unsafe { epoll.add_waiter(watched, interest, current, transfer.as_ref()) }?;
    let on = On::new(interest.label());
    let parked = park::cancellable(
        current,
        until,
        #[inline(always)]
        |until| carrier.park(current, &on, until),
    );
    let had_edge = epoll.remove_waiter(watched, interest, current);
    match (transfer.as_ref().and_then(Transfer::result), parked) {
        (Some(Ok(count)), _) if (1..room).contains(&count) => Ok(Some(count)),
        (Some(Err(error)), parked) if error.kind() == io::ErrorKind::WouldBlock => {
            Ok(parked.map(|()| None)?)
        }
        (Some(result), _) => {
            epoll.set_ready(watched, interest);
            result.map(Some)
        }
        // An edge that came along with a timeout wins.
        (None, Err(WaitError::TimedOut)) if had_edge => Ok(None),
        (None, parked) => Ok(parked.map(|()| None)?),
    }
}

/// Runs one file operation, parking until the kernel is done with it. If a cancellation comes first
/// the operation is withdrawn, but a result that beats the withdrawal is returned.
///
/// # Safety
///
/// All that `entry` names stays valid until this returns.
pub(crate) unsafe fn submit(
    ring: &FileRing,
    entry: squeue::Entry,
    on: &'static str,
) -> io::Result<u32> {
    let (current, on) = (task::current(), On::new(on));
    let operation = Operation::new(current);
    // SAFETY: the loop below neither returns nor unwinds before the completion.
    unsafe { ring.begin(entry, &operation) };
    let mut gave_up = None;
    let result = loop {
        if let Some(result) = operation.result() {
            break result;
        }
        if gave_up.is_none() {
            gave_up = park::park_until(current, &on, Nanos::NEVER).err();
            gave_up.inspect(|_| ring.withdraw(&operation));
        } else if park::block(current, &on, Nanos::now().after(WITHDRAW_AGAIN)) == Woken::OnTime {
            // A withdrawal misses an operation that is on its way to a kernel worker.
            ring.withdraw(&operation);
        }
    };
    match (u32::try_from(result), gave_up) {
        (Ok(count), _) => Ok(count),
        (_, Some(why)) if matches!(-result, libc::ECANCELED | libc::EINTR) => Err(why.into()),
        _ => Err(io::Error::from_raw_os_error(-result)),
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
