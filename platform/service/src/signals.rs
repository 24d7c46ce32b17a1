//! Passes SIGTERM and SIGINT to every service in the process.

use std::{
    io,
    sync::{Arc, Mutex, Weak, mpsc::Sender},
    thread,
};

use selvage_runtime::lowlevel::lock;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
    low_level::emulate_default_handler,
};

use crate::drain::Event;

/// `None` until the handlers are installed.
static SERVICES: Mutex<Option<Vec<Weak<Sender<Event>>>>> = Mutex::new(None);

/// Signals go to `events` until the result is dropped.
pub(crate) fn subscribe(events: Sender<Event>) -> io::Result<Arc<Sender<Event>>> {
    let mut services = lock(&SERVICES);
    if services.is_none() {
        let mut signals = Signals::new([SIGTERM, SIGINT])?;
        thread::Builder::new()
            .name("selvage-signals".into())
            .spawn(move || signals.forever().for_each(deliver))?;
    }
    let events = Arc::new(events);
    let services = services.get_or_insert_default();
    services.retain(|service| service.strong_count() > 0);
    services.push(Arc::downgrade(&events));
    Ok(events)
}

fn deliver(signal: i32) {
    let services: Vec<_> = lock(&SERVICES)
        .iter()
        .flatten()
        .filter_map(Weak::upgrade)
        .collect();
    if services.is_empty() {
        // A handler cannot be uninstalled, and a process that has outlived its services should still die.
        let _ = emulate_default_handler(signal);
    }
    for service in services {
        let _ = service.send(if signal == SIGINT {
            Event::Interrupt
        } else {
            Event::Terminate
        });
    }
}
