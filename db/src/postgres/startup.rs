//! Opening a session on one server: TLS and password.

use std::io;
use std::time::Duration;

use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use selvage_runtime::{Cancelled, cancel, offload};

use super::certificate::Certificate;
use super::config::{Binding, Config, Host, SslMode};
use super::wire::{Address, Tls, Wire};
use super::{password, reply, tls};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

/// What it takes to stop a session's statement from outside.
pub(super) struct Canceller {
    pub(super) address: Address,
    tls: Option<Tls>,
    pub(super) process_id: i32,
    secret: i32,
}

impl Canceller {
    /// Succeeds if the server still answers a new connection. It does not log in.
    pub(super) fn greet(&self) -> io::Result<()> {
        Wire::greet(&self.address, self.tls.as_ref())
    }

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

/// One address of one host, and how to log in there.
pub(super) struct Server<'a> {
    pub(super) config: &'a Config,
    pub(super) settings: &'a Settings,
    pub(super) host: &'a Host,
    pub(super) address: &'a Address,
    /// How long it may take to accept a connection, and then to say its first word.
    pub(super) patience: Duration,
}

impl Server<'_> {
    pub(super) fn connect(&self) -> Result<(Wire, Canceller)> {
        let context = || self.host.context();
        self.try_modes().map_err(|failure| match failure {
            Failure::Io(error) => Error::caused(ErrorKind::Connect, context(), &error),
            Failure::Refused(error) => error.wrap(ErrorKind::Connect, context()),
        })
    }

    /// Tries with and without TLS, as far as `sslmode` lets it.
    fn try_modes(&self) -> Result<(Wire, Canceller), Failure> {
        let mode = self.config.ssl_mode;
        if mode == SslMode::Disable || matches!(self.address, Address::Unix(_)) {
            return self.log_in(self.open(None)?, None);
        }
        let tls = (tls::client_config(self.config)?, self.host.name.clone());
        let (first, second) = match mode {
            SslMode::Allow => (None, Some(&tls)),
            _ => (Some(&tls), None),
        };
        let optional = matches!(mode, SslMode::Allow | SslMode::Prefer);
        // A failed handshake ends it. Going on in plain text would hide that from the user.
        let wire = self.open(first)?;
        let declined = first.is_some() && !wire.is_encrypted();
        if declined && !optional {
            return Err(unsuitable("sslmode requires TLS, which the server lacks"));
        }
        // pg_hba.conf can admit one kind of connection and not the other.
        let not_admitted = |failure: &Failure| match failure {
            Failure::Refused(error) => error.sqlstate() == Some("28000"),
            Failure::Io(_) => false,
        };
        let failure = match self.log_in(wire, first) {
            Err(failure) if optional && !declined && not_admitted(&failure) => failure,
            settled => return settled,
        };
        let again = self.log_in(self.open(second)?, second);
        again.map_err(|again| if not_admitted(&again) { failure } else { again })
    }

    fn open(&self, tls: Option<&Tls>) -> io::Result<Wire> {
        cancel::with_timeout(self.patience, || Wire::open(self.address, tls))
    }

    fn log_in(&self, mut wire: Wire, tls: Option<&Tls>) -> Result<(Wire, Canceller), Failure> {
        let config = self.config;
        let parameters = [
            ("client_encoding", "UTF8"),
            ("user", &config.user),
            ("database", &config.database),
            ("application_name", &config.application_name),
        ];
        let options = config.options.as_deref().map(|text| ("options", text));
        frontend::startup_message(parameters.into_iter().chain(options), &mut wire.output)?;
        self.authenticate(&mut wire)?;
        wire.max_message = i32::MAX;

        let mut canceller = Canceller {
            address: self.address.clone(),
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

    fn authenticate(&self, wire: &mut Wire) -> Result<(), Failure> {
        let config = self.config;
        let password = || password::find(config, self.settings, self.host);
        let request = cancel::with_timeout(self.patience, || receive(wire))?;
        let offers = |mechanism| match &request {
            Message::AuthenticationSasl(body) => body.mechanisms().any(|m| Ok(m == mechanism)),
            _ => Ok(false),
        };
        let (plain, plus) = (offers(SCRAM_SHA_256)?, offers(SCRAM_SHA_256_PLUS)?);
        let end_point = (wire.server_certificate())
            .filter(|_| config.binding != Binding::Disable)
            .and_then(|der| Certificate::parse(der).ok()?.end_point(der));
        match (request, end_point) {
            (_, Some(end_point)) if plus => {
                let binding = ChannelBinding::tls_server_end_point(end_point);
                scram(SCRAM_SHA_256_PLUS, binding, &password()?, wire)?;
            }
            // Before any password is sent, since whoever asks for it may be in the middle.
            _ if config.binding == Binding::Require => {
                let why = "channel_binding=require needs TLS and a server that binds SCRAM to it";
                return Err(unsuitable(why));
            }
            _ if plus && !wire.is_encrypted() && config.binding != Binding::Disable => {
                let why = "the server speaks TLS to someone in the middle, and this link is plain";
                return Err(unsuitable(why));
            }
            // Saying that we could bind lets the server see if its offer was removed on the way.
            (_, Some(_)) if plain => {
                scram(
                    SCRAM_SHA_256,
                    ChannelBinding::unrequested(),
                    &password()?,
                    wire,
                )?;
            }
            _ if plain => scram(
                SCRAM_SHA_256,
                ChannelBinding::unsupported(),
                &password()?,
                wire,
            )?,
            (Message::AuthenticationOk, _) => return Ok(()),
            (Message::AuthenticationCleartextPassword, _) => {
                frontend::password_message(password()?.as_bytes(), &mut wire.output)?;
            }
            (Message::AuthenticationMd5Password(body), _) => {
                let hash = md5_hash(config.user.as_bytes(), password()?.as_bytes(), body.salt());
                frontend::password_message(hash.as_bytes(), &mut wire.output)?;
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
}

fn scram(
    mechanism: &str,
    binding: ChannelBinding,
    password: &str,
    wire: &mut Wire,
) -> Result<(), Failure> {
    let mut scram = ScramSha256::new(password.as_bytes(), binding);
    frontend::sasl_initial_response(mechanism, scram.message(), &mut wire.output)?;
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
