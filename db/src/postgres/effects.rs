//! What SQL may do besides return rows. PostgreSQL does not say, so this goes by its words.
//!
//! It knows nothing of quotes. A word in a string can only make a statement seem to do more than
//! it does, which costs a needless reset or a needless "outcome unknown".

use std::ops::BitOrAssign;

/// Functions and objects that leave something in the session.
const SESSION_WORDS: [&str; 7] = [
    "pg_advisory_lock",
    "pg_advisory_lock_shared",
    "pg_settings",
    "pg_temp",
    "pg_try_advisory_lock",
    "pg_try_advisory_lock_shared",
    "set_config",
];
/// Words that make a query write.
const WRITE_WORDS: [&str; 14] = [
    "delete",
    "insert",
    "into",
    "lo_creat",
    "lo_create",
    "lo_from_bytea",
    "lo_import",
    "lo_put",
    "lo_unlink",
    "merge",
    "nextval",
    "pg_notify",
    "setval",
    "update",
];
const QUERY_VERBS: [&str; 6] = ["explain", "select", "show", "table", "values", "with"];
/// The other statements that leave the session as it was.
const PLAIN_VERBS: [&str; 16] = [
    "abort",
    "begin",
    "commit",
    "copy",
    "delete",
    "end",
    "insert",
    "lock",
    "merge",
    "notify",
    "release",
    "rollback",
    "savepoint",
    "start",
    "truncate",
    "update",
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Effects {
    pub(super) writes: bool,
    /// It may leave a setting, a temporary table, a lock, a cursor or a LISTEN behind.
    pub(super) changes_session: bool,
    /// It may prepare a statement under a name of its own.
    pub(super) prepares: bool,
    /// It may stop the server from sending warnings.
    pub(super) hides_warnings: bool,
}

impl Effects {
    /// Those of code that cannot be seen, such as a volatile function's.
    pub(super) const UNKNOWN: Self = Self {
        writes: true,
        changes_session: true,
        prepares: false,
        hides_warnings: false,
    };

    /// Those of one statement, apart from the database's own functions that it calls.
    pub(super) fn of_statement(sql: &str) -> Self {
        // The dot belongs to a setting's name, as in `SET local.user_id`.
        let leading = after_comments(sql).split(|c| !in_word(c) && c != '.');
        let mut leading = leading.filter(|word| !word.is_empty());
        let (verb, second) = (leading.next(), leading.next().unwrap_or_default());
        let mut effects = match verb {
            None => Self::default(),
            Some(verb) if among(verb, &QUERY_VERBS) => Self::default(),
            Some(verb) => {
                let local = among(verb, &["set"])
                    && among(second, &["local", "transaction", "constraints"]);
                Self {
                    changes_session: !local && !among(verb, &PLAIN_VERBS),
                    ..Self::UNKNOWN
                }
            }
        };
        let mut previous = "";
        for word in words(sql) {
            // `SELECT … INTO TEMP` makes a table, but `temp` is also a name for a column.
            let temporary = among(word, &["temp", "temporary"])
                && among(previous, &["into", "local", "global", "create"]);
            effects |= Self {
                writes: among(word, &WRITE_WORDS),
                changes_session: temporary || among(word, &SESSION_WORDS),
                prepares: among(word, &["prepare"]),
                hides_warnings: among(word, &["client_min_messages"]),
            };
            previous = word;
        }
        effects
    }

    /// Those of a script, whose statements cannot be told apart and whose calls are not looked up.
    pub(super) fn of_script(sql: &str) -> Self {
        let mut effects = Self::of_statement(sql);
        if sql.trim_end().trim_end_matches(';').contains([';', '(']) {
            effects |= Self::UNKNOWN;
        }
        effects
    }
}

impl BitOrAssign for Effects {
    fn bitor_assign(&mut self, other: Self) {
        self.writes |= other.writes;
        self.changes_session |= other.changes_session;
        self.prepares |= other.prepares;
        self.hides_warnings |= other.hides_warnings;
    }
}

/// The words that come before a parenthesis, as the catalogue would spell them. Among them are
/// the names of the functions that `sql` calls.
pub(super) fn possible_calls(sql: &str) -> impl Iterator<Item = String> {
    sql.match_indices('(').filter_map(|(at, _)| {
        let before = sql[..at].trim_end();
        let quoted = before.strip_suffix('"');
        let name = quoted.unwrap_or(before).rsplit(|c| !in_word(c)).next()?;
        match quoted {
            _ if name.is_empty() => None,
            Some(_) => Some(name.to_owned()),
            None => Some(name.to_ascii_lowercase()),
        }
    })
}

fn after_comments(mut sql: &str) -> &str {
    loop {
        sql = sql.trim_start();
        sql = if let Some(comment) = sql.strip_prefix("--") {
            comment.split_once(['\n', '\r']).unwrap_or_default().1
        } else if let Some(comment) = sql.strip_prefix("/*") {
            match comment.split_once("*/") {
                Some((inside, rest)) if !inside.contains("/*") => rest,
                // Comments nest. A word that is no verb assumes the worst.
                _ => return "unknown",
            }
        } else {
            return sql;
        };
    }
}

fn words(sql: &str) -> impl Iterator<Item = &str> {
    sql.split(|c| !in_word(c)).filter(|word| !word.is_empty())
}

fn in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '$' | '\u{80}'..)
}

fn among(word: &str, list: &[&str]) -> bool {
    list.iter().any(|other| word.eq_ignore_ascii_case(other))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_reads_writes_and_session_changes_apart() {
        let (reads, writes) = ((false, false), (true, false));
        let (sets, both) = ((false, true), (true, true));
        for (expected, sql) in [
            (reads, "-- name: set\n/* x */ (SELECT temp FROM weather)"),
            (reads, "SELECT pg_advisory_xact_lock(1)"),
            (writes, "WITH d AS (DELETE FROM t RETURNING n) TABLE d"),
            (writes, "update t set n = 1"),
            (writes, "SET LOCAL work_mem = '1MB'"),
            (both, "SET local.user_id = 7"),
            (both, "/* select */ SET work_mem = '1MB'"),
            (both, "/* /* */ select */ LISTEN a"),
            (sets, "SELECT pg_catalog.SET_CONFIG('a.b', $1, false)"),
            (both, "SELECT 1 INTO TEMP t"),
        ] {
            let found = Effects::of_statement(sql);
            assert_eq!((found.writes, found.changes_session), expected, "{sql}");
        }
        assert!(!Effects::of_script("SAVEPOINT a;").changes_session);
        assert!(Effects::of_script("SELECT 1; RESET ROLE").changes_session);
    }

    #[test]
    fn finds_calls_however_they_are_spelt() {
        let calls: Vec<_> = possible_calls("SELECT app.Take ((1)), \"Été\"(2)").collect();
        assert_eq!(calls, ["take", "Été"]);
    }
}
