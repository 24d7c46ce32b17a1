//! What a session holds on the server: the limits that it starts with, and how to clear the rest.

use std::fmt::Write;
use std::time::Duration;

use postgres_protocol::escape::escape_literal;

use super::Config;
use super::effects::Effects;
use super::hosts::STARTED;
use super::link::Link;
use crate::Result;

/// `DISCARD ALL`, except that prepared statements and their plans stay.
const RESET: &str = "CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; \
                     UNLISTEN *; SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP; \
                     DISCARD SEQUENCES;";
const IDLE_LIMIT: &str = "idle_in_transaction_session_timeout";

pub(super) struct State {
    /// A pooler stands between, and may give each transaction another of the server's sessions.
    pub(super) pooled: bool,
    /// The server was not read-only when the session began.
    pub(super) takes_writes: bool,
    /// When the server started, which tells it from any other.
    pub(super) started: String,
    /// What to run after BEGIN. Behind a pooler, a limit can be set only for one transaction.
    pub(super) after_begin: Option<String>,
    /// Clears what borrowers left, and sets again what the driver had set.
    pub(super) reset: String,
    /// What borrowers may have done since the last reset.
    pub(super) effects: Effects,
}

impl State {
    /// Learns whether the link leads to a pooler. If not, it sets the limits after which the server
    /// ends the session of a client that has vanished, and so frees its locks.
    pub(super) fn start(link: &mut Link, config: &Config, idle_limit: Duration) -> Result<Self> {
        // A limit stands if it is tighter, or if it was set for this URL, role or database.
        // A pooler makes up the process id that it gives its client. Nothing is set before that is
        // known, since RDS Proxy pins a session at the sight of a SET or a `set_config`.
        let sql = format!(
            "WITH session AS (SELECT pg_catalog.pg_backend_pid() = {} AS direct) \
             SELECT direct, {STARTED}, pg_catalog.current_setting('transaction_read_only'), \
                 pg_catalog.current_setting('client_min_messages'), name, wanted \
             FROM session LEFT JOIN ( \
                 pg_catalog.pg_settings JOIN (VALUES {}) AS limits (name, wanted) USING (name) \
             ) ON source NOT IN ('client', 'user', 'database', 'database user') \
                 AND CASE WHEN vartype = 'integer' THEN setting::int NOT BETWEEN 1 AND wanted END",
            link.canceller.process_id,
            limits(idle_limit),
        );
        let mut state = Self {
            pooled: false,
            takes_writes: false,
            started: String::new(),
            after_begin: None,
            reset: RESET.into(),
            effects: Effects::default(),
        };
        for row in link.rows(&sql)? {
            let [direct, started, read_only, messages, name, value] = &row[..] else {
                continue;
            };
            state.pooled = direct != "t";
            state.takes_writes = read_only == "off";
            state.started.clone_from(started);
            link.hides_warnings = messages == "error";
            let value = escape_literal(value);
            if !state.pooled && !name.is_empty() {
                let _ = write!(state.reset, "SET {name} = {value};");
            } else if name == IDLE_LIMIT {
                state.after_begin = Some(format!("SET LOCAL {name} = {value}"));
            }
        }
        if state.pooled {
            // The pooler set these with SET, so RESET ALL takes them away.
            let name = escape_literal(&config.application_name);
            let _ = write!(
                state.reset,
                "SET client_encoding = 'UTF8'; SET application_name = {name};"
            );
        } else if state.reset.len() > RESET.len() {
            link.query(&state.reset[RESET.len()..])?;
        }
        Ok(state)
    }
}

/// The server's settings, as rows of VALUES in each one's own unit.
fn limits(idle_limit: Duration) -> String {
    let mut rows = "('tcp_keepalives_idle', 15), ('tcp_keepalives_interval', 5), \
                    ('tcp_keepalives_count', 3)"
        .to_owned();
    if let Ok(milliseconds @ 1..) = i32::try_from(idle_limit.as_millis()) {
        // Keepalives do not run while a reply is unacknowledged. The second limit covers that.
        let _ = write!(
            rows,
            ", ('{IDLE_LIMIT}', {milliseconds}), ('tcp_user_timeout', {milliseconds})"
        );
    }
    rows
}
