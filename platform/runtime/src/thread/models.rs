//! loom models of parking, cancellation and the end of a scope, on the shipped code.

use std::panic::Location;

use loom::sync::Arc;
use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::Ordering::Relaxed;

use super::{Scope, ScopedJoinHandle};
use crate::cancel::{Reason, Token};
use crate::core::task::{self, Home, OsParker, Spec, Task};
use crate::lowlevel::wait::{self, On, Waker};
use crate::thread;

fn model(f: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(f);
}

/// Forks onto a loom thread, by the steps that a carrier or an offload worker takes.
fn fork<'scope, T: Send>(
    scope: &'scope Scope<'scope, '_>,
    f: impl FnOnce() -> T + Send + 'scope,
) -> Option<ScopedJoinHandle<'scope, T>> {
    let (node, chain) = scope.admit_child().ok()?.0;
    let (name, registry, locals) = (None, std::ptr::null(), None);
    let spec = Spec {
        name,
        spawned_at: Location::caller(),
        registry,
        stack_size: 0,
        scope: node,
        chain,
        locals,
    };
    // SAFETY: the scope waits for the task, which runs once, on one thread.
    unsafe {
        let handle = task::create(spec, &mut None, f);
        let task = handle.ptr();
        task.join_parent(node).unwrap();
        loom::thread::spawn(move || {
            task.settle(Home::Os(OsParker::current()), None);
            crate::core::task::replace(Some(task));
            task.run(None);
            crate::core::task::replace(None);
            task.finish(Task::wake);
        });
        Some(ScopedJoinHandle::new(handle))
    }
}

#[test]
fn loom_no_wake_is_lost_and_each_publishes_its_writes() {
    model(|| {
        let flags = Arc::new([AtomicBool::new(false), AtomicBool::new(false)]);
        for index in 0..2 {
            let (flags, waker) = (flags.clone(), Waker::current());
            loom::thread::spawn(move || {
                flags[index].store(true, Relaxed);
                waker.wake();
            });
        }
        while !flags.iter().all(|flag| flag.load(Relaxed)) {
            assert_eq!(wait::park(On::new("flags"), None), Ok(()));
        }
    });
}

#[test]
fn loom_cancellation_racing_a_fork_reaches_the_child() {
    model(|| {
        let token = Token::new();
        let canceller = token.clone();
        loom::thread::spawn(move || canceller.cancel(Reason::Shutdown));
        token.run(|| {
            thread::scope(|scope| {
                let child = fork(scope, thread::park);
                scope.join().unwrap();
                let parked = child.map(|child| child.join().unwrap());
                assert!(
                    parked.is_none_or(|parked| parked.unwrap_err().reason() == Reason::Shutdown)
                );
            });
        });
    });
}

#[test]
fn loom_a_child_cancels_its_parked_sibling() {
    model(|| {
        thread::scope(|scope| {
            let sibling = fork(scope, thread::park).unwrap();
            fork(scope, || scope.cancel(Reason::SiblingFailed));
            scope.join().unwrap();
            assert_eq!(
                sibling.join().unwrap().unwrap_err().reason(),
                Reason::SiblingFailed
            );
        });
    });
}

#[test]
fn loom_a_value_is_taken_or_dropped_exactly_once() {
    for join in [false, true] {
        model(move || {
            let value = Arc::new(());
            thread::scope(|scope| {
                let child = fork(scope, || value.clone()).unwrap();
                if join {
                    child.join().unwrap();
                }
            });
            assert_eq!(Arc::strong_count(&value), 1);
        });
    }
}
