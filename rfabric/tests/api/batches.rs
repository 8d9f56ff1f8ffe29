//! Many pages with one outcome.

use std::time::Duration;

use rfabric::{Endpoint, ErrorKind, Rights};
use test_support::heap::Counting;

use crate::{PATIENCE, connected, manual, on_each_provider, on_tokio, pattern, received};

const PAGES: usize = 2048;

fn scattered(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).map(move |index| (index * 77 % count, index * 1001 % count))
}

/// What `to` has been sent so far, up to a mark that follows it.
fn notifications(from: &Endpoint, peer: rfabric::Peer, to: &Endpoint) -> Vec<Vec<u8>> {
    from.send(peer, from.buffer_from("mark").unwrap()).start().map(drop).unwrap();
    std::iter::repeat_with(|| received(to, 8)).take_while(|message| message != b"mark").collect()
}

#[test]
fn scattered_pages_have_all_landed_when_the_notification_comes_and_can_be_read_back() {
    const LEN: usize = 256;
    on_each_provider(|[(a, to_b), (b, _)]| {
        let (bytes, target) = (pattern(PAGES * LEN), b.expose(PAGES * LEN, Rights::ReadWrite).unwrap());
        let source = a.share(bytes.clone()).unwrap();
        let writing = a.write_batch(to_b).pages(&source, target.key(), LEN, scattered(PAGES)).notify(3, "there");
        let writing = writing.start().unwrap();
        assert_eq!(&b.receive(b.buffer(8).unwrap()).tag(3).wait(PATIENCE).unwrap().buffer[..], b"there");
        let landed = target.to_vec();
        assert!(scattered(PAGES).all(|(from, to)| bytes[from * LEN..][..LEN] == landed[to * LEN..][..LEN]));
        assert_eq!(writing.landed(), PAGES);
        on_tokio(writing).unwrap();

        let copy = a.expose_owned(vec![0; PAGES * LEN], Rights::Read).unwrap();
        let reading = a.read_batch(to_b).pages(&copy.view(..), target.key(), LEN, scattered(PAGES));
        on_tokio(reading.into_future()).unwrap();
        assert!(copy.revoke().wait(Duration::ZERO).unwrap() == bytes);
    });
}

#[test]
fn an_error_lists_the_pages_that_did_not_land_and_nobody_is_notified() {
    on_each_provider(|[(a, to_b), (b, _)]| {
        let (source, good) = (a.share(pattern(1000)).unwrap(), b.expose(1000, Rights::Write).unwrap());
        let revoked = b.expose(1000, Rights::Write).unwrap().key();
        let batch = a.write_batch(to_b).pages(&source, good.key(), 1, (0..5).map(|page| (page, page)));
        let batch = batch.ranges(&source, revoked, [(0..10, 0), (0..20, 7)]);
        let batch = batch.pages(&source, good.key(), 1, (5..1000).map(|page| (page, page)));
        let failed = batch.notify(None, "done").wait(PATIENCE).unwrap_err();
        assert_eq!((failed.error.kind(), &failed.missing[..]), (ErrorKind::KeyRejected, &[5, 6][..]));
        assert!(failed.to_string().contains("2 of 1002 pages did not land (5, 6)"), "{failed}");
        assert_eq!(good.to_vec(), pattern(1000));

        for (pair, words) in [((250, 0), "outside its view"), ((0, 250), "outside its remote key"), ((!0, 0), "view")] {
            let batch = a.write_batch(to_b).pages(&source, good.key(), 4, [(1, 0), pair]).notify(None, "done");
            let refused = batch.wait(PATIENCE).unwrap_err();
            assert!(refused.missing == [0, 1] && refused.to_string().contains("page 1 "), "{refused}");
            assert!(refused.to_string().contains(words), "{refused}");
        }
        assert!(notifications(&a, to_b, &b).is_empty() && good.to_vec() == pattern(1000));
    });
}

#[test]
fn a_batch_that_times_out_or_is_cancelled_never_notifies() {
    let [(a, to_b), (b, _)] = connected(&manual("tcp"));
    let (source, target) = (a.share(pattern(PAGES)).unwrap(), b.expose(PAGES, Rights::Write).unwrap());
    let batch = |count| a.write_batch(to_b).pages(&source, target.key(), 1, scattered(count)).notify(None, "done");
    let late = batch(2).wait(Duration::from_millis(5)).unwrap_err();
    assert_eq!((late.error.kind(), late.missing.len()), (ErrorKind::TimedOut, 2));
    assert!(late.to_string().starts_with(&format!("write_batch(to {})", b.address())), "{late}");

    let cancelled = batch(PAGES).start().unwrap();
    cancelled.cancel();
    let _serving = b.receive(b.buffer(0).unwrap()).tag(1).start().unwrap();
    let failed = cancelled.wait(PATIENCE).unwrap_err();
    assert!(failed.error.kind() == ErrorKind::Canceled && failed.missing.contains(&(PAGES - 1)), "{failed}");
    assert!(notifications(&a, to_b, &b).is_empty());
}

#[test]
fn a_page_costs_no_allocation_on_either_side() {
    for (provider, len, count) in [("tcp", 4096, PAGES), ("shm", 4096, PAGES), ("tcp", 65536, 512), ("shm", 65536, 512)]
    {
        let [(a, to_b), (b, _)] = connected(&manual(provider));
        let [ours, theirs] = [&a, &b].map(|endpoint| endpoint.expose(64 * len, Rights::ReadWrite).unwrap());
        for writes in [true, false] {
            let round = || {
                let before = Counting::allocations_here();
                let batch = if writes { a.write_batch(to_b) } else { a.read_batch(to_b) };
                let pairs = scattered(count).map(|(from, to)| (from % 64, to % 64));
                let batch = batch.pages(&ours.view(..), theirs.key(), len, pairs).start().unwrap();
                while batch.landed() < count {
                    [&a, &b].into_iter().for_each(|endpoint| endpoint.poll(drop).unwrap());
                }
                batch.wait(PATIENCE).unwrap();
                Counting::allocations_here() - before
            };
            let [_, allocations] = [round(), round()];
            assert!(allocations < count / 10, "{provider}, {len} bytes, writes: {writes}: {allocations}");
        }
    }
}

#[test]
fn a_batch_outlasts_the_removal_of_its_peer_and_not_its_eviction() {
    for evicts in [false, true] {
        let [(a, to_b), (b, _)] = connected(&manual("tcp"));
        let (source, target) = (a.share(pattern(PAGES)).unwrap(), b.expose(PAGES, Rights::Write).unwrap());
        let batch = a.write_batch(to_b).pages(&source, target.key(), 1, (0..PAGES).map(|page| (page, page)));
        let batch = batch.notify(None, "done").start().unwrap();
        a.remove_peer(to_b).unwrap();
        let other = a.add_peer(a.address()).unwrap();
        if evicts {
            a.evict(a.add_peer(b.address()).unwrap()).unwrap();
            assert_eq!(batch.wait(PATIENCE).unwrap_err().error.kind(), ErrorKind::Canceled);
        } else {
            let notified = b.receive(b.buffer(8).unwrap()).start().unwrap();
            batch.wait(PATIENCE).unwrap();
            assert_eq!(&notified.wait(PATIENCE).unwrap().buffer[..], b"done");
            assert_eq!(target.to_vec(), pattern(PAGES));
        }
        a.remove_peer(other).unwrap();
        let mut numbers = [a.address(), b.address()].map(|address| a.add_peer(address).unwrap().number());
        numbers.sort_unstable();
        assert_eq!(numbers, [0, 1], "its number is free again");
    }
}
