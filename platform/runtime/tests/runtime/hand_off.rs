//! A thread that blocks or computes loses its carrier, and the others go on.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use selvage_runtime::lowlevel::Interest;
use selvage_runtime::runtime::Handle;
use selvage_runtime::{Runtime, cancel, sync, testing, thread, time};

use crate::support::{HANG_LIMIT, alone, assert_has, block, ms, on, socket_pair, together, until};

/// Computes until the carrier has moved to another OS thread.
fn lose_carrier() {
    let (runtime, me) = (Handle::current(), thread::current().id());
    while !runtime
        .stalls()
        .iter()
        .any(|stall| stall.handed_off && stall.thread.id() == me)
    {}
}

#[test]
fn threads_that_spin_or_block_wait_for_each_other_on_one_carrier() {
    let arrived = AtomicUsize::new(0);
    let (reader, writer) = std::io::pipe().unwrap();
    together(40, |me| {
        if arrived.fetch_add(1, SeqCst) == 39 {
            (&writer).write_all(&[0; 36]).unwrap();
        }
        match me {
            0..4 => while arrived.load(SeqCst) < 40 {},
            _ => (&reader).read_exact(&mut [0]).unwrap(),
        }
    });
}

#[test]
fn a_thread_without_its_carrier_can_do_all_that_others_can() {
    thread_local!(static MINE: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });
    on(1, || {
        MINE.set(7);
        let (id, (left, right)) = (std::thread::current().id(), socket_pair());
        let (sender, receiver) = sync::bounded(1);
        let away = || {
            assert_eq!((MINE.get(), std::thread::current().id()), (7, id));
            lose_carrier();
        };
        away();
        time::sleep(ms(1))?;
        away();
        thread::yield_now();
        away();
        thread::spawn(lose_carrier).join()?;
        away();
        thread::scope(|scope| anyhow::Ok(scope.spawn(|| sender.send(1))?.join()??))?;
        away();
        assert_eq!(receiver.recv()?, 1);
        away();
        assert_eq!(left.send(b"hi", None)?, 2);
        away();
        assert_eq!(right.recv(&mut [0; 8], None)?, 2);
        away();
        let spin = || while cancel::check().is_ok() {};
        cancel::with_timeout(ms(20), spin);
        let panics = thread::spawn(|| {
            lose_carrier();
            panic!("far from home")
        });
        assert!(panics.join().is_err());
        Ok(())
    });
}

#[test]
fn an_edge_that_comes_while_the_carrier_is_away_is_not_lost() {
    on(1, || {
        let (left, right) = socket_pair();
        assert!(right.recv(&mut [0], Some(time::after(ms(1)))).is_err());
        let mut first = true;
        let read = right.io(Interest::Read, Some(time::after(HANG_LIMIT)), |fd| {
            let read = rustix::io::read(fd, &mut [0]);
            if std::mem::take(&mut first) {
                rustix::io::write(&left, b"x")?;
                lose_carrier();
                // The carrier has nothing else to do, and takes the edge as it polls.
                let polled = thread::spawn(|| time::sleep(ms(2)));
                while !polled.is_finished() {}
            }
            Ok(read?)
        });
        assert_eq!(read?, 1);
        Ok(())
    });
}

#[test]
fn neighbours_io_goes_on_and_does_not_interrupt_a_timed_call() {
    on(1, || {
        let (mut foreign, mut peer) = UnixStream::pair()?;
        foreign.set_read_timeout(Some(HANG_LIMIT))?;
        let (left, right) = socket_pair();
        let echo = thread::spawn(move || {
            while right.recv(&mut [0], None)? > 0 {
                right.send(b"x", None)?;
            }
            anyhow::Ok(())
        });
        let blocked = thread::spawn(move || foreign.read(&mut [0]));
        for _ in 0..500 {
            left.send(b"x", None)?;
            assert_eq!(left.recv(&mut [0; 8], None)?, 1);
        }
        // A closed socket is closed at once, though its carrier's first OS thread is stuck.
        drop(left);
        echo.join()??;
        peer.write_all(b"x")?;
        assert_eq!(blocked.join()??, 1);
        Ok(())
    });
}

#[test]
fn a_dump_shows_a_thread_in_a_foreign_call_and_an_offloaded_one() {
    on(1, || {
        let (reader, mut writer) = std::io::pipe()?;
        let read = || (&reader).read_exact(&mut [0]);
        thread::scope(|scope| {
            thread::Builder::new()
                .name("foreign")
                .spawn_scoped(scope, read)?;
            scope.spawn(|| selvage_runtime::offload(read))?;
            let mut dump = String::new();
            until(|| {
                dump = Handle::current().dump().to_string();
                dump.matches("blocked in ").count() == 2
            });
            writer.write_all(b"xx")?;
            for name in ["\"foreign\"", "\"offload\" #"] {
                let line = dump.lines().find(|line| line.contains(name)).unwrap();
                assert_has(line, &[" running", "blocked in ", " ms, spawned at"]);
            }
            Ok(())
        })
    });
}

#[test]
fn spares_are_capped_and_a_carrier_that_cannot_move_is_reported() {
    let runtime = Runtime::builder()
        .carriers(1)
        .spare_threads(2)
        .build()
        .unwrap();
    let (handle, (reader, mut writer)) = (runtime.handle(), std::io::pipe().unwrap());
    let (reader, builder) = (Arc::new(reader), thread::Builder::new().runtime(&handle));
    let threads = [(); 4].map(|()| {
        let reader = reader.clone();
        builder
            .spawn(move || (&*reader).read_exact(&mut [0]))
            .unwrap()
    });
    until(|| handle.stats().spare_threads == 2 && handle.stats().carriers[0].pinned_for.is_some());
    let pinned = handle
        .recent_pinning()
        .into_iter()
        .find(|pinning| !pinning.handed_off);
    assert_has(
        &pinned.unwrap().to_string(),
        &["pinned carrier 0", "blocked in "],
    );
    writer.write_all(b"xxxx").unwrap();
    threads
        .into_iter()
        .for_each(|thread| thread.join().unwrap().unwrap());
    until(|| handle.stats().carriers[0].pinned_for.is_none());
    assert_eq!(handle.stats().spare_threads, 2);
}

#[test]
fn spares_retire_and_leave_an_idle_process_with_nothing_extra() {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let held = move || (count("/proc/self/task"), count("/proc/self/fd"));
    let wakes = || {
        let tasks = std::fs::read_dir("/proc/self/task")
            .unwrap()
            .map(|task| task.unwrap().path());
        let statuses = tasks.filter_map(|task| std::fs::read_to_string(task.join("status")).ok());
        let ours = statuses.filter(|status| status.starts_with("Name:\tselvage"));
        let switches = |status: String| {
            status
                .lines()
                .find(|line| line.starts_with("voluntary"))
                .map(str::to_owned)
        };
        ours.map(switches).collect::<Vec<_>>()
    };
    alone(&[], || {
        on(1, || Ok(()));
        let runtime = Runtime::builder().carriers(2).build().unwrap();
        let (handle, before) = (runtime.handle(), held());
        let builder = thread::Builder::new().runtime(&handle);
        let threads = [(); 8].map(|()| builder.spawn(lose_carrier).unwrap());
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        assert!(handle.stats().hand_offs >= 8 && handle.stats().spare_threads > 0);
        until(|| handle.stats().spare_threads == 0 && held().0 <= before.0 && held().1 == before.1);
        until(|| {
            let before = wakes();
            std::thread::sleep(ms(300));
            wakes() == before
        });
    });
}

#[test]
fn virtual_time_waits_for_a_thread_that_has_lost_its_carrier() {
    let done = AtomicBool::new(false);
    testing::run(|| {
        thread::scope(|scope| {
            scope.spawn(|| {
                lose_carrier();
                std::thread::sleep(ms(50));
                done.store(true, SeqCst);
            })?;
            time::sleep(ms(1))?;
            assert!(done.load(SeqCst));
            Ok(())
        })
    })
    .unwrap();
}

#[test]
fn a_seeded_mix_of_blocking_computing_and_parking_loses_nothing() {
    const THREADS: u64 = 48;
    const STEPS: u64 = 60;
    let (foreign, ours) = (Mutex::new(0), sync::Mutex::new(0));
    let step = |random: &mut fastrand::Rng| match random.u8(..6) {
        0 => block(ms(random.u64(..3))),
        1 => {
            let until = std::time::Instant::now() + ms(random.u64(..4));
            while std::time::Instant::now() < until {
                drop(thread::current());
            }
        }
        2 => time::sleep(ms(random.u64(..2))).unwrap(),
        3 => std::thread::sleep(ms(random.u64(..2))),
        4 => thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| vec![0_u8; 99])))),
        _ => thread::yield_now(),
    };
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for round in 0..STEPS {
            step(&mut random);
            let (mut foreign, mut ours) = (foreign.lock().unwrap(), ours.lock());
            let before = (*foreign, *ours);
            if round % 16 == 0 {
                step(&mut random);
            }
            (*foreign, *ours) = (before.0 + 1, before.1 + 1);
        }
    };
    let hand_offs = on(2, || {
        thread::scope(|scope| {
            (0..THREADS).try_for_each(|seed| scope.spawn(move || work(seed)).map(drop))
        })?;
        Ok(Handle::current().stats().hand_offs)
    });
    assert_eq!(
        (*foreign.lock().unwrap(), *ours.lock()),
        (THREADS * STEPS, THREADS * STEPS)
    );
    assert!(hand_offs > 0);
}
