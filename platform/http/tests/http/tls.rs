//! Server and client over rustls.

use selvage_http::{Client, ClientError, ServerBuilder};
use selvage_io::tls::{self, Identity};

use crate::support::{BRIEF, HOUR, basics, eventually, patient, serving, threads};

/// A server for `localhost` with a new certificate, and a client that trusts only that.
fn pair() -> (ServerBuilder, Client) {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
    let identity = Identity::from_pem(certificate.as_bytes(), key.as_bytes()).unwrap();
    let roots = tls::roots_from_pem(certificate.as_bytes()).unwrap();
    let client = Client::builder().tls(tls::client_config(roots)).build();
    (patient().tls(tls::server_config(identity).unwrap()), client)
}

#[test]
fn one_session_carries_large_bodies_and_survives_a_doze() {
    let (builder, client) = pair();
    let router = basics()
        .get("/threads", threads)
        .get("/tls", |r| Ok(r.is_tls().to_string()));
    serving(builder, router, |running| {
        let url = |path| format!("https://localhost:{}{path}", running.address.port());
        let body = vec![7; 900_000];
        assert!(
            client
                .post(url("/echo"))
                .body(&*body)
                .send()
                .unwrap()
                .body()
                == body
        );

        let held = client.get(url("/tls")).stream().unwrap();
        eventually(|| client.get(url("/threads")).send().unwrap().text() == "3");
        assert_eq!(std::io::read_to_string(held).unwrap(), "true");
        let mut both = [(); 2].map(|()| client.get(url("/")).stream().unwrap());
        assert!(
            both.iter_mut()
                .all(|reply| std::io::read_to_string(reply).unwrap() == "home")
        );
        assert_eq!(running.server.stats().accepted, 2);
    });
}

#[test]
fn a_wrong_name_an_unknown_issuer_and_plain_text_are_refused() {
    let ((builder, client), (_, stranger)) = (pair(), pair());
    serving(builder, basics(), |running| {
        let url = |host| format!("https://{host}:{}/", running.address.port());
        for call in [client.get(url("127.0.0.1")), stranger.get(url("localhost"))] {
            let error = call.send().unwrap_err();
            assert!(
                matches!(&error, ClientError::Connect(why) if why.to_string().contains("certificate")),
                "{error:?}"
            );
        }
        assert!(client.get(running.url("/")).send().is_err());
        assert_eq!(client.get(url("localhost")).send().unwrap().text(), "home");
    });
}

#[test]
fn a_silent_handshake_ends_at_the_timeout_or_at_shutdown() {
    serving(pair().0.head_timeout(BRIEF), basics(), |running| {
        assert_eq!(running.connect().rest().unwrap(), "");
    });
    serving(pair().0, basics(), |running| {
        let _silent = running.connect();
        eventually(|| running.server.stats().connections == 1);
        running.server.shutdown(HOUR);
        eventually(|| running.has_stopped());
    });
}
