//! Operations raced against cancellation: each either happened or did not.

use std::io::{self, Read, Write};
use std::time::Duration;

use selvage_io::fs::File;
use selvage_io::net::TcpListener;
use selvage_runtime::cancel::{self, Reason, Token};
use selvage_runtime::{Cancelled, Runtime, thread, time};

use crate::*;

const RACES: usize = 10_000;

/// Runs `operation` while another thread cancels it and calls `enable`, in an order and after a
/// number of turns that `round` picks. Returns the result, if there was one.
fn race<T: Send>(
    round: usize,
    operation: impl FnOnce() -> io::Result<T> + Send,
    enable: impl FnOnce() -> io::Result<()>,
) -> Result<Option<T>> {
    let (token, mut rng) = (Token::new(), fastrand::Rng::with_seed(round as u64));
    let result = thread::scope(|scope| {
        let racer = scope.spawn(|| token.run(operation))?;
        let mut dawdle = || (0..rng.u8(..3)).for_each(|_| thread::yield_now());
        dawdle();
        if round.is_multiple_of(2) {
            token.cancel(Reason::Explicit);
        }
        enable()?;
        dawdle();
        token.cancel(Reason::Explicit);
        anyhow::Ok(racer.join()?)
    })?;
    match result {
        Err(error) if Cancelled::find(&error).is_some() => Ok(None),
        result => Ok(Some(result?)),
    }
}

/// Runs `round` many times, which returns whether its operation beat the cancellation.
fn assert_no_leak(mut round: impl FnMut(usize) -> Result<bool> + Send) -> Result {
    let open_descriptors = || std::fs::read_dir("/proc/self/fd").map(Iterator::count);
    on_one_carrier(|| {
        round(0)?;
        let before = open_descriptors()?;
        let won = (1..RACES)
            .map(|n| round(n).map(usize::from))
            .sum::<Result<usize>>()?;
        assert_eq!(open_descriptors()?, before);
        assert!(0 < won && won < RACES - 1, "it was no race: {won} won");
        Ok(())
    })
}

#[test]
fn accept_loses_no_connection() -> Result {
    in_own_process(|| {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        assert_no_leak(|round| {
            let mut client = None;
            let connect =
                || std::net::TcpStream::connect(address).map(|stream| client = Some(stream));
            let accepted = race(round, || listener.accept(), connect)?;
            let won = accepted.is_some();
            let (server, peer) = accepted.map_or_else(|| listener.accept(), Ok)?;
            assert_eq!(peer, client.as_ref().unwrap().local_addr()?);
            // A reset leaves no port in TIME_WAIT.
            server.set_linger(Some(Duration::ZERO))?;
            Ok(won)
        })
    })
}

#[test]
fn open_leaks_no_descriptor_and_creates_nothing_if_cancelled() -> Result {
    in_own_process(|| {
        let directory = tempfile::tempdir()?;
        let path = directory.path().join("file");
        assert_no_leak(|round| {
            // Now and then, leave the kernel's worker time to win.
            let length = Duration::from_millis(if round % 101 == 1 { 2 } else { 0 });
            let pause = || Ok(time::sleep(length)?);
            let opened = race(round, || File::create_new(&path), pause)?.is_some();
            assert_eq!(std::fs::remove_file(&path).is_ok(), opened);
            Ok(opened)
        })
    })
}

#[test]
fn read_loses_no_byte() -> Result {
    in_own_process(|| {
        let (client, server) = tcp_pair()?;
        assert_no_leak(|round| {
            let (sent, mut received) = ([round as u8], [0]);
            let send = || (&server).write_all(&sent);
            let won = race(round, || (&client).read(&mut received), send)?.is_some();
            if !won {
                (&client).read_exact(&mut received)?;
            }
            assert_eq!(received, sent);
            Ok(won)
        })
    })
}

#[test]
fn thousands_of_reads_share_one_deadline_on_a_tiny_ring() -> Result {
    let runtime = Runtime::builder().carriers(1).ring_entries(4).build()?;
    runtime.run(|| {
        let (client, mut server) = tcp_pair()?;
        let deadline = time::after(Duration::from_millis(500));
        let read = || {
            let result = client.read_until_deadline(&mut [0], Some(deadline));
            assert_fails(result, TimedOut);
        };
        thread::scope(|scope| (0..5000).try_for_each(|_| scope.spawn(read).map(drop)))?;

        // A read still in flight would take some of this.
        server.write_all(b"untouched")?;
        drop(server);
        let text = cancel::with_timeout(Duration::from_secs(60), || io::read_to_string(client))?;
        assert_eq!(text, "untouched");
        Ok(())
    })
}
