//! Sparing cancelled threads the backtraces that nobody will read.
//!
//! With `RUST_BACKTRACE` set, anyhow walks the stack for every error, under a lock of the whole
//! process. That costs several times as much as the rest of a cancellation. Nothing tells the walk
//! which error it is for, so that is learnt:
//!
//! 1. A thread that was cancelled from outside walks its stack, and notes the innermost calls.
//! 2. It ends with an error that only passes the cancellation on, and its scope says so. If it made
//!    just that one walk, those calls are now known to wrap cancellations.
//! 3. A thread that is cancelled from outside and makes the same calls gets an empty backtrace.
//!
//! So an error keeps its backtrace if its thread is not cancelled, or if it is made anywhere else.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use super::kernel::Hidden;
use super::user_code;
use crate::core::carrier;
use crate::core::task::Task;

type Visit = unsafe extern "C" fn(frame: *mut c_void, state: *mut c_void) -> c_int;
type Walk = unsafe extern "C" fn(Visit, state: *mut c_void) -> c_int;

const GO_ON: c_int = 0;
const END_OF_STACK: c_int = 5;
const WORD: usize = size_of::<usize>();
/// Enough to pass through std and anyhow, unoptimised, and reach the `?`.
const CALLS: usize = 6;

// Weak, so that an unwinder that is linked statically takes its place instead of clashing with it.
std::arch::global_asm!(
    ".pushsection .text._Unwind_Backtrace, \"ax\"",
    ".weak _Unwind_Backtrace",
    ".hidden _Unwind_Backtrace",
    ".type _Unwind_Backtrace, %function",
    ".balign 4",
    "_Unwind_Backtrace:",
    #[cfg(target_arch = "x86_64")]
    "jmp {}",
    #[cfg(target_arch = "aarch64")]
    "b {}",
    ".popsection",
    sym on_backtrace,
);

unsafe extern "C" {
    pub(super) fn _Unwind_Backtrace(visit: Visit, state: *mut c_void) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
}

pub(super) static UNWINDER: Hidden = Hidden::new(c"_Unwind_Backtrace");
/// Filled from the front. Once it is full, other calls go on walking.
static KNOWN: [OnceLock<Calls>; 256] = [const { OnceLock::new() }; _];

thread_local! {
    static WALKS: Cell<Walks> = const { Cell::new(Walks::None) };
}

/// The walks that a thread has begun while it was cancelled from outside.
#[derive(Clone, Copy)]
enum Walks {
    None,
    One(Calls),
    More,
}

/// The innermost return addresses, and how far above [`on_backtrace`]'s frame each is stored.
/// Each one fixes the size of the next frame, so comparing them in order needs no unwinder.
#[derive(Clone, Copy, Default, PartialEq)]
struct Calls {
    addresses: [usize; CALLS],
    offsets: [u16; CALLS],
    count: u8,
}

/// Step 2.
pub(crate) fn learn() {
    if let Walks::One(calls) = WALKS.replace(Walks::More) {
        (KNOWN.iter()).any(|slot| *slot.get_or_init(|| calls) == calls);
    }
}

/// It may be in a signal handler, so it neither allocates nor waits.
unsafe extern "C" fn on_backtrace(visit: Visit, state: *mut c_void) -> c_int {
    // A library's constructor may call before ours has run.
    UNWINDER.find();
    // SAFETY: that is its type.
    let Some(walk) = (unsafe { UNWINDER.get::<Walk>() }) else {
        return END_OF_STACK;
    };
    if let Some(task) = user_code().filter(|task| is_cancelled_from_outside(task))
        && let Some(stack) = LiveStack::above((&raw const walk).expose_provenance(), task)
    {
        let before = WALKS.replace(Walks::More);
        if (KNOWN.iter().map_while(OnceLock::get)).any(|calls| stack.holds(calls)) {
            return END_OF_STACK;
        }
        if let Walks::None = before {
            WALKS.set(stack.calls(walk).map_or(Walks::More, Walks::One));
        }
    }
    // SAFETY: the caller's arguments are passed on.
    unsafe { walk(visit, state) }
}

fn is_cancelled_from_outside(task: &Task) -> bool {
    (task.check()).is_err_and(|cancelled| task.root.is_cancelled_by(cancelled))
}

/// The frames of the calling thread, from one of its locals up.
#[derive(Clone, Copy)]
struct LiveStack {
    start: usize,
    length: usize,
}

impl LiveStack {
    /// `None` if the caller is on another stack, as in a signal handler.
    fn above(start: usize, task: &Task) -> Option<Self> {
        let length = carrier::stack_depth(start)?;
        (length <= task.stack_size as usize).then_some(Self { start, length })
    }

    fn word(self, offset: u16) -> Option<usize> {
        let place = ptr::with_exposed_provenance::<usize>(self.start + usize::from(offset));
        // SAFETY: it is an aligned word of this thread's stack, which is mapped.
        (usize::from(offset) + WORD <= self.length).then(|| unsafe { place.read_volatile() })
    }

    fn holds(self, calls: &Calls) -> bool {
        let mut slots = (calls.offsets.iter().zip(calls.addresses)).take(calls.count.into());
        slots.all(|(&offset, address)| self.word(offset) == Some(address))
    }

    /// `None` if a return address is not where it should be, as when they are signed.
    #[cold]
    fn calls(self, walk: Walk) -> Option<Calls> {
        type State = (LiveStack, Option<Calls>);
        unsafe extern "C" fn visit(frame: *mut c_void, state: *mut c_void) -> c_int {
            // SAFETY: the unwinder passes a frame, and the state from below.
            let ((stack, found), address, callee_top) = unsafe {
                let state = &mut *state.cast::<State>();
                (state, _Unwind_GetIP(frame), _Unwind_GetCFA(frame))
            };
            let Some(top @ 1..) = callee_top.checked_sub(stack.start) else {
                return GO_ON;
            };
            let wanted = |calls: &Calls| top <= stack.length && usize::from(calls.count) < CALLS;
            let Some(calls) = found.filter(wanted) else {
                return END_OF_STACK;
            };
            *found = calls.and(*stack, address, top);
            GO_ON
        }
        let mut state: State = (self, Some(Calls::default()));
        // SAFETY: `visit` takes that state.
        unsafe { walk(visit, (&raw mut state).cast()) };
        // Fewer would not get past std, and would match any error.
        state.1.filter(|calls| calls.count >= 3)
    }
}

impl Calls {
    /// Adds a return `address`, which is stored in the frame that ends at the offset `top`.
    fn and(mut self, stack: LiveStack, address: usize, top: usize) -> Option<Self> {
        let index = usize::from(self.count);
        let mut offsets = (0..u16::try_from(top).ok()?).step_by(WORD).rev();
        self.offsets[index] = offsets.find(|&offset| stack.word(offset) == Some(address))?;
        self.addresses[index] = address;
        self.count += 1;
        Some(self)
    }
}
