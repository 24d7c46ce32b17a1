//! libpq's URLs and `PG*` variables.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use crate::{Error, ErrorKind, Result};

/// Each URL parameter, with the variable that stands in for it.
const PARAMETERS: [(&str, &str); 15] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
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
];

/// Where and how to connect. It has no `Debug`, so that the password cannot be logged.
pub(crate) struct Config {
    /// A name, an address, or the directory of a Unix socket.
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) user: String,
    pub(super) password: Option<String>,
    pub(super) database: String,
    pub(super) application_name: String,
    pub(super) options: Option<String>,
    pub(super) connect_timeout: Option<Duration>,
    pub(super) ssl_mode: SslMode,
    /// `None` means the system's roots.
    pub(super) root_certificate: Option<PathBuf>,
    pub(super) client_certificate: Option<(PathBuf, PathBuf)>,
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
        for name in ["channel_binding", "gssencmode", "target_session_attrs"] {
            if take(name).is_some_and(|value| !matches!(&*value, "disable" | "prefer" | "any")) {
                return Err(invalid(format!("this value of {name} is not supported")));
            }
        }
        let host = take("host").unwrap_or_else(|| "/var/run/postgresql".into());
        if host.contains(',') {
            return Err(invalid("only one host is supported"));
        }
        let port = take("port").map_or(Ok(5432), |port| port.parse());
        let user = take("user").or_else(|| variable("USER"));
        let user = user.ok_or_else(|| invalid("it names no user, and PGUSER is not set"))?;
        let seconds = take("connect_timeout").map_or(Ok(0), |seconds| seconds.parse());
        let seconds =
            seconds.map_err(|_| invalid("connect_timeout must be a whole number of seconds"))?;

        let roots = take("sslrootcert");
        let system_roots = roots.as_deref() == Some("system");
        let ssl_mode = match take("sslmode").as_deref() {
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
            host,
            port: port.map_err(|_| invalid(format!("the port is not a number. {ESCAPE}")))?,
            password: take("password"),
            database: take("dbname").unwrap_or_else(|| user.clone()),
            user,
            application_name: take("application_name").unwrap_or_else(|| "selvage".into()),
            options: take("options"),
            connect_timeout: (seconds > 0).then(|| Duration::from_secs(seconds)),
            ssl_mode,
            root_certificate: roots.filter(|_| !system_roots).map(PathBuf::from),
            client_certificate,
        })
    }

    /// The Unix socket, if the host is a directory.
    pub(super) fn socket_path(&self) -> Option<PathBuf> {
        self.host
            .starts_with('/')
            .then(|| format!("{}/.s.PGSQL.{}", self.host, self.port).into())
    }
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
    let bracketed = address.strip_prefix('[');
    let (host, port) = match bracketed.and_then(|rest| rest.split_once(']')) {
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
        None => address.rsplit_once(':').unwrap_or((address, "")),
    };
    let mut parts = vec![
        ("user", user),
        ("password", password),
        ("host", host),
        ("port", port),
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

fn invalid(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Config, reason).context("invalid PostgreSQL URL")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str, variables: &[(&str, &str)]) -> Result<Config> {
        let find = |name: &str| variables.iter().find(|(key, _)| *key == name);
        Config::parse(url, |name| find(name).map(|(_, value)| value.to_string()))
    }

    #[test]
    fn reads_every_part() {
        let url = "a%20da:p%40ss:w@rd@[::1]:6000/sh%2Fop?application_name=till&connect_timeout=3";
        let config = parse(url, &[("PGHOST", "ignored")]).unwrap();
        assert_eq!(config.user, "a da");
        assert_eq!(config.password.unwrap(), "p@ss:w@rd");
        assert_eq!((&*config.host, config.port), ("::1", 6000));
        assert_eq!(config.database, "sh/op");
        assert_eq!(config.application_name, "till");
        assert_eq!(config.connect_timeout, Some(Duration::from_secs(3)));
    }

    #[test]
    fn variables_and_defaults_fill_the_gaps() {
        let config = parse("", &[("USER", "ada")]).unwrap();
        assert_eq!((&*config.user, &*config.database), ("ada", "ada"));
        let socket = "/var/run/postgresql/.s.PGSQL.5432";
        assert_eq!(config.socket_path(), Some(socket.into()));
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
        assert_eq!((&*config.host, config.port), ("db.example", 7));
        assert_eq!(config.socket_path(), None);
        assert_eq!((&*config.user, &*config.database), ("bo", "shop"));
        assert_eq!(config.password.unwrap(), "pw");
        assert_eq!(config.ssl_mode, SslMode::Require);
    }

    #[test]
    fn a_socket_directory_is_a_host() {
        for url in ["ada@%2Frun%2Fpg:9/shop", "ada@/shop?host=/run/pg&port=9"] {
            let path = parse(url, &[]).unwrap().socket_path();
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
            ("a:hunter2@h/db?channel_binding=require", "channel_binding"),
            ("a:hunter2@h:1,i:2/db", "one host"),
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
