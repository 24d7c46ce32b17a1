use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::process::{ExitStatus, Output, Stdio};

use super::Child;
use crate::blocking::on_pool;

/// A program to run, described as for [`std::process::Command`].
///
/// ```
/// # mod selvage { pub use {selvage_io::*, selvage_runtime::*}; }
/// let output = selvage::process::Command::new("echo").arg("hello").output()?;
/// assert_eq!(output.stdout, b"hello\n");
/// # anyhow::Ok(())
/// ```
#[derive(Debug)]
pub struct Command {
    std: std::process::Command,
    /// Whether the caller has set standard input, output and error.
    redirected: [bool; 3],
}

macro_rules! setters {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $(for $stream:literal)?;)*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self $(, $argument: $type)*) -> &mut Self {
            self.std.$name($($argument),*);
            $(self.redirected[$stream] = true;)?
            self
        }
    )*};
}

impl Command {
    /// Starts describing a run of `program`, which is looked up in `PATH` unless it has a slash.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self {
            std: std::process::Command::new(program),
            redirected: [false; 3],
        }
    }

    setters! {
        /// Adds an argument. No shell reads it.
        fn arg(argument: impl AsRef<OsStr>);
        /// Adds arguments.
        fn args(arguments: impl IntoIterator<Item: AsRef<OsStr>>);
        /// Sets an environment variable.
        fn env(name: impl AsRef<OsStr>, value: impl AsRef<OsStr>);
        /// Sets environment variables.
        fn envs(variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>);
        /// Keeps a variable from the child.
        fn env_remove(name: impl AsRef<OsStr>);
        /// Keeps every variable so far from the child.
        fn env_clear();
        /// Sets the child's working directory.
        fn current_dir(directory: impl AsRef<Path>);
        /// Sets the child's standard input.
        fn stdin(source: impl Into<Stdio>) for 0;
        /// Sets the child's standard output.
        fn stdout(sink: impl Into<Stdio>) for 1;
        /// Sets the child's standard error.
        fn stderr(sink: impl Into<Stdio>) for 2;
    }

    /// Reaches `std`'s other settings, such as the user and the process group.
    pub fn as_std_mut(&mut self) -> &mut std::process::Command {
        &mut self.std
    }

    /// Starts the program, parking meanwhile. A cancelled call has started nothing.
    pub fn spawn(&mut self) -> io::Result<Child> {
        Child::new(on_pool(|| {
            self.std.spawn().map_err(|error| {
                let message = format!("cannot run {:?}: {error}", self.std.get_program());
                io::Error::new(error.kind(), message)
            })
        })?)
    }

    /// Runs the program to its end. If the thread is cancelled, the child is killed.
    pub fn status(&mut self) -> io::Result<ExitStatus> {
        self.spawn()?.or_kill(Child::wait)
    }

    /// Runs the program to its end and collects its output. Unless they were set, its input is
    /// empty and both outputs are captured. If the thread is cancelled, the child is killed.
    pub fn output(&mut self) -> io::Result<Output> {
        self.default_streams([Stdio::null(), Stdio::piped(), Stdio::piped()]);
        let child = self.spawn();
        self.default_streams([Stdio::inherit(), Stdio::inherit(), Stdio::inherit()]);
        child?.wait_with_output()
    }

    fn default_streams(&mut self, streams: [Stdio; 3]) {
        use std::process::Command as Std;
        let setters = [Std::stdin::<Stdio>, Std::stdout, Std::stderr];
        for ((set, stream), redirected) in setters.into_iter().zip(streams).zip(self.redirected) {
            if !redirected {
                set(&mut self.std, stream);
            }
        }
    }
}
