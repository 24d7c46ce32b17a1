//! Starts and flushes the log and the trace exporter together.

use anyhow::anyhow;

use crate::settings::{Settings, standard};

/// Logs and traces. Dropping it flushes both.
pub(crate) enum Telemetry {
    Log,
    #[cfg(feature = "otlp")]
    LogAndTraces(crate::otlp::Traces),
}

impl Telemetry {
    pub(crate) fn start<A>(settings: &Settings<A>) -> anyhow::Result<Self> {
        if settings.otlp.endpoint.is_some() {
            return Self::with_traces(settings);
        }
        let asked = standard::asks_for_traces().then(|| match standard::protocol() {
            Some(other) => Err(anyhow!("they are sent only as http/protobuf, not {other}")),
            None => Self::with_traces(settings),
        });
        // A cluster may set those variables for every pod, so they must not stop this one starting.
        let refusal = match asked {
            Some(Ok(traces)) => return Ok(traces),
            asked => asked.and_then(Result::err),
        };
        crate::log::install(&settings.log);
        if let Some(why) = refusal {
            let error = format!("{why:#}");
            tracing::warn!(target: "selvage::service", error, "the traces that OTEL_* variables ask for are not sent");
        }
        Ok(Self::Log)
    }

    #[cfg(feature = "otlp")]
    fn with_traces<A>(settings: &Settings<A>) -> anyhow::Result<Self> {
        crate::otlp::Traces::start(settings).map(Self::LogAndTraces)
    }

    #[cfg(not(feature = "otlp"))]
    fn with_traces<A>(_: &Settings<A>) -> anyhow::Result<Self> {
        anyhow::bail!(
            "setting `otlp.endpoint`: this program was built without Selvage's `otlp` feature"
        )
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
