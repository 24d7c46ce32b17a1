//! What a session asks of an engine, and what it gets back.

use std::io::{Read, Write};
use std::ops::Range;

use crate::{Arguments, Row, TransactionOptions};

/// One statement and its place in a request's arguments.
pub(crate) struct Statement<'a> {
    pub(crate) sql: &'a str,
    pub(crate) arguments: Range<usize>,
    /// How many rows to keep. The statement runs to its end either way.
    pub(crate) keep: usize,
}

impl Statement<'_> {
    /// Stands for one that is prepared already and takes no arguments.
    pub(crate) fn prepared(keep: usize) -> Self {
        Self {
            sql: "",
            arguments: 0..0,
            keep,
        }
    }
}

/// Statements that succeed or fail together.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) statements: &'a [Statement<'a>],
    pub(crate) arguments: &'a Arguments,
    /// The transaction they belong to. The engine begins it if it has not yet.
    pub(crate) transaction: Option<TransactionOptions>,
    pub(crate) commit: bool,
}

/// The rows of all statements, end to end, and where each statement's rows stop.
#[derive(Debug, Default)]
pub(crate) struct Output {
    pub(crate) rows: Vec<Row>,
    outcomes: Vec<Outcome>,
}

#[derive(Debug)]
struct Outcome {
    affected: u64,
    end: usize,
}

impl Output {
    /// How many statements have finished.
    pub(crate) fn finished(&self) -> usize {
        self.outcomes.len()
    }

    /// Whether the statement in progress, which keeps `keep` rows, wants another.
    pub(crate) fn wants_row(&self, keep: usize) -> bool {
        self.rows.len() - self.start(self.finished()) < keep
    }

    pub(crate) fn finish(&mut self, affected: u64) {
        self.outcomes.push(Outcome {
            affected,
            end: self.rows.len(),
        });
    }

    /// Forgets the rows of the statement in progress.
    pub(crate) fn restart(&mut self) {
        self.rows.truncate(self.start(self.finished()));
    }

    /// A finished statement's count of affected rows, and the rows that it kept.
    pub(crate) fn get(&self, statement: usize) -> (u64, &[Row]) {
        let Outcome { affected, end } = self.outcomes[statement];
        (affected, &self.rows[self.start(statement)..end])
    }

    pub(crate) fn clear(&mut self) {
        self.outcomes.clear();
        self.rows.clear();
        self.rows.shrink_to(256);
    }

    fn start(&self, statement: usize) -> usize {
        statement
            .checked_sub(1)
            .map_or(0, |previous| self.outcomes[previous].end)
    }
}

/// The other end of a `COPY`.
pub(crate) enum Copy<'a> {
    In(&'a mut dyn Read),
    Out(&'a mut dyn Write),
}
