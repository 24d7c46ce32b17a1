//! Starts and flushes the log and the trace exporter together.

use crate::settings::Settings;

/// Logs and traces. Dropping it flushes both.
pub(crate) enum Telemetry {
    Log,
    #[cfg(feature = "otlp")]
    LogAndTraces(crate::otlp::Traces),
}

impl Telemetry {
    pub(crate) fn start<A>(settings: &Settings<A>) -> anyhow::Result<Self> {
        match &settings.otlp.endpoint {
            #[cfg(feature = "otlp")]
            Some(endpoint) => {
                crate::otlp::Traces::start(endpoint, settings).map(Self::LogAndTraces)
            }
            #[cfg(not(feature = "otlp"))]
            Some(_) => anyhow::bail!(
                "setting `otlp.endpoint`: this program was built without Selvage's `otlp` feature"
            ),
            None => {
                crate::log::install(&settings.log);
                Ok(Self::Log)
            }
        }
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
