//! Shedding by queueing delay: the one rule that Selvage's queues follow, for yours to follow too.
//!
//! A [`Queue`] decides who is served next and who is refused. It refuses only a *request*, which is
//! whatever runs under an [`Admission`], and only while none of that request's work would be lost.
//! The HTTP server gives each of its requests an admission. [`Permits`] is a semaphore on such a queue.
//!
//! | A waiter that | Is refused |
//! |---|---|
//! | is not part of a request, such as a background job | never |
//! | is part of a request that this queue has served before | never |
//! | is under a [shield](crate::cancel::shield), or whose request has called [`protect`] | never |
//! | is part of any other request | once it is late, while the queue is overloaded |

mod admission;
mod permits;
mod portion;
mod processors;
mod queue;
mod trend;

pub use admission::{Admission, protect};
pub use permits::{AcquireError, Permit, Permits};
pub(crate) use portion::Portion;
pub use processors::processors_are_busy;
pub use queue::{Queue, Ticket};

/// A queue refused its caller, and did nothing for it. The HTTP server answers this with a 503.
///
/// ```
/// # use selvage_runtime as selvage;
/// let error = selvage::overload::Shed::new("the printer");
/// assert_eq!(error.to_string(), "the printer is overloaded");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is overloaded")]
pub struct Shed(&'static str);

impl Shed {
    /// Names what was waited for.
    pub const fn new(what: &'static str) -> Self {
        Self(what)
    }
}
