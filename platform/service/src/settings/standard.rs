//! OpenTelemetry's own variables. They stand in for `otlp` settings that are at their defaults.

pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var(format!("OTEL_{name}")).ok();
    value.filter(|value| !value.trim().is_empty())
}

/// An exporter's option, for traces or else for every signal.
pub(crate) fn exporter(option: &str) -> Option<String> {
    let of = |signal| variable(&format!("EXPORTER_OTLP_{signal}{option}"));
    of("TRACES_").or_else(|| of(""))
}

pub(crate) fn asks_for_traces() -> bool {
    let disabled = variable("SDK_DISABLED").is_some_and(|on| on.eq_ignore_ascii_case("true"));
    let is_otlp = |names: String| names.split(',').any(|name| name.trim() == "otlp");
    !disabled && variable("TRACES_EXPORTER").map_or(exporter("ENDPOINT").is_some(), is_otlp)
}

/// The protocol that is asked for, unless it is the one that is spoken.
pub(crate) fn protocol() -> Option<String> {
    exporter("PROTOCOL").filter(|protocol| protocol != "http/protobuf")
}
