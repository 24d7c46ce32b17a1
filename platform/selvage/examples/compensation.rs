//! Compensation: book a trip in parallel, and undo whatever was booked if any part fails.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use selvage::structured::Retry;
use selvage::sync::Mutex;
use selvage::{cancel, scope, time};

/// How long a booking or its undoing may run on after a cancellation.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Agency {
    booked: Mutex<BTreeSet<&'static str>>,
}

impl Agency {
    /// Shielded: a booking that was abandoned half-way could exist without our knowing.
    fn book(&self, what: &'static str, millis: u64) -> Result<&'static str> {
        cancel::shield(GRACE, || time::sleep(Duration::from_millis(millis)))?;
        ensure!(what != "hotel", "the {what} is full");
        self.booked.lock().insert(what);
        println!("booked the {what}");
        Ok(what)
    }

    fn release(&self, what: &str) -> Result<()> {
        time::sleep(Duration::from_millis(5))?;
        self.booked.lock().remove(what);
        println!("released the {what}");
        Ok(())
    }
}

fn book_trip(agency: &Agency) -> Result<[&'static str; 3]> {
    scope(|scope| {
        let parts = [
            scope.fork(|| agency.book("flight", 10)),
            scope.fork(|| agency.book("hotel", 50)),
            scope.fork(|| agency.book("car", 100)), // succeeds after the hotel has failed
        ];
        let failed = match scope.settle() {
            Ok(joined) => return Ok(parts.map(|part| joined.take(part))),
            Err(failed) => failed,
        };
        for booking in parts.into_iter().filter_map(|part| failed.take(part)) {
            // Shielded too: the caller's own deadline may be why the trip failed.
            let release = || Retry::new().run(|| agency.release(booking));
            if let Err(error) = cancel::shield(GRACE, release) {
                eprintln!("the {booking} is still booked: {error:#}");
            }
        }
        Err(failed.into_error())
    })
}

fn main() -> Result<()> {
    let agency = Agency::default();
    match selvage::run(|| book_trip(&agency)) {
        Ok(trip) => println!("have a good trip: {trip:?}"),
        Err(error) => println!("no trip: {error}"),
    }
    ensure!(agency.booked.lock().is_empty(), "a booking was left behind");
    Ok(())
}
