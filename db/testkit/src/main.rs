//! Runs a command with `DATABASE_URL` set to a throwaway PostgreSQL server.
#![forbid(unsafe_code)]

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use selvage_testkit::Cluster;

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1).peekable();
    let mut builder = Cluster::builder();
    while arguments.next_if_eq("-c").is_some() {
        let setting = arguments.next().unwrap_or_default();
        let Some((name, value)) = setting.split_once('=') else {
            return usage();
        };
        builder = builder.setting(name, value);
    }
    let Some(program) = arguments.next().filter(|program| !program.starts_with('-')) else {
        return usage();
    };

    let cluster = builder.start();
    match Command::new(&program)
        .args(arguments)
        .env("DATABASE_URL", cluster.url())
        .status()
    {
        Ok(status) => {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            ExitCode::from(code.unwrap_or(1) as u8)
        }
        Err(error) => {
            eprintln!("with-postgres: cannot run {program}: {error}");
            ExitCode::from(127)
        }
    }
}

fn usage() -> ExitCode {
    eprintln!("usage: with-postgres [-c NAME=VALUE]... COMMAND [ARGUMENT]...");
    ExitCode::from(2)
}
