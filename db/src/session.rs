//! One connection to either engine: opening it, setting it up, and clearing it between borrowers.

mod statements;

use std::sync::Arc;
use std::time::Duration;

use selvage_runtime::cancel;

use self::statements::TransactionState;
use crate::backend::{Client, Target};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Session {
    pub(crate) client: Box<dyn Client>,
    transaction: Option<TransactionState>,
    /// A transaction was dropped and must be rolled back before anything else runs.
    rollback_due: bool,
    /// The set-up SQL, if each borrower must run it. Behind a pooler, no state outlasts a loan.
    setup_for_each_loan: Option<Arc<[String]>>,
    setup_due: bool,
    /// The database has answered since the pool last looked.
    pub(crate) answered: bool,
    commit_timeout: Duration,
    rollback_timeout: Duration,
}

impl Session {
    pub(crate) fn open(target: &Arc<dyn Target>, settings: &Settings) -> Result<Self> {
        let mut session = Self {
            client: target.clone().connect(settings)?,
            transaction: None,
            rollback_due: false,
            setup_for_each_loan: None,
            setup_due: false,
            answered: false,
            commit_timeout: settings.commit_timeout,
            rollback_timeout: settings.pool.check_timeout,
        };
        session.set_up(settings)?;
        Ok(session)
    }

    /// Clears what borrowers have left, so that the session is as it was when it opened.
    pub(crate) fn reset(&mut self, target: &Arc<dyn Target>, settings: &Settings) -> Result<()> {
        if self.client.reset()? {
            self.setup_due = self.setup_for_each_loan.is_some();
            if !self.setup_due {
                self.set_up(settings)?;
            }
            return Ok(());
        }
        let mut fresh = Self::open(target, settings);
        if target.is_in_memory()
            && let Ok(new) = &mut fresh
            && let Err(error) = new.client.copy_from(&mut *self.client)
        {
            fresh = Err(error);
        }
        match fresh {
            Ok(fresh) => std::mem::replace(self, fresh).client.close(),
            // Closing this connection would lose the data.
            Err(error) if target.is_in_memory() && error.kind() != ErrorKind::Cancelled => {
                tracing::warn!(%error, "cannot reset the connection to a database in memory");
                self.client.mark_unchanged();
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn set_up(&mut self, settings: &Settings) -> Result<()> {
        run_setup_sql(&mut *self.client, &settings.setup_sql)?;
        if !self.client.is_idle() {
            let message = "the set-up SQL left a transaction open";
            return Err(Error::new(ErrorKind::Config, message));
        }
        if self.client.shares_session() {
            self.setup_for_each_loan = Some(settings.setup_sql.as_slice().into());
            self.setup_due = true;
            return self.client.reset().map(drop);
        }
        self.client.mark_unchanged();
        self.end_loan();
        Ok(())
    }

    fn set_up_loan(&mut self) -> Result<()> {
        if let (true, Some(setup)) = (self.setup_due, &self.setup_for_each_loan) {
            // An earlier attempt may have been cancelled half way.
            if self.client.is_changed() {
                self.client.reset()?;
            }
            run_setup_sql(&mut *self.client, setup)?;
            self.setup_due = false;
        }
        Ok(())
    }

    /// Forgets the borrower. Never parks.
    pub(crate) fn end_loan(&mut self) {
        self.abandon();
        self.client.end_loan();
    }

    /// Moves the connection into a session of its own, and leaves this one without any.
    pub(crate) fn detach(&mut self) -> Self {
        Self {
            client: self.client.detach(),
            transaction: None,
            setup_for_each_loan: None,
            ..*self
        }
    }

    pub(crate) fn ping(&mut self) -> Result<()> {
        self.settle()?;
        self.client.ping().inspect(|()| self.answered = true)
    }
}

fn run_setup_sql(client: &mut dyn Client, scripts: &[String]) -> Result<()> {
    let ran = scripts.iter().try_for_each(|sql| {
        cancel::check()?;
        client.script(sql, None)
    });
    ran.map_err(|error| error.context("the set-up SQL failed"))
}
