use std::net::Ipv4Addr;

use selvage_io::net::{SocketAddr, TcpListener, TcpStream, resolve};

use crate::*;

#[test]
fn connects_to_localhost_by_name() -> Result {
    on_both_kinds_of_thread(|| {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        assert!(resolve(format!("localhost:{}", address.port()))?.contains(&address));
        let stream = TcpStream::connect(("localhost", address.port()))?;
        assert_eq!(stream.peer_addr()?, address);
        assert_cancels(|| resolve("localhost:1"));
        Ok(())
    })
}

#[test]
fn literals_resolve_to_themselves() -> Result {
    let (v4, v6): (SocketAddr, SocketAddr) = ("127.0.0.1:80".parse()?, "[::1]:80".parse()?);
    assert_eq!(resolve("127.0.0.1:80")?, [v4]);
    assert_eq!(resolve(("127.0.0.1", 80))?, [v4]);
    assert_eq!(resolve((Ipv4Addr::LOCALHOST, 80))?, [v4]);
    assert_eq!(resolve("[::1]:80")?, [v6]);
    assert_eq!(resolve(("::1", 80))?, [v6]);
    assert_eq!(resolve(("[::1]".to_owned(), 80))?, [v6]);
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
        assert_eq!(error.kind(), InvalidInput);
        let expected = format!("{target:?} is not host:port");
        assert!(error.to_string().starts_with(&expected), "{error}");
    }
    assert_fails(resolve(&[] as &[SocketAddr]), InvalidInput);
    let error = resolve(("localhost\0", 80)).unwrap_err();
    let expected = "cannot resolve \"localhost\\0\"";
    assert!(error.to_string().starts_with(expected), "{error}");
}
