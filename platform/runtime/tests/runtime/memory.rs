//! Many threads, the limits on them, and getting their memory back.

use selvage_runtime::cancel::Reason;
use selvage_runtime::runtime::Handle;
use selvage_runtime::thread::{self, Builder, JoinError};
use selvage_runtime::time;

use crate::support::{FOREVER, alone, assert_has, has_blocks, memory, on, until};

fn mappings_allowed() -> usize {
    std::fs::read_to_string("/proc/sys/vm/max_map_count")
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

/// Parks up to `count` threads. Returns how many, and why no more.
fn park(count: usize, meanwhile: impl FnOnce()) -> (usize, Option<String>) {
    thread::scope(|scope| {
        let mut threads = Vec::new();
        let sleeper = |_| {
            scope
                .spawn(|| time::sleep(FOREVER))
                .map(|thread| threads.push(thread))
        };
        let refusal = (0..count).try_for_each(sleeper).err();
        until(|| Handle::current().stats().spawned > threads.len() as u64);
        meanwhile();
        scope.cancel(Reason::Explicit);
        scope.join().unwrap();
        let ran = threads.len();
        for thread in threads {
            thread.join().unwrap().unwrap_err();
        }
        (ran, refusal.map(|error| error.to_string()))
    })
}

#[test]
fn a_hundred_thousand_threads_park_and_give_their_memory_back() {
    // So many OS threads could use up the ids of the whole machine.
    if !has_blocks() {
        return;
    }
    alone(&[], || {
        on(2, || {
            let used = || memory("RssAnon") + memory("VmPTE");
            let (before, mut peak) = (used(), 0);
            let (parked, refusal) = park(100_000, || peak = used());
            match refusal {
                None => assert_eq!(parked, 100_000),
                // Kernels before 6.13.
                Some(refusal) => assert_has(&refusal, &["vm.max_map_count"]),
            }
            until(|| used() < before + (peak - before) / 10);
            Ok(())
        });
    });
}

#[test]
fn with_mprotect_guards_a_spawn_past_the_cap_fails_and_the_rest_go_on() {
    if !has_blocks() {
        return;
    }
    alone(&[("SELVAGE_STACK_GUARD", "mprotect")], || {
        let (parked, refusal) = on(2, || Ok(park(100_000, || ())));
        if mappings_allowed() < 200_000 {
            assert!(parked > mappings_allowed() / 3);
            assert_has(&refusal.unwrap(), &["vm.max_map_count"]);
        } else {
            assert!(parked > 90_000);
        }
    });
}

#[test]
fn a_child_that_gets_no_stack_fails_its_scope() {
    alone(&[], || {
        on(1, || {
            let room = Some(memory("VmSize") as u64 * 1024 + (1 << 30));
            let limit = rustix::process::Rlimit {
                current: room,
                maximum: room,
            };
            rustix::process::setrlimit(rustix::process::Resource::As, limit)?;
            thread::scope(|scope| {
                let sibling = scope.spawn(|| time::sleep(FOREVER))?;
                let greedy = Builder::new()
                    .stack_size(1 << 30)
                    .spawn_scoped(scope, || ())?;
                assert_has(
                    &scope.join().unwrap_err().to_string(),
                    &["check the memory limit"],
                );
                assert!(matches!(greedy.join(), Err(JoinError::NotStarted(_))));
                assert_eq!(sibling.join()?.unwrap_err().reason(), Reason::SiblingFailed);
                anyhow::Ok(())
            })?;
            let unjoined = || {
                thread::scope(|scope| {
                    drop(
                        Builder::new()
                            .stack_size(1 << 30)
                            .spawn_scoped(scope, || ()),
                    )
                })
            };
            assert_has(
                &thread::spawn(unjoined).join().unwrap_err().to_string(),
                &["check the memory limit"],
            );
            Ok(())
        });
    });
}
