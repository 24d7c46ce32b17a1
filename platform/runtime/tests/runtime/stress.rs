//! Random trees of threads that cross cancellation, panics, timeouts and shutdown.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use selvage_runtime::cancel::{self, Reason, Token};
use selvage_runtime::lowlevel::Fd;
use selvage_runtime::runtime::Driver;
use selvage_runtime::{Runtime, offload, sync, testing, thread, time};

use crate::support::{FOREVER, alone, socket_pair};

struct World {
    made: AtomicUsize,
    dropped: AtomicUsize,
    sent: AtomicUsize,
    received: AtomicUsize,
    sockets: (Fd, Fd),
    lock: sync::Mutex<()>,
    permits: sync::Semaphore,
    token: Token,
}

/// Rides in every closure and result.
struct Tracked(Arc<World>);

impl Tracked {
    fn new(world: &Arc<World>) -> Self {
        world.made.fetch_add(1, SeqCst);
        Self(world.clone())
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.0.dropped.fetch_add(1, SeqCst);
    }
}

fn act(world: &Arc<World>, random: &mut Rng, depth: u32) -> Tracked {
    let tracked = Tracked::new(world);
    let short = Duration::from_micros(random.u64(..800));
    let child = |random: &mut Rng| {
        let (captured, mut random) = (Tracked::new(world), random.fork());
        move || act(&captured.0, &mut random, depth - 1)
    };
    match random.u8(if depth == 0 { 0..7 } else { 4..16 }) {
        0 => drop(time::sleep(short)),
        1 => drop(time::sleep(FOREVER)),
        2 => drop((
            world.lock.lock(),
            cancel::with_timeout(short, || time::sleep(FOREVER)),
        )),
        3 => drop((world.permits.acquire(), time::sleep(short))),
        4 => drop(
            world
                .sent
                .fetch_add(world.sockets.0.send(b"abc", None).unwrap_or(0), SeqCst),
        ),
        5 => drop(
            world
                .received
                .fetch_add(world.sockets.1.recv(&mut [0; 2], None).unwrap_or(0), SeqCst),
        ),
        6 => resume_unwind(Box::new(Tracked::new(world))),
        7 => drop(cancel::with_timeout(short, child(random))),
        8 => drop(cancel::shield(short, child(random))),
        9 => drop(offload(child(random))),
        10 => drop(world.token.run(child(random))),
        11 => {
            let detached = thread::spawn(child(random));
            if detached.wait_timeout(short).is_err() && random.bool() {
                detached.cancel();
                drop(detached.join());
            }
        }
        _ => {
            let scope = AssertUnwindSafe(|| {
                thread::scope(|scope| {
                    let children: Vec<_> = (0..random.u8(..6))
                        .map(|_| scope.spawn(child(random)))
                        .collect();
                    child(random)();
                    match random.u8(..3) {
                        0 => scope.cancel(Reason::Explicit),
                        1 => children
                            .into_iter()
                            .flatten()
                            .for_each(|child| drop(child.join())),
                        _ => scope.join().unwrap(),
                    }
                });
            });
            drop(catch_unwind(scope));
        }
    }
    tracked
}

fn round(
    seed: u64,
    run: impl FnOnce(&(dyn Fn() -> anyhow::Result<()> + Sync)) -> anyhow::Result<()>,
) {
    let world = Arc::new(World {
        made: 0.into(),
        dropped: 0.into(),
        sent: 0.into(),
        received: 0.into(),
        sockets: socket_pair(),
        lock: sync::Mutex::new(()),
        permits: sync::Semaphore::new(2),
        token: Token::new(),
    });
    let storm = || {
        let mut random = Rng::with_seed(seed);
        for _ in 0..20 {
            let (world, mut random) = (world.clone(), random.fork());
            thread::spawn(move || act(&world, &mut random, 4));
        }
        time::sleep(Duration::from_micros(random.u64(..4000)))?;
        world.token.cancel(Reason::Explicit);
        Ok(time::sleep(Duration::from_micros(random.u64(..2000)))?)
    };
    run(&storm).unwrap();

    let world = Arc::into_inner(world).unwrap_or_else(|| panic!("seed {seed}: something leaked"));
    assert_eq!(
        world.made.into_inner(),
        world.dropped.into_inner(),
        "seed {seed}"
    );
    assert!(
        world.lock.try_lock().is_some() && world.permits.available_permits() == 2,
        "seed {seed}"
    );
    let (sender, receiver) = world.sockets;
    drop(sender);
    let unread = std::iter::repeat_with(|| receiver.recv(&mut [0; 4096], None).unwrap());
    let unread: usize = unread.take_while(|&count| count > 0).sum();
    assert_eq!(
        world.received.into_inner() + unread,
        world.sent.into_inner(),
        "seed {seed}"
    );
}

/// `SELVAGE_STRESS_ROUNDS` asks for a longer run.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SELVAGE_STRESS_ROUNDS").map_or(100, |rounds| rounds.parse().unwrap())
}

#[test]
fn nothing_hangs_leaks_or_drops_twice_on_either_driver() {
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    alone(&[], || {
        let mut before = None;
        for seed in seeds() {
            for driver in [Driver::Auto, Driver::Epoll] {
                let runtime = Runtime::builder()
                    .driver(driver)
                    .carriers(3)
                    .ring_entries(4)
                    .offload_threads(500);
                round(seed, |storm| runtime.build()?.run(storm));
            }
            let before = *before.get_or_insert_with(|| {
                std::thread::sleep(Duration::from_millis(100));
                descriptors()
            });
            // Offload workers close theirs as they exit.
            crate::support::until(|| descriptors() <= before);
        }
    });
}

#[test]
fn nothing_hangs_leaks_or_drops_twice_in_any_order() {
    for seed in seeds().take(20) {
        round(seed, |storm| testing::run_seeded(seed, storm));
    }
}
