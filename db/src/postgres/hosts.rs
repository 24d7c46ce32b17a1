//! Choosing a server among a URL's hosts and their addresses.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use selvage_io::net;
use selvage_runtime::cancel;

use super::config::{Config, Host, Wanted};
use super::link::Link;
use super::startup::Server;
use super::wire::Address;
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

const PATIENCE: Duration = Duration::from_secs(1);

pub(super) const STARTED: &str = "EXTRACT(epoch FROM pg_catalog.pg_postmaster_start_time())";

/// What a server is at this moment.
struct Role {
    standby: bool,
    /// Whatever this session has set for itself.
    read_only: bool,
    started: String,
}

impl Role {
    fn of(link: &mut Link) -> Result<Self> {
        let sql = format!(
            "SELECT pg_catalog.pg_is_in_recovery(), reset_val, {STARTED} \
             FROM pg_catalog.pg_settings WHERE name = 'default_transaction_read_only'"
        );
        let [standby, read_only, started] =
            link.rows(&sql)?.concat().try_into().unwrap_or_default();
        Ok(Self {
            standby: standby == "t",
            read_only: standby == "t" || read_only == "on",
            started,
        })
    }

    /// How it differs from what is wanted, if it does.
    fn fault(&self, wanted: Wanted) -> Option<&'static str> {
        match wanted {
            Wanted::ReadWrite if self.read_only => Some("it is read-only"),
            Wanted::ReadOnly if !self.read_only => Some("it is not read-only"),
            Wanted::Primary if self.standby => Some("it is a standby"),
            Wanted::Standby if !self.standby => Some("it is not a standby"),
            _ => None,
        }
    }
}

/// Ends the session if its server is not of the kind wanted.
pub(super) fn require(link: &mut Link, wanted: Wanted) -> Result<()> {
    let Some(fault) = Role::of(link)?.fault(wanted) else {
        return Ok(());
    };
    // The pool's other connections may be to the same server.
    link.lost = true;
    let error = Error::new(ErrorKind::Disconnected, fault);
    Err(link.end(error.context("this server no longer suits")))
}

/// Why a round found no server.
#[derive(Default)]
struct Round {
    failures: Vec<Error>,
    /// A server did not answer in the time that it was given.
    cut_short: bool,
    /// An address that is not worth trying.
    except: Option<SocketAddr>,
}

/// Tries the servers in turn. One that is silent gets a second before the next is tried, and a
/// second more in each later round. So a dead host delays a failover by little, and a slow one is
/// still reached. A caller that `writes` has no use for a standby, unless there is nothing else.
pub(super) fn connect(config: &Config, settings: &Settings, writes: bool) -> Result<Link> {
    let passes = match config.wanted {
        Wanted::PreferStandby => &[Wanted::Standby, Wanted::Any][..],
        Wanted::Any if writes => &[Wanted::ReadWrite, Wanted::Any],
        ref wanted => std::slice::from_ref(wanted),
    };
    let mut patience = Duration::ZERO;
    loop {
        patience += PATIENCE;
        let mut round = Round::default();
        for &wanted in passes {
            round.failures.clear();
            if let Some(link) = try_hosts(config, settings, wanted, patience, &mut round)? {
                return Ok(link);
            }
        }
        if !round.cut_short {
            let mut failures = round.failures.into_iter().rev();
            let last = failures.next().expect("a URL has a host");
            return Err(failures.fold(last, |all, earlier| {
                all.context(format_args!("{earlier}; then"))
            }));
        }
    }
}

/// Whether a server takes writes that is neither at `address` nor the one that `started` then.
pub(super) fn has_successor(
    config: &Config,
    settings: &Settings,
    address: SocketAddr,
    started: &str,
) -> bool {
    let mut round = Round {
        except: Some(address),
        ..Round::default()
    };
    cancel::with_timeout(settings.pool.connect_timeout, || {
        let found = try_hosts(config, settings, Wanted::ReadWrite, PATIENCE, &mut round);
        found.ok().flatten().is_some_and(|mut link| {
            let is_another = Role::of(&mut link).is_ok_and(|role| role.started != started);
            link.close();
            is_another
        })
    })
}

fn try_hosts(
    config: &Config,
    settings: &Settings,
    wanted: Wanted,
    patience: Duration,
    round: &mut Round,
) -> Result<Option<Link>> {
    let mut hosts: Vec<_> = config.hosts.iter().enumerate().collect();
    if config.shuffle {
        fastrand::shuffle(&mut hosts);
    } else if matches!(wanted, Wanted::ReadWrite | Wanted::Primary) {
        hosts.rotate_left(config.last_host.load(Relaxed));
    }
    for (index, host) in hosts {
        let mut addresses = match addresses(host) {
            Ok(addresses) => addresses,
            Err(error) => {
                cancel::check()?;
                round.failures.push(error);
                continue;
            }
        };
        if config.shuffle {
            fastrand::shuffle(&mut addresses);
        }
        let alone = config.hosts.len() == 1 && addresses.len() == 1;
        let patience = match alone && round.except.is_none() {
            true => Duration::MAX,
            false => patience,
        };
        addresses
            .retain(|address| !matches!(address, &Address::Tcp(at) if Some(at) == round.except));
        for address in addresses {
            let server = Server {
                config,
                settings,
                host,
                address: &address,
                patience,
            };
            // One that answers and then stalls must still leave time for the others.
            let half = cancel::remaining().filter(|_| !alone).map(|left| left / 2);
            let limit = half.unwrap_or(Duration::MAX);
            match cancel::with_timeout(limit, || try_server(&server, wanted)) {
                Ok(link) => {
                    config.last_host.store(index, Relaxed);
                    return Ok(Some(link));
                }
                Err(error) if error.kind() == ErrorKind::Cancelled => {
                    cancel::check()?;
                    round.cut_short = true;
                }
                // As in libpq. Trying a wrong password everywhere could lock the account.
                Err(error) if error.sqlstate().is_some_and(|code| code.starts_with("28")) => {
                    return Err(error);
                }
                Err(error) => round.failures.push(error),
            }
        }
    }
    Ok(None)
}

fn addresses(host: &Host) -> Result<Vec<Address>> {
    if let Some(path) = host.socket_path() {
        return Ok(vec![Address::Unix(path)]);
    }
    match net::resolve((host.name.as_str(), host.port)) {
        Ok(found) if found.is_empty() => Err(host.unsuitable("the name has no address")),
        Ok(found) => Ok(found.into_iter().map(Address::Tcp).collect()),
        Err(cause) => Err(host.unsuitable(cause)),
    }
}

fn try_server(server: &Server, wanted: Wanted) -> Result<Link> {
    let (mut link, host) = (Link::connect(server)?, server.host);
    if wanted == Wanted::Any {
        return Ok(link);
    }
    let role = Role::of(&mut link).map_err(|error| error.into_connect(host.context()))?;
    match role.fault(wanted) {
        None => Ok(link),
        Some(fault) => {
            link.close();
            Err(host.unsuitable(fault))
        }
    }
}
