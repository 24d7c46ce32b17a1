//! Methods that several socket types have word for word. Each type has a `socket: Arc<Socket>`.

/// For every socket. `$std` is its twin, and `$address` converts what the kernel reports.
macro_rules! socket_methods {
    ($type:ident, $std:ty, $address:ident -> $address_type:ty) => {
        impl $type {
            /// Takes over one of `std`'s sockets, options and all, and makes it non-blocking.
            pub fn from_std(socket: $std) -> io::Result<Self> {
                Ok(Self { socket: Socket::adopt(socket)? })
            }

            /// Returns another handle to this socket, which closes when the last is dropped.
            pub fn try_clone(&self) -> io::Result<Self> {
                Ok(Self { socket: Arc::clone(&self.socket) })
            }

            /// The address of this end.
            pub fn local_addr(&self) -> io::Result<$address_type> {
                $address(Some(rustix::net::getsockname(self)?))
            }

            /// Takes the socket's pending error, if it has one.
            pub fn take_error(&self) -> io::Result<Option<io::Error>> {
                Ok(rustix::net::sockopt::socket_error(self)?.err().map(Into::into))
            }
        }

        impl_as_fd!($type, this => this.socket.fd);

        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut fields = f.debug_struct(stringify!($type));
                if let Ok(local) = self.local_addr() {
                    fields.field("local", &local);
                }
                fields.field("fd", &std::os::fd::AsRawFd::as_raw_fd(self)).finish()
            }
        }
    };
}

/// For every socket that carries data.
macro_rules! data_methods {
    ($type:ident, $address:ident -> $address_type:ty) => {
        impl $type {
            /// The address of the connected peer.
            pub fn peer_addr(&self) -> io::Result<$address_type> {
                $address(rustix::net::getpeername(self)?)
            }

            /// As a read, but leaves the data to be read again.
            pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
                self.socket.recv(buffer, rustix::net::RecvFlags::PEEK)
            }

            /// Limits how long each read may park. Zero is refused. Makes no system call.
            pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
                self.socket.read_timeout.set(timeout)
            }

            /// Limits how long each write may park. Zero is refused. Makes no system call.
            pub fn set_write_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
                self.socket.write_timeout.set(timeout)
            }

            /// How long each read may park.
            pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
                Ok(self.socket.read_timeout.get())
            }

            /// How long each write may park.
            pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
                Ok(self.socket.write_timeout.get())
            }
        }
    };
}

/// For datagram sockets.
macro_rules! datagram_methods {
    ($type:ident, $address:ident -> $address_type:ty) => {
        data_methods!($type, $address -> $address_type);

        impl $type {
            /// Sends one datagram to the connected peer.
            pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
                self.socket.when_writable(|fd| rustix::net::send(fd, bytes, rustix::net::SendFlags::NOSIGNAL))
            }

            /// Parks until a datagram arrives. What does not fit in `buffer` is discarded.
            pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
                self.socket.recv(buffer, rustix::net::RecvFlags::empty())
            }

            /// As [`recv`](Self::recv), and says who sent it.
            pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, $address_type)> {
                let (read, from) = self.socket.recv_from(buffer, rustix::net::RecvFlags::empty())?;
                Ok((read, $address(from)?))
            }

            /// As [`recv_from`](Self::recv_from), but leaves the datagram to be received again.
            pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, $address_type)> {
                let (read, from) = self.socket.recv_from(buffer, rustix::net::RecvFlags::PEEK)?;
                Ok((read, $address(from)?))
            }
        }
    };
}

/// For listeners, whose connections are `$stream`s.
macro_rules! listener_methods {
    ($type:ident, $stream:ident, $address:ident -> $address_type:ty) => {
        impl $type {
            /// Parks until a client connects. Any number of threads may wait here at once, and a
            /// cancelled one leaves the connection for the next.
            pub fn accept(&self) -> io::Result<($stream, $address_type)> {
                let (socket, peer) = self.socket.accept()?;
                Ok(($stream { socket }, $address(peer)?))
            }

            /// Takes a client that has already connected, or fails with `WouldBlock`. Never parks or
            /// yields.
            pub fn try_accept(&self) -> io::Result<($stream, $address_type)> {
                let (socket, peer) = self.socket.try_accept()?;
                Ok(($stream { socket }, $address(peer)?))
            }

            /// Accepts connections without end. Once the thread is cancelled, it yields that error
            /// and then stops.
            pub fn incoming(&self) -> impl Iterator<Item = io::Result<$stream>> {
                crate::blocking::until_cancelled(|| Some(self.accept().map(|(stream, _)| stream)))
            }
        }
    };
}

/// For connected streams.
macro_rules! stream_methods {
    ($type:ident, $address:ident -> $address_type:ty) => {
        data_methods!($type, $address -> $address_type);

        impl $type {
            /// Closes one or both directions, waking any thread that waits on them.
            pub fn shutdown(&self, how: std::net::Shutdown) -> io::Result<()> {
                self.socket.shutdown(how)
            }

            /// Reads, with `deadline` in place of the read timeout.
            #[inline]
            pub fn read_until_deadline(
                &self,
                buffer: &mut [u8],
                deadline: Option<Instant>,
            ) -> io::Result<usize> {
                if buffer.is_empty() {
                    return Ok(0);
                }
                self.socket.fd.recv(buffer, deadline)
            }

            /// Writes, with `deadline` in place of the write timeout.
            #[inline]
            pub fn write_until_deadline(
                &self,
                bytes: &[u8],
                deadline: Option<Instant>,
            ) -> io::Result<usize> {
                self.socket.fd.send(bytes, deadline)
            }

            /// Reads what has arrived, or fails with `WouldBlock`. Never parks or yields.
            pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
                Ok(rustix::net::recv(self, buffer, rustix::net::RecvFlags::empty())?.0)
            }

            /// As [`try_read`](Self::try_read), but leaves the bytes to be read again. On an idle
            /// connection, `WouldBlock` means that it is still open.
            pub fn try_peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
                Ok(rustix::net::recv(self, buffer, rustix::net::RecvFlags::PEEK)?.0)
            }

            /// Writes what fits, or fails with `WouldBlock`. Never parks or yields.
            pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
                Ok(rustix::net::send(self, bytes, rustix::net::SendFlags::NOSIGNAL)?)
            }
        }

        impl io::Read for &$type {
            #[inline]
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                self.read_until_deadline(buffer, self.socket.read_timeout.deadline())
            }

            fn read_vectored(&mut self, buffers: &mut [io::IoSliceMut<'_>]) -> io::Result<usize> {
                self.socket.when_readable(|fd| rustix::io::readv(fd, buffers))
            }
        }

        impl crate::grace::Sink for &$type {
            fn id(&self) -> usize {
                std::os::fd::AsRawFd::as_raw_fd(*self) as usize
            }

            #[inline]
            fn write_cancellable(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.write_until_deadline(bytes, self.socket.write_timeout.deadline())
            }

            fn write_now(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.try_write(bytes)
            }
        }

        impl io::Write for &$type {
            write_to_sink!();

            fn write_vectored(&mut self, parts: &[io::IoSlice<'_>]) -> io::Result<usize> {
                self.socket.send_vectored(parts)
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }

        forward_to_ref!(Read for $type);
        forward_to_ref!(Write for $type);
    };
}
