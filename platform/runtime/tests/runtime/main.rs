//! The runtime's behaviour, through its public API. `SELVAGE_DRIVER` picks the driver.

mod cancellation;
mod crashes;
mod drivers;
mod dumps;
mod memory;
mod offload;
mod pinning;
mod scheduling;
mod simulation;
mod stress;
mod support;
mod threads;
