//! A queue of lines and the OS thread that writes them, so that a slow reader never holds up a carrier.

use std::{
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::Duration,
};

/// The most memory that waiting lines may hold. Past it they are dropped and counted.
const MAX_QUEUED: usize = 16 << 20;
/// How long lines gather before a write. While the writer sleeps here, sending makes no system call.
const BATCH_DELAY: Duration = Duration::from_millis(5);
/// Linux's `PIPE_BUF`: a write this small is never interleaved with another process's on a shared pipe.
const ATOMIC_WRITE: usize = 4096;

enum Message {
    Line(String),
    Flush(Sender<()>),
}

#[derive(Default)]
struct Counts {
    queued_bytes: AtomicUsize,
    dropped: AtomicU64,
}

pub(super) struct Writer {
    queue: Sender<Message>,
    counts: Arc<Counts>,
}

impl Writer {
    pub(super) fn start(output: impl Write + Send + 'static) -> Self {
        let (queue, messages) = mpsc::channel();
        let counts = Arc::new(Counts::default());
        let shared = Arc::clone(&counts);
        thread::Builder::new()
            .name("selvage-log".into())
            .spawn(move || write_lines(&messages, &shared, output))
            .expect("cannot start the log's thread");
        Self { queue, counts }
    }

    /// Never parks, yields or waits for the output.
    pub(super) fn send(&self, line: String) {
        let size = line.capacity();
        if self.counts.queued_bytes.fetch_add(size, Relaxed) + size > MAX_QUEUED {
            self.counts.queued_bytes.fetch_sub(size, Relaxed);
            self.counts.dropped.fetch_add(1, Relaxed);
        } else {
            let _ = self.queue.send(Message::Line(line));
        }
    }

    /// Blocks until the lines sent so far are written, or `limit` has passed.
    pub(super) fn flush(&self, limit: Duration) {
        let (done, written) = mpsc::channel();
        let _ = self.queue.send(Message::Flush(done));
        let _ = written.recv_timeout(limit);
    }

    pub(super) fn dropped(&self) -> u64 {
        self.counts.dropped.load(Relaxed)
    }
}

fn write_lines(messages: &Receiver<Message>, counts: &Counts, mut output: impl Write) {
    let mut batch = Batch::default();
    let mut reported = 0;
    while let Ok(first) = messages.recv() {
        thread::sleep(BATCH_DELAY);
        for message in [first].into_iter().chain(messages.try_iter()) {
            match message {
                Message::Line(line) => {
                    if batch.text.len() + line.len() > ATOMIC_WRITE {
                        batch.write(&mut output, counts);
                    }
                    batch.text.push_str(&line);
                    batch.held += line.capacity();
                }
                Message::Flush(done) => {
                    batch.write(&mut output, counts);
                    let _ = done.send(());
                }
            }
        }
        let dropped = counts.dropped.load(Relaxed);
        // Only after a write that worked, or a closed output would be told of its own losses for ever.
        if batch.write(&mut output, counts) && dropped > reported {
            tracing::warn!(target: "selvage::log", lines = dropped - reported, "dropped log lines that could not be written in time");
            reported = dropped;
        }
    }
}

#[derive(Default)]
struct Batch {
    text: String,
    /// What these lines count for in `queued_bytes`.
    held: usize,
}

impl Batch {
    fn write(&mut self, output: &mut impl Write, counts: &Counts) -> bool {
        let written = output.write_all(self.text.as_bytes()).is_ok();
        if !written {
            let lines = self.text.lines().count() as u64;
            counts.dropped.fetch_add(lines, Relaxed);
        }
        counts.queued_bytes.fetch_sub(self.held, Relaxed);
        self.held = 0;
        self.text.clear();
        written
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, pipe};

    use super::*;

    #[test]
    fn a_stalled_reader_costs_lines_and_never_blocks_the_sender() {
        let (reader, output) = pipe().unwrap();
        let writer = Writer::start(output);
        let total = 2 * MAX_QUEUED / 1024;
        for index in 0..total {
            writer.send(format!("{index:01023}\n"));
        }
        writer.flush(Duration::from_millis(10));
        let dropped = writer.dropped() as usize;
        assert!(dropped > 0 && dropped < total);

        drop(writer);
        let kept: Vec<usize> = BufReader::new(reader)
            .lines()
            .map(|line| line.unwrap().parse().unwrap())
            .collect();
        assert_eq!(kept.len() + dropped, total);
        assert!(kept.is_sorted());
    }
}
