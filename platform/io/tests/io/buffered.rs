//! Bytes that a buffer has accepted, when it is dropped in a cancelled scope.

use std::io::{self, BufWriter, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use selvage_io::fs::{self, File};
use selvage_io::net::UnixStream;
use selvage_io::{process, stdio};
use selvage_runtime::time;

use crate::*;

/// Buffers `bytes` for `sink`, and drops the buffer once cancelled.
fn drop_cancelled(sink: impl Write, bytes: &[u8]) -> Result {
    let mut writer = BufWriter::with_capacity(bytes.len() + 1, sink);
    writer.write_all(bytes)?;
    while_cancelled(|| drop(writer));
    Ok(())
}

/// Reads to the end or the first error, on another thread.
pub(crate) fn receive(mut source: impl Read + Send + 'static) -> thread::JoinHandle<Vec<u8>> {
    thread::spawn(move || {
        let mut received = Vec::new();
        drop(source.read_to_end(&mut received));
        received
    })
}

/// Asserts that what a `BufWriter` accepts reaches the reader, however the writer ends.
pub(crate) fn assert_buffer_is_emptied<W: Write, R: Read + Send + 'static>(
    pair: impl Fn() -> Result<(W, R)>,
) -> Result {
    // More than a pipe holds, so that the drop has to wait.
    let ((sink, source), bytes) = (pair()?, noise(300_000));
    let reader = receive(source);
    drop_cancelled(sink, &bytes)?;
    assert!(reader.join()? == bytes);

    let (sink, source) = pair()?;
    let (reader, mut accepted) = (receive(source), 0);
    let error = while_cancelled(|| {
        let mut writer = BufWriter::new(sink);
        loop {
            match writer.write_all(&[7; 100]) {
                Ok(()) => accepted += 100,
                Err(error) => break error,
            }
            assert!(accepted < 1 << 20, "the loop does not stop");
        }
    });
    assert!(Cancelled::find(&error).is_some());
    assert_eq!(reader.join()?.len(), accepted);

    let (sink, source) = pair()?;
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        let mut writer = BufWriter::new(sink);
        writer.write_all(b"last words").unwrap();
        resume_unwind(Box::new(()))
    }));
    assert!(unwound.is_err());
    assert_eq!(receive(source).join()?, b"last words");
    Ok(())
}

#[test]
fn a_socket_or_pipe_gets_what_was_buffered() -> Result {
    on_both_kinds_of_thread(|| {
        assert_buffer_is_emptied(|| Ok(tcp_pair()?))?;
        assert_buffer_is_emptied(|| Ok(UnixStream::pair()?))?;
        assert_buffer_is_emptied(|| Ok(process::pipe().map(|(from, to)| (to, from))?))
    })
}

#[test]
fn each_of_many_files_gets_what_was_buffered() -> Result {
    on_both_kinds_of_thread(|| {
        let directory = tempfile::tempdir()?;
        let paths = Vec::from_iter((0..50).map(|n| directory.path().join(n.to_string())));
        let mut writers = Vec::new();
        for path in &paths {
            writers.push(BufWriter::new(File::create(path)?));
            writers.last_mut().unwrap().write_all(b"row")?;
        }
        let mut last = writers.pop().unwrap();
        cancel::with_timeout(Duration::ZERO, || drop(writers));
        let unwound = catch_unwind(AssertUnwindSafe(move || {
            last.write_all(b"").unwrap();
            resume_unwind(Box::new(()))
        }));
        assert!(unwound.is_err());
        for path in &paths {
            assert_eq!(fs::read(path)?, b"row");
        }
        Ok(())
    })
}

#[test]
fn standard_output_gets_what_was_buffered() -> Result {
    let line = format!("\n{}\n", "row ".repeat(5000));
    let Some(mut command) = rerun() else {
        return on_one_carrier(|| drop_cancelled(stdio::stdout(), line.as_bytes()));
    };
    assert!(String::from_utf8(command.output()?.stdout)?.contains(&line));
    Ok(())
}

#[test]
fn dead_peers_share_one_short_wait_and_the_loss_is_an_error() -> Result {
    on_one_carrier(|| {
        let (mut writers, mut peers) = (Vec::new(), Vec::new());
        for _ in 0..40 {
            let (near, far) = UnixStream::pair()?;
            while near.try_write(&[0; 1 << 16]).is_ok() {}
            writers.push(BufWriter::new(near));
            writers.last_mut().unwrap().write_all(b"row")?;
            peers.push(far);
        }
        let (healthy, far) = UnixStream::pair()?;
        writers.push(BufWriter::new(healthy));
        writers.last_mut().unwrap().write_all(b"row")?;

        let start = time::now();
        let close = || {
            drop(writers);
            anyhow::Ok(())
        };
        assert!(while_cancelled(|| cancel::complete(close)).is_err());
        assert!(time::now() - start < Duration::from_secs(20));
        assert_eq!(io::read_to_string(far)?, "row");
        Ok(())
    })
}
