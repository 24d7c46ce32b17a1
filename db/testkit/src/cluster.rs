//! A private PostgreSQL server.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use crate::{programs, random};

/// A PostgreSQL server on a loopback port and a Unix socket, which trusts the user `postgres`.
///
/// It is stopped and deleted when this value is dropped or the process ends, even by SIGKILL.
#[derive(Debug)]
pub struct Cluster {
    directory: PathBuf,
    port: u16,
    supervisor: Mutex<Child>,
}

/// Settings and files for a [`Cluster`].
#[derive(Debug, Default)]
pub struct ClusterBuilder {
    settings: Vec<(String, String)>,
    files: Vec<(String, Vec<u8>)>,
}

impl ClusterBuilder {
    /// Adds a line to `postgresql.conf`. Unless set here, `fsync` is off.
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Replaces `pg_hba.conf`. [`Cluster::psql`] needs `local all postgres trust` in it.
    pub fn hba(self, text: &str) -> Self {
        self.file("pg_hba.conf", text)
    }

    /// Puts a file, such as `server.crt`, in the data directory.
    pub fn file(mut self, name: &str, contents: impl Into<Vec<u8>>) -> Self {
        self.files.push((name.into(), contents.into()));
        self
    }

    /// Creates the cluster and waits until it accepts connections.
    pub fn start(self) -> Cluster {
        let bin = programs::directory_of("initdb");
        let directory = std::env::temp_dir().join(format!("selvage-pg-{:016x}", random()));
        DirBuilder::new()
            .mode(0o700)
            .create(&directory)
            .expect("create the cluster's directory");

        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", include_str!("supervisor.sh"), "supervisor"])
            .arg(bin)
            .arg(&directory);
        // A group of its own keeps the supervisor alive when the test's whole group is killed.
        command.process_group(0).current_dir("/");
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        // PostgreSQL refuses to run as root.
        let (mut uid, mut gid) = (None, None);
        if fs::metadata(&directory).expect("stat the directory").uid() == 0 {
            let (user, group) = (id_of_nobody("-u"), id_of_nobody("-g"));
            command.uid(user).gid(group);
            (uid, gid) = (Some(user), Some(group));
        }
        chown(&directory, uid, gid).expect("hand over the directory");
        let supervisor = Mutex::new(command.spawn().expect("start the supervisor"));
        let mut cluster = Cluster {
            directory,
            port: 0,
            supervisor,
        };
        cluster.must("init");

        let data = cluster.directory.join("data");
        let mut conf = format!(
            "listen_addresses = '127.0.0.1'\nunix_socket_directories = '{}'\nfsync = off\n\
             max_connections = 300\nshared_buffers = 64MB\njit = off\n",
            cluster.directory.display()
        );
        for (name, value) in &self.settings {
            conf += &format!("{name} = '{}'\n", value.replace('\'', "''"));
        }
        let conf = ("postgresql.conf".to_owned(), conf.into_bytes());
        for (name, contents) in self.files.into_iter().chain([conf]) {
            let path = data.join(name);
            let mut options = OpenOptions::new();
            let file = options
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&path);
            file.and_then(|mut file| file.write_all(&contents))
                .expect("write a cluster file");
            chown(&path, uid, gid).expect("hand over a cluster file");
        }

        // Ports below the ephemeral range are not taken by outgoing connections during a restart.
        let started = (0..5).any(|_| {
            cluster.port = 10_000 + (random() % 22_000) as u16;
            cluster.ask(&format!("start {}", cluster.port))
        });
        assert!(started, "PostgreSQL did not start:\n{}", cluster.log());
        cluster
    }
}

impl Cluster {
    /// Starts a cluster with the default settings.
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Starts describing a cluster.
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }

    /// The URL of its `postgres` database, over TCP.
    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    /// Its port, which stays the same across restarts.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The directory that holds its Unix socket.
    pub fn socket_dir(&self) -> &Path {
        &self.directory
    }

    /// Runs `sql` through `psql` and returns the rows, one a line with `|` between columns.
    pub fn psql(&self, sql: &str) -> String {
        let (host, port) = (self.directory.display(), self.port);
        let target = format!("host='{host}' port={port} user=postgres dbname=postgres");
        programs::psql(&target, sql).unwrap()
    }

    /// Everything that the server has logged.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.join("log")).unwrap_or_default()).into()
    }

    /// Shuts the server down cleanly, disconnecting its clients.
    pub fn stop(&self) {
        self.must("stop fast");
    }

    /// Ends the server without a checkpoint, so that it must recover when resumed.
    pub fn crash(&self) {
        self.must("stop immediate");
    }

    /// Starts a stopped server again and waits until it accepts connections.
    pub fn resume(&self) {
        self.must(&format!("start {}", self.port));
    }

    /// Stops the server and starts it again.
    pub fn restart(&self) {
        self.stop();
        self.resume();
    }

    fn must(&self, command: &str) {
        assert!(
            self.ask(command),
            "PostgreSQL failed to {command}:\n{}",
            self.log()
        );
    }

    fn ask(&self, command: &str) -> bool {
        let mut supervisor = self
            .supervisor
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let input = supervisor.stdin.as_mut().expect("piped");
        writeln!(input, "{command}").expect("the supervisor is running");
        let mut status = String::new();
        let mut output = BufReader::new(supervisor.stdout.as_mut().expect("piped"));
        output
            .read_line(&mut status)
            .expect("the supervisor answers");
        status.trim() == "0"
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // `wait` closes the supervisor's input first, which is its signal to clean up.
        let _ = self
            .supervisor
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .wait();
    }
}

fn id_of_nobody(flag: &str) -> u32 {
    let id = programs::output(Command::new("id").args([flag, "nobody"])).unwrap();
    id.parse().expect("`id` prints a number")
}
