//! A shell script that owns a server and its directory, and cleans up however this process ends.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use crate::{programs, random};

#[derive(Debug)]
pub(crate) struct Supervisor {
    pub(crate) directory: PathBuf,
    shell: Mutex<Child>,
}

impl Supervisor {
    /// Runs `script` with `bin` and a new directory as its arguments.
    pub(crate) fn start(script: &str, bin: &Path) -> Self {
        let directory = std::env::temp_dir().join(format!("selvage-pg-{:016x}", random()));
        DirBuilder::new()
            .mode(0o700)
            .create(&directory)
            .expect("create the server's directory");

        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", script, "supervisor"])
            .arg(bin)
            .arg(&directory);
        // A group of its own keeps the supervisor alive when the test's whole group is killed.
        command.process_group(0).current_dir("/");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        // PostgreSQL and PgBouncer refuse to run as root.
        if fs::metadata(&directory).expect("stat the directory").uid() == 0 {
            let (user, group) = (id_of_nobody("-u"), id_of_nobody("-g"));
            command.uid(user).gid(group);
            chown(&directory, Some(user), Some(group)).expect("hand over the directory");
        }
        let shell = Mutex::new(command.spawn().expect("start the supervisor"));
        Self { directory, shell }
    }

    /// Writes a file that only the server can read.
    pub(crate) fn write(&self, name: &str, contents: &[u8]) {
        let path = self.directory.join(name);
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).mode(0o600);
        let mut file = options.open(&path).expect("create the server's file");
        file.write_all(contents).expect("write the server's file");
        let owner = fs::metadata(&self.directory).expect("stat the directory");
        chown(&path, Some(owner.uid()), Some(owner.gid())).expect("hand over the server's file");
    }

    pub(crate) fn start_on_a_free_port(&self) -> u16 {
        // Ports below the ephemeral range are not taken by outgoing connections during a restart.
        (0..5)
            .map(|_| 10_000 + (random() % 22_000) as u16)
            .find(|port| self.ask(&format!("start {port}")))
            .unwrap_or_else(|| panic!("the server did not start:\n{}", self.log()))
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.join("log")).unwrap_or_default()).into()
    }

    pub(crate) fn must(&self, command: &str) {
        assert!(self.ask(command), "failed to {command}:\n{}", self.log());
    }

    fn ask(&self, command: &str) -> bool {
        let mut shell = self.shell.lock().unwrap_or_else(PoisonError::into_inner);
        let input = shell.stdin.as_mut().expect("piped");
        writeln!(input, "{command}").expect("the supervisor is running");
        let mut status = String::new();
        let mut output = BufReader::new(shell.stdout.as_mut().expect("piped"));
        output
            .read_line(&mut status)
            .expect("the supervisor answers");
        status.trim() == "0"
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        let shell = self.shell.get_mut().unwrap_or_else(PoisonError::into_inner);
        // `wait` closes the script's input first, which is its signal to clean up.
        let _ = shell.wait();
    }
}

fn id_of_nobody(flag: &str) -> u32 {
    let id = programs::output(Command::new("id").args([flag, "nobody"])).unwrap();
    id.parse().expect("`id` prints a number")
}
