//! Running a future from blocking code.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Wake};

use crate::cancel::{self, Cancelled};
use crate::lowlevel;
use crate::lowlevel::wait::{self, On, WaitError, Waker};

/// Runs a future that needs no particular async runtime, parking whenever it is pending.
///
/// The future is polled before cancellation is looked at, so one that is ready wins. Cancellation
/// drops it; pass a `Pin<&mut _>` to keep it.
///
/// ```
/// # use selvage_runtime as selvage;
/// assert_eq!(selvage::block_on(async { 6 * 7 }), Ok(42));
/// ```
pub fn block_on<F: IntoFuture>(future: F) -> Result<F::Output, Cancelled> {
    let mut future = pin!(future.into_future());
    let unpark = Arc::new(Unpark {
        thread: Waker::current(),
        woken: AtomicBool::new(false),
    });
    let waker = unpark.clone().into();
    let mut context = Context::from_waker(&waker);
    let mut cancelled = None;
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut context) {
            return Ok(output);
        }
        if let Some(cancelled) = cancelled {
            return Err(cancelled);
        }
        // A future that wakes itself never parks.
        lowlevel::spend_budget();
        cancelled = cancel::check().err();
        while cancelled.is_none() && !unpark.woken.swap(false, Acquire) {
            if let Err(WaitError::Cancelled(why)) = wait::park(On::new("future"), None) {
                cancelled = Some(why);
            }
        }
    }
}

struct Unpark {
    thread: Waker,
    /// Outlasts any park inside `poll`, which would use up the thread's own wake.
    woken: AtomicBool,
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, Release);
        self.thread.wake();
    }
}
