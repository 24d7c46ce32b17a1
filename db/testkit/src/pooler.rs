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
    _supervisor: Supervisor,
    port: u16,
}

impl Pooler {
    /// Starts one whose clients share `servers` connections to the cluster's `postgres` database.
    pub fn start(cluster: &Cluster, servers: usize) -> Self {
        let bin = programs::directory_of("pgbouncer");
        let supervisor = Supervisor::start(include_str!("pgbouncer.sh"), &bin);
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\ndefault_pool_size = {servers}\n",
            cluster.port()
        );
        supervisor.write("settings", settings.as_bytes());
        Self {
            port: supervisor.start_on_a_free_port(),
            _supervisor: supervisor,
        }
    }

    /// The URL that leads through it.
    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }
}
