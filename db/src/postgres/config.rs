//! libpq's URLs and `PG*` variables.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::succession::Findings;
use crate::{Error, ErrorKind, Result};

/// Each URL parameter, with the variable that stands in for it.
const PARAMETERS: [(&str, &str); 17] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("dbname", "PGDATABASE"),
    ("application_name", "PGAPPNAME"),
    ("options", "PGOPTIONS"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("gssencmode", "PGGSSENCMODE"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
];

/// Where and how to connect. It has no `Debug`, so that the password cannot be logged.
pub(crate) struct Config {
    pub(super) hosts: Vec<Host>,
    pub(super) wanted: Wanted,
    /// Hosts and their addresses are tried in random order.
    pub(super) shuffle: bool,
    pub(super) user: String,
    pub(super) password: Option<String>,
    pub(super) password_file: Option<PathBuf>,
    pub(super) binding: Binding,
    pub(super) database: String,
    pub(super) application_name: String,
    pub(super) options: Option<String>,
    pub(super) connect_timeout: Option<Duration>,
    pub(super) ssl_mode: SslMode,
    /// `None` means the system's roots.
    pub(super) root_certificate: Option<PathBuf>,
    pub(super) client_certificate: Option<(PathBuf, PathBuf)>,
    /// The host that last gave a connection. This and the next two are hints, and guard no data.
    pub(super) last_host: AtomicUsize,
    /// A server has refused this pool's write because it is read-only.
    pub(super) refused_write: AtomicBool,
    /// The pool has had a session that was not read-only.
    pub(super) took_writes: AtomicBool,
    pub(super) findings: Findings,
}

pub(super) struct Host {
    /// A name, an address, or the directory of a Unix socket.
    pub(super) name: String,
    pub(super) port: u16,
}

const DEFAULT_SOCKET: &str = "/var/run/postgresql";

/// `target_session_attrs`
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Wanted {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

/// `channel_binding`
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Binding {
    Disable,
    Prefer,
    Require,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl Config {
    /// Reads what follows `postgres://`, with `variable` supplying whatever it leaves out.
    pub(crate) fn parse(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut given = split(url)?;
        for (name, fallback) in PARAMETERS {
            if let Some(value) = variable(fallback).filter(|value| !value.is_empty()) {
                given.entry(name).or_insert(value);
            }
        }
        if let Some((name, _)) = given.iter().find(|(_, value)| value.contains('\0')) {
            return Err(invalid(format!("{name} contains a NUL")));
        }
        let mut take = |name| given.remove(name);

        // A guarantee that cannot be given is refused, not ignored.
        choose("gssencmode", &mut take, &[("prefer", ()), ("disable", ())])?;
        let hosts = hosts(take("host"), take("port"))?;
        let sessions = [
            ("any", Wanted::Any),
            ("read-write", Wanted::ReadWrite),
            ("read-only", Wanted::ReadOnly),
            ("primary", Wanted::Primary),
            ("standby", Wanted::Standby),
            ("prefer-standby", Wanted::PreferStandby),
        ];
        let wanted = choose("target_session_attrs", &mut take, &sessions)?;
        let orders = [("disable", false), ("random", true)];
        let shuffle = choose("load_balance_hosts", &mut take, &orders)?;
        let bindings = [
            ("prefer", Binding::Prefer),
            ("disable", Binding::Disable),
            ("require", Binding::Require),
        ];
        let binding = choose("channel_binding", &mut take, &bindings)?;
        let at_home = || Some(format!("{}/.pgpass", variable("HOME")?));
        let password_file = take("passfile").or_else(at_home).map(PathBuf::from);
        let user = take("user").or_else(|| variable("USER"));
        let user = user.ok_or_else(|| invalid("it names no user, and PGUSER is not set"))?;
        let seconds = take("connect_timeout").map_or(Ok(0), |seconds| seconds.parse());
        let seconds =
            seconds.map_err(|_| invalid("connect_timeout must be a whole number of seconds"))?;

        let roots = take("sslrootcert");
        let system_roots = roots.as_deref() == Some("system");
        let required = variable("PGREQUIRESSL").filter(|value| value.starts_with('1'));
        let ssl_mode = take("sslmode").or(required.map(|_| "require".into()));
        let ssl_mode = match ssl_mode.as_deref() {
            None if system_roots => SslMode::VerifyFull,
            Some("verify-full") => SslMode::VerifyFull,
            Some(_) if system_roots => {
                return Err(invalid("sslrootcert=system needs sslmode=verify-full"));
            }
            Some("disable") => SslMode::Disable,
            Some("allow") => SslMode::Allow,
            None | Some("prefer") => SslMode::Prefer,
            Some("require" | "verify-ca") if roots.is_some() => SslMode::VerifyCa,
            Some("require") => SslMode::Require,
            // Anyone can get a public authority's signature for some name.
            Some("verify-ca") => return Err(invalid("sslmode=verify-ca needs sslrootcert")),
            Some(_) => {
                let modes = "disable, allow, prefer, require, verify-ca or verify-full";
                return Err(invalid(format!("sslmode must be {modes}")));
            }
        };
        let client_certificate = match (take("sslcert"), take("sslkey")) {
            (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
            (None, None) => None,
            _ => return Err(invalid("sslcert and sslkey go together")),
        };

        Ok(Self {
            hosts,
            wanted,
            shuffle,
            password_file,
            binding,
            password: take("password"),
            database: take("dbname").unwrap_or_else(|| user.clone()),
            user,
            application_name: take("application_name").unwrap_or_else(|| "selvage".into()),
            options: take("options"),
            connect_timeout: (seconds > 0).then(|| Duration::from_secs(seconds)),
            ssl_mode,
            root_certificate: roots.filter(|_| !system_roots).map(PathBuf::from),
            client_certificate,
            last_host: AtomicUsize::new(0),
            refused_write: AtomicBool::new(false),
            took_writes: AtomicBool::new(false),
            findings: Findings::default(),
        })
    }
}

impl Host {
    /// The Unix socket, if the host is a directory.
    pub(super) fn socket_path(&self) -> Option<PathBuf> {
        let is_directory = self.name.starts_with('/');
        is_directory.then(|| format!("{}/.s.PGSQL.{}", self.name, self.port).into())
    }

    pub(super) fn is_default_socket(&self) -> bool {
        self.name == DEFAULT_SOCKET
    }

    /// What to say before the reason for a failure to connect.
    pub(super) fn context(&self) -> String {
        let place = match self.socket_path() {
            Some(path) => path.display().to_string(),
            None => format!("{}:{}", self.name, self.port),
        };
        format!("cannot connect to PostgreSQL at {place}")
    }

    pub(super) fn unsuitable(&self, why: impl Display) -> Error {
        Error::new(ErrorKind::Connect, why).context(self.context())
    }
}

/// The value of a parameter that has a few spellings. The first is its default.
fn choose<T: Copy>(
    name: &'static str,
    take: &mut impl FnMut(&'static str) -> Option<String>,
    choices: &[(&str, T)],
) -> Result<T> {
    let given = take(name);
    let is_given = |(spelling, _): &&(&str, T)| given.as_deref().is_none_or(|g| g == *spelling);
    let chosen = choices.iter().find(is_given).map(|&(_, value)| value);
    chosen.ok_or_else(|| {
        let spellings: Vec<_> = choices.iter().map(|&(spelling, _)| spelling).collect();
        invalid(format!("{name} must be {}", spellings.join(" or ")))
    })
}

/// Pairs two lists that are separated by commas. One port serves every host.
fn hosts(names: Option<String>, ports: Option<String>) -> Result<Vec<Host>> {
    let (names, ports) = (names.unwrap_or_default(), ports.unwrap_or_default());
    let [count, port_count] = [&names, &ports].map(|list| list.split(',').count());
    if port_count > 1 && port_count != count {
        return Err(invalid(format!(
            "it has {port_count} ports for {count} hosts"
        )));
    }
    let host = |(name, port): (&str, &str)| {
        let port = if port.is_empty() { "5432" } else { port };
        Ok(Host {
            name: if name.is_empty() {
                DEFAULT_SOCKET
            } else {
                name
            }
            .into(),
            port: (port.parse())
                .map_err(|_| invalid(format!("the port is not a number. {ESCAPE}")))?,
        })
    };
    (names.split(',').zip(ports.split(',').cycle()))
        .map(host)
        .collect()
}

const ESCAPE: &str = "Percent-encode any of @ / ? & % in a password";

/// The URL's parts by parameter name. An unescaped password can end up in any part, so no error
/// quotes one that could hold it.
fn split(url: &str) -> Result<HashMap<&'static str, String>> {
    let (location, query) = url.split_once('?').unwrap_or((url, ""));
    let (authority, database) = location.split_once('/').unwrap_or((location, ""));
    if database.contains('@') {
        return Err(invalid(format!("the database name contains @. {ESCAPE}")));
    }
    let (login, address) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = address.split(',').map(host_and_port).unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut parts = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let Some((name, _)) = PARAMETERS.iter().find(|(name, _)| *name == key) else {
            let quotable = !query.contains('@') && !query.contains("password=");
            return Err(invalid(match quotable {
                true => format!("the parameter {key:?} is not supported"),
                false => format!("a parameter is not supported. {ESCAPE}"),
            }));
        };
        parts.push((name, value));
    }
    let mut given = HashMap::new();
    for (name, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
        let value = percent_decode_str(value).decode_utf8();
        let value = value.map_err(|_| invalid(format!("{name} is not UTF-8. {ESCAPE}")))?;
        given.insert(name, value.into_owned());
    }
    Ok(given)
}

fn host_and_port(address: &str) -> (&str, &str) {
    let bracketed = address.strip_prefix('[');
    match bracketed.and_then(|rest| rest.split_once(']')) {
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
        None => address.rsplit_once(':').unwrap_or((address, "")),
    }
}

fn invalid(reason: impl Display) -> Error {
    Error::new(ErrorKind::Config, reason).context("invalid PostgreSQL URL")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str, variables: &[(&str, &str)]) -> Result<Config> {
        let find = |name: &str| variables.iter().find(|(key, _)| *key == name);
        Config::parse(url, |name| find(name).map(|(_, value)| value.to_string()))
    }

    fn places(config: &Config) -> Vec<(&str, u16)> {
        let hosts = config.hosts.iter();
        hosts.map(|host| (&*host.name, host.port)).collect()
    }

    #[test]
    fn several_hosts_have_a_port_each_or_share_one() {
        let places_of = |url, expected: &[(&str, u16)]| {
            assert_eq!(places(&parse(url, &[]).unwrap()), expected, "{url}");
        };
        places_of("a@h:1,[::1]:2,i/db", &[("h", 1), ("::1", 2), ("i", 5432)]);
        places_of("a@/db?host=h,i&port=7", &[("h", 7), ("i", 7)]);
        places_of("a@h,i/db?port=7,8", &[("h", 7), ("i", 8)]);
    }

    #[test]
    fn pgrequiressl_counts_unless_a_mode_is_given() {
        let mode = |url, value| parse(url, &[("PGREQUIRESSL", value)]).unwrap().ssl_mode;
        assert_eq!(mode("a@h", "1"), SslMode::Require);
        assert_eq!(mode("a@h", "0"), SslMode::Prefer);
        assert_eq!(mode("a@h?sslmode=disable", "1"), SslMode::Disable);
    }

    #[test]
    fn reads_every_part() {
        let url = "a%20da:p%40ss:w@rd@[::1]:6000/sh%2Fop?application_name=till&connect_timeout=3";
        let config = parse(url, &[("PGHOST", "ignored")]).unwrap();
        assert_eq!(config.user, "a da");
        assert_eq!(config.password.as_deref(), Some("p@ss:w@rd"));
        assert_eq!(places(&config), [("::1", 6000)]);
        assert_eq!(config.database, "sh/op");
        assert_eq!(config.application_name, "till");
        assert_eq!(config.connect_timeout, Some(Duration::from_secs(3)));
    }

    #[test]
    fn variables_and_defaults_fill_the_gaps() {
        let config = parse("", &[("USER", "ada")]).unwrap();
        assert_eq!((&*config.user, &*config.database), ("ada", "ada"));
        let socket = "/var/run/postgresql/.s.PGSQL.5432";
        assert_eq!(config.hosts[0].socket_path(), Some(socket.into()));
        assert_eq!(config.ssl_mode, SslMode::Prefer);

        let variables = [
            ("PGHOST", "db.example"),
            ("PGPORT", "7"),
            ("PGUSER", "bo"),
            ("PGPASSWORD", "pw"),
            ("PGDATABASE", "ignored"),
            ("PGSSLMODE", "require"),
        ];
        let config = parse("/shop", &variables).unwrap();
        assert_eq!(places(&config), [("db.example", 7)]);
        assert_eq!(config.hosts[0].socket_path(), None);
        assert_eq!((&*config.user, &*config.database), ("bo", "shop"));
        assert_eq!(config.password.unwrap(), "pw");
        assert_eq!(config.ssl_mode, SslMode::Require);
    }

    #[test]
    fn a_socket_directory_is_a_host() {
        for url in ["ada@%2Frun%2Fpg:9/shop", "ada@/shop?host=/run/pg&port=9"] {
            let path = parse(url, &[]).unwrap().hosts[0].socket_path();
            assert_eq!(path, Some("/run/pg/.s.PGSQL.9".into()));
        }
    }

    #[test]
    fn a_root_certificate_tightens_the_mode() {
        let mode = |query| Some(parse(&format!("a@h?{query}"), &[]).ok()?.ssl_mode);
        let with_root = mode("sslmode=require&sslrootcert=ca.pem");
        assert_eq!(with_root, Some(SslMode::VerifyCa));
        assert_eq!(mode("sslrootcert=system"), Some(SslMode::VerifyFull));
        assert_eq!(mode("sslrootcert=system&sslmode=require"), None);
        assert_eq!(mode("sslmode=verify-ca"), None);
    }

    #[test]
    fn errors_name_the_cause_and_never_the_password() {
        for (url, cause) in [
            ("a:hunter2/x@h/db", "Percent-encode"),
            ("a:12/hunter2@h/db", "Percent-encode"),
            ("a:12?hunter2@h/db", "Percent-encode"),
            ("a:hunter2%ff@h/db", "password is not UTF-8"),
            ("a@h/db?password=x&hunter2", "Percent-encode"),
            ("a:hunter2@h:port/db", "port"),
            ("a:hunter2@h/db?sslmode=on", "sslmode must be"),
            ("a:hunter2@h/db?ssl_mode=require", "\"ssl_mode\""),
            ("a:hunter2@h/db?gssencmode=require", "gssencmode"),
            ("a:hunter2@h,i/db?port=1,2,3", "3 ports for 2 hosts"),
            ("a:hunter2@h/d%00b", "NUL"),
            ("h/db", "no user"),
        ] {
            let message = parse(url, &[]).err().expect(url).to_string();
            assert!(message.contains(cause), "{url}: {message}");
            assert!(!message.contains("hunter2"), "{url}: {message}");
            let is_shown = crate::redact(url).contains("hunter2");
            assert!(!is_shown || url.ends_with("&hunter2"), "{url}");
        }
    }
}
