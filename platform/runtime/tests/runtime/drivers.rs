//! Choosing a driver, and falling back.

#[path = "../../examples/refuse_io_uring/filter.rs"]
mod filter;

use rustix::fs::{Mode, OFlags};
use selvage_runtime::lowlevel::file;
use selvage_runtime::runtime::Driver;
use selvage_runtime::{Runtime, thread};

use crate::support::{alone, assert_has, assert_says, isolated, socket_pair, until};

#[test]
fn a_refused_ring_falls_back_and_says_why_unless_it_was_demanded() {
    let output = isolated(&[], || {
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .init();
        for errno in [libc::EPERM, libc::ENOSYS, libc::ENOMEM] {
            // Filters stack, and the newest one's error wins.
            filter::refuse_io_uring(errno).unwrap();
            let demanded = Runtime::builder()
                .driver(Driver::IoUring)
                .build()
                .unwrap_err();
            assert_has(
                &demanded.to_string(),
                &["io_uring is unavailable", &format!("os error {errno}")],
            );

            let runtime = Runtime::builder().driver(Driver::Auto).build().unwrap();
            assert_eq!(runtime.handle().stats().driver, Driver::Epoll);
            let echoed = runtime.run(|| {
                let (left, right) = socket_pair();
                thread::spawn(move || left.send(b"ok", None));
                Ok(right.recv(&mut [0; 8], None)?)
            });
            assert_eq!(echoed.unwrap(), 2);
        }
    });
    assert_says(
        &output,
        &[
            "using epoll",
            "os error 1)",
            "os error 38)",
            "os error 12)",
            "body returned",
        ],
    );
}

#[test]
fn a_misspelt_driver_variable_is_named() {
    let output = isolated(&[("SELVAGE_DRIVER", "uring")], || {
        eprintln!("{}", Runtime::builder().build().unwrap_err())
    });
    assert_says(&output, &["SELVAGE_DRIVER: unknown driver \"uring\""]);
}

/// The kernel counts a wait in `io_uring_enter` as iowait. `/proc/stat` would mix in other processes.
#[test]
fn an_idle_runtime_waits_in_no_ring() {
    let waits_elsewhere = |task: std::fs::DirEntry| {
        let read = |file| std::fs::read_to_string(task.path().join(file)).unwrap_or_default();
        let number = read("syscall").split(' ').next().unwrap().parse();
        // The kernel's own workers show the call that started them.
        read("comm").starts_with("iou-")
            || number.is_ok_and(|number: libc::c_long| number != libc::SYS_io_uring_enter)
    };
    alone(&[], || {
        let runtime = Runtime::builder().carriers(2).build().unwrap();
        let has_rings = runtime.handle().stats().driver == Driver::IoUring;
        let used_ring = runtime.run(|| {
            let (left, right) = socket_pair();
            thread::spawn(move || left.send(b"ok", None));
            right.recv(&mut [0; 8], None)?;
            let open = |ring: file::Ring| ring.open("/".as_ref(), OFlags::RDONLY, Mode::empty());
            let opened = file::Ring::current().map(open).transpose()?;
            let tasks = || std::fs::read_dir("/proc/self/task").unwrap().flatten();
            until(|| tasks().all(waits_elsewhere));
            Ok(opened.is_some())
        });
        assert_eq!(used_ring.unwrap(), has_rings);
    });
}
