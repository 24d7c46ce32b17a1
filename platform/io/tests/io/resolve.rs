use std::io::ErrorKind;
use std::net::Ipv4Addr;

use selvage_io::net::{SocketAddr, TcpListener, TcpStream, resolve};

use crate::*;

#[test]
fn connects_to_localhost_by_name() -> Result {
    on_both_kinds_of_thread(|| {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        assert!(resolve(format!("localhost:{}", address.port()))?.contains(&address));
        assert_eq!(
            TcpStream::connect(("localhost", address.port()))?.peer_addr()?,
            address
        );
        assert_cancels(|| resolve("localhost:1"));
        Ok(())
    })
}

#[test]
fn literals_resolve_to_themselves() -> Result {
    let (v4, v6): (SocketAddr, SocketAddr) = ("127.0.0.1:80".parse()?, "[::1]:80".parse()?);
    for found in [
        resolve("127.0.0.1:80"),
        resolve(("127.0.0.1", 80)),
        resolve((Ipv4Addr::LOCALHOST, 80)),
    ] {
        assert_eq!(found?, [v4]);
    }
    for found in [
        resolve("[::1]:80"),
        resolve(("::1", 80)),
        resolve(("[::1]".to_owned(), 80)),
    ] {
        assert_eq!(found?, [v6]);
    }
    Ok(())
}

#[test]
fn a_malformed_target_is_named_and_never_looked_up() {
    for target in [
        "",
        "localhost",
        "localhost:",
        "localhost:70000",
        ":80",
        "::1",
        "http://localhost:80",
    ] {
        let error = resolve(target).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(
            error
                .to_string()
                .starts_with(&format!("{target:?} is not host:port")),
            "{error}"
        );
    }
    assert_eq!(kind(resolve(&[] as &[SocketAddr])), ErrorKind::InvalidInput);
    let error = resolve(("localhost\0", 80)).unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("cannot resolve \"localhost\\0\""),
        "{error}"
    );
}
