//! A private PostgreSQL server.

use std::path::Path;

use crate::programs;
use crate::supervisor::Supervisor;

/// A PostgreSQL server on a loopback port and a Unix socket, which trusts the user `postgres`.
///
/// It is stopped and deleted when this value is dropped or the process ends, even by SIGKILL.
#[derive(Debug)]
pub struct Cluster {
    supervisor: Supervisor,
    port: u16,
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
        self.start_after("init")
    }

    /// Has the supervisor make the data directory by `command`, then starts the server.
    fn start_after(self, command: &str) -> Cluster {
        // Where `initdb` is a link, the other programs are beside its target.
        let initdb = programs::directory_of("initdb").join("initdb");
        let mut bin = initdb.canonicalize().expect("follow the link to initdb");
        bin.pop();
        let mut cluster = Cluster {
            supervisor: Supervisor::start(include_str!("postgres.sh"), &bin),
            port: 0,
        };
        cluster.supervisor.must(command);

        let mut conf = format!(
            "listen_addresses = '127.0.0.1'\nunix_socket_directories = '{}'\nfsync = off\n\
             max_connections = 300\nshared_buffers = 64MB\njit = off\n",
            cluster.socket_dir().display()
        );
        for (name, value) in &self.settings {
            conf += &format!("{name} = '{}'\n", value.replace('\'', "''"));
        }
        let conf = ("postgresql.conf".to_owned(), conf.into_bytes());
        for (name, contents) in self.files.into_iter().chain([conf]) {
            cluster.supervisor.write(&format!("data/{name}"), &contents);
        }
        cluster.port = cluster.supervisor.start_on_a_free_port();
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
        &self.supervisor.directory
    }

    /// Runs `sql` through `psql` and returns the rows, one a line with `|` between columns.
    pub fn psql(&self, sql: &str) -> String {
        let (host, port) = (self.socket_dir().display(), self.port);
        let target = format!("host='{host}' port={port} user=postgres dbname=postgres");
        programs::psql(&target, sql).unwrap()
    }

    /// Everything that the server has logged.
    pub fn log(&self) -> String {
        self.supervisor.log()
    }

    /// Shuts the server down cleanly, disconnecting its clients.
    pub fn stop(&self) {
        self.supervisor.must("stop fast");
    }

    /// Ends the server without a checkpoint, so that it must recover when resumed.
    pub fn crash(&self) {
        self.supervisor.must("stop immediate");
    }

    /// Starts a stopped server again and waits until it accepts connections.
    pub fn resume(&self) {
        self.supervisor.must(&format!("start {}", self.port));
    }

    /// Stops the server and starts it again.
    pub fn restart(&self) {
        self.stop();
        self.resume();
    }

    /// Starts a standby that streams from this cluster, and makes every commit here wait for it.
    pub fn synchronous_standby(&self) -> Self {
        let standby = Self::builder().start_after(&format!("clone {}", self.port));
        self.psql("ALTER SYSTEM SET synchronous_standby_names = '*'");
        self.psql("SELECT pg_reload_conf()");
        self.supervisor.must("await-standby");
        standby
    }

    /// Turns a running standby into a primary, as a failover does.
    pub fn promote(&self) {
        self.supervisor.must("promote");
    }
}
