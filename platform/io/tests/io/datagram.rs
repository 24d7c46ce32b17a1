use selvage_io::net::{UdpSocket, UnixDatagram};
use selvage_runtime::{thread, time};

use crate::*;

#[test]
fn udp_keeps_boundaries_and_senders() -> Result {
    on_both_kinds_of_thread(|| {
        let left = UdpSocket::bind("127.0.0.1:0")?;
        let right = UdpSocket::bind("127.0.0.1:0")?;
        let (from, to, mut buffer) = (left.local_addr()?, right.local_addr()?, [0; 4]);
        assert_waits(|| right.recv_from(&mut buffer));
        thread::scope(|scope| {
            scope.spawn(|| {
                time::sleep(BRIEF).unwrap();
                for datagram in ["ab", "", "too long"] {
                    left.send_to(datagram.as_bytes(), to).unwrap();
                }
            })?;
            assert_eq!(right.peek_from(&mut buffer)?, (2, from));
            for length in [2, 0, 4] {
                assert_eq!(right.recv_from(&mut buffer)?, (length, from));
            }
            anyhow::Ok(())
        })?;
        right.connect(from)?;
        right.send(b"back")?;
        assert_eq!((left.recv(&mut buffer)?, &buffer), (4, b"back"));
        left.set_read_timeout(Some(BRIEF))?;
        assert_fails(left.recv(&mut buffer), TimedOut);
        Ok(())
    })
}

#[test]
fn a_unix_sender_waits_for_room_at_the_receiver() -> Result {
    on_one_carrier(|| {
        let directory = tempfile::tempdir()?;
        let path = directory.path().join("socket");
        let (receiver, sender) = (UnixDatagram::bind(&path)?, UnixDatagram::unbound()?);
        sender.set_write_timeout(Some(BRIEF))?;
        let full = (0..100_000).find_map(|_| sender.send_to(b"x", &path).err());
        assert_eq!(full.map(|error| error.kind()), Some(TimedOut));
        sender.set_write_timeout(None)?;
        let waiting = thread::spawn(move || sender.send_to(b"x", &path));
        time::sleep(BRIEF)?;
        assert!(receiver.recv_from(&mut [0; 4])?.1.is_unnamed());
        assert_eq!(waiting.join()??, 1);
        Ok(())
    })
}

#[test]
fn unix_addresses_may_be_abstract() -> Result {
    use std::os::{linux::net::SocketAddrExt, unix::net};
    let name = format!("selvage-test-{}", std::process::id());
    let socket = net::UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(&name)?)?;
    let address = UnixDatagram::from_std(socket)?.local_addr()?;
    assert_eq!(address.as_abstract_name(), Some(name.as_bytes()));
    Ok(())
}
