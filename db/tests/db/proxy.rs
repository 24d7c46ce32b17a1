//! A loopback proxy that counts PostgreSQL's messages and holds them back on request.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

use socket2::{SockRef, Socket};

const CANCEL_REQUEST: [u8; 4] = 80_877_102_u32.to_be_bytes();

pub(crate) struct Proxy {
    /// The server's URL, with the proxy's port.
    pub(crate) url: String,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    /// How often a client spoke after the server had answered a whole request.
    pub(crate) round_trips: usize,
    request_ended: bool,
    answered: bool,
    /// Lets this many messages pass in either direction, then holds the rest.
    pub(crate) allowance: Option<usize>,
    pub(crate) holding: bool,
    /// Connections are numbered from 0. Those below this lose all data and never close.
    pub(crate) silent_below: usize,
    pub(crate) connections: usize,
    pub(crate) hold_cancel_requests: bool,
    pub(crate) cancel_requests: usize,
    pub(crate) cancel_requests_delivered: usize,
    /// Cuts the connection in place of passing on the server's answer to COMMIT.
    pub(crate) cut_at_commit: bool,
    stopped: bool,
    /// The listener, and both sockets of each session.
    sockets: Vec<Socket>,
}

impl Proxy {
    pub(crate) fn new(server_url: &str, server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy = Self {
            url: server_url.replace(&format!(":{server_port}/"), &format!(":{port}/")),
            shared: Arc::default(),
        };
        let shared = proxy.shared.clone();
        let socket = SockRef::from(&listener).try_clone().unwrap();
        shared.lock().sockets.push(socket);
        thread::spawn(move || {
            let clients = listener.incoming().take_while(|_| !shared.lock().stopped);
            for client in clients.flatten() {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(&client, server_port));
            }
        });
        proxy
    }

    pub(crate) fn port(&self) -> u16 {
        let address = self.shared.lock().sockets[0].local_addr().unwrap();
        address.as_socket().unwrap().port()
    }

    pub(crate) fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.shared.lock());
        self.shared.changed.notify_all();
        result
    }

    /// Makes the kernel drop every packet for the proxy, so that not even TCP answers.
    pub(crate) fn unplug(&self) {
        // No packet has so many hops left. A socket filter would need privileges on new kernels.
        for socket in &self.shared.lock().sockets {
            socket.set_min_ttl_v4(255).unwrap();
        }
    }

    pub(crate) fn round_trips<T>(&self, work: impl FnOnce() -> T) -> (usize, T) {
        let before = self.with(|state| state.round_trips);
        let result = work();
        (self.with(|state| state.round_trips) - before, result)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.with(|state| {
            state.stopped = true;
            for socket in state.sockets.drain(..) {
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn wait_while(&self, mut held: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed
            .wait_while(self.lock(), |state| !state.stopped && held(state))
            .unwrap()
    }

    fn serve(&self, client: &TcpStream, server_port: u16) -> io::Result<()> {
        let mut state = self.lock();
        let number = state.connections;
        state.connections += 1;
        drop(state);
        let first = read_message(client, 0)?;
        drop(self.wait_while(|state| number < state.silent_below));
        let cancels = first[4..8] == CANCEL_REQUEST;
        if cancels {
            self.lock().cancel_requests += 1;
            drop(self.wait_while(|state| state.hold_cancel_requests));
        }
        let server = &TcpStream::connect(("127.0.0.1", server_port))?;
        (&*server).write_all(&first)?;
        if cancels {
            io::copy(&mut &*server, &mut io::sink())?;
            self.lock().cancel_requests_delivered += 1;
            return Ok(());
        }
        let sockets = [client.try_clone()?, server.try_clone()?];
        self.lock().sockets.extend(sockets.map(Socket::from));
        thread::scope(|scope| {
            scope.spawn(|| self.relay(number, client, server, false));
            self.relay(number, server, client, true)
        })
    }

    fn relay(
        &self,
        number: usize,
        from: &TcpStream,
        mut to: &TcpStream,
        reply: bool,
    ) -> io::Result<()> {
        to.set_nodelay(true)?;
        loop {
            let message = read_message(from, 1);
            let mut state = self.wait_while(|state| {
                state.holding |= state.allowance == Some(0);
                number < state.silent_below || state.allowance == Some(0)
            });
            let Ok(message) = message else { break };
            if state.stopped || state.cut_at_commit && reply && message.ends_with(b"COMMIT\0") {
                break;
            }
            state.allowance = state.allowance.map(|left| left - 1);
            state.round_trips += usize::from(!reply && state.answered);
            // A warning can come back before the Sync, Flush or Query that ends its request.
            state.answered = reply && state.request_ended;
            if !reply {
                state.request_ended = b"SHQ".contains(&message[0]);
            }
            drop(state);
            if to.write_all(&message).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Write)
    }
}

/// A message whose length comes after `tag` bytes.
fn read_message(mut from: &TcpStream, tag: usize) -> io::Result<Vec<u8>> {
    let mut message = vec![0; tag + 4];
    from.read_exact(&mut message)?;
    let length = u32::from_be_bytes(message[tag..].try_into().unwrap());
    message.resize(tag + length as usize, 0);
    from.read_exact(&mut message[tag + 4..])?;
    Ok(message)
}
