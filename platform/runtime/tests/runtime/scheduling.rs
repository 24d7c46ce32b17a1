//! Placement, stealing and fairness.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use selvage_runtime::cancel::Reason;
use selvage_runtime::runtime::Handle;
use selvage_runtime::{Runtime, thread, time};

use crate::support::{FOREVER, HANG_LIMIT, alone, block, ms, on, until, without_spares};

#[test]
fn an_idle_carrier_steals_from_one_that_computes() {
    without_spares(4, || {
        let arrived = AtomicUsize::new(0);
        let meet = || {
            arrived.fetch_add(1, SeqCst);
            let start = time::now();
            while arrived.load(SeqCst) < 4 {
                assert!(start.elapsed() < HANG_LIMIT, "a fork was never stolen");
                std::thread::yield_now();
            }
        };
        // Long enough for the other carriers to stop watching.
        time::sleep(ms(20))?;
        thread::scope(|scope| {
            (0..3)
                .try_for_each(|_| scope.spawn(meet).map(drop))
                .map(|()| meet())
        })?;
        Ok(())
    });
}

#[test]
fn long_lived_threads_from_one_loop_are_shared_out() {
    for scoped in [false, true] {
        on(2, || {
            thread::scope(|scope| {
                for _ in 0..200 {
                    let started = if scoped {
                        scope.spawn(|| time::sleep(FOREVER))?.thread().clone()
                    } else {
                        thread::spawn(|| time::sleep(FOREVER)).thread().clone()
                    };
                    while started.state() == thread::State::New {
                        thread::yield_now();
                    }
                }
                let carriers = Handle::current().stats().carriers;
                scope.cancel(Reason::Explicit);
                assert!(
                    carriers[0].threads.abs_diff(carriers[1].threads) <= 4,
                    "{carriers:?}"
                );
                Ok(())
            })
        });
    }
}

#[test]
fn a_policy_decides_the_carrier() {
    let runtime = Runtime::builder()
        .carriers(3)
        .placement(|thread| thread.name()?.parse().ok());
    let carriers = runtime.build().unwrap().run(|| {
        let carrier = || thread::current().carrier();
        let on = |name| {
            Ok(thread::Builder::new()
                .name(name)
                .spawn(carrier)?
                .join()?
                .unwrap())
        };
        ["2", "0", "4"]
            .into_iter()
            .map(on)
            .collect::<anyhow::Result<Vec<_>>>()
    });
    assert_eq!(carriers.unwrap(), [2, 0, 1]);
}

#[test]
fn endless_forking_starves_neither_old_forks_nor_timers() {
    fn chain<'scope>(scope: &'scope thread::Scope<'scope, '_>, stop: &'scope AtomicBool) {
        if !stop.load(SeqCst) {
            drop(scope.spawn(move || chain(scope, stop)));
        }
    }
    on(1, || {
        let stop = AtomicBool::new(false);
        thread::scope(|scope| {
            let buried = scope.spawn(|| time::sleep(ms(1)).map(|()| stop.store(true, SeqCst)))?;
            chain(scope, &stop);
            while !stop.load(SeqCst) {
                thread::scope(|inner| drop(inner.spawn(|| ())));
            }
            Ok(buried.join()??)
        })
    });
}

#[test]
fn a_tree_of_forks_runs_depth_first() {
    fn tree(depth: u32, widest: &AtomicUsize) {
        widest.fetch_max(Handle::current().stats().carriers[0].threads, SeqCst);
        if depth > 0 {
            thread::scope(|scope| {
                (0..10).for_each(|_| drop(scope.spawn(|| tree(depth - 1, widest))))
            });
        }
    }
    let widest = AtomicUsize::new(0);
    on(1, || {
        tree(4, &widest);
        Ok(())
    });
    // Breadth first, all 1,111 inner threads would hold a stack at once.
    assert!(widest.into_inner() < 800);
}

#[test]
fn ids_are_unique_across_carriers() {
    let ids = on(2, || {
        let batch = || {
            (0..3000)
                .map(|_| thread::spawn(|| ()).thread().id())
                .collect::<Vec<_>>()
        };
        let batches = [thread::spawn(batch), thread::spawn(batch)];
        Ok(batches
            .into_iter()
            .flat_map(|batch| batch.join().unwrap())
            .collect::<HashSet<_>>())
    });
    assert_eq!(ids.len(), 6000);
}

#[test]
fn an_idle_runtime_never_wakes() {
    fn wakes() -> usize {
        let of_thread = |entry: std::io::Result<std::fs::DirEntry>| {
            let status = std::fs::read_to_string(entry.ok()?.path().join("status")).ok()?;
            let count = status
                .lines()
                .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))?;
            count
                .trim()
                .parse::<usize>()
                .ok()
                .filter(|_| status.starts_with("Name:\tselvage"))
        };
        std::fs::read_dir("/proc/self/task")
            .unwrap()
            .filter_map(of_thread)
            .sum()
    }
    alone(&[], || {
        let runtime = Runtime::builder().carriers(2).build().unwrap();
        let parked = thread::Builder::new().runtime(&runtime.handle());
        let nested = || thread::scope(|scope| drop(scope.spawn(|| time::sleep(FOREVER))));
        let _parked = parked.spawn(nested).unwrap();
        until(|| {
            let before = (wakes(), runtime.handle().stats().carriers[0].busy);
            std::thread::sleep(ms(300));
            before.0 > 0 && before == (wakes(), runtime.handle().stats().carriers[0].busy)
        });
    });
}

#[test]
fn a_runtime_stops_right_after_wakes_between_carriers() {
    for _ in 0..200 {
        let trips = on(2, || {
            let (sender, receiver) = selvage_runtime::sync::bounded(0);
            thread::spawn(move || (0..50).try_for_each(|trip| sender.send(trip)));
            Ok(receiver.iter().count())
        });
        assert_eq!(trips, 50);
    }
}

#[test]
fn a_carrier_that_keeps_stealing_still_serves_its_sockets() {
    let (left, right) = crate::support::socket_pair();
    let ran = AtomicUsize::new(0);
    let slow_fork = || {
        if ran.fetch_add(1, SeqCst) == 0 {
            rustix::io::write(&left, b"x").unwrap();
        }
        block(ms(2));
    };
    let read = || right.recv(&mut [0], None).map(|_| ran.load(SeqCst));
    without_spares(2, || {
        thread::scope(|scope| {
            let reader = thread::Builder::new().spread().spawn_scoped(scope, read)?;
            until(|| reader.thread().state() == thread::State::Parked);
            (0..12).try_for_each(|_| scope.spawn(slow_fork).map(drop))?;
            // This carrier stays blocked, so the reader's takes the forks one by one.
            while ran.load(SeqCst) < 12 {
                block(ms(1));
            }
            assert!(reader.join()?? < 6);
            Ok(())
        })
    });
}

#[test]
fn a_scope_that_replaces_each_child_as_it_ends_stays_shared_out() {
    on(2, || {
        thread::scope(|scope| {
            let mut children = std::collections::VecDeque::new();
            for _ in 0..1500 {
                let child = scope.spawn(|| time::sleep(FOREVER))?;
                while child.thread().state() == thread::State::New {
                    thread::yield_now();
                }
                children.push_back(child);
                if children.len() == 261 {
                    let oldest = children.pop_front().unwrap();
                    oldest.cancel();
                    oldest.join()?.unwrap_err();
                }
            }
            let carriers = Handle::current().stats().carriers;
            scope.cancel(Reason::Explicit);
            assert!(carriers.iter().all(|one| one.threads > 100), "{carriers:?}");
            Ok(())
        })
    });
}
