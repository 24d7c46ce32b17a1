//! Opening a session: address, TLS and password.

use std::io;

use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use selvage_io::net;
use selvage_runtime::{Cancelled, cancel, offload};

use super::config::{Config, SslMode};
use super::wire::{Address, Tls, Wire};
use super::{reply, tls};
use crate::{Error, ErrorKind, Result};

/// What it takes to stop a session's statement from outside.
pub(super) struct Canceller {
    address: Address,
    tls: Option<Tls>,
    pub(super) process_id: i32,
    secret: i32,
}

impl Canceller {
    /// Succeeds once the other end has hung up. PostgreSQL does so after it has signalled the session.
    pub(super) fn send(&self) -> io::Result<()> {
        let mut wire = Wire::open(&self.address, self.tls.as_ref())?;
        if wire.is_encrypted() != self.tls.is_some() {
            return Err(io::Error::other("the server no longer accepts TLS"));
        }
        frontend::cancel_request(self.process_id, self.secret, &mut wire.output);
        wire.send()?;
        // Closing first can make a pooler drop the request.
        wire.wait_for_close()
    }
}

/// Why one attempt failed.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Refused(Error),
}

/// A server that this client cannot or will not talk to.
fn unsuitable(why: &str) -> Failure {
    io::Error::other(why).into()
}

pub(super) fn connect(config: &Config) -> Result<(Wire, Canceller)> {
    try_addresses(config).map_err(|failure| {
        let place = match config.socket_path() {
            Some(path) => path.display().to_string(),
            None => format!("{}:{}", config.host, config.port),
        };
        let context = format!("cannot connect to PostgreSQL at {place}");
        match failure {
            Failure::Io(error) => Error::caused(ErrorKind::Connect, context, &error),
            Failure::Refused(error) => error.wrap(ErrorKind::Connect, context),
        }
    })
}

fn try_addresses(config: &Config) -> Result<(Wire, Canceller), Failure> {
    if let Some(path) = config.socket_path() {
        let address = Address::Unix(path);
        return log_in(config, Wire::open(&address, None)?, &address, None);
    }
    let tls = match config.ssl_mode {
        SslMode::Disable => None,
        _ => Some((tls::client_config(config)?, config.host.clone())),
    };
    let addresses = net::resolve((config.host.as_str(), config.port))?;
    let mut last = unsuitable("the name has no address");
    for (index, &address) in addresses.iter().enumerate() {
        // An address that never answers must leave time for those after it.
        let left = (addresses.len() - index) as u32;
        let attempt = || try_modes(config, &Address::Tcp(address), tls.as_ref());
        let result = match cancel::remaining().filter(|_| left > 1) {
            Some(remaining) => cancel::with_timeout(remaining / left, attempt),
            None => attempt(),
        };
        match result {
            Err(failure @ Failure::Io(_)) if cancel::check().is_ok() => last = failure,
            settled => return settled,
        }
    }
    Err(last)
}

/// Tries with and without TLS, as far as `sslmode` lets it.
fn try_modes(
    config: &Config,
    address: &Address,
    tls: Option<&Tls>,
) -> Result<(Wire, Canceller), Failure> {
    let optional = matches!(config.ssl_mode, SslMode::Allow | SslMode::Prefer);
    let mut declined = false;
    let mut attempt = |tls: Option<&Tls>| {
        let wire = Wire::open(address, tls)?;
        if tls.is_some() && !wire.is_encrypted() {
            declined = true;
            if !optional {
                return Err(unsuitable("sslmode requires TLS, which the server lacks"));
            }
        }
        log_in(config, wire, address, tls)
    };
    let (first, second) = match config.ssl_mode {
        SslMode::Allow => (None, tls),
        _ => (tls, None),
    };
    let failure = match attempt(first) {
        Err(failure) if optional => failure,
        settled => return settled,
    };
    let other_way_may_work = match &failure {
        // pg_hba.conf can admit one kind of connection and not the other.
        Failure::Refused(error) => error.sqlstate() == Some("28000"),
        Failure::Io(error) => error.kind() == io::ErrorKind::InvalidData,
    };
    if !other_way_may_work || declined {
        return Err(failure);
    }
    let wire = Wire::open(address, second)?;
    log_in(config, wire, address, second).map_err(|again| match again {
        Failure::Refused(error) if error.sqlstate() == Some("28000") => failure,
        again => again,
    })
}

fn log_in(
    config: &Config,
    mut wire: Wire,
    address: &Address,
    tls: Option<&Tls>,
) -> Result<(Wire, Canceller), Failure> {
    let parameters = [
        ("client_encoding", "UTF8"),
        ("user", &config.user),
        ("database", &config.database),
        ("application_name", &config.application_name),
    ];
    let options = config.options.as_deref().map(|text| ("options", text));
    frontend::startup_message(parameters.into_iter().chain(options), &mut wire.output)?;
    authenticate(config, &mut wire)?;
    wire.max_message = i32::MAX;

    let mut canceller = Canceller {
        address: address.clone(),
        tls: tls.filter(|_| wire.is_encrypted()).cloned(),
        process_id: 0,
        secret: 0,
    };
    loop {
        match receive(&mut wire)? {
            Message::BackendKeyData(key) => {
                (canceller.process_id, canceller.secret) = (key.process_id(), key.secret_key());
            }
            Message::ParameterStatus(_) => {}
            Message::ReadyForQuery(_) => return Ok((wire, canceller)),
            _ => return Err(reply::out_of_turn().into()),
        }
    }
}

fn authenticate(config: &Config, wire: &mut Wire) -> Result<(), Failure> {
    let missing = "the server wants a password: set it in the URL or PGPASSWORD";
    let password = config.password.as_deref().map(str::as_bytes);
    let password = || password.ok_or_else(|| unsuitable(missing));
    match receive(wire)? {
        Message::AuthenticationOk => return Ok(()),
        Message::AuthenticationCleartextPassword => {
            frontend::password_message(password()?, &mut wire.output)?;
        }
        Message::AuthenticationMd5Password(body) => {
            let hash = md5_hash(config.user.as_bytes(), password()?, body.salt());
            frontend::password_message(hash.as_bytes(), &mut wire.output)?;
        }
        Message::AuthenticationSasl(body)
            if body.mechanisms().any(|name| Ok(name == SCRAM_SHA_256))? =>
        {
            scram(password()?, wire)?;
        }
        _ => {
            let why = "the server's way of authenticating is not supported";
            return Err(unsuitable(why));
        }
    }
    match receive(wire)? {
        Message::AuthenticationOk => Ok(()),
        _ => Err(reply::out_of_turn().into()),
    }
}

fn scram(password: &[u8], wire: &mut Wire) -> Result<(), Failure> {
    let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
    frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), &mut wire.output)?;
    let Message::AuthenticationSaslContinue(challenge) = receive(wire)? else {
        return Err(reply::out_of_turn().into());
    };
    // Key stretching is slow on purpose, so it is kept off the carrier.
    offload(|| scram.update(challenge.data())).map_err(<io::Error as From<Cancelled>>::from)??;
    frontend::sasl_response(scram.message(), &mut wire.output)?;
    match receive(wire)? {
        Message::AuthenticationSaslFinal(proof) => Ok(scram.finish(proof.data())?),
        _ => Err(reply::out_of_turn().into()),
    }
}

fn receive(wire: &mut Wire) -> Result<Message, Failure> {
    loop {
        match wire.receive()? {
            Message::ErrorResponse(body) => return Err(Failure::Refused(reply::error(&body))),
            Message::NoticeResponse(_) => {}
            message => return Ok(message),
        }
    }
}
