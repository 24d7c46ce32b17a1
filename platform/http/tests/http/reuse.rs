//! A request that meets a kept-alive connection just as the server closes it.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::mpsc;

use selvage_http::{Client, ClientError, Method, Reply, RequestBuilder};

use crate::support::{TIMEOUT, listen, read_request};

const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

/// Gives the client a kept-alive connection, which `last_act` has before it closes. Later
/// connections are answered. Returns the outcome of `call`, and the requests on those.
fn after_a_close(
    last_act: impl FnOnce(TcpStream) + Send,
    call: impl for<'c> FnOnce(&'c Client, &str) -> RequestBuilder<'c>,
) -> (Result<Reply, ClientError>, Vec<String>) {
    let (listener, url) = listen();
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            let mut sockets = listener.incoming().map(Result::unwrap);
            let mut first = sockets.next().unwrap();
            read_request(&first);
            first.write_all(OK).unwrap();
            last_act(first);
            let answer = |mut socket: TcpStream| {
                let text = read_request(&socket);
                (!text.is_empty()).then(|| socket.write_all(OK).map(|()| text).unwrap())
            };
            sockets.map_while(answer).collect()
        });
        let client = Client::new();
        client.get(&url).send().unwrap();
        let outcome = call(&client, &url).send();
        // A connection with no request ends the server.
        TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        (outcome, server.join().unwrap())
    })
}

fn close(socket: TcpStream) {
    read_request(&socket);
}

/// Closing over unread bytes is a reset.
fn reset(socket: TcpStream) {
    socket.peek(&mut [0]).unwrap();
}

#[test]
fn a_request_that_is_safe_to_repeat_is_sent_again_whole() {
    let body = "abc".repeat(100_000);
    for last_act in [close, reset] {
        for method in [Method::GET, Method::DELETE] {
            let (reply, again) = after_a_close(last_act, |client, url| client.request(method, url));
            assert_eq!((&*reply.unwrap().text(), again.len()), ("ok", 1));
        }
        let (reply, again) = after_a_close(last_act, |client, url| client.put(url).body(&*body));
        assert!(reply.is_ok() && again[0].ends_with(&format!("\r\n\r\n{body}")));
        let (reply, again) = after_a_close(last_act, |client, url| {
            client.post(url).header("Idempotency-Key", 1).body("abc")
        });
        assert!(reply.is_ok() && again[0].ends_with("\r\n\r\nabc"));
        let (reply, again) = after_a_close(last_act, |client, url| {
            let call = client.post(url).header("content-length", body.len());
            call.body_reader(io::Cursor::new(body.clone())).idempotent()
        });
        assert!(reply.is_ok() && again[0].ends_with(&format!("\r\n\r\n{body}")));
    }
}

#[test]
fn a_request_that_may_have_been_acted_on_is_not_repeated() {
    for last_act in [close, reset] {
        let (reply, again) = after_a_close(last_act, |client, url| client.post(url).body("pay"));
        assert!(matches!(reply, Err(ClientError::Io(_))) && again.is_empty());
    }
    let begin_to_answer = |mut socket: TcpStream| {
        read_request(&socket);
        socket.write_all(b"HTTP/1.1 2").unwrap();
    };
    let (reply, again) = after_a_close(begin_to_answer, |client, url| client.get(url));
    assert!(matches!(reply, Err(ClientError::Io(_))) && again.is_empty());
}

#[test]
fn any_request_moves_to_a_new_connection_if_none_of_it_was_sent() {
    /// Holds the request back, with its connection chosen, until the server has closed that.
    struct Late(mpsc::Sender<()>, mpsc::Receiver<()>);
    impl Read for Late {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            self.0.send(()).unwrap();
            self.1.recv_timeout(TIMEOUT).unwrap();
            Ok(0)
        }
    }
    let ((chosen, is_chosen), (closed, is_closed)) = (mpsc::channel(), mpsc::channel());
    let last_act = move |socket: TcpStream| {
        is_chosen.recv_timeout(TIMEOUT).unwrap();
        // The linger makes the close wait until the client's side has it.
        rustix::net::sockopt::set_socket_linger(&socket, Some(TIMEOUT)).unwrap();
        drop(socket);
        closed.send(()).unwrap();
    };
    let (reply, again) = after_a_close(last_act, |client, url| {
        let body = Late(chosen, is_closed).chain(&b"pay"[..]);
        let call = client.post(url).header("content-length", 3);
        call.body_reader(body)
    });
    reply.unwrap();
    assert!(again[0].ends_with("\r\n\r\npay"));
}

#[test]
fn a_repeat_that_cannot_connect_does_not_claim_that_nothing_was_sent() {
    let (listener, url) = listen();
    let server = std::thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        // Stops listening and keeps the port.
        rustix::net::shutdown(&listener, rustix::net::Shutdown::Read).unwrap();
        read_request(&socket);
        socket.write_all(OK).unwrap();
        close(socket);
        listener
    });
    let client = Client::new();
    client.get(&url).send().unwrap();
    let outcome = client.delete(&url).send();
    assert!(matches!(outcome, Err(ClientError::Io(_))), "{outcome:?}");
    server.join().unwrap();
}
