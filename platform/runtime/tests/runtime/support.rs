//! What the tests share.

use std::process::{Command, Output};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use selvage_runtime::lowlevel::Fd;
use selvage_runtime::{Runtime, thread};

pub(crate) const FOREVER: Duration = Duration::MAX;
/// Only a hang takes this long.
pub(crate) const HANG_LIMIT: Duration = Duration::from_secs(60);

pub(crate) fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) fn on<T: Send>(carriers: usize, f: impl FnOnce() -> anyhow::Result<T> + Send) -> T {
    Runtime::builder()
        .carriers(carriers)
        .build()
        .unwrap()
        .run(f)
        .unwrap()
}

/// As [`on`], with no hand-off: a thread that blocks or computes keeps its carrier.
pub(crate) fn without_spares<T: Send>(
    carriers: usize,
    f: impl FnOnce() -> anyhow::Result<T> + Send,
) -> T {
    let runtime = Runtime::builder().carriers(carriers).spare_threads(0);
    runtime.build().unwrap().run(f).unwrap()
}

/// Sleeps inside the C library, where a thread cannot park.
pub(crate) fn block(time: Duration) {
    // SAFETY: it only sleeps.
    unsafe { libc::usleep(time.as_micros() as u32) };
}

/// Runs `f(0)`, `f(1)` and so on at once, on threads that share one carrier.
pub(crate) fn together<T: Send>(count: usize, f: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let f = &f;
    on(1, || {
        thread::scope(|scope| {
            let threads = (0..count).map(|index| scope.spawn(move || f(index)));
            let threads = threads.collect::<Result<Vec<_>, _>>()?;
            threads
                .into_iter()
                .map(|thread| Ok(thread.join()?))
                .collect()
        })
    })
}

/// Whether virtual threads are expected to need no OS thread of their own.
pub(crate) fn has_blocks() -> bool {
    shared_glibc() >= Some((2, 34))
        && std::env::var_os("SELVAGE_THREADS").is_none_or(|kind| kind != "os")
}

fn shared_glibc() -> Option<(u32, u32)> {
    #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
    {
        // SAFETY: it returns a static string.
        let version = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) };
        let mut parts = version.to_str().unwrap().split('.').flat_map(str::parse);
        parts.next().zip(parts.next())
    }
    #[cfg(not(all(target_env = "gnu", not(target_feature = "crt-static"))))]
    None
}

/// Waits for something that another thread is bound to do.
#[track_caller]
pub(crate) fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < HANG_LIMIT, "it never happened");
        selvage_runtime::cancel::shield(HANG_LIMIT, || thread::sleep(ms(1))).unwrap();
    }
}

/// Counts its drops.
pub(crate) struct Counted<'a>(pub(crate) &'a AtomicUsize);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

pub(crate) fn socket_pair() -> (Fd, Fd) {
    let (left, right) = std::os::unix::net::UnixStream::pair().unwrap();
    let [left, right] = [left, right].map(|end| {
        end.set_nonblocking(true).unwrap();
        Fd::new(end.into())
    });
    (left, right)
}

/// Runs `body` in a process of its own, by running the calling test again, and returns its output.
pub(crate) fn isolated(environment: &[(&str, &str)], body: impl FnOnce()) -> Output {
    if std::env::var_os("SELVAGE_TEST_CHILD").is_some() {
        let no_cores = rustix::process::Rlimit {
            current: Some(0),
            maximum: Some(0),
        };
        rustix::process::setrlimit(rustix::process::Resource::Core, no_cores).unwrap();
        body();
        eprintln!("body returned");
        std::process::exit(0);
    }
    let test = std::thread::current().name().unwrap().to_owned();
    // The kernel cannot start another processor's program without an emulator.
    let emulator = std::env::var_os("SELVAGE_TEST_EMULATOR");
    let mut words = emulator.into_iter().chain(std::env::args_os().take(1));
    Command::new(words.next().unwrap())
        .args(words)
        .args(["--exact", &test, "--nocapture"])
        .env("SELVAGE_TEST_CHILD", "1")
        .envs(environment.iter().copied())
        .output()
        .unwrap()
}

/// [`isolated`], for a body that must succeed.
pub(crate) fn alone(environment: &[(&str, &str)], body: impl FnOnce()) {
    assert_says(&isolated(environment, body), &["body returned"]);
}

#[track_caller]
pub(crate) fn assert_says(output: &Output, parts: &[&str]) {
    assert_has(&String::from_utf8_lossy(&output.stderr), parts);
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// A figure in KiB from `/proc/self/status`.
pub(crate) fn memory(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap();
    line.trim_matches(|letter: char| !letter.is_ascii_digit())
        .parse()
        .unwrap()
}

/// Compiles a shared library, and returns its folder and its path.
#[cfg(not(target_feature = "crt-static"))]
pub(crate) fn c_library(source: &str) -> (tempfile::TempDir, std::ffi::CString) {
    let folder = tempfile::tempdir().unwrap();
    let (file, library) = (folder.path().join("a.c"), folder.path().join("a.so"));
    std::fs::write(&file, source).unwrap();
    let mut cc = Command::new(std::env::var("CC").unwrap_or("cc".into()));
    let built = cc
        .args(["-shared", "-fPIC", "-o"])
        .args([&library, &file])
        .status();
    assert!(built.unwrap().success());
    (
        folder,
        std::ffi::CString::new(library.to_str().unwrap()).unwrap(),
    )
}
