//! Naming what an OS thread is blocked in.

use crate::lowlevel::OsThread;

/// The system call that an OS thread is blocked in, if it is blocked.
pub(super) fn blocking_call(os_thread: OsThread) -> Option<&'static str> {
    const NAMES: &[(libc::c_long, &str)] = &[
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
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_poll, "poll"),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_epoll_wait, "epoll_wait"),
        (libc::SYS_epoll_pwait, "epoll_wait"),
        (libc::SYS_recvmsg, "recvmsg"),
        (libc::SYS_sendmsg, "sendmsg"),
        (libc::SYS_openat, "openat"),
        (libc::SYS_fsync, "fsync"),
        (libc::SYS_fdatasync, "fdatasync"),
        (libc::SYS_flock, "flock"),
        (libc::SYS_wait4, "wait4"),
        (libc::SYS_waitid, "waitid"),
    ];
    const UNKNOWN: &str = "a system call";
    let path = format!("/proc/self/task/{}/syscall", os_thread.id());
    let Ok(text) = std::fs::read_to_string(path) else {
        // Some sandboxes hide that file, but still give the state.
        return os_thread.is_blocked().then_some(UNKNOWN);
    };
    let number: libc::c_long = text.split_whitespace().next()?.parse().ok()?;
    Some(match NAMES.iter().find(|(known, _)| *known == number) {
        Some((_, name)) => name,
        None if number < 0 => "a page fault",
        None => UNKNOWN,
    })
}
