//! What a virtual thread runs on: a stack with a block of thread-locals or, in a process that can
//! have no blocks, an OS thread that takes turns with its carrier.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::{Task, TaskPtr};
use crate::core::stack::Stack;
use crate::core::tls::{self, Blocks, register};
use crate::primitive::lock;

pub(super) type Yielder = corosensei::Yielder<Resume, Suspend>;

/// Why a carrier switches to a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resume {
    Run,
    /// To call the carrier's visitor on the thread's stack, and switch out again.
    Visit,
}

/// Why a thread switches out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Suspend {
    Park,
    /// It needs its carrier, which has moved to another OS thread.
    Rejoin,
}

pub(crate) enum Context {
    Stack(ManuallyDrop<corosensei::Coroutine<Resume, Suspend, (), Stack>>),
    OsThread(Arc<Turns>),
}

thread_local! {
    static TURNS: Cell<*const Turns> = const { Cell::new(std::ptr::null()) };
}

impl Context {
    #[inline]
    pub(crate) fn on_stack(task: TaskPtr, stack: Stack, main: impl FnOnce() + 'static) -> Self {
        task.own.thread_pointer.set(stack.thread_pointer());
        let main = move |yielder: &Yielder, _| {
            task.own.yielder.set(yielder);
            main();
        };
        Self::Stack(ManuallyDrop::new(corosensei::Coroutine::with_stack(
            stack, main,
        )))
    }

    #[cold]
    pub(crate) fn on_os_thread(
        task: &Task,
        main: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        let turns = Arc::new(Turns::default());
        let shared = turns.clone();
        let os_thread = std::thread::Builder::new().name(task.label().replace('\0', ""));
        os_thread
            .stack_size(task.stack_size as usize)
            .spawn(move || {
                TURNS.set(Arc::as_ptr(&shared));
                shared.resumed.take();
                main();
                shared.suspended.put(None);
            })
            .map_err(|cause| {
                let hint = "check the memory limit, `ulimit -u` and the container's limit on pids";
                io::Error::new(
                    cause.kind(),
                    format!("no OS thread for it: {cause}; {hint}"),
                )
            })?;
        Ok(Self::OsThread(turns))
    }

    /// For a context that has returned.
    #[inline]
    pub(crate) fn into_stack(self) -> Option<Stack> {
        match self {
            Self::Stack(coroutine) => Some(ManuallyDrop::into_inner(coroutine).into_stack()),
            Self::OsThread(_) => None,
        }
    }
}

impl Task {
    /// The blocks, if this task runs on one. For the task itself.
    #[inline]
    pub(crate) fn blocks(&self) -> Option<&'static Blocks> {
        (self.own.thread_pointer.get() != 0).then(|| tls::blocks().ok())?
    }

    /// Runs the thread until it switches out, or gives `None` when it ends.
    ///
    /// # Safety
    ///
    /// The task has a context, made with `blocks`, and is switched out. The caller is its carrier.
    #[inline(always)]
    pub(crate) unsafe fn resume(&self, blocks: Option<&Blocks>, how: Resume) -> Option<Suspend> {
        // SAFETY: by the caller's promise. Nothing in the task touches its context. If the carrier
        // moves meanwhile, it does not visit a revoked task, nor run it until it is queued after this
        // call. The compiler cannot see through a switch of stacks, and none unwinds.
        unsafe {
            match (*self.own.context.get()).as_mut().unwrap_unchecked() {
                Context::Stack(coroutine) => {
                    self.own.os_pointer.set(register::get());
                    let (blocks, pointer) =
                        (blocks.unwrap_unchecked(), self.own.thread_pointer.get());
                    blocks
                        .run_on(
                            pointer,
                            #[inline(always)]
                            || coroutine.resume(how),
                        )
                        .as_yield()
                }
                Context::OsThread(turns) => turns.resume(how),
            }
        }
    }

    /// Switches back to whoever resumed the thread.
    ///
    /// # Safety
    ///
    /// This is the calling virtual thread's task, and it is inside the runtime.
    #[inline(always)]
    pub(crate) unsafe fn suspend(&self, why: Suspend) -> Resume {
        // SAFETY: by the caller's promise, the yielder is at the base of this stack, or else this
        // OS thread's first frame holds the turns.
        unsafe {
            match self.own.yielder.get().as_ref() {
                Some(yielder) => yielder.suspend(why),
                None => (*TURNS.get()).suspend(why),
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Turns {
    resumed: Slot<Resume>,
    suspended: Slot<Option<Suspend>>,
}

impl Turns {
    #[cold]
    fn resume(&self, how: Resume) -> Option<Suspend> {
        self.resumed.put(how);
        self.suspended.take()
    }

    #[cold]
    fn suspend(&self, why: Suspend) -> Resume {
        self.suspended.put(Some(why));
        self.resumed.take()
    }
}

struct Slot<T>(Mutex<Option<T>>, Condvar);

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(Mutex::new(None), Condvar::new())
    }
}

impl<T> Slot<T> {
    fn put(&self, value: T) {
        *lock(&self.0) = Some(value);
        self.1.notify_one();
    }

    fn take(&self) -> T {
        let filled = self.1.wait_while(lock(&self.0), |slot| slot.is_none());
        (filled.unwrap_or_else(PoisonError::into_inner).take()).expect("it was filled")
    }
}
