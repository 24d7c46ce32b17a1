//! A program that installs `tracing-subscriber` itself, and has 10,000 threads in spans at once.
//! The subscriber alone would panic past 4,096.

use std::io::{self, Write};
use std::sync::{Barrier, Mutex};

use selvage::thread;

const THREADS: usize = 10_000;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(|| Log).init();

    let everyone = Barrier::new(THREADS);
    let request = |id: usize| {
        // A thread that panicked here must not leave the others waiting.
        let span = std::panic::catch_unwind(|| tracing::info_span!("request", id).entered());
        everyone.wait();
        assert!(span.is_ok());
        tracing::info!("served {id}");
    };
    selvage::run(|| {
        thread::scope(|scope| {
            for id in 0..THREADS {
                thread::Builder::new()
                    .spread()
                    .spawn_scoped(scope, move || request(id))?;
            }
            Ok(())
        })
    })?;

    let log = String::from_utf8(LOG.lock().unwrap().clone())?;
    let mut served = 0;
    for (context, id) in log.lines().filter_map(|line| line.split_once("served ")) {
        let span = format!(" INFO request{{id={id}}}: subscriber: ");
        assert!(context.ends_with(&span), "{id} was logged in {context}");
        served += 1;
    }
    assert_eq!(served, THREADS);
    println!("{THREADS} threads each logged in their own span");
    Ok(())
}
