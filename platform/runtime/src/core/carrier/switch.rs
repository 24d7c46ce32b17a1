//! The one seam between a carrier and its threads: starting, resuming, parking and ending them.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::fence;
use std::time::Duration;

use selvage_scoped::raw;

use super::{BUDGET, CARRIER, Carrier, Runnable, bump};
use crate::core::clock::{self, Nanos};
use crate::core::task::{self, Context, Home, On, Resume, SpawnError, Suspend, Task, TaskPtr};
use crate::core::{OsThread, meter, spans};
use crate::primitive::contain;

/// Takes what a switched-out thread waits on, if it is parked, and for how long it has been out.
pub(super) type Visitor = Box<dyn FnOnce(Option<&On<'_>>, Duration)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Woken {
    Early,
    OnTime,
}

/// The carrier went to another OS thread while this task ran, and the caller must leave it alone.
/// The task has switched out, and is in no queue.
pub(super) struct HandedOff(pub(super) TaskPtr);

thread_local! {
    static STACK_BASE: Cell<usize> = const { Cell::new(0) };
}

/// How far below the start of the calling virtual thread's stack `address` is.
pub(crate) fn stack_depth(address: usize) -> Option<usize> {
    STACK_BASE.get().checked_sub(address)
}

/// An address just below the calling frame, or 0 where it would not be used.
#[inline(always)]
fn stack_pointer() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        let address: usize;
        // SAFETY: this only reads a register.
        unsafe {
            std::arch::asm!("lea {}, [rsp - 32]", out(reg) address, options(nomem, nostack, preserves_flags))
        };
        address
    }
    #[cfg(not(target_arch = "x86_64"))]
    0
}

/// The bottom frame of every virtual thread. Traces are cut at its name.
///
/// # Safety
///
/// It is called once, on the task's own context, as `carrier` first resumes it.
#[inline(never)]
unsafe fn virtual_thread_main(task: TaskPtr, carrier: *const Carrier) {
    STACK_BASE.set((&raw const task).addr());
    CARRIER.set(carrier);
    task::replace(Some(task));
    // SAFETY: a carrier outlives its tasks, whose bindings outlive them (task invariant 4).
    // Nothing here unwinds.
    unsafe {
        let carrier = &*carrier;
        let run = || {
            carrier.begin_run(&task);
            task.lease.leave();
            let default = contain(|| spans::wrap_default(carrier.index));
            meter::inherit(&task, || task.run(None));
            drop(default);
            task.blocks().inspect(|blocks| blocks.clear_libc());
            if !task.lease.enter() {
                carrier.rejoin(&task);
            }
        };
        raw::replace(task.own.chain);
        task::with_host(&carrier.host, || {
            clock::with_virtual(carrier.scheduler.clock(), run)
        });
        // An OS thread has yet to drop its thread-locals, and by then is no task.
        raw::replace(raw::Chain::EMPTY);
    }
    task::replace(None);
    CARRIER.set(ptr::null());
}

impl Carrier {
    /// Runs a task from one of this carrier's queues until it parks, yields or ends.
    #[inline(always)]
    pub(super) fn run(&self, task: TaskPtr) -> Result<(), HandedOff> {
        if !task.is_started() && !self.start(task) {
            return Ok(());
        }
        bump(&self.remote.switches, 1);
        // Release lets other threads read the task.
        self.remote.running.store(task.as_ptr(), Release);
        // SAFETY: the task is this carrier's, and is switched out.
        let out = unsafe { task.resume(self.blocks, Resume::Run) };
        if out == Some(Suspend::Rejoin) {
            return Err(HandedOff(task));
        }
        self.remote.running.store(ptr::null_mut(), Relaxed);
        if out.is_none() {
            self.end(task);
        }
        Ok(())
    }

    #[inline(never)]
    fn start(&self, task: TaskPtr) -> bool {
        bump(&self.remote.started, 1);
        // Counted in this order, and read in the other, so that the load never misses it.
        fence(Release);
        bump(&self.remote.received, task.own.placed.get().into());
        let carrier = ptr::from_ref(self).expose_provenance();
        // SAFETY: a context calls this once, when it is first resumed.
        let main =
            move || unsafe { virtual_thread_main(task, ptr::with_exposed_provenance(carrier)) };
        let context = match self.blocks {
            Some(blocks) => {
                let stack = self
                    .stacks
                    .borrow_mut()
                    .take(blocks, task.stack_size as usize);
                stack.map(|stack| Context::on_stack(task, stack, main))
            }
            None => Context::on_os_thread(&task, main),
        };
        match context {
            // SAFETY: this carrier took the new task from its queue (task invariant 3).
            Ok(context) => unsafe {
                task.settle(
                    Home::Carrier(&raw const self.remote.mailbox),
                    Some(self.index),
                );
                *task.own.context.get() = Some(context);
                true
            },
            Err(error) => {
                self.fail_to_start(task, error);
                false
            }
        }
    }

    #[cold]
    fn fail_to_start(&self, task: TaskPtr, error: std::io::Error) {
        bump(&self.remote.ended, 1);
        let error = SpawnError::Resources(error);
        // SAFETY: this carrier took the task from its queue, and it has not started.
        let runnable = unsafe { Runnable::new(task, &self.scheduler, Some(error)) };
        self.scheduler.hooks.discard(runnable);
    }

    #[inline(never)]
    fn end(&self, task: TaskPtr) {
        // SAFETY: the context has returned, so nothing lives on its stack.
        unsafe {
            let context = (*task.own.context.get()).take().unwrap_unchecked();
            if let (Some(stack), Some(blocks)) = (context.into_stack(), self.blocks) {
                self.stacks.borrow_mut().give(blocks, stack);
            }
        }
        bump(&self.remote.ended, 1);
        // Waits out whoever is still looking at the task.
        drop(self.remote.exit.lock());
        let wake_owner = |owner: &Task| {
            if !owner.signal.wake() {
                return;
            }
            if self.host.is_home_of(owner) {
                self.next.set(Some(owner.ptr()));
            } else {
                owner.schedule();
            }
        };
        // SAFETY: the output is stored, and the task is in no queue.
        unsafe { task.finish(wake_owner) };
    }

    /// Calls `visitor` as `task`, on its stack, if it is a thread that this carrier has switched out.
    ///
    /// # Safety
    ///
    /// The caller is a job, which runs between threads. `visitor` neither parks nor unwinds.
    pub(crate) unsafe fn visit(&self, task: &Task, visitor: Visitor) {
        let mine = task.carrier() == Some(self.index) && task.is_on(&self.scheduler.registry);
        // SAFETY: no thread of this carrier runs during a job, but those that have lost their lease.
        unsafe {
            if mine && !task.lease.is_revoked() && (*task.own.context.get()).is_some() {
                self.visitor.set(Some(visitor));
                task.resume(self.blocks, Resume::Visit);
            }
        }
    }

    /// Parks the running thread until it is woken or `until` comes.
    ///
    /// Callers inline it all the way up: after a switch, the processor mispredicts every return.
    #[inline(always)]
    pub(crate) fn park(&self, current: &Task, on: &On<'_>, until: Nanos) -> Woken {
        if until <= self.now.get() {
            return Woken::OnTime;
        }
        if !current.signal.park() {
            return Woken::Early;
        }
        let timer =
            (until != Nanos::NEVER).then(|| self.timers.borrow_mut().insert(until, current.ptr()));
        self.switch_out(current, Some(on));
        current.signal.resume();
        match timer.map(|timer| self.timers.borrow_mut().remove(timer)) {
            Some(true) => Woken::OnTime,
            _ => Woken::Early,
        }
    }

    /// Lets every other ready thread, timer and completion go first.
    pub(crate) fn yield_now(&self, current: &Task) {
        self.host.push_ready(current.ptr());
        self.until_poll.set(self.until_poll.get() / 4);
        self.switch_out(current, None);
    }

    /// Leaves the OS thread that a thread was left with, and returns once its carrier runs it again.
    #[cold]
    #[inline(never)]
    pub(super) fn rejoin(&self, current: &Task) {
        meter::end_run(current);
        // SAFETY: it is the running task, and is inside the runtime.
        unsafe { current.suspend(Suspend::Rejoin) };
        current.lease.renew();
        current.own.overran.set(true);
        self.begin_run(current);
    }

    #[inline(always)]
    fn switch_out(&self, current: &Task, on: Option<&On<'_>>) {
        let since = self.now.get();
        current.own.innermost.set(stack_pointer());
        meter::end_run(current);
        // SAFETY: it is the running task, and is inside the runtime.
        while unsafe { current.suspend(Suspend::Park) } == Resume::Visit {
            self.call_visitor(on, since);
        }
        self.begin_run(current);
    }

    #[inline(always)]
    fn begin_run(&self, current: &Task) {
        current.own.budget.set(BUDGET);
        current.own.runs.set(current.own.runs.get().wrapping_add(1));
        meter::begin_run(current);
        if self.blocks.is_none() {
            self.remote.set_os_thread(OsThread::current());
        }
    }

    #[cold]
    #[inline(never)]
    fn call_visitor(&self, on: Option<&On<'_>>, since: Nanos) {
        let visitor = self.visitor.take().expect("a visit has a visitor");
        visitor(on, self.now.get().since(since));
    }
}
