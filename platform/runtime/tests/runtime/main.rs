//! The runtime's behaviour, through its public API. `SELVAGE_DRIVER` picks the driver.

mod cancellation;
mod crashes;
mod drivers;
mod dumps;
mod foreign_waits;
mod hand_off;
mod memory;
mod meter;
mod offload;
mod pinning;
mod scheduling;
mod simulation;
mod spans;
mod stress;
mod support;
mod thread_locals;
mod threads;
