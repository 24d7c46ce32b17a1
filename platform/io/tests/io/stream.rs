use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType};
use selvage_io::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UnixListener, UnixStream};
use selvage_runtime::{Runtime, cancel, thread, time};

use crate::*;

/// One suite for both kinds of stream.
macro_rules! suite {
    ($name:ident, $pair:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn echoes_more_than_the_buffers_hold_in_both_directions_at_once() -> Result {
                on_both_kinds_of_thread(|| {
                    let ((client, server), sent) = ($pair?, noise(12 << 20));
                    thread::scope(|scope| {
                        scope.spawn(move || io::copy(&mut &server, &mut &server).unwrap())?;
                        scope.spawn(|| {
                            (&client).write_all(&sent).unwrap();
                            client.shutdown(Shutdown::Write).unwrap();
                        })?;
                        let mut received = Vec::new();
                        (&client).read_to_end(&mut received)?;
                        assert!(received == sent);
                        Ok(())
                    })
                })
            }

            #[test]
            fn stays_usable_after_timeouts_and_cancellation() -> Result {
                on_both_kinds_of_thread(|| {
                    let ((mut client, mut server), mut buffer) = ($pair?, [0; 8]);
                    assert_waits(|| client.read(&mut buffer));
                    assert_fails(client.set_read_timeout(Some(Duration::ZERO)), InvalidInput);
                    client.set_read_timeout(Some(BRIEF))?;
                    assert_eq!(client.try_clone()?.read_timeout()?, Some(BRIEF));
                    assert_fails(client.read(&mut buffer), TimedOut);
                    assert_fails(client.peek(&mut buffer), TimedOut);
                    assert_fails(client.try_peek(&mut buffer), WouldBlock);
                    assert_eq!(client.read(&mut [])?, 0);
                    client.set_read_timeout(Some(Duration::MAX))?;

                    assert_cancels(|| server.write_all(b"lost"));
                    server.write_all(b"kept")?;
                    assert_eq!(
                        (client.peek(&mut buffer)?, client.try_peek(&mut buffer)?),
                        (4, 4)
                    );
                    assert_cancels(|| client.read(&mut buffer));
                    assert_eq!(client.try_read(&mut buffer[..1])?, 1);
                    assert_eq!(client.read(&mut buffer[1..])?, 3);
                    assert_eq!(&buffer[..4], b"kept");
                    Ok(())
                })
            }

            #[test]
            fn a_write_that_times_out_has_sent_nothing() -> Result {
                on_both_kinds_of_thread(|| {
                    let ((mut client, mut server), chunk) = ($pair?, noise(100_000));
                    client.set_write_timeout(Some(BRIEF))?;
                    let mut sent = 0;
                    let error = loop {
                        match client.write(&chunk) {
                            Ok(written) => sent += written as u64,
                            Err(error) => break error,
                        }
                    };
                    assert_eq!(error.kind(), TimedOut);
                    drop(client);
                    assert_eq!(io::copy(&mut server, &mut io::sink())?, sent);
                    Ok(())
                })
            }

            #[test]
            fn a_write_waits_for_a_half_closed_peer_without_spinning() -> Result {
                on_one_carrier(|| {
                    let ((mut near, far), chunk) = ($pair?, noise(100_000));
                    far.shutdown(Shutdown::Write)?;
                    let parts = [IoSlice::new(&chunk), IoSlice::new(&chunk)];
                    assert_idles(|| near.write_vectored(&parts));
                    assert_idles(|| near.write_vectored(&parts[..1]));
                    let reader = buffered::receive(far);
                    assert!(near.write_vectored(&parts)? > 0);
                    near.write_all(b"end")?;
                    drop(near);
                    assert!(reader.join()?.ends_with(b"end"));
                    Ok(())
                })
            }

            #[test]
            fn a_shutdown_wakes_the_reader_and_reaches_the_peer() -> Result {
                on_one_carrier(|| {
                    let (client, mut server) = $pair?;
                    thread::scope(|scope| {
                        let reader = scope.spawn(|| (&client).read(&mut [0; 8]))?;
                        time::sleep(BRIEF)?;
                        client.shutdown(Shutdown::Both)?;
                        assert_eq!((reader.join()??, server.read(&mut [0; 8])?), (0, 0));
                        Ok(())
                    })
                })
            }

            #[test]
            fn a_close_that_arrives_with_the_last_bytes_is_seen() -> Result {
                on_one_carrier(|| {
                    let (client, server) = $pair?;
                    let reader = thread::spawn(|| io::read_to_string(client));
                    time::sleep(BRIEF)?;
                    server.try_write(b"last")?;
                    drop(server);
                    assert_eq!(reader.join()??, "last");
                    Ok(())
                })
            }

            #[test]
            fn writing_to_a_closed_peer_is_an_error() -> Result {
                on_both_kinds_of_thread(|| {
                    let (mut client, _) = $pair?;
                    let error = io::copy(&mut io::repeat(0), &mut client).unwrap_err();
                    assert!(matches!(error.kind(), BrokenPipe | ConnectionReset));
                    Ok(())
                })
            }

            #[test]
            fn vectored_calls_take_any_number_of_parts() -> Result {
                on_both_kinds_of_thread(|| {
                    let (mut client, mut server) = $pair?;
                    let mut parts = vec![IoSlice::new(b""); 2000];
                    parts.extend([IoSlice::new(b"ab"); 2000]);
                    assert_eq!(client.write_vectored(&parts)?, 2048);
                    let (mut head, mut tail) = ([0; 1], [0; 2]);
                    let read = server.read_vectored(&mut [
                        IoSliceMut::new(&mut head),
                        IoSliceMut::new(&mut tail),
                    ])?;
                    assert_eq!((read, &head, &tail), (3, b"a", b"ba"));
                    Ok(())
                })
            }

            #[test]
            fn moves_between_runtimes() -> Result {
                let (client, server) = $pair?;
                for byte in 0..3 {
                    Runtime::builder().carriers(1).build()?.run(|| {
                        assert_waits(|| (&client).read(&mut [0]));
                        thread::scope(|scope| {
                            scope.spawn(|| (&server).write_all(&[byte]).unwrap())?;
                            let mut received = [9];
                            (&client).read_exact(&mut received)?;
                            assert_eq!(received, [byte]);
                            Ok(())
                        })
                    })?;
                }
                Ok(())
            }
        }
    };
}

suite!(tcp, tcp_pair());
suite!(unix, UnixStream::pair());

/// A loopback port that refuses connections for as long as its socket is kept.
fn refusing_port() -> Result<(std::os::fd::OwnedFd, SocketAddr)> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0)))?;
    let address = rustix::net::getsockname(&socket)?.try_into()?;
    Ok((socket, address))
}

#[test]
fn tcp_reports_addresses_and_options() -> Result {
    on_both_kinds_of_thread(|| {
        let (client, mut server) = tcp_pair()?;
        assert_eq!(client.local_addr()?, server.peer_addr()?);
        assert!(client.nodelay()? && server.nodelay()? && client.take_error()?.is_none());
        client.set_nodelay(false)?;
        client.set_keepalive(Some(Duration::from_secs(30)))?;
        assert!(!client.nodelay()? && rustix::net::sockopt::socket_keepalive(&client)?);
        assert_fails(client.set_linger(Some(BRIEF)), InvalidInput);
        client.set_linger(Some(Duration::ZERO))?;
        drop(client);
        assert_fails(server.read(&mut [0]), ConnectionReset);
        Ok(())
    })
}

#[test]
fn connect_moves_on_from_addresses_that_refuse_or_stay_silent() -> Result {
    on_both_kinds_of_thread(|| {
        let (_kept, refusing) = refusing_port()?;
        assert_fails(TcpStream::connect(refusing), ConnectionRefused);

        // A listener whose backlog is full drops handshakes without a word.
        let full = TcpListener::bind("127.0.0.1:0")?;
        rustix::net::listen(&full, 0)?;
        let silent = full.local_addr()?;
        let _queued = TcpStream::connect(silent)?;
        assert_fails(TcpStream::connect_timeout(silent, BRIEF), TimedOut);
        assert_waits(|| TcpStream::connect(silent));

        let open = TcpListener::bind("127.0.0.1:0")?;
        let addresses = [silent, refusing, open.local_addr()?];
        let stream = TcpStream::connect_timeout(&addresses[..], Duration::from_secs(3))?;
        assert_eq!(stream.peer_addr()?, addresses[2]);
        assert_fails(TcpListener::bind(addresses[2]), AddrInUse);
        Ok(())
    })
}

#[test]
fn many_threads_accept_from_one_listener() -> Result {
    Runtime::builder().carriers(2).build()?.run(|| {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        thread::scope(|scope| {
            for _ in 0..20 {
                let greet = || listener.accept().unwrap().0.write_all(b"hi").unwrap();
                thread::Builder::new().spread().spawn_scoped(scope, greet)?;
            }
            for _ in 0..20 {
                let stream = TcpStream::connect(listener.local_addr()?)?;
                assert_eq!(io::read_to_string(stream)?, "hi");
            }
            Ok(())
        })
    })
}

#[test]
fn incoming_ends_once_cancelled() -> Result {
    on_one_carrier(|| {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let count = || listener.incoming().count();
        assert_eq!(cancel::with_timeout(BRIEF, count), 1);
        let skip_errors = || cancel::complete(|| anyhow::Ok(listener.incoming().flatten().count()));
        assert!(cancel::with_timeout(BRIEF, skip_errors).is_err());
        Ok(())
    })
}

#[test]
fn sockets_from_std_park_and_keep_their_timeouts() -> Result {
    on_one_carrier(|| {
        let listener = TcpListener::from_std(std::net::TcpListener::bind("127.0.0.1:0")?)?;
        assert_waits(|| listener.accept());
        let stream = std::net::TcpStream::connect(listener.local_addr()?)?;
        stream.set_read_timeout(Some(BRIEF))?;
        assert_fails(TcpStream::from_std(stream)?.read(&mut [0]), TimedOut);
        Ok(())
    })
}

#[test]
fn unix_connect_waits_for_room_in_the_backlog() -> Result {
    on_one_carrier(|| {
        let directory = tempfile::tempdir()?;
        let path = directory.path().join("socket");
        assert_fails(UnixStream::connect(&path), NotFound);
        assert_fails(UnixListener::bind("x".repeat(200)), InvalidInput);
        let listener = UnixListener::bind(&path)?;
        rustix::net::listen(&listener, 0)?;
        let first = UnixStream::connect(&path)?;
        assert_eq!(first.peer_addr()?.as_pathname(), Some(&*path));
        assert_fails(UnixStream::connect_timeout(&path, BRIEF), TimedOut);
        let second = thread::spawn(|| UnixStream::connect(path));
        time::sleep(BRIEF)?;
        assert!(listener.accept()?.1.is_unnamed());
        second.join()??;
        Ok(())
    })
}

#[test]
fn bytes_behind_an_early_end_of_a_read_still_arrive() -> Result {
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, send, sendmsg};
    use std::os::fd::AsFd;

    fn check(mut reader: impl Read, write: impl FnOnce() -> Result) -> Result {
        let mut buffer = [0; 64];
        assert_waits(|| reader.read(&mut buffer));
        write()?;
        for expected in [b"abc", b"def"] {
            let count = cancel::with_timeout(Duration::from_secs(20), || reader.read(&mut buffer))?;
            assert_eq!(&buffer[..count], expected);
        }
        Ok(())
    }
    on_one_carrier(|| {
        let (writer, reader) = tcp_pair()?;
        check(reader, || {
            send(&writer, b"abc!", SendFlags::OOB)?;
            Ok((&writer).write_all(b"def")?)
        })?;
        let (writer, reader) = UnixStream::pair()?;
        check(reader, || {
            let (mut space, passed) = ([std::mem::MaybeUninit::uninit(); 64], [writer.as_fd()]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            assert!(control.push(SendAncillaryMessage::ScmRights(&passed)));
            let parts = [IoSlice::new(b"abc")];
            sendmsg(&writer, &parts, &mut control, SendFlags::empty())?;
            Ok((&writer).write_all(b"def")?)
        })
    })
}

#[test]
fn a_write_is_cancelled_even_as_its_peer_half_closes() -> Result {
    on_one_carrier(|| {
        for round in 0..300 {
            let (near, far) = tcp_pair()?;
            rustix::net::sockopt::set_socket_send_buffer_size(&near, 4096)?;
            let writer = thread::spawn(move || (&near).write_all(&vec![0; 8 << 20]));
            time::sleep(Duration::from_millis(1))?;
            far.shutdown(Shutdown::Write)?;
            (0..round % 8).for_each(|_| thread::yield_now());
            writer.cancel();
            writer.wait_timeout(Duration::from_secs(20))?;
            assert!(Cancelled::find(&writer.join()?.unwrap_err()).is_some());
        }
        Ok(())
    })
}
