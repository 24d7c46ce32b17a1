//! Printing that cannot fail. A command's exit status describes its work, whoever is listening.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
};

use selvage::stdio;

/// Prints a line on standard output, or on standard error if that is broken.
pub(super) fn say(line: impl Display) {
    match writeln!(stdio::stdout(), "{line}") {
        // A reader that has gone, such as `head`, wants no more.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            complain(format_args!("{line} (standard output failed: {error})"));
        }
        _ => {}
    }
}

/// Prints a line on standard error. It never parks, so it may run under the progress bar's lock.
pub(super) fn complain(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}
