//! `race`, `timeout` and `parallel_map`.

use selvage_runtime::cancel::{self, Reason};
use selvage_structured::*;

use crate::support::*;

#[test]
fn race_gives_the_first_success_and_waits_for_the_loser_to_end() {
    simulate(|| {
        let ended = Counter::default();
        let slow = || {
            let _ending = ended.on_drop();
            succeed(HOUR, "slow")
        };
        assert_eq!(takes(10, || race(slow, || succeed(10, "fast")))?, "fast");
        assert_eq!(ended.get(), 1);
        assert_eq!(race(|| fail(1, "down"), || succeed(10, "up"))?, "up");
        let neither = race::<()>(|| fail(2, "second"), || fail(1, "first"));
        assert_eq!(message(neither), "first");
        Ok(())
    });
}

#[test]
fn timeout_cancels_slow_work_and_passes_everything_else_on() {
    simulate(|| {
        let slow = || succeed(HOUR, ());
        assert!(timed_out(&takes(10, || timeout(ms(10), slow))));
        let nested = || race(slow, slow);
        assert!(timed_out(&takes(10, || timeout(ms(10), nested))));
        assert_eq!(timeout(ms(10), || succeed(9, 1))?, 1);
        assert_eq!(timeout(ms(10), || shielded(|| succeed(20, 1)))?, 1);
        let own = timeout(ms(10), || shielded(|| fail::<()>(20, "own")));
        assert_eq!(message(own), "own");
        Ok(cancel::check()?)
    });
}

#[test]
fn timeout_does_not_claim_an_outer_deadline() {
    simulate(|| {
        let result = cancel::with_timeout(ms(5), || timeout(ms(10), || succeed(HOUR, ())));
        assert!(!timed_out(&result));
        assert_eq!(reason(&result), Some(Reason::Deadline));
        Ok(())
    });
}

#[test]
fn parallel_map_is_bounded_and_ordered() {
    simulate(|| {
        let peak = Peak::default();
        let delays: Vec<u64> = (0..50).map(|n| 1 + n * 7 % 13).collect();
        let values = parallel_map(&delays, 4, |delay| peak.hold(|| succeed(*delay, *delay)))?;
        assert_eq!((values, peak.get()), (delays, 4));
        assert!(parallel_map(0..0, 4, Ok)?.is_empty());
        Ok(())
    });
}

#[test]
fn parallel_map_stops_reading_its_items_at_the_first_failure() {
    simulate(|| {
        let read = Counter::default();
        let endless = std::iter::repeat_with(|| read.bump());
        let result = parallel_map(endless, 2, |n| {
            if n == 5 { fail(1, "5") } else { succeed(10, n) }
        });
        assert_eq!(message(result), "5");
        assert!(read.get() <= 8, "{}", read.get());
        Ok(())
    });
}

#[test]
fn parallel_map_never_passes_off_part_of_its_items_as_all() {
    simulate(|| {
        let slow_source = (0..3).inspect(|_| shielded(|| succeed(10, ())).unwrap());
        assert!(timed_out(&within(15).map(slow_source, Ok)));
        Ok(())
    });
}
