//! A thread dump as text.

use std::fmt::{self, Display, Formatter};

use super::dump::Dump;
use super::fold::{Group, Scope};
use crate::lowlevel::State;

impl Display for Dump {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (threads, carriers) = (self.threads, self.carriers.len());
        writeln!(
            f,
            "runtime {:?}: {threads} threads on {carriers} carriers",
            self.runtime
        )?;
        for carrier in &self.carriers {
            if let Some(pinned) = carrier.pinned_ms {
                writeln!(
                    f,
                    "carrier {} has been pinned for {pinned} ms",
                    carrier.index
                )?;
            }
            if !carrier.responsive {
                writeln!(
                    f,
                    "carrier {} is not responding, so its stacks are missing",
                    carrier.index
                )?;
            }
        }
        self.groups
            .iter()
            .try_for_each(|group| self.group(f, group, 0))
    }
}

impl Dump {
    fn group(&self, f: &mut Formatter<'_>, group: &Group, indent: usize) -> fmt::Result {
        write!(f, "{:indent$}", "")?;
        if group.count > 1 {
            write!(f, "{} × ", group.count)?;
        }
        write!(f, "{:?}", group.name)?;
        group.ids.iter().try_for_each(|id| write!(f, " #{id}"))?;
        let more = if group.count > group.ids.len() {
            " …"
        } else {
            ""
        };
        write!(f, "{more} {}", format!("{:?}", group.state).to_lowercase())?;
        if let Some(carrier) = group.carrier {
            write!(f, " on carrier {carrier}")?;
        }
        if let Some(what) = group.waits_on {
            let how = if group.state == State::Running {
                "blocked in"
            } else {
                "waits on"
            };
            write!(f, ", {how} {what}")?;
        }
        if let Some(holder) = group.holder {
            write!(f, " held by #{holder}")?;
        }
        if let Some(waited) = group.waited_ms {
            write!(f, " for {waited} ms")?;
        }
        writeln!(f, ", spawned at {}", group.spawned_at)?;
        for frame in group.stack.iter().flat_map(|&stack| &self.stacks[stack]) {
            writeln!(f, "{:indent$}    at {frame}", "")?;
        }
        group
            .scopes
            .iter()
            .try_for_each(|scope| self.scope(f, scope, indent + 2))
    }

    fn scope(&self, f: &mut Formatter<'_>, scope: &Scope, indent: usize) -> fmt::Result {
        writeln!(
            f,
            "{:indent$}scope {:?}, owned by #{}",
            "", scope.name, scope.owner
        )?;
        scope
            .groups
            .iter()
            .try_for_each(|group| self.group(f, group, indent + 2))?;
        scope
            .scopes
            .iter()
            .try_for_each(|inner| self.scope(f, inner, indent + 2))
    }
}
