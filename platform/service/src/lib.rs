//! Settings, shutdown, telemetry and admin console for Selvage.
