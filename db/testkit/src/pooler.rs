//! A private PgBouncer.

use crate::supervisor::Supervisor;
use crate::{Cluster, programs};

/// A PgBouncer in transaction mode, on a loopback port. It ends as a [`Cluster`] does.
///
/// ```
/// use selvage_testkit::{Cluster, Pooler};
///
/// let cluster = Cluster::start();
/// let pooler = Pooler::start(&cluster, 2);
/// assert_ne!(pooler.url(), cluster.url());
/// ```
#[derive(Debug)]
pub struct Pooler {
    supervisor: Supervisor,
    servers: usize,
    port: u16,
}

impl Pooler {
    /// Starts one whose clients share `servers` connections to the cluster's `postgres` database.
    pub fn start(cluster: &Cluster, servers: usize) -> Self {
        let bin = programs::directory_of("pgbouncer");
        let supervisor = Supervisor::start(include_str!("pgbouncer.sh"), &bin);
        supervisor.write("settings", settings(cluster, servers).as_bytes());
        Self {
            port: supervisor.start_on_a_free_port(),
            supervisor,
            servers,
        }
    }

    /// Sends its clients to another cluster from now on, as an operator does after a failover.
    pub fn point_at(&self, cluster: &Cluster) {
        (self.supervisor).write("settings", settings(cluster, self.servers).as_bytes());
        self.supervisor.must(&format!("reload {}", self.port));
    }

    /// The URL that leads through it.
    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }
}

fn settings(cluster: &Cluster, servers: usize) -> String {
    // By default it would wait 15 s after a failed login, even for a server that has changed since.
    format!(
        "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n\
         [pgbouncer]\nlisten_addr = 127.0.0.1\nunix_socket_dir =\nauth_type = any\n\
         pool_mode = transaction\ndefault_pool_size = {servers}\nserver_login_retry = 1\n",
        cluster.port()
    )
}
