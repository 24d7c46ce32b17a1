use std::sync::Arc;

use selvage_runtime::sync::{
    Receiver, RecvError, SendError, Sender, TryRecvError, TrySendError, bounded, unbounded,
};
use selvage_runtime::{Cancelled, cancel, thread, time};

use crate::{ms, simulate, sleep, while_cancelled};

#[test]
fn delivers_in_order_at_every_capacity() {
    for capacity in [0, 1, 7, usize::MAX - 1] {
        simulate(|| {
            let (sender, receiver) = bounded(capacity);
            thread::spawn(move || (0..100).try_for_each(|n| sender.send(n)));
            assert_eq!(Vec::from_iter(&receiver), Vec::from_iter(0..100));
            assert_eq!(receiver.try_recv(), Err(TryRecvError::Closed));
            Ok(())
        });
    }
}

#[test]
fn a_full_channel_parks_senders_and_serves_them_in_order() {
    for capacity in [0, 2] {
        simulate(|| {
            let (sender, receiver) = bounded(capacity);
            for n in 0..6 {
                let sender = sender.clone();
                thread::spawn(move || sender.send(n));
                sleep(1);
            }
            assert_eq!(
                (receiver.len(), receiver.capacity()),
                (capacity, Some(capacity))
            );
            assert_eq!(receiver.try_recv(), Ok(0));
            assert_eq!(sender.try_send(9), Err(TrySendError::Full(9)));
            assert_eq!(Vec::from_iter(receiver.try_iter()), [1, 2, 3, 4, 5]);
            Ok(())
        });
    }
}

#[test]
fn parked_receivers_are_served_in_order_and_not_overtaken() {
    simulate(|| {
        let (sender, receiver) = unbounded();
        let waiting = [(); 3].map(|()| {
            let receiver = receiver.clone();
            let waiter = thread::spawn(move || receiver.recv());
            sleep(1);
            waiter
        });
        (0..2).try_for_each(|n| sender.send(n))?;
        assert_eq!(receiver.try_recv(), Err(TryRecvError::Empty));
        drop(sender);
        assert_eq!(
            waiting.map(|waiter| waiter.join().unwrap()),
            [Ok(0), Ok(1), Err(RecvError::Closed)]
        );
        Ok(())
    });
}

#[test]
fn a_failed_send_returns_its_message() {
    simulate(|| {
        let (sender, receiver) = bounded(0);
        let start = time::now();
        assert_eq!(sender.send_timeout(1, ms(5)), Err(SendError::TimedOut(1)));
        assert_eq!(
            sender.send_until(2, start + ms(8)),
            Err(SendError::TimedOut(2))
        );
        let late = cancel::with_timeout(ms(2), || sender.send(3)).unwrap_err();
        assert_eq!(
            Cancelled::find(&late).map(|c| c.reason()),
            Some(cancel::Reason::Deadline)
        );
        assert_eq!((late.into_inner(), time::now() - start), (3, ms(10)));
        assert_eq!(receiver.recv_timeout(ms(1)), Err(RecvError::TimedOut));
        let parked =
            thread::spawn(move || (sender.send(4), sender.try_send(5), sender.is_closed()));
        sleep(1);
        drop(receiver);
        assert_eq!(
            parked.join()?,
            (
                Err(SendError::Closed(4)),
                Err(TrySendError::Closed(5)),
                true
            )
        );
        Ok(())
    });
}

#[test]
fn a_cancelled_thread_stops_even_though_the_channel_is_ready() {
    let (sender, receiver) = unbounded();
    while_cancelled(|| {
        assert!(matches!(sender.send(1), Err(SendError::Cancelled(1, _))));
        sender.try_send(2).unwrap();
        assert!(Cancelled::find(&receiver.recv().unwrap_err()).is_some());
        assert_eq!(receiver.iter().next(), None);
        assert_eq!(receiver.try_recv(), Ok(2));
    });
}

#[test]
fn a_message_handed_over_before_the_cancellation_is_seen_arrives() {
    simulate(|| {
        let (sender, receiver) = bounded(1);
        let waiter = thread::spawn(move || receiver.recv());
        sleep(1);
        waiter.cancel();
        sender.send(7)?;
        assert_eq!(waiter.join()?, Ok(7));
        Ok(())
    });
}

#[test]
fn the_last_receiver_drops_unread_messages_even_ones_that_hold_the_channel() {
    struct Request {
        _reply_to: Sender<Request>,
        _witness: Arc<()>,
    }
    let witness = Arc::new(());
    let (sender, receiver) = unbounded();
    let request = Request {
        _reply_to: sender.clone(),
        _witness: Arc::clone(&witness),
    };
    sender.send(request).unwrap();
    drop(receiver.clone());
    assert_eq!(Arc::strong_count(&witness), 2);
    drop(receiver);
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[test]
fn ends_cross_threads_whenever_their_messages_do() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Sender<std::cell::Cell<u8>>, Receiver<std::cell::Cell<u8>>)>();
    let (sender, receiver) = unbounded();
    let producer = std::thread::spawn(move || (0..300_000u64).try_for_each(|n| sender.send(n)));
    producer.join().unwrap().unwrap();
    assert!(receiver.into_iter().eq(0..300_000));
}
