//! The little that must be known about SQL before SQLite sees it: where statements end, whether
//! they write, and how many arguments they take. `sqlx-sqlite` hides the first two, and binds
//! null for a missing argument.

use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Effect {
    #[default]
    Reads,
    /// Inserts, updates or deletes rows.
    ChangesRows,
    ChangesSchema,
    /// May begin or end a transaction.
    Controls,
    /// PRAGMA, VACUUM and the like, which a transaction can change the meaning of.
    Administers,
}

#[derive(Debug, Default)]
pub(super) struct Parsed<'a> {
    pub(super) sql: &'a str,
    pub(super) effect: Effect,
    pub(super) parameters: usize,
    /// It selects `*`, so its columns depend on the schema.
    pub(super) wildcard: bool,
}

impl Effect {
    pub(super) fn writes(self) -> bool {
        matches!(self, Self::ChangesRows | Self::ChangesSchema)
    }
}

/// The statements of `sql`, without empty ones.
pub(super) fn split(sql: &str) -> Result<Vec<Parsed<'_>>> {
    if sql.contains('\0') {
        return Err(Error::new(
            ErrorKind::Encode,
            "cannot send the statement: it contains a NUL",
        ));
    }
    let mut statements = Vec::new();
    let mut rest = sql;
    loop {
        let start = rest;
        let (mut effect, mut parameters, mut depth, mut count) = (None, 0, 0, 0);
        let (mut trigger, mut wildcard, mut previous) = (false, false, ["", ""]);
        while let Some(token) = next_token(&mut rest) {
            let is = |word: &str| token.eq_ignore_ascii_case(word);
            // A trigger's body has semicolons of its own and ends with "; END".
            let trigger_ended = previous[0] == ";" && previous[1].eq_ignore_ascii_case("END");
            match token.as_bytes()[0] {
                b';' if !trigger || trigger_ended => break,
                b'(' => depth += 1,
                b')' => depth -= 1,
                b'*' => {
                    wildcard |= among(
                        previous[1],
                        &["SELECT", "DISTINCT", "ALL", "RETURNING", ",", "."],
                    )
                }
                b'$' | b'?' | b':' | b'@' => parameters = parameters.max(placeholder(token)?),
                _ if count < 3 && effect == Some(Effect::ChangesSchema) && is("TRIGGER") => {
                    trigger = !previous[1].eq_ignore_ascii_case("DROP");
                }
                _ if count == 0 && is("WITH") => {}
                _ if count == 0 => effect = Some(effect_of(token)),
                _ if effect.is_none()
                    && depth == 0
                    && previous[1] == ")"
                    && !is(",")
                    && !is("AS") =>
                {
                    effect = Some(effect_of(token));
                }
                _ => {}
            }
            (previous, count) = ([previous[1], token], count + 1);
        }
        if count > 0 {
            let sql = &start[..start.len() - rest.len()];
            statements.push(Parsed {
                sql,
                effect: effect.unwrap_or_default(),
                parameters,
                wildcard,
            });
        }
        if rest.is_empty() {
            return Ok(statements);
        }
    }
}

fn effect_of(verb: &str) -> Effect {
    let among = |words: &[&str]| among(verb, words);
    if among(&["INSERT", "UPDATE", "DELETE", "REPLACE"]) {
        Effect::ChangesRows
    } else if among(&["CREATE", "DROP", "ALTER", "ANALYZE", "REINDEX"]) {
        Effect::ChangesSchema
    } else if among(&["BEGIN", "COMMIT", "END", "ROLLBACK", "SAVEPOINT", "RELEASE"]) {
        Effect::Controls
    } else if among(&["PRAGMA", "VACUUM", "ATTACH", "DETACH"]) {
        Effect::Administers
    } else {
        Effect::Reads
    }
}

fn among(token: &str, words: &[&str]) -> bool {
    words.iter().any(|word| token.eq_ignore_ascii_case(word))
}

fn placeholder(token: &str) -> Result<usize> {
    let number = token
        .strip_prefix('$')
        .and_then(|digits| digits.parse().ok());
    number.filter(|&number| number > 0).ok_or_else(|| {
        Error::new(
            ErrorKind::Encode,
            format!("write placeholders as $1, $2, …, not as {token}"),
        )
    })
}

/// Takes a word, a quoted run or a punctuation mark off `rest`, skipping blanks and comments.
fn next_token<'a>(rest: &mut &'a str) -> Option<&'a str> {
    loop {
        let text = rest.trim_start_matches(|c: char| c.is_ascii_whitespace() || c == '\u{feff}');
        let through = |skip: usize, closer: &str| {
            text[skip..]
                .find(closer)
                .map_or(text.len(), |at| skip + at + closer.len())
        };
        let in_word =
            |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..);
        let (length, comment) = match *text.as_bytes() {
            [] => (0, false),
            [b'-', b'-', ..] => (through(2, "\n"), true),
            [b'/', b'*', ..] => (through(2, "*/"), true),
            [b'\'' | b'"' | b'`', ..] => (through(1, &text[..1]), false),
            [b'[', ..] => (through(1, "]"), false),
            [first, ..] if in_word(first) || matches!(first, b'?' | b':' | b'@') => (
                1 + text
                    .bytes()
                    .skip(1)
                    .take_while(|&byte| in_word(byte))
                    .count(),
                false,
            ),
            _ => (1, false),
        };
        *rest = &text[length..];
        if !comment {
            return (length > 0).then(|| &text[..length]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Effect::*;
    use super::*;

    fn shapes(sql: &str) -> Vec<(Effect, usize)> {
        split(sql)
            .unwrap()
            .iter()
            .map(|parsed| (parsed.effect, parsed.parameters))
            .collect()
    }

    #[test]
    fn looks_past_quotes_comments_and_common_tables() {
        assert_eq!(
            shapes("/* ; */ -- $9\n select 'it''s;$3', \"a;\", [b?], $2, $1;;"),
            [(Reads, 2)]
        );
        assert_eq!(
            shapes("WITH a(x) AS (SELECT 1), b AS (VALUES (2)) DELETE FROM t"),
            [(ChangesRows, 0)]
        );
        assert_eq!(
            shapes("with replace as (select 1) select replace('é', 'a', $1)"),
            [(Reads, 1)]
        );
        assert_eq!(
            shapes("begin; pragma x; commit"),
            [(Controls, 0), (Administers, 0), (Controls, 0)]
        );
        assert_eq!(shapes(" -- nothing"), []);
    }

    #[test]
    fn a_trigger_is_one_statement() {
        let sql = "CREATE TEMP TRIGGER t AFTER INSERT ON a BEGIN SELECT CASE 1 WHEN 1 THEN 2 END; \
                   DELETE FROM b; END; DROP TRIGGER t; SELECT 1";
        assert_eq!(
            shapes(sql),
            [(ChangesSchema, 0), (ChangesSchema, 0), (Reads, 0)]
        );
    }

    #[test]
    fn other_placeholders_are_refused() {
        for sql in [
            "SELECT ?",
            "SELECT :name",
            "SELECT $0",
            "SELECT $1x",
            "SELECT 1\0",
        ] {
            assert_eq!(split(sql).unwrap_err().kind(), ErrorKind::Encode, "{sql}");
        }
    }

    #[test]
    fn any_text_splits_into_pieces_of_itself() {
        let pieces = [
            "'", "\"", "[", "-", "/", "*", ";", "é", "\n", " ", "$1", "(", ")", "END", "WITH",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let sql: String = (0..12)
                .map(|_| pieces[random.usize(..pieces.len())])
                .collect();
            for parsed in split(&sql).unwrap_or_default() {
                assert!(!parsed.sql.is_empty() && sql.contains(parsed.sql));
            }
        }
    }
}
