//! Crates that bring their own threads or stacks.

use std::hint::black_box;

use rayon::prelude::*;

use crate::support::{Meeting, crowd, parks, run};

#[test]
fn rayon_callers_park_while_the_pool_works() {
    parks(|| {
        crowd(|me, meeting| {
            meeting.arrive();
            let term = |n| {
                // No job ends until every caller has had the carrier.
                while !meeting.is_full() {
                    std::thread::yield_now();
                }
                n * me
            };
            assert_eq!((0..100).into_par_iter().map(term).sum::<usize>(), 4950 * me);
        });
    });
}

#[test]
fn stacker_knows_the_threads_stack_and_can_park_on_a_grown_one() {
    const KIB: usize = 1024;

    fn descend(depth: usize, meeting: &Meeting) -> usize {
        stacker::maybe_grow(128 * KIB, 1024 * KIB, || {
            let frame = black_box([1_u8; 8 * KIB]);
            if depth == 0 {
                meeting.meet();
                return 0;
            }
            descend(depth - 1, meeting) + usize::from(black_box(&frame)[depth])
        })
    }

    run(|| {
        crowd(|_, meeting| {
            let remaining = stacker::remaining_stack().unwrap();
            assert!((768 * KIB..1088 * KIB).contains(&remaining), "{remaining}");
            // At least 3 MiB of frames, on a thread with a stack of 1 MiB.
            assert_eq!(descend(400, meeting), 400);
        });
    });
}
