//! Running a future from blocking code.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};

use crate::Cancelled;
use crate::wait::{self, On, WaitError, Waker};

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
    let waker = Arc::new(Unpark(Waker::current())).into();
    let mut context = Context::from_waker(&waker);
    let mut cancelled = None;
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut context) {
            return Ok(output);
        }
        if let Some(cancelled) = cancelled {
            return Err(cancelled);
        }
        // A future that wakes itself never really parks.
        crate::carrier::spend_budget();
        if let Err(WaitError::Cancelled(why)) = wait::park(On::new("future"), None) {
            cancelled = Some(why);
        }
    }
}

struct Unpark(Waker);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake();
    }
}
