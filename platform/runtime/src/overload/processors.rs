//! Whether computations that have left their carriers already fill the processors.

use std::cmp::Reverse;
use std::sync::LazyLock;
use std::time::Duration;

use crate::lowlevel::Handle;
use crate::offload::{Pool, Pools};

/// A computation that has run for longer is not worth waiting for.
const LONGEST: Duration = Duration::from_secs(1);
/// Asking the kernel is slow, and hundreds of threads may be in blocking calls.
const MOST_ASKED: usize = 32;

static PROCESSORS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// Whether starting a long computation now would only slow down those that are under way.
///
/// It is true while the caller's runtime has a computation, stalled or offloaded, for each processor.
/// Those that are blocked, or that have run for over a second, do not count. Never parks.
///
/// ```
/// # use selvage_runtime as selvage;
/// // Outside a runtime there is nothing to wait for.
/// assert!(!selvage::overload::processors_are_busy());
/// ```
pub fn processors_are_busy() -> bool {
    let Some(runtime) = Handle::try_current() else {
        return false;
    };
    let stalls = runtime.stalls().into_iter();
    let (starting, mut threads) = runtime.local::<Pools>().calls_in(Pool::General);
    threads.extend(stalls.map(|stall| (stall.os_thread, stall.since)));
    threads.retain(|(_, since)| since.elapsed() < LONGEST);
    let free = PROCESSORS.saturating_sub(starting);
    if threads.len() < free {
        return false;
    }
    threads.sort_unstable_by_key(|(_, since)| Reverse(*since));
    let newest = threads.iter().take(free + MOST_ASKED);
    let computing = newest.filter(|(thread, _)| !thread.is_blocked());
    computing.take(free).count() == free
}
