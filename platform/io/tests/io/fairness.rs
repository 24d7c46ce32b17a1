//! A connection that is always ready must not keep its carrier from a quiet one.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use selvage_io::net::{TcpStream, UdpSocket};
use selvage_runtime::thread;

use crate::*;

const TRIPS: usize = 20;
/// Far more than a fair carrier lets `busy` run while the quiet connection makes its trips.
const MAX_TRIES: usize = 200_000;

/// Repeats `busy`, which never has to wait, beside a connection that makes a few round trips.
fn assert_shares_its_carrier(mut busy: impl FnMut() -> io::Result<()> + Send) -> Result {
    on_one_carrier(|| {
        let ((mut client, server), done) = (tcp_pair()?, &AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(move || io::copy(&mut &server, &mut &server).unwrap())?;
            scope.spawn(move || {
                for _ in 0..TRIPS {
                    client
                        .write_all(b"?")
                        .and_then(|()| client.read_exact(&mut [0]))
                        .unwrap();
                }
                done.store(true, Relaxed);
            })?;
            let finished = (0..MAX_TRIES).any(|_| busy().map(|()| done.load(Relaxed)).unwrap());
            assert!(finished, "the quiet connection was starved");
            Ok(())
        })
    })
}

#[test]
fn a_busy_stream_does_not_starve_another() -> Result {
    let (mut near, mut far): (TcpStream, _) = tcp_pair()?;
    near.write_all(&[0; 1000])?;
    assert_shares_its_carrier(|| near.write_all(b"x").and_then(|()| far.read_exact(&mut [0])))
}

#[test]
fn a_busy_datagram_socket_does_not_starve_a_stream() -> Result {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    socket.send_to(b"x", socket.local_addr()?)?;
    assert_shares_its_carrier(|| socket.peek(&mut [0]).map(drop))
}

#[test]
fn a_busy_file_does_not_starve_a_stream() -> Result {
    let mut zeros = selvage_io::fs::File::open("/dev/zero")?;
    assert_shares_its_carrier(|| zeros.read_exact(&mut [0]))
}
