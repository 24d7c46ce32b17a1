//! The cancellation tree, and the value that a cancelled call returns: why, and from where.

mod node;

use std::error::Error;
use std::hash::{Hash, Hasher};
use std::panic::Location;
use std::{fmt, io};

pub(crate) use node::{Node, Owner};

/// Why a thread was cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// Another child of the scope failed.
    SiblingFailed = 1,
    /// A deadline passed.
    Deadline,
    /// The runtime or service is stopping.
    Shutdown,
    /// Someone called `cancel`.
    Explicit,
    /// The thread, or the owner of its scope, is unwinding from a panic.
    Panicking,
}

/// The scope, deadline, shield, token region or thread that a cancellation came from.
///
/// Each run of such a call is a different origin. It displays as its place in the source.
///
/// ```
/// # use selvage_runtime as selvage;
/// use selvage::cancel;
/// use std::time::Duration;
///
/// let expire = || cancel::with_timeout(Duration::ZERO, cancel::check).unwrap_err().origin();
/// let (first, second) = (expire().unwrap(), expire().unwrap());
/// assert_eq!(first.location(), second.location());
/// assert_ne!(first, second);
/// ```
#[derive(Clone, Copy, Eq)]
pub struct Origin {
    id: u32,
    site: &'static Location<'static>,
}

impl Origin {
    /// The call that opened the scope, set the deadline, ran under the token or started the thread.
    pub const fn location(self) -> &'static Location<'static> {
        self.site
    }
}

/// An origin's site is always the same reference, so there is no need to compare file names.
impl PartialEq for Origin {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && std::ptr::eq(self.site, other.site)
    }
}

impl Hash for Origin {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.site.fmt(f)
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{} at {}", self.id, self.site)
    }
}

/// The error of a cancellable call in a cancelled scope.
///
/// Two are equal if their reasons are. To tell apart two deadlines, compare their
/// [`origin`](Self::origin)s.
#[derive(Clone, Copy)]
pub struct Cancelled {
    // The origin's fields, laid flat so that the reason fits in their padding.
    site: Option<&'static Location<'static>>,
    id: u32,
    reason: Reason,
}

impl Cancelled {
    /// A cancellation for `reason`, with no origin.
    pub const fn new(reason: Reason) -> Self {
        Self {
            site: None,
            id: 0,
            reason,
        }
    }

    const fn with_origin(reason: Reason, origin: Origin) -> Self {
        Self {
            site: Some(origin.site),
            id: origin.id,
            reason,
        }
    }

    /// Why the call was cancelled.
    pub const fn reason(self) -> Reason {
        self.reason
    }

    /// What caused it. Every cancelled call reports one; [`new`](Self::new) and
    /// [`Token::cancelled`](crate::cancel::Token::cancelled) give none.
    pub fn origin(self) -> Option<Origin> {
        self.site.map(|site| Origin { id: self.id, site })
    }

    /// Finds a cancellation in `error` or its causes, also inside an [`io::Error`].
    ///
    /// ```
    /// # use selvage_runtime as selvage;
    /// use selvage::cancel::{Cancelled, Reason};
    ///
    /// let error = std::io::Error::from(Cancelled::new(Reason::Shutdown));
    /// assert_eq!(Cancelled::find(&error).map(Cancelled::reason), Some(Reason::Shutdown));
    /// ```
    pub fn find(error: &(dyn Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |&error| {
            match error.downcast_ref::<io::Error>() {
                Some(error) => error.get_ref().map(|inner| inner as &dyn Error),
                None => error.source(),
            }
        })
        .find_map(|error| error.downcast_ref().copied())
    }
}

impl PartialEq for Cancelled {
    fn eq(&self, other: &Self) -> bool {
        self.reason == other.reason
    }
}

impl Eq for Cancelled {}

impl Hash for Cancelled {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.reason.hash(state);
    }
}

impl fmt::Debug for Cancelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.origin() {
            Some(origin) => write!(f, "Cancelled({:?}, {origin:?})", self.reason),
            None => write!(f, "Cancelled({:?})", self.reason),
        }
    }
}

impl fmt::Display for Cancelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.reason {
            Reason::SiblingFailed => "cancelled: a sibling failed",
            Reason::Deadline => "cancelled: the deadline passed",
            Reason::Shutdown => "cancelled: shutting down",
            Reason::Explicit => "cancelled",
            Reason::Panicking => "cancelled: unwinding from a panic",
        })
    }
}

impl Error for Cancelled {}

/// The kind is `Other`. It is never `Interrupted`, which `read_exact` and `write_all` would retry.
impl From<Cancelled> for io::Error {
    fn from(cancelled: Cancelled) -> Self {
        Self::other(cancelled)
    }
}
