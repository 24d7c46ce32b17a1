//! Sockets, TLS, files, child processes and standard streams for Selvage.
//!
//! The types mirror `std`'s and implement its [`Read`](std::io::Read), [`Write`](std::io::Write)
//! and [`Seek`](std::io::Seek), but a call that has to wait parks the thread and frees its carrier.
//! On a plain OS thread it blocks, as `std`'s would.
//!
//! In a cancelled scope, or past its deadline, such a call fails with an error in which
//! [`Cancelled::find`](selvage_runtime::Cancelled::find) finds the reason. A single call that fails
//! so has had no effect, and the socket or file stays usable. A compound call such as `write_all`
//! may have done part of its work.
//!
//! Plain `write` is the exception, because a [`BufWriter`](std::io::BufWriter) empties itself with
//! it. After a cancellation it takes up to 16 more buffers, and waits up to 1 s for a slow peer.
//! Then it fails, which stops a loop. The same allowance follows once more, for the drop. A
//! thread's streams share the waiting time. A disk is always awaited, and a thread that is
//! unwinding from a panic never waits for a peer.
#![forbid(unsafe_code)]

/// Exposes the descriptor that `$fd` reaches from `$this`.
macro_rules! impl_as_fd {
    ($type:ty, $this:ident => $fd:expr) => {
        impl std::os::fd::AsFd for $type {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                let $this = self;
                std::os::fd::AsFd::as_fd(&$fd)
            }
        }

        impl std::os::fd::AsRawFd for $type {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                std::os::fd::AsRawFd::as_raw_fd(&std::os::fd::AsFd::as_fd(self))
            }
        }
    };
}

/// Implements `Read` or `Write` for a type whose shared reference has it.
macro_rules! forward_to_ref {
    (Read for $type:ty) => {
        impl std::io::Read for $type {
            #[inline]
            fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
                std::io::Read::read(&mut &*self, buffer)
            }

            fn read_vectored(
                &mut self,
                buffers: &mut [std::io::IoSliceMut<'_>],
            ) -> std::io::Result<usize> {
                std::io::Read::read_vectored(&mut &*self, buffers)
            }
        }
    };
    (Write for $type:ty) => {
        impl std::io::Write for $type {
            #[inline]
            fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
                std::io::Write::write(&mut &*self, bytes)
            }

            #[inline]
            fn write_all(&mut self, bytes: &[u8]) -> std::io::Result<()> {
                std::io::Write::write_all(&mut &*self, bytes)
            }

            fn write_vectored(&mut self, parts: &[std::io::IoSlice<'_>]) -> std::io::Result<usize> {
                std::io::Write::write_vectored(&mut &*self, parts)
            }

            fn flush(&mut self) -> std::io::Result<()> {
                Ok(())
            }
        }
    };
}

/// The methods of `Write` that are the same for every [`grace::Sink`].
macro_rules! write_to_sink {
    () => {
        #[inline]
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            crate::grace::write(self, bytes)
        }

        #[inline]
        fn write_all(&mut self, bytes: &[u8]) -> std::io::Result<()> {
            crate::grace::write_all(self, bytes)
        }
    };
}

mod blocking;
pub mod fs;
mod grace;
pub mod net;
pub mod process;
pub mod stdio;
#[cfg(feature = "tls")]
pub mod tls;
