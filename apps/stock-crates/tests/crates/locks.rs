//! One thread parks inside a lock or a loader until a whole crowd is waiting for it.

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::support::{CROWD, Meeting, crowd, parks, together};

/// `get` must run the loader that it is given once, and give its value to the whole crowd.
fn loads_once(get: impl Fn(&dyn Fn() -> usize) -> usize + Sync) {
    let loads = AtomicUsize::new(0);
    let values = crowd(|me, meeting| {
        meeting.arrive();
        get(&|| {
            meeting.wait();
            loads.fetch_add(1, SeqCst);
            me
        })
    });
    assert_eq!(loads.into_inner(), 1);
    assert_eq!(values, [values[0]; CROWD]);
}

/// `update` must replace a count, which starts at 0, for one thread at a time. It returns the new one.
fn excludes(update: impl Fn(&dyn Fn(usize) -> usize) -> usize + Sync) {
    let mut counts = crowd(|_, meeting| {
        meeting.arrive();
        update(&|count| {
            meeting.wait();
            count + 1
        })
    });
    counts.sort();
    assert_eq!(counts, Vec::from_iter(1..=CROWD));
}

#[test]
fn moka_runs_one_loader_for_a_key() {
    parks(|| {
        let cache = moka::sync::Cache::new(100);
        loads_once(|load| cache.get_with("key", load));
    });
}

#[test]
fn moka_overlaps_the_loaders_of_different_keys() {
    parks(|| {
        let cache = moka::sync::Cache::new(100);
        crowd(|me, meeting| cache.get_with(me, || meeting.meet()));
    });
}

#[test]
fn dashmap_holds_an_entry_across_a_park() {
    parks(|| {
        let map = dashmap::DashMap::new();
        loads_once(|load| *map.entry("key").or_insert_with(load));
    });
}

#[test]
fn once_cell_runs_one_initialiser() {
    parks(|| {
        let cell = once_cell::sync::OnceCell::new();
        loads_once(|load| *cell.get_or_init(load));
    });
}

#[test]
fn parking_lot_mutex_excludes_across_a_park() {
    parks(|| {
        let mutex = parking_lot::Mutex::new(0);
        excludes(|next| {
            let mut count = mutex.lock();
            *count = next(*count);
            *count
        });
    });
}

#[test]
fn parking_lot_reentrant_mutex_admits_only_its_owner() {
    parks(|| {
        let mutex = parking_lot::ReentrantMutex::new(Cell::new(0));
        excludes(|next| {
            let outer = mutex.lock();
            let count = next(outer.get());
            mutex.lock().set(count);
            count
        });
    });
}

#[test]
fn crossbeam_channel_hands_over_with_no_buffer() {
    parks(|| {
        let (sender, receiver) = crossbeam_channel::bounded(0);
        let (_open, silent) = crossbeam_channel::bounded::<usize>(0);
        let receivers = Meeting::default();
        let mut received = together(2 * CROWD, |me| {
            if me < CROWD {
                receivers.wait();
                sender.send(me).unwrap();
                return None;
            }
            receivers.arrive();
            crossbeam_channel::select! {
                recv(receiver) -> message => message.ok(),
                recv(silent) -> message => panic!("got {message:?}"),
            }
        })
        .split_off(CROWD);
        received.sort();
        assert_eq!(received, Vec::from_iter((0..CROWD).map(Some)));
    });
}

/// Makes connections that know whether they are in use.
struct Connections;

impl r2d2::ManageConnection for Connections {
    type Connection = AtomicBool;
    type Error = Infallible;

    fn connect(&self) -> Result<AtomicBool, Infallible> {
        Ok(AtomicBool::new(false))
    }

    fn is_valid(&self, _: &mut AtomicBool) -> Result<(), Infallible> {
        Ok(())
    }

    fn has_broken(&self, _: &mut AtomicBool) -> bool {
        false
    }
}

#[test]
fn r2d2_shares_two_connections_among_a_crowd() {
    parks(|| {
        let pool = r2d2::Pool::builder().max_size(2);
        let pool = pool.build(Connections).unwrap();
        crowd(|_, meeting| {
            meeting.arrive();
            let in_use = pool.get().unwrap();
            assert!(!in_use.swap(true, SeqCst));
            meeting.wait();
            in_use.store(false, SeqCst);
        });
        assert_eq!(pool.state().idle_connections, 2);
    });
}
