//! A task's closure and output, stored in one block with its record.
//!
//! ```text
//! ┌──────┬──────────────────────────────┐
//! │ Task │ closure and span ► output    │   one cached block, or an allocation if larger
//! └──────┴──────────────────────────────┘
//! ```

use std::alloc::Layout;
use std::any::Any;
use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tracing::Span;

use super::memory::{self, BLOCK};
use super::{JoinError, Panic, SpawnError, Spec, Task, TaskPtr, TaskRef};
use crate::primitive::contain;

pub(crate) type Output<T> = Result<T, JoinError>;

pub(super) struct Vtable {
    /// Runs the closure or, given a reason, drops it.
    pub(super) run: unsafe fn(TaskPtr, Option<SpawnError>),
    layout: Layout,
    output_offset: usize,
}

#[repr(C)]
struct Block<F, T> {
    task: Task,
    stage: UnsafeCell<Stage<F, T>>,
}

#[repr(C)]
union Stage<F, T> {
    start: ManuallyDrop<(F, Span)>,
    output: ManuallyDrop<Output<T>>,
}

impl<F: FnOnce() -> T, T> Block<F, T> {
    const VTABLE: Vtable = Vtable {
        run: Self::run,
        layout: if size_of::<Self>() <= BLOCK.size() && align_of::<Self>() <= BLOCK.align() {
            BLOCK
        } else {
            Layout::new::<Self>()
        },
        output_offset: std::mem::offset_of!(Self, stage),
    };

    unsafe fn run(task: TaskPtr, abandoned: Option<SpawnError>) {
        // SAFETY: this vtable is only ever stored in a `Block<F, T>`.
        let stage = unsafe { (*task.as_ptr().cast::<Self>()).stage.get() };
        let result = catch_unwind(AssertUnwindSafe(|| {
            // SAFETY: a task runs once, so the closure is still there.
            let (f, span) = unsafe { ManuallyDrop::take(&mut (*stage).start) };
            let _life = Life::begin(&task, abandoned.is_none());
            match abandoned {
                None => {
                    let value = span.in_scope(f);
                    match task.take_incomplete() {
                        // SAFETY: the task is still running.
                        Some(mark) if unsafe { task.end_incomplete(mark) } => {
                            Err(JoinError::Incomplete(mark))
                        }
                        _ => Ok(value),
                    }
                }
                Some(why) => Err(not_started(&task, why)),
            }
        }));
        let output = result.unwrap_or_else(|payload| Err(panicked(&task, payload)));
        let needs_owner = std::mem::needs_drop::<T>() || output.is_err();
        // SAFETY: the handle reads the stage only after `offer_output` or `publish`.
        unsafe {
            stage.write(Stage {
                output: ManuallyDrop::new(output),
            })
        };
        if needs_owner && !task.offer_output() {
            // SAFETY: the handle went first, so the output is ours.
            let discard = || unsafe { ManuallyDrop::drop(&mut (*stage).output) };
            if let Err(payload) = catch_unwind(AssertUnwindSafe(discard)) {
                contain(|| drop(panicked(&task, payload)));
            }
        }
        // Observers, spans and destructors may have made locals, which need not be `Send`.
        loop {
            // SAFETY: the closure has returned.
            unsafe { drop_thread_locals(&task) };
            if task.own.locals.borrow().is_none() {
                break;
            }
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| drop(task.own.locals.take()))) {
                contain(|| drop(panicked(&task, payload)));
            }
        }
        task.publish();
    }
}

/// # Safety
///
/// If the task has a block, it is the caller, and borrows none of its thread-locals.
#[inline]
unsafe fn drop_thread_locals(task: &Task) {
    if let Some(blocks) = task.blocks() {
        // SAFETY: by the caller's promise.
        unsafe { blocks.run_destructors() };
    }
}

/// Brackets a thread's run: reports its start and end, and drops its locals while it can still park.
struct Life<'a> {
    task: &'a Task,
    started: bool,
}

impl<'a> Life<'a> {
    #[inline]
    fn begin(task: &'a Task, started: bool) -> Self {
        let life = Self { task, started };
        life.report(true);
        life
    }

    #[inline]
    fn report(&self, starting: bool) {
        // SAFETY: the task is running.
        if let Some(registry) = unsafe { self.task.registry() }
            && registry.reports_threads
            && self.started
        {
            registry.observer.life(self.task, starting);
        }
    }
}

impl Drop for Life<'_> {
    #[inline]
    fn drop(&mut self) {
        // A local's destructor may set another local.
        while let Some(locals) = self.task.own.locals.take() {
            drop(locals);
        }
        self.report(false);
    }
}

/// Hands a panic to the task's scope, if it has one, and otherwise to its handle.
#[cold]
fn panicked(task: &Task, payload: Box<dyn Any + Send>) -> JoinError {
    let summary = Panic::summarise(&*payload);
    let mut payload = Some(payload);
    // SAFETY: the task is still running.
    unsafe {
        task.fail_scope(|children| {
            if children.panic.is_none() {
                children.panic = payload.take();
            }
        });
    }
    JoinError::Panicked(payload.map_or(summary, Panic::new))
}

#[cold]
fn not_started(task: &Task, why: SpawnError) -> JoinError {
    if let SpawnError::Resources(error) = &why {
        let copy = std::io::Error::new(error.kind(), error.to_string());
        // SAFETY: the task has yet to finish.
        if let Some(scope) = unsafe { task.scope() } {
            scope.fail(SpawnError::Resources(copy));
        }
    }
    JoinError::NotStarted(why)
}

/// Makes a task that will run `f` in `span`, which it takes, and returns its handle's reference.
///
/// # Safety
///
/// The task must be run or abandoned, and finish, before anything that `F` or `T` borrows ends.
#[inline]
pub(crate) unsafe fn create<F, T>(spec: Spec, span: &mut Option<Span>, f: F) -> TaskRef
where
    F: FnOnce() -> T + Send,
    T: Send,
{
    let vtable = &Block::<F, T>::VTABLE;
    let memory = memory::allocate(vtable.layout);
    let this = TaskPtr(memory.cast());
    let block = memory.cast::<Block<F, T>>().as_ptr();
    // SAFETY: the memory is ours, and fits a `Block<F, T>`.
    unsafe {
        (&raw mut (*block).task).write(Task::new(this, vtable, spec));
        let start = (&raw mut (*block).stage).cast::<(F, Span)>();
        (&raw mut (*start).0).write(f);
        // Moving a span that was only just written stalls the processor, and most forks have none.
        (&raw mut (*start).1).write(Span::none());
        if let Some(span) = span {
            std::mem::swap(&mut (*start).1, span);
        }
    }
    TaskRef(this)
}

/// # Safety
///
/// The task has finished with an output of type `T`, which is the caller's and is taken once.
#[inline]
pub(crate) unsafe fn take_output<T>(task: &Task) -> Output<T> {
    // SAFETY: by the caller's promise; `repr(C)` puts the output at the start of the stage.
    unsafe {
        let output = task.ptr().as_ptr().byte_add(task.vtable.output_offset);
        output.cast::<Output<T>>().read()
    }
}

/// # Safety
///
/// No reference to the task remains.
pub(super) unsafe fn free(task: TaskPtr) {
    let layout = task.vtable.layout;
    // SAFETY: by the caller's promise. The closure and output have been moved out or dropped.
    unsafe {
        task.as_ptr().drop_in_place();
        memory::free(task.0.cast(), layout);
    }
}
