//! Why a pool lent nothing.

use std::sync::Arc;

use selvage_runtime::Cancelled;

/// Why a [`Pool`](super::Pool) lent nothing. The HTTP server answers the last three with a 503.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PoolError {
    /// The caller was cancelled, or its deadline passed.
    #[error("the wait for a pool was cancelled")]
    Cancelled(#[from] Cancelled),
    /// The caller, or a thread that forked it, holds an item. The message says where it took it.
    #[error("{0}")]
    Nested(String),
    /// The pool of this kind of item is closed.
    #[error("the {0} pool is closed")]
    Closed(&'static str),
    /// The queue is full or overloaded.
    #[error("{summary}{}", because(cause))]
    Overloaded {
        /// The state of the pool.
        summary: String,
        /// Why items do not open, if they do not.
        cause: Option<Arc<anyhow::Error>>,
    },
    /// No item came free within `acquire_timeout`.
    #[error("{summary}{}", because(cause))]
    TimedOut {
        /// The state of the pool.
        summary: String,
        /// Why items do not open, if they do not.
        cause: Option<Arc<anyhow::Error>>,
    },
}

fn because(cause: &Option<Arc<anyhow::Error>>) -> String {
    (cause.as_ref()).map_or_else(String::new, |cause| format!(": {cause:#}"))
}
