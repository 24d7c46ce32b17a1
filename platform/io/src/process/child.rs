use std::io::{self, ErrorKind, Read};
use std::process::{ExitStatus, Output};
use std::time::{Duration, Instant};

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use selvage_runtime::lowlevel::{Fd, Interest};
use selvage_runtime::{cancel, thread, time};

use super::{PipeReader, PipeWriter};
use crate::blocking::with_backoff;

/// How long to wait for a killed child, which can be stuck in the kernel.
const REAP_TIMEOUT: Duration = Duration::from_secs(5);

/// A running or finished child process. The [module](super) has an example.
///
/// As with `std`'s, dropping it neither kills the process nor waits for it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Child {
    /// The child's standard input, if it was piped.
    pub stdin: Option<PipeWriter>,
    /// The child's standard output, if it was piped.
    pub stdout: Option<PipeReader>,
    /// The child's standard error, if it was piped.
    pub stderr: Option<PipeReader>,
    std: std::process::Child,
    /// Readable once the child has exited. Sandboxes such as gVisor have none to give.
    exited: Option<Fd>,
}

impl Child {
    pub(super) fn new(std: std::process::Child) -> io::Result<Self> {
        // The child is not reaped yet, so its id cannot have been reused.
        let pidfd = pidfd_open(Pid::from_child(&std), PidfdFlags::empty());
        let mut child = Self {
            stdin: None,
            stdout: None,
            stderr: None,
            std,
            exited: pidfd.ok().map(Fd::new),
        };
        child.or_kill(|child| {
            child.stdin = child.std.stdin.take().map(PipeWriter::new).transpose()?;
            child.stdout = child.std.stdout.take().map(PipeReader::new).transpose()?;
            child.stderr = child.std.stderr.take().map(PipeReader::new).transpose()?;
            Ok(())
        })?;
        Ok(child)
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.std.id()
    }

    /// Sends `SIGKILL`, unless the child has been waited for.
    pub fn kill(&mut self) -> io::Result<()> {
        self.std.kill()
    }

    /// The exit status, if the child has exited.
    pub fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        self.std.try_wait()
    }

    /// Closes the child's standard input and parks until it exits. If the thread is cancelled, the
    /// child keeps running.
    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.stdin = None;
        self.wait_until(None)
    }

    /// Parks until the child exits, or fails with `TimedOut` and leaves it running. Its standard
    /// input stays open.
    pub fn wait_timeout(&mut self, timeout: Duration) -> io::Result<ExitStatus> {
        self.wait_until(Some(time::after(timeout)))
    }

    /// Closes the child's standard input, reads its piped outputs to their ends and waits for it.
    /// If that fails or is cancelled, the child is killed, since no one else could wait for it.
    pub fn wait_with_output(mut self) -> io::Result<Output> {
        self.stdin = None;
        self.or_kill(|child| {
            let (stdout, stderr) = match (child.stdout.take(), child.stderr.take()) {
                (Some(stdout), Some(stderr)) => drain_both(stdout, stderr)?,
                (stdout, stderr) => (drain(stdout)?, drain(stderr)?),
            };
            Ok(Output {
                status: child.wait()?,
                stdout,
                stderr,
            })
        })
    }

    /// Runs `work`, and leaves no process behind if it fails.
    pub(super) fn or_kill<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        work(self).inspect_err(|_| {
            // The first error is the one to report.
            if self.kill().is_ok() {
                let _ = cancel::shield(REAP_TIMEOUT, || self.wait());
            }
        })
    }

    fn wait_until(&mut self, deadline: Option<Instant>) -> io::Result<ExitStatus> {
        let mut status = || self.std.try_wait()?.ok_or(ErrorKind::WouldBlock.into());
        match &self.exited {
            Some(exited) => exited.io(Interest::Read, deadline, |_| status()),
            None => with_backoff(deadline, status),
        }
    }
}

fn drain(pipe: Option<PipeReader>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        pipe.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// Reads both at once, or a child that fills one pipe would never close the other.
fn drain_both(stdout: PipeReader, stderr: PipeReader) -> io::Result<(Vec<u8>, Vec<u8>)> {
    let mut errors = Err(io::Error::other(
        "no thread could be started to read standard error",
    ));
    let output = thread::scope(|scope| {
        if let Err(error) = scope.spawn(|| errors = drain(Some(stderr))) {
            cancel::check()?;
            return Err(io::Error::other(error));
        }
        drain(Some(stdout)).inspect_err(|_| scope.cancel(cancel::Reason::SiblingFailed))
    });
    Ok((output?, errors?))
}

#[cfg(test)]
mod tests {
    use crate::process::{Command, Stdio};
    use std::io::ErrorKind;
    use std::time::Duration;

    #[test]
    fn waits_without_a_pidfd() -> anyhow::Result<()> {
        selvage_runtime::run(|| {
            let mut cat = Command::new("cat").stdin(Stdio::piped()).spawn()?;
            cat.exited = None;
            let early = cat.wait_timeout(Duration::from_millis(5));
            assert_eq!(early.unwrap_err().kind(), ErrorKind::TimedOut);
            assert!(cat.wait()?.success());
            Ok(())
        })
    }
}
