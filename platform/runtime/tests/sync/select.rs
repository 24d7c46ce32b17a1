use selvage_runtime::sync::{Closed, Select, TryRecvError, WaitError, bounded, unbounded};
use selvage_runtime::{thread, time};

use crate::{ms, simulate, sleep, while_cancelled};

#[test]
fn takes_from_exactly_one_of_the_channels_that_become_ready() {
    simulate(|| {
        let [(to_a, a), (to_b, b)] = [bounded(1), bounded(1)];
        thread::scope(|scope| {
            let select = scope.spawn(|| Select::new().recv(&a, |n| n).recv(&b, |n| n).wait())?;
            sleep(1);
            to_b.send(2)?;
            to_a.send(1)?;
            assert_eq!(select.join()?, Ok(Ok(2)));
            assert_eq!(
                (a.try_recv(), b.try_recv()),
                (Ok(1), Err(TryRecvError::Empty))
            );
            Ok(())
        })
    });
}

#[test]
fn only_the_chosen_send_gives_up_its_message() {
    simulate(|| {
        let [(to_a, _a), (to_b, b)] = [bounded(0), bounded(0)];
        let (mut first, mut second) = (Some(1), Some(2));
        let receiver = thread::spawn(move || {
            sleep(1);
            b.recv()
        });
        let sent = Select::new()
            .send(&to_a, &mut first, |sent| ('a', sent))
            .send(&to_b, &mut second, |sent| ('b', sent))
            .wait()?;
        assert_eq!(
            (sent, first, second, receiver.join()?),
            (('b', Ok(())), Some(1), None, Ok(2))
        );
        let closed = Select::new().send(&to_b, &mut first, |sent| sent).wait()?;
        assert_eq!((closed, first), (Err(Closed), Some(1)));
        assert_eq!(
            Select::new().send(&to_b, &mut second, |_| ()).try_wait(),
            None
        );
        Ok(())
    });
}

#[test]
fn a_close_wakes_it() {
    simulate(|| {
        let [(_open, a), (closing, b)] = [bounded::<()>(1), bounded(1)];
        thread::spawn(move || {
            sleep(1);
            drop(closing);
        });
        assert_eq!(
            Select::new().recv(&a, |_| None).recv(&b, Some).wait()?,
            Some(Err(Closed))
        );
        Ok(())
    });
}

#[test]
fn it_does_not_meet_itself_and_a_timeout_changes_nothing() {
    simulate(|| {
        let ((sender, receiver), mut message, start) = (bounded(0), Some(1), time::now());
        let select = Select::new()
            .send(&sender, &mut message, drop)
            .recv(&receiver, drop);
        assert_eq!(select.wait_timeout(ms(5)), Err(WaitError::TimedOut));
        assert_eq!(
            (message, receiver.try_recv()),
            (Some(1), Err(TryRecvError::Empty))
        );
        assert!(sender.try_send(2).is_err());
        assert_eq!(
            Select::<()>::new().wait_until(start + ms(9)),
            Err(WaitError::TimedOut)
        );
        assert_eq!(time::now() - start, ms(9));
        Ok(())
    });
}

#[test]
fn a_busy_channel_does_not_starve_another() {
    for arms in 2..6 {
        let channels = Vec::from_iter((0..arms).map(|_| unbounded()));
        for (sender, _) in &channels {
            (0..600).try_for_each(|_| sender.send(())).unwrap();
        }
        let mut wins = vec![0; arms];
        for _ in 0..600 {
            let arms = channels.iter().enumerate();
            let select = arms.fold(Select::new(), |select, (arm, (_, from))| {
                select.recv(from, move |_| arm)
            });
            wins[select.try_wait().unwrap()] += 1;
        }
        assert!(wins.iter().all(|&won| won > 500 / arms), "{wins:?}");
    }
}

#[test]
fn a_cancelled_select_takes_nothing() {
    let (sender, receiver) = unbounded();
    sender.send(1).unwrap();
    assert!(while_cancelled(|| Select::new().recv(&receiver, drop).wait()).is_err());
    assert_eq!(receiver.len(), 1);
}
