//! What a task can count on.

use std::cell::Cell;
use std::time::Duration;

use futures_lite::future::{poll_once, zip};
use rfabric::{Caps, CounterExt, Domain, ErrorKind, Rights};
use tokio::time::timeout;

use crate::{PATIENCE, connected, hints, manual, on_tokio, pair, pattern, received};

#[test]
fn a_loop_of_futures_that_are_ready_at_once_yields() {
    let [(a, _), _] = pair(&manual("shm"));
    let (to_self, rounds) = (a.add_peer(a.address()).unwrap(), Cell::new(0));
    let send = || a.send(to_self, a.buffer(0).unwrap());
    let alone = async {
        while rounds.replace(rounds.get() + 1) < 1000 {
            send().await.unwrap();
        }
    };
    assert!(on_tokio(poll_once(alone)).is_none() && rounds.get() < 100);
    let selecting = async {
        while rounds.replace(rounds.get() + 1) < 1000 {
            tokio::select! {
                _ = send() => {}
                _ = send() => {}
            }
        }
    };
    assert!(on_tokio(poll_once(selecting)).is_none() && rounds.get() < 200);
    let endless = async {
        loop {
            send().await.unwrap();
        }
    };
    assert!(on_tokio(async { timeout(Duration::from_millis(10), endless).await }).is_err());
}

#[test]
fn what_was_started_goes_on_while_nobody_waits_for_it() {
    const LEN: usize = 1 << 20;
    let [(a, to_b), (b, _)] = connected(&manual("tcp"));
    let _sending = a.send(to_b, a.buffer_from(pattern(LEN)).unwrap()).start().unwrap();
    assert!(received(&b, LEN) == pattern(LEN));

    let _receiving = b.receive(b.buffer(LEN).unwrap()).start().unwrap();
    a.send(to_b, a.buffer(LEN).unwrap()).delivered().wait(PATIENCE).unwrap();

    let (source, target) = (a.share(pattern(4096)).unwrap(), b.expose(4096, Rights::Write).unwrap());
    let pages = (0..4096).map(|page| (page, page));
    drop(a.write_batch(to_b).pages(&source, target.key(), 1, pages).notify(None, "all").start().unwrap());
    assert_eq!((received(&b, 8), target.to_vec()), (b"all".to_vec(), pattern(4096)));
}

/// The endpoints take turns on one thread, so a close that blocked would never be served.
#[test]
fn closing_and_dropping_leave_the_executor_free_and_lose_nothing() {
    const LEN: usize = 16 << 20;
    for is_awaited in [true, false] {
        let [(a, to_b), (b, _)] = connected(&manual("tcp"));
        let region = b.expose(LEN, Rights::Write).unwrap();
        on_tokio(async {
            a.send(to_b, a.buffer_from("sent").unwrap()).await.unwrap();
            a.write_from(to_b, region.key(), &a.share(vec![1; LEN]).unwrap()).post(0).unwrap();
            assert_eq!(a.clone().close().await.unwrap_err().kind(), ErrorKind::Busy);
            let (mut events, mut closing) = (a.peer_events().unwrap(), Box::pin(a.close()));
            if is_awaited {
                assert!(poll_once(&mut closing).await.is_none(), "the write is still under way");
                let (closed, done) = zip(closing, b.receive(b.buffer(8).unwrap()).into_future()).await;
                assert_eq!((closed, &done.unwrap().buffer[..]), (Ok(()), &b"sent"[..]));
            } else {
                drop(closing);
                events.next().await.unwrap();
                assert!(poll_once(events.next()).await.is_none(), "it is still closing");
                assert_eq!(&b.receive(b.buffer(8).unwrap()).await.unwrap().buffer[..], b"sent");
            }
            while events.next().await.is_some() {}
        });
    }
}

#[test]
fn tasks_await_a_counter_that_only_they_move() {
    for provider in ["tcp", "shm"] {
        let [(a, to_b), (b, _)] = connected(&manual(provider).caps(Caps::RMA_EVENT));
        let (counter, region) = (b.domain().counter().unwrap(), b.expose(8, Rights::Write).unwrap());
        region.count_writes(&counter).unwrap();
        let write = async {
            for _ in 0..30 {
                a.write(to_b, region.key(), a.buffer(8).unwrap()).await.unwrap();
            }
        };
        let reach = async |value| counter.reaches(value).await.map(|()| counter.read() >= value);
        assert_eq!(on_tokio(zip(write, zip(reach(30), reach(7)))).1, (Ok(true), Ok(true)));
    }
    let counter = Domain::open(&hints("shm")).unwrap().counter().unwrap();
    let (failed, _) = on_tokio(zip(counter.reaches(1), async { counter.add_errors(1) }));
    assert_eq!(failed.unwrap_err().kind(), ErrorKind::FailureAvailable);
}
