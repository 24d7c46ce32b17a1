//! What the kernel says about one of this process's OS threads.

use std::time::Duration;

/// An OS thread of this process, which may have ended. No method parks.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::lowlevel::OsThread;
///
/// let me = OsThread::current();
/// assert!(!me.is_blocked() && !me.processor_time().is_zero());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OsThread(pub(crate) i32);

impl OsThread {
    /// Stands for the caller's, in [`processor_time`](Self::processor_time) only.
    pub(crate) const CALLER: Self = Self(0);

    /// The one that the caller is on. A virtual thread may be on another after it parks.
    pub fn current() -> Self {
        Self(rustix::thread::gettid().as_raw_pid())
    }

    /// The kernel's id for it, as under `/proc/self/task`.
    pub fn id(self) -> i32 {
        self.0
    }

    /// The processor time that it has used.
    pub fn processor_time(self) -> Duration {
        // The kernel's encoding of a thread's scheduler clock, as `pthread_getcpuclockid` makes it.
        let clock = (!self.0 << 3) | 6;
        let mut time = libc::timespec::default();
        // SAFETY: `time` is valid to write. On failure it stays zero.
        unsafe { libc::clock_gettime(clock, &raw mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    /// Whether it waits in the kernel. Without `/proc`, the answer is always no.
    pub fn is_blocked(self) -> bool {
        matches!(self.state(), Some(b'S' | b'D'))
    }

    fn state(self) -> Option<u8> {
        let stat = std::fs::read(format!("/proc/self/task/{}/stat", self.0)).ok()?;
        // The state follows the name, which is in brackets and may hold any byte.
        let name_end = stat.iter().rposition(|&byte| byte == b')')?;
        stat.get(name_end + 2).copied()
    }
}

/// Whether any OS thread of this process but the caller's is running, is ready to, or waits for a disk.
pub(crate) fn others_are_running() -> bool {
    let me = OsThread::current();
    let entries = std::fs::read_dir("/proc/self/task").into_iter().flatten();
    entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .map(OsThread)
        .any(|other| other != me && matches!(other.state(), Some(b'R' | b'D')))
}

/// The signals that the calling OS thread has blocked.
pub(crate) fn signal_mask() -> u64 {
    // SAFETY: zeroes are an empty set, which starts with the kernel's 64 bits. No mask is changed.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &raw mut set);
        (&raw const set).cast::<u64>().read()
    }
}
