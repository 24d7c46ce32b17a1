//! Each test runs itself again, with standard streams of its own making.

use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::process::Stdio;

use rustix::fs::{OFlags, fcntl_getfl};
use selvage_io::stdio::{stderr, stdin, stdout};
use selvage_runtime::{cancel, thread};

use crate::*;

#[test]
fn input_parks_and_no_flag_changes() -> Result {
    let Some(mut command) = rerun() else {
        return on_one_carrier(|| {
            assert_waits(|| stdin().read(&mut [0]));
            writeln!(stderr(), "ready")?;
            stdin()
                .lines()
                .try_for_each(|line| writeln!(stdout(), "<{}>", line?))?;
            for flags in [
                fcntl_getfl(io::stdin())?,
                fcntl_getfl(stdout())?,
                fcntl_getfl(stderr())?,
            ] {
                assert!(!flags.contains(OFlags::NONBLOCK));
            }
            Ok(())
        });
    };
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut errors = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(errors.any(|line| line.unwrap() == "ready"));
    child.stdin.take().unwrap().write_all(b"one\r\n\ntwo")?;
    let report = String::from_utf8(child.wait_with_output()?.stdout)?;
    assert!(
        report.contains("<one>\n<>\n<two>\n") && report.contains("1 passed"),
        "{report}"
    );
    Ok(())
}

#[test]
fn files_work_as_streams_and_long_lines_do_not_interleave() -> Result {
    let Some(mut command) = rerun() else {
        return on_one_carrier(|| {
            let letters = io::read_to_string(stdin())?;
            let write = |letter: char| {
                writeln!(stdout(), "\n#{}", letter.to_string().repeat(20_000)).unwrap()
            };
            let write = &write;
            Ok(thread::scope(|scope| {
                letters
                    .chars()
                    .try_for_each(|c| scope.spawn(move || write(c)).map(drop))
            })?)
        });
    };
    let mut input = tempfile::tempfile()?;
    input.write_all(b"abcd")?;
    input.rewind()?;
    let report = String::from_utf8(command.stdin(input).output()?.stdout)?;
    let mut lines = Vec::from_iter(report.lines().filter_map(|line| line.strip_prefix('#')));
    lines.sort_unstable();
    assert!(lines == ["a", "b", "c", "d"].map(|letter| letter.repeat(20_000)));
    Ok(())
}

#[test]
fn output_that_no_one_reads_can_be_cancelled() -> Result {
    let Some(mut command) = rerun() else {
        return on_one_carrier(|| {
            let flood = || stderr().write_all(&vec![b'x'; 4 << 20]);
            let error = cancel::with_timeout(BRIEF * 20, flood).unwrap_err();
            assert!(selvage_runtime::Cancelled::find(&error).is_some());
            Ok(())
        });
    };
    let (_unread, writer) = io::pipe()?;
    command.stderr(writer);
    assert_passes(command)
}
