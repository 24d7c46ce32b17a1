//! Runs a command with io_uring refused, as Docker's default seccomp profile does.

mod filter;

use std::os::unix::process::CommandExt;

fn main() -> anyhow::Result<()> {
    let mut words = std::env::args_os().skip(1);
    let Some(program) = words.next() else {
        anyhow::bail!("usage: refuse_io_uring COMMAND [ARGUMENT]...");
    };
    filter::refuse_io_uring(libc::EPERM)?;
    Err(std::process::Command::new(program)
        .args(words)
        .exec()
        .into())
}
