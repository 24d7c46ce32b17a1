//! Starts and flushes the log and the trace exporter together.

use crate::settings::{Settings, standard};

/// Logs and traces. Dropping it flushes both.
pub(crate) enum Telemetry {
    Log,
    #[cfg(feature = "otlp")]
    LogAndTraces(crate::otlp::Traces),
}

impl Telemetry {
    pub(crate) fn start<A>(settings: &Settings<A>) -> anyhow::Result<Self> {
        let named = settings.otlp.endpoint.is_some();
        #[cfg(feature = "otlp")]
        if named || standard::asks_for_traces() && standard::protocol().is_none() {
            return crate::otlp::Traces::start(settings).map(Self::LogAndTraces);
        }
        anyhow::ensure!(
            !named,
            "setting `otlp.endpoint`: this program was built without Selvage's `otlp` feature"
        );
        crate::log::install(&settings.log);
        // A cluster may set these for every pod, so they cannot stop this one from starting.
        if standard::asks_for_traces() {
            let why = match standard::protocol() {
                Some(other) => format!("they are sent only as http/protobuf, not {other}"),
                None => "this program was built without Selvage's `otlp` feature".into(),
            };
            tracing::warn!(target: "selvage::service", "OTEL_* variables ask for traces, but {why}");
        }
        Ok(Self::Log)
    }

    pub(crate) fn flush(&self) {
        #[cfg(feature = "otlp")]
        if let Self::LogAndTraces(traces) = self {
            traces.finish();
        }
        crate::log::flush();
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        self.flush();
    }
}
