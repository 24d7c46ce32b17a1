//! The one seam between a carrier and its threads. Everything that belongs to a thread but lives
//! in OS thread-locals moves here: the current task, scoped values and `tracing` spans.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{compiler_fence, fence};
use std::time::Duration;

use corosensei::CoroutineResult;
use selvage_scoped::raw;

use super::{BUDGET, Carrier, Runnable, bump, spans};
use crate::core::clock::Nanos;
use crate::core::task::{self, Coroutine, Home, On, Resume, SpawnError, Task, TaskPtr, Yielder};
use crate::primitive::contain;

/// Takes what a switched-out thread waits on, if it is parked, and for how long it has been out.
pub(super) type Visitor = Box<dyn FnOnce(Option<&On<'_>>, Duration)>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Woken {
    Early,
    OnTime,
}

thread_local! {
    static IN_USER_CODE: Cell<bool> = const { Cell::new(false) };
}

/// Whether a signal handler may walk this OS thread's stack. Halfway through a switch it may not.
pub(crate) fn in_user_code() -> bool {
    IN_USER_CODE.get()
}

#[inline]
fn set_in_user_code(inside: bool) {
    compiler_fence(SeqCst);
    IN_USER_CODE.set(inside);
    compiler_fence(SeqCst);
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
#[inline(never)]
fn virtual_thread_main(yielder: &Yielder, _: Resume) {
    let task = task::current();
    task.own.yielder.set(yielder);
    set_in_user_code(true);
    // SAFETY: a coroutine is made once for each task, and `resume` has installed the task.
    unsafe { task.ptr().run(None) };
    set_in_user_code(false);
}

impl Carrier {
    /// Runs a task from one of this carrier's queues until it parks, yields or ends.
    #[inline(always)]
    pub(super) fn run(&self, task: TaskPtr) {
        if task.own.yielder.get().is_null() && !self.start(task) {
            return;
        }
        bump(&self.remote.switches, 1);
        self.budget.set(BUDGET);
        // Release lets other threads read the task.
        self.remote.running.store(task.as_ptr(), Release);
        let ended = self.resume(task, Resume::Run);
        self.remote.running.store(ptr::null_mut(), Relaxed);
        if ended {
            self.end(task);
        }
    }

    #[inline(never)]
    fn start(&self, task: TaskPtr) -> bool {
        bump(&self.remote.started, 1);
        // Counted in this order, and read in the other, so that the load never misses it.
        fence(Release);
        bump(&self.remote.received, task.own.placed.get().into());
        let stack = self.stacks.borrow_mut().take(task.stack_size as usize);
        match stack {
            // SAFETY: this OS thread took the new task from its queue (task invariant 3).
            Ok(stack) => unsafe {
                task.settle(
                    Home::Carrier(&raw const self.remote.mailbox),
                    Some(self.index),
                );
                let coroutine = Coroutine::with_stack(stack, virtual_thread_main);
                *task.own.coroutine.get() = Some(ManuallyDrop::new(coroutine));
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
        self.scheduler.registry.observer.spawn_failed(&error);
        // SAFETY: this OS thread took the task from its queue, and it has not started.
        let runnable = unsafe { Runnable::new(task, &self.scheduler, Some(error)) };
        self.scheduler.hooks.discard(runnable);
    }

    /// Runs foreign code that must not switch stacks.
    fn as_os_thread<T>(&self, f: impl FnOnce() -> T) -> T {
        struct Restore(Option<TaskPtr>);
        impl Drop for Restore {
            fn drop(&mut self) {
                task::replace(self.0);
            }
        }
        let _restore = Restore(task::replace(None));
        f()
    }

    /// Returns whether the thread ended.
    #[inline(always)]
    fn resume(&self, task: TaskPtr, how: Resume) -> bool {
        task::replace(Some(task));
        // SAFETY: the task is this carrier's and is switched out, and nothing that runs inside it
        // touches its coroutine. Its bindings are on its own stack or outlive it (invariant 4).
        let result = unsafe {
            let outer = raw::replace(task.own.chain.get());
            let coroutine = (*task.own.coroutine.get()).as_mut().unwrap_unchecked();
            let result = coroutine.resume(how);
            task.own.chain.set(raw::replace(outer));
            result
        };
        task::replace(None);
        result == CoroutineResult::Return(())
    }

    #[inline(never)]
    fn end(&self, task: TaskPtr) {
        // SAFETY: the coroutine has returned, so nothing lives on its stack.
        let coroutine = unsafe { (*task.own.coroutine.get()).take().unwrap_unchecked() };
        let stack = ManuallyDrop::into_inner(coroutine).into_stack();
        self.stacks.borrow_mut().give(stack);
        task.own.yielder.set(ptr::null());
        bump(&self.remote.ended, 1);
        // Waits out whoever is still looking at the task.
        drop(self.remote.exit.lock());
        let wake_owner = |owner: &Task| {
            if !owner.signal.wake() {
                return;
            }
            if self.host.is_home_of(owner) {
                self.handoff.set(Some(owner.ptr()));
            } else {
                owner.schedule();
            }
        };
        // SAFETY: the output is stored, and the task is in no queue.
        unsafe { task.finish(wake_owner) };
    }

    /// Calls `visitor` as `task`, on its stack, if it is a live thread of this carrier.
    ///
    /// # Safety
    ///
    /// The caller is a job, which runs between threads. `visitor` neither parks nor unwinds.
    pub(crate) unsafe fn visit(&self, task: &Task, visitor: Visitor) {
        let mine = task.carrier() == Some(self.index) && task.is_on(&self.scheduler.registry);
        if mine && !task.own.yielder.get().is_null() {
            self.visitor.set(Some(visitor));
            self.resume(task.ptr(), Resume::Visit);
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

    #[inline(always)]
    fn switch_out(&self, current: &Task, on: Option<&On<'_>>) {
        if spans::in_use() || std::thread::panicking() {
            self.switch_out_with_state(current, on);
        } else {
            current.own.unwinding.set(false);
            self.suspend(current, on);
        }
    }

    /// The slow way, for a thread that has spans or a panic in the OS thread's locals.
    #[inline(never)]
    fn switch_out_with_state(&self, current: &Task, on: Option<&On<'_>>) {
        // A subscriber that panicked here would leave a parked thread running.
        let guarded = |f: &mut dyn FnMut()| {
            contain(|| self.as_os_thread(f));
        };
        let unwinding = current.is_unwinding();
        current.own.unwinding.set(unwinding);
        self.host
            .unwinding
            .set(self.host.unwinding.get() + u32::from(unwinding));
        let mut entered = spans::Entered::default();
        guarded(&mut || entered.exit_all());
        self.suspend(current, on);
        guarded(&mut || entered.enter_again());
        self.host
            .unwinding
            .set(self.host.unwinding.get() - u32::from(unwinding));
    }

    #[inline(always)]
    fn suspend(&self, current: &Task, on: Option<&On<'_>>) {
        let since = self.now.get();
        // SAFETY: the yielder is at the base of the stack that this runs on.
        let yielder = unsafe { &*current.own.yielder.get() };
        current.own.innermost.set(stack_pointer());
        set_in_user_code(false);
        while yielder.suspend(()) == Resume::Visit {
            self.call_visitor(on, since);
        }
        set_in_user_code(true);
    }

    #[cold]
    #[inline(never)]
    fn call_visitor(&self, on: Option<&On<'_>>, since: Nanos) {
        let visitor = self.visitor.take().expect("a visit has a visitor");
        visitor(on, self.now.get().since(since));
    }
}
