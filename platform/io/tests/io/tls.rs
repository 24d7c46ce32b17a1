use std::io::{self, Read, Write};
use std::sync::Arc;

use selvage_io::net::TcpStream;
use selvage_io::tls::rustls::CertificateError::NotValidForNameContext;
use selvage_io::tls::rustls::{self, Error::InvalidCertificate};
use selvage_io::tls::{self, ClientConfig, Identity, ServerConfig, TlsStream};
use selvage_runtime::thread;

use crate::*;

struct Pem {
    certificate: String,
    key: String,
}

impl Pem {
    fn new() -> Self {
        let names = ["localhost".to_owned(), "::1".to_owned()];
        let issued = rcgen::generate_simple_self_signed(names).unwrap();
        Self {
            certificate: issued.cert.pem(),
            key: issued.signing_key.serialize_pem(),
        }
    }

    fn server(&self) -> ServerConfig {
        let identity = Identity::from_pem(self.certificate.as_bytes(), self.key.as_bytes());
        tls::server_config(identity.unwrap()).unwrap()
    }

    fn client(&self) -> ClientConfig {
        tls::client_config(tls::roots_from_pem(self.certificate.as_bytes()).unwrap())
    }
}

type Handshake = io::Result<TlsStream>;

fn handshake(
    client: ClientConfig,
    name: &str,
    server: ServerConfig,
) -> Result<(Handshake, Handshake)> {
    let (near, far) = tcp_pair()?;
    let server = thread::spawn(|| TlsStream::accept(Arc::new(server), far));
    let client = TlsStream::connect(Arc::new(client), name, near);
    Ok((client, server.join()?))
}

fn tls_pair() -> Result<(TlsStream, TlsStream)> {
    let pem = Pem::new();
    let (client, server) = handshake(pem.client(), "localhost", pem.server())?;
    Ok((client?, server?))
}

fn cause(handshake: Handshake) -> rustls::Error {
    handshake.unwrap_err().downcast().unwrap()
}

#[test]
fn both_versions_agree_a_protocol_and_close_cleanly() -> Result {
    on_both_kinds_of_thread(|| {
        for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
            let pem = Pem::new();
            let mut client = ClientConfig::builder_with_provider(tls::provider())
                .with_protocol_versions(&[version])?
                .with_root_certificates(tls::roots_from_pem(pem.certificate.as_bytes())?)
                .with_no_client_auth();
            let mut server = pem.server();
            client.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            server.alpn_protocols = vec![b"http/1.1".to_vec()];
            let (client, server) = handshake(client, "localhost", server)?;
            let (mut client, mut server) = (client?, server?);
            assert_eq!(client.alpn_protocol(), Some(&b"http/1.1"[..]));
            assert_eq!(server.alpn_protocol(), client.alpn_protocol());
            assert_eq!(server.server_name(), Some("localhost"));
            assert_eq!(client.peer_certificates().unwrap().len(), 1);

            client.write_all(b"ask")?;
            client.close()?;
            assert!(!server.has_buffered());
            server.read_exact(&mut [0])?;
            assert!(server.has_buffered());
            assert_eq!(io::read_to_string(&mut server)?, "sk");
            server.write_all(b"answer")?;
            server.close()?;
            assert_eq!(io::read_to_string(client)?, "answer");
        }
        Ok(())
    })
}

#[test]
fn the_server_must_prove_its_name() -> Result {
    on_one_carrier(|| {
        let pem = Pem::new();
        handshake(pem.client(), "[::1]", pem.server())?.0?;

        let (client, server) = handshake(pem.client(), "127.0.0.1", pem.server())?;
        assert!(matches!(
            cause(client),
            InvalidCertificate(NotValidForNameContext { .. })
        ));
        assert!(matches!(cause(server), rustls::Error::AlertReceived(_)));

        let (client, _) = handshake(Pem::new().client(), "localhost", pem.server())?;
        assert!(matches!(cause(client), InvalidCertificate(_)));
        let (client, server) = handshake(pem.client(), "not a name", pem.server())?;
        assert_fails(client, InvalidInput);
        assert_fails(server, UnexpectedEof);
        Ok(())
    })
}

#[test]
fn a_handshake_fails_on_plain_text_silence_or_no_common_protocol() -> Result {
    on_one_carrier(|| {
        let pem = Pem::new();
        let accept = |stream: TcpStream| TlsStream::accept(Arc::new(pem.server()), stream);
        let (mut near, far) = tcp_pair()?;
        assert_waits(|| accept(far.try_clone()?));
        near.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
        assert_fails(accept(far), InvalidData);

        let (mut client, mut server) = (pem.client(), pem.server());
        (client.alpn_protocols, server.alpn_protocols) = (vec![b"a".to_vec()], vec![b"b".to_vec()]);
        let (_, server) = handshake(client, "localhost", server)?;
        assert_eq!(cause(server), rustls::Error::NoApplicationProtocol);
        Ok(())
    })
}

#[test]
fn a_disconnect_without_a_close_is_not_an_end_of_file() -> Result {
    on_one_carrier(|| {
        let (mut client, mut server) = tls_pair()?;
        server.write_all(b"half")?;
        server.flush()?;
        drop(server);
        let mut text = Vec::new();
        assert_fails(client.read_to_end(&mut text), UnexpectedEof);
        assert_eq!(text, b"half");
        assert_fails(client.read(&mut [0]), UnexpectedEof);

        let (client, mut server) = tls_pair()?;
        server.write_all(b"half")?;
        drop(server.split());
        assert_fails(io::read_to_string(client.split().0), UnexpectedEof);
        Ok(())
    })
}

/// Writes until the socket is full and a write times out, then lets `reader` catch up.
fn assert_survives_timeouts<W: Write>(
    mut writer: W,
    socket: TcpStream,
    close: fn(&mut W) -> io::Result<()>,
    mut reader: impl Read + Send + 'static,
) -> Result {
    let (data, mut sent) = (noise(16 << 20), 0);
    assert_waits(|| reader.read(&mut [0]));
    assert_cancels(|| writer.write_all(b"lost"));
    socket.set_write_timeout(Some(BRIEF))?;
    while let Ok(written) = writer.write(&data[sent..]) {
        sent += written;
        assert!(sent < data.len());
    }
    socket.set_write_timeout(None)?;
    let reader = thread::spawn(move || {
        let mut received = Vec::new();
        reader.read_to_end(&mut received).map(|_| received)
    });
    writer.write_all(&data[sent..sent + 1000])?;
    close(&mut writer)?;
    assert!(reader.join()?? == data[..sent + 1000]);
    Ok(())
}

#[test]
fn timeouts_lose_and_repeat_nothing() -> Result {
    on_one_carrier(|| {
        let (client, server) = tls_pair()?;
        let socket = client.get_ref().try_clone()?;
        assert_survives_timeouts(client, socket, TlsStream::close, server)?;

        let (client, server) = tls_pair()?;
        let socket = client.get_ref().try_clone()?;
        let (writer, reader) = (client.split().1, server.split().0);
        assert_survives_timeouts(writer, socket, tls::TlsWriter::close, reader)
    })
}

#[test]
fn a_buffer_over_tls_is_emptied_in_a_cancelled_scope() -> Result {
    on_one_carrier(|| {
        let pair = || tls_pair().map(|(client, server)| (server, client));
        buffered::assert_buffer_is_emptied(pair)?;
        buffered::assert_buffer_is_emptied(|| pair().map(|(near, far)| (near.split().1, far)))
    })
}

/// Fills the socket, so that `writer` holds accepted bytes, and drops it as the peer starts to read.
fn assert_drop_sends(
    mut writer: impl Write,
    socket: TcpStream,
    peer: TlsStream,
    cancelled: bool,
) -> Result {
    let (chunk, mut accepted) = (noise(50_000), 0);
    socket.set_write_timeout(Some(BRIEF))?;
    while let Ok(written) = writer.write(&chunk) {
        accepted += written;
    }
    socket.set_write_timeout(None)?;
    drop(socket);
    let reader = buffered::receive(peer);
    if cancelled {
        while_cancelled(|| drop(writer));
    } else {
        drop(writer);
    }
    assert_eq!(reader.join()?.len(), accepted);
    Ok(())
}

#[test]
fn dropping_sends_what_writes_accepted() -> Result {
    on_one_carrier(|| {
        for (cancelled, from_client) in [(true, false), (false, false), (true, true)] {
            let pair = || tls_pair().map(|(a, b)| if from_client { (a, b) } else { (b, a) });
            let (near, far) = pair()?;
            let socket = near.get_ref().try_clone()?;
            assert_drop_sends(near, socket, far, cancelled)?;
            let (near, far) = pair()?;
            let socket = near.get_ref().try_clone()?;
            let writer = near.split().1;
            assert_drop_sends(writer, socket, far, cancelled)?;
        }
        Ok(())
    })
}

#[test]
fn a_half_closed_peer_that_never_reads_costs_no_time_and_does_not_hold_the_drop() -> Result {
    on_one_carrier(|| {
        let ((client, mut server), chunk) = (tls_pair()?, noise(50_000));
        client.get_ref().shutdown(std::net::Shutdown::Write)?;
        assert_idles(|| server.write_vectored(&[io::IoSlice::new(&chunk)]));
        let start = std::time::Instant::now();
        drop(server);
        assert!(start.elapsed() < Duration::from_secs(30));
        Ok(())
    })
}

#[test]
fn split_halves_work_at_once() -> Result {
    on_one_carrier(|| {
        let (client, server) = tls_pair()?;
        let ((mut reader, mut writer), (mut from, mut to)) = (client.split(), server.split());
        thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.close()));
        thread::spawn(move || {
            writer
                .write_all(&noise(12 << 20))
                .and_then(|()| writer.close())
        });
        let mut received = Vec::new();
        reader.read_to_end(&mut received)?;
        assert!(received == noise(12 << 20));
        Ok(())
    })
}

#[test]
fn pem_is_read_as_people_save_it() -> Result {
    let (pem, other) = (Pem::new(), Pem::new());
    let clean = format!("{}{}{}", pem.certificate, other.certificate, pem.key);
    let expected = Identity::from_pem(clean.as_bytes(), clean.as_bytes())?;
    assert_eq!(expected.chain.len(), 2);
    for saved in [
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', " \n\n    "),
        clean.replace("-----BEGIN", "\u{feff}-----BEGIN"),
        clean.replace("-----BEGIN", "subject=CN = localhost\n-----BEGIN"),
        clean.replace("-----\n-----", "----------"),
        clean.trim_end().to_owned(),
    ] {
        let identity = Identity::from_pem(saved.as_bytes(), saved.as_bytes())?;
        assert_eq!(identity.chain, expected.chain, "{saved}");
        assert_eq!(identity.key, expected.key, "{saved}");
    }
    Ok(())
}

#[test]
fn unusable_pem_is_explained() -> Result {
    let (pem, directory) = (Pem::new(), tempfile::tempdir()?);
    let [chain, key] = ["chain.pem", "key.pem"].map(|name| directory.path().join(name));
    let refusal = |chain_text: &str, key_text: &str| {
        std::fs::write(&chain, chain_text).unwrap();
        std::fs::write(&key, key_text).unwrap();
        let config = Identity::from_pem_files(&chain, &key).and_then(tls::server_config);
        config.unwrap_err().to_string()
    };
    let swapped = refusal(&pem.key, &pem.certificate);
    let no_key = refusal(&pem.certificate, "");
    let cut_off = refusal(&pem.certificate[..100], &pem.key);
    let encrypted = refusal(
        &pem.certificate,
        &pem.key.replace("PRIVATE", "ENCRYPTED PRIVATE"),
    );
    let other_key = refusal(&pem.certificate, &Pem::new().key);
    for (error, expected) in [
        (swapped, "chain.pem: found no -----BEGIN CERTIFICATE-----"),
        (no_key, "key.pem: found no -----BEGIN PRIVATE KEY-----"),
        (cut_off, "chain.pem: a PEM section has no -----END"),
        (encrypted, "key.pem: the private key is encrypted"),
        (other_key, "does not belong to the first certificate"),
    ] {
        assert!(error.contains(expected), "{error}");
    }
    let error = tls::roots_from_pem_file(directory.path().join("absent.pem")).unwrap_err();
    assert!(error.kind() == NotFound && error.to_string().contains("absent.pem"));
    Ok(())
}

#[test]
fn native_roots_come_from_the_environment_and_none_is_an_error() -> Result {
    let Some(mut command) = rerun() else {
        return on_one_carrier(|| {
            let error = tls::native_roots().unwrap_err();
            assert!(error.to_string().contains("SSL_CERT_FILE"));
            std::fs::write(std::env::var("SSL_CERT_FILE")?, Pem::new().certificate)?;
            assert_eq!(tls::native_roots()?.len(), 1);
            Ok(())
        });
    };
    let file = tempfile::NamedTempFile::new()?;
    command
        .env("SSL_CERT_FILE", file.path())
        .env_remove("SSL_CERT_DIR");
    assert_passes(command)
}
