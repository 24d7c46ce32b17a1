//! What a thread that uses the database can do to its carrier's other threads.

use std::io::{BufWriter, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use selvage_io::net::UnixStream;
use selvage_runtime::{Runtime, sync, thread};

use crate::support::*;

#[test]
fn a_neighbour_never_sees_a_panic_that_holds_a_transaction_and_a_socket() {
    let database = selvage_testkit::Database::new();
    run_on(1, || {
        let pool = patient().max_size(1).connect(database.url())?;
        pool.script(TABLE)?;
        let (done, bystander) = (AtomicBool::new(false), std::sync::Mutex::new(()));
        together(2, |role| {
            while role == 0 && !done.load(Relaxed) {
                let _guard = bystander.lock().unwrap();
                assert!(!std::thread::panicking());
                drop(_guard);
                thread::yield_now();
            }
            if role == 0 {
                return;
            }
            let (socket, mut peer) = UnixStream::pair().unwrap();
            let doomed = || {
                pool.transaction::<()>(|tx| {
                    tx.execute(INSERT, (1,))?;
                    let _rows = tx.stream::<i64>(&format!("{ENDLESS} SELECT n FROM c"), ())?;
                    // More than the socket holds, so flushing it on the way out would park.
                    let mut writer = BufWriter::with_capacity(8 << 20, &socket);
                    writer.write_all(&vec![0; 4 << 20])?;
                    panic!("on purpose")
                })
            };
            let scoped = || thread::scope(|scope| drop(scope.spawn(doomed)));
            assert!(catch_unwind(AssertUnwindSafe(scoped)).is_err());
            drop(socket);
            assert!(peer.read_to_end(&mut Vec::new()).unwrap() < 4 << 20);
            assert!(numbers(&pool).unwrap().is_empty());
            done.store(true, Relaxed);
        });
        assert_eq!(pool.stats().opened, 1);
        Ok(())
    });
}

#[test]
fn our_mutex_and_a_std_one_may_be_held_across_a_query() {
    const SLOW: &str = "SELECT pg_sleep(0.01)";
    let database = selvage_testkit::Database::new();
    // With no spare OS thread, a waiter that did not park would deadlock the carrier.
    let runtime = Runtime::builder().carriers(1).spare_threads(0);
    let counts = runtime.build().unwrap().run(|| {
        let pool = patient().connect(database.url())?;
        let (ours, std) = (sync::Mutex::new(0), std::sync::Mutex::new(0));
        together(4, |_| {
            let mut count = ours.lock();
            *count += pool.execute(SLOW, ()).unwrap();
        });
        together(4, |_| {
            let mut count = std.lock().unwrap();
            *count += pool.execute(SLOW, ()).unwrap();
        });
        Ok([ours.into_inner(), std.into_inner()?])
    });
    assert_eq!(counts.unwrap(), [4, 4]);
}
