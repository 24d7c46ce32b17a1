//! Turns an event, and the fields of the spans around it, into exactly one line.

use std::{
    error::Error,
    fmt::{self, Write},
    io::IsTerminal,
};

use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
    span,
};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

use super::writer::Writer;
use crate::settings::LogFormat;

pub(super) struct Lines {
    format: LogFormat,
    colour: bool,
    writer: &'static Writer,
}

/// A span's fields as they will be printed, oldest first, each ended by a newline.
struct SpanFields(String);

impl Lines {
    pub(super) fn new(format: LogFormat, writer: &'static Writer) -> Self {
        let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        Self {
            format,
            colour,
            writer,
        }
    }

    /// Appends the fields that `record` visits.
    fn write_fields(&self, line: &mut String, of: Owner, record: impl FnOnce(&mut dyn Visit)) {
        let format = self.format;
        record(&mut Fields { line, format, of });
    }

    fn span_fields(&self, record: impl FnOnce(&mut dyn Visit)) -> String {
        let mut text = String::with_capacity(48);
        self.write_fields(&mut text, Owner::Span, record);
        text
    }

    fn start_line(&self, line: &mut String, event: &Metadata<'_>) {
        let (level, target) = (*event.level(), event.target());
        let json = self.format == LogFormat::Json;
        line.push_str(if json { "{\"time\":\"" } else { "" });
        let printer = const { jiff::fmt::temporal::DateTimePrinter::new().precision(Some(3)) };
        let _ = printer.print_timestamp(&jiff::Timestamp::now(), &mut *line);
        let (padded, colour) = match level {
            Level::ERROR => (" ERROR ", "\x1b[31m"),
            Level::WARN => (" WARN  ", "\x1b[33m"),
            Level::INFO => (" INFO  ", "\x1b[32m"),
            Level::DEBUG => (" DEBUG ", "\x1b[34m"),
            Level::TRACE => (" TRACE ", "\x1b[35m"),
        };
        if json {
            line.extend(["\",\"level\":\"", level.as_str(), "\",\"target\":\""]);
            escape(line, target, Quotes::Escape);
            line.push('"');
        } else if self.colour {
            line.extend([colour, padded, "\x1b[0;2m", target, ":\x1b[0m"]);
        } else {
            line.extend([padded, target, ":"]);
        }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_new_span(
        &self,
        attributes: &span::Attributes<'_>,
        id: &span::Id,
        context: Context<'_, S>,
    ) {
        let fields = self.span_fields(|visitor| attributes.record(visitor));
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(SpanFields(fields));
        }
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, context: Context<'_, S>) {
        let more = self.span_fields(|visitor| values.record(visitor));
        if let Some(span) = context.span(id)
            && let Some(SpanFields(fields)) = span.extensions_mut().get_mut()
        {
            let replaced = |old: &str| more.lines().any(|new| label(new) == label(old));
            let kept = fields.split_inclusive('\n').filter(|old| !replaced(old));
            *fields = kept.chain([more.as_str()]).collect();
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let json = self.format == LogFormat::Json;
        let mut line = String::with_capacity(256);
        self.start_line(&mut line, event.metadata());
        self.write_fields(&mut line, Owner::Event, |visitor| event.record(visitor));
        for span in context.event_scope(event).into_iter().flatten() {
            let extensions = span.extensions();
            let fields = extensions.get().map_or("", |SpanFields(fields)| fields);
            for field in fields.lines() {
                // An object has each key once; the innermost value wins. A label cannot occur
                // inside a JSON string, where its quotes would be escaped.
                if !(json && line.contains(label(field))) {
                    line.push_str(field);
                }
            }
        }
        line.push_str(if json { "}\n" } else { "\n" });
        self.writer.send(line);
    }
}

/// The ` name=` or `,"name":` that starts a printed field.
fn label(field: &str) -> &str {
    let end = if field.starts_with(',') {
        field.find("\":").map(|at| at + 1)
    } else {
        field.find('=')
    };
    end.map_or(field, |end| &field[..=end])
}

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Event,
    Span,
}

struct Fields<'a> {
    line: &'a mut String,
    format: LogFormat,
    of: Owner,
}

impl Fields<'_> {
    fn field(&mut self, field: &Field, value: impl FnOnce(&mut String)) {
        let name = field.name().trim_start_matches("r#");
        if name.starts_with("otel.") {
            return; // instructions to the trace exporter
        }
        match (self.format, name) {
            (LogFormat::Json, "time" | "level" | "target") => {
                self.line.extend([",\"field.", name, "\":"])
            }
            (LogFormat::Json, _) => {
                self.line.push_str(",\"");
                escape(self.line, name, Quotes::Escape);
                self.line.push_str("\":");
            }
            (LogFormat::Text, "message") if self.of == Owner::Event => self.line.push(' '),
            (LogFormat::Text, _) => self.line.extend([" ", name, "="]),
        }
        value(self.line);
        if self.of == Owner::Span {
            self.line.push('\n');
        }
    }

    /// Writes a text in place, and goes back to quote or escape it only if it needs that.
    fn text(&mut self, field: &Field, write: impl FnOnce(&mut String)) {
        let json = self.format == LogFormat::Json;
        let prose = !json && self.of == Owner::Event && field.name() == "message";
        self.field(field, |line| {
            line.push_str(if json { "\"" } else { "" });
            let start = line.len();
            write(line);
            let text = &line.as_bytes()[start..];
            let is_unusual = |byte: &u8| matches!(byte, ..b' ' | b'"' | b'\\' | 0x7f..);
            let unusual = text.iter().any(is_unusual);
            let quoted = !json
                && !prose
                && (unusual || text.is_empty() || text.iter().any(|b| matches!(b, b' ' | b'=')));
            if unusual || quoted {
                let text = line.split_off(start);
                line.push_str(if quoted { "\"" } else { "" });
                let quotes = if prose { Quotes::Keep } else { Quotes::Escape };
                escape(line, &text, quotes);
            }
            line.push_str(if json || quoted { "\"" } else { "" });
        });
    }

    fn bare(&mut self, field: &Field, value: impl fmt::Display) {
        self.field(field, |line| _ = write!(line, "{value}"));
    }
}

impl Visit for Fields<'_> {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.text(field, |line| _ = write!(line, "{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.text(field, |line| line.push_str(value));
    }

    fn record_error(&mut self, field: &Field, value: &(dyn Error + 'static)) {
        self.text(field, |line| {
            for (depth, cause) in anyhow::Chain::new(value).enumerate() {
                let _ = write!(line, "{}{cause}", if depth > 0 { ": " } else { "" });
            }
        });
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.bare(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.bare(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.bare(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        // JSON has no NaN or infinity.
        if value.is_finite() {
            self.bare(field, value)
        } else {
            self.record_debug(field, &value)
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Quotes {
    Escape,
    Keep,
}

/// JSON's escapes, applied also to whatever a terminal or a log viewer would act on.
fn escape(line: &mut String, text: &str, quotes: Quotes) {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b':' | b'.');
    if text.bytes().all(is_plain) {
        return line.push_str(text);
    }
    for character in text.chars() {
        match character {
            '"' | '\\' if quotes == Quotes::Escape => line.extend(['\\', character]),
            '\n' => line.push_str("\\n"),
            '\r' => line.push_str("\\r"),
            '\t' => line.push_str("\\t"),
            // Controls, line and paragraph separators, and overrides of writing direction.
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}' => {
                let _ = write!(line, "\\u{:04x}", u32::from(character));
            }
            _ => line.push(character),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, pipe};

    use serde_json::{Value, json};
    use tracing_subscriber::layer::SubscriberExt;

    use super::*;

    const AWKWARD: &str = "a \"b\"\\\n\x1b[31m\u{202e}é,\"id\":";

    fn line(format: LogFormat) -> String {
        let (reader, output) = pipe().unwrap();
        let lines = Lines {
            format,
            colour: false,
            writer: Box::leak(Box::new(Writer::start(output))),
        };
        tracing::subscriber::with_default(tracing_subscriber::registry().with(lines), || {
            let _outer = tracing::info_span!("outer", id = 1, user = "ada").entered();
            let inner = tracing::info_span!("inner", id = 2).entered();
            inner.record("id", 3);
            tracing::warn!(target: "shop", text = AWKWARD, level = 7, ratio = f64::NAN, empty = "", "said {AWKWARD}");
        });
        BufReader::new(reader).lines().next().unwrap().unwrap()
    }

    #[test]
    fn json_keeps_text_intact_and_each_key_once() {
        let line = line(LogFormat::Json);
        assert_eq!(line.matches(",\"id\":").count(), 1);
        let mut object: Value = serde_json::from_str(&line).unwrap();
        let time = object["time"].take();
        time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
        let expected = json!({"time": null, "level": "WARN", "target": "shop", "message": format!("said {AWKWARD}"),
            "text": AWKWARD, "field.level": 7, "ratio": "NaN", "empty": "", "id": 3, "user": "ada"});
        assert_eq!(object, expected);
    }

    #[test]
    fn text_stays_on_one_line_and_cannot_forge_a_field() {
        let expected = concat!(
            r#"WARN  shop: said a "b"\\n\u001b[31m\u202eé,"id": "#,
            r#"text="a \"b\"\\\n\u001b[31m\u202eé,\"id\":" level=7 ratio=NaN empty="" id=3 id=1 user=ada"#
        );
        assert_eq!(line(LogFormat::Text).split_once(' ').unwrap().1, expected);
    }
}
