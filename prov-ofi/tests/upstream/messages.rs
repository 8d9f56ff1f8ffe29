//! Messages, plain and tagged.

use fabric_core::*;

use crate::rig::{Op, Pair, Target, Wants, op, pattern};

pub fn messages_of_every_size_arrive(target: &Target) {
    let pair @ Pair { a, b } = &target.pair(Caps::MSG | Caps::SOURCE);
    for len in [0, 1, 4096, 70_000, 3 << 20] {
        a.fill(0, &pattern(len, len));
        pair.post(|| b.receive(&op(8..16 + len, 1)));
        pair.post(|| a.send(&op(0..len, 2)));
        assert!(pair.completion(a, 2).flags.contains(CompletionFlags::MSG | CompletionFlags::SEND));
        let (received, source) = pair.until(|| b.take()).unwrap();
        assert_eq!((received.context, received.len, source), (Context(1), len, b.peer));
        assert!(b.bytes(8..8 + len) == pattern(len, len), "{len} bytes");
    }
    // shm leaves out the scheme.
    let stored = a.vector.lookup(a.peer).unwrap().to_string();
    assert!(stored.contains(':') && b.endpoint.address().unwrap().to_string().ends_with(&stored), "{stored}");
    a.vector.remove(a.peer).unwrap();
}

pub fn tags_match_and_segments_join(target: &Target) {
    let pair @ Pair { a, b } = &target.pair(Caps::TAGGED);
    a.fill(0, &pattern(1, 300));
    pair.post(|| b.receive(&Op { tag: Some(0x100), ..op(1000..1100, 1) }));
    pair.post(|| b.receive(&Op { ranges: vec![0..10, 500..700], tag: Some(0x200), ignore: 0xff, ..op(0..0, 2) }));
    let flags = OpFlags::REMOTE_CQ_DATA;
    pair.post(|| a.send(&Op { ranges: vec![200..300, 0..50], tag: Some(0x2ab), data: 77, flags, ..op(0..0, 3) }));
    pair.completion(a, 3);
    let received = pair.completion(b, 2);
    assert_eq!((received.len, received.tag, received.data), (150, 0x2ab, 77));
    assert_eq!([b.bytes(0..10), b.bytes(500..640)].concat(), [a.bytes(200..300), a.bytes(0..50)].concat());
}

pub fn injects_copy_and_report_nothing(target: &Target) {
    let pair @ Pair { a, b } = &target.pair(Caps::MSG | Caps::TAGGED);
    for (seed, tag) in [None, Some(5)].into_iter().enumerate() {
        for flags in [OpFlags::empty(), OpFlags::REMOTE_CQ_DATA] {
            // No inject call takes two segments.
            for ranges in [op(0..32, 0).ranges, vec![0..8, 8..32]] {
                a.fill(0, &pattern(seed, 32));
                b.fill(0, &[0; 32]);
                pair.post(|| a.inject(&Op { ranges: ranges.clone(), tag, data: 9, flags, ..Op::default() }));
                a.fill(0, &[0; 32]);
                pair.post(|| b.receive(&Op { tag, ..op(0..64, 1) }));
                let received = pair.completion(b, 1);
                let data = received.flags.contains(CompletionFlags::REMOTE_CQ_DATA).then_some(received.data);
                assert_eq!((b.bytes(0..received.len), data), (pattern(seed, 32), (!flags.is_empty()).then_some(9)));
            }
        }
    }
    pair.post(|| b.receive(&op(0..64, 1)));
    pair.post(|| a.send(&op(0..1, 2)));
    pair.completion(a, 2);
}

pub fn a_selective_queue_reports_what_was_asked_for(target: &Target) {
    let pair @ Pair { a, b } = &target.pair_with(Wants { caps: Caps::MSG, selective: true, ..Wants::default() });
    a.fill(0, &pattern(2, 32));
    for (index, flags) in [OpFlags::empty(), OpFlags::empty(), OpFlags::COMPLETION].into_iter().enumerate() {
        pair.post(|| b.receive(&Op { flags, ..op(index * 8..index * 8 + 8, 10 + index) }));
        pair.post(|| a.send(&Op { flags, ..op(index * 8..index * 8 + 8, 20 + index) }));
    }
    pair.completion(a, 22);
    pair.completion(b, 12);
    assert_eq!(b.bytes(0..24), pattern(2, 24));
}

pub fn one_buffer_takes_many_messages(target: &Target) {
    let pair @ Pair { a, b } = &target.pair(Caps::MSG | Caps::MULTI_RECV);
    let size = 3 * 20_000;
    a.fill(0, &pattern(3, size));
    pair.post(|| b.receive(&Op { flags: OpFlags::MULTI_RECV, ..op(0..size, 1) }));
    let mut last = Completion::default();
    for start in (0..size).step_by(20_000) {
        assert!(!last.flags.contains(CompletionFlags::MULTI_RECV));
        pair.post(|| a.send(&op(start..start + 20_000, 2)));
        pair.completion(a, 2);
        last = pair.completion(b, 1);
        assert_eq!(last.len, 20_000);
    }
    // The release may be an entry of its own.
    if !last.flags.contains(CompletionFlags::MULTI_RECV) {
        assert!(pair.completion(b, 1).flags.contains(CompletionFlags::MULTI_RECV));
    }
    assert!(b.bytes(0..size) == pattern(3, size));
}

pub fn options_reach_the_library(target: &Target) {
    let Pair { a, .. } = &target.pair(Caps::MSG | Caps::MULTI_RECV);
    a.endpoint.set_option(EndpointOption::MIN_MULTI_RECV, 1234).unwrap();
    assert_eq!(a.endpoint.option(EndpointOption::MIN_MULTI_RECV).unwrap(), 1234);
    assert_eq!(a.endpoint.option(EndpointOption(999)).unwrap_err().kind(), ErrorKind::NoSuchOption);
}

/// The library writes through the context of a claim, which here is a small number.
pub fn a_peek_claims_a_message(target: &Target) {
    let pair @ Pair { a, b } = &target.pair(Caps::TAGGED);
    let probe = |flags| Op { tag: Some(4), context: 7, flags, ..Op::default() };
    pair.post(|| b.receive(&probe(OpFlags::PEEK | OpFlags::CLAIM)));
    assert_eq!(pair.failure(b, 7).error.kind(), ErrorKind::NoMessage);
    let refusal = b.receive(&probe(OpFlags::CLAIM)).unwrap_err();
    assert!(refusal.to_string().contains("context 0x7 has claimed no message"), "{refusal}");

    a.fill(0, &pattern(4, 40));
    pair.post(|| a.send(&Op { tag: Some(4), ..op(0..40, 1) }));
    let (peeked, _) = pair.until(|| {
        pair.post(|| b.receive(&probe(OpFlags::PEEK | OpFlags::CLAIM)));
        pair.until(|| b.take()).ok()
    });
    assert_eq!((peeked.context, peeked.len), (Context(7), 40));
    pair.post(|| b.receive(&Op { ranges: op(0..64, 0).ranges, ..probe(OpFlags::CLAIM) }));
    assert_eq!(pair.completion(b, 7).len, 40);
    assert_eq!(b.bytes(0..40), pattern(4, 40));
}

pub fn a_canceled_receive_fails_in_the_librarys_words(target: &Target) {
    let pair @ Pair { b, .. } = &target.pair(Caps::TAGGED);
    pair.post(|| b.receive(&Op { tag: Some(1), ..op(0..8, 1) }));
    pair.post(|| b.receive(&Op { tag: Some(2), ..op(0..8, 2) }));
    b.endpoint.cancel(Context(99)).unwrap();
    b.endpoint.cancel(Context(2)).unwrap();
    let error = pair.failure(b, 2).error;
    assert_eq!(error.kind(), ErrorKind::Canceled);
    assert!(error.faults()[0].cause.as_ref().unwrap().starts_with("Operation canceled"), "{error}");
    assert_eq!(b.queue.read_failure().unwrap_err().kind(), ErrorKind::Again);
}

fn truncation(target: &Target) -> Failure {
    let pair @ Pair { a, b } = &target.pair(Caps::TAGGED);
    a.fill(0, &pattern(5, 50));
    pair.post(|| b.receive(&Op { tag: Some(1), ..op(0..20, 1) }));
    pair.post(|| a.send(&Op { tag: Some(1), ..op(0..50, 2) }));
    let failure = pair.failure(b, 1);
    assert_eq!(b.bytes(20..50), [0; 30]);
    failure
}

pub fn a_short_receive_fails(target: &Target) {
    assert_eq!(truncation(target).error.kind(), ErrorKind::Truncated);
}

/// Upstream's tcp and shm leave this at zero.
pub fn a_short_receive_reports_its_overflow(target: &Target) {
    assert_eq!(truncation(target).overflow, 30);
}

pub fn a_datagram_arrives(target: &Target) {
    let pair @ Pair { a, b } = &target.pair(Caps::MSG);
    a.fill(0, &pattern(7, 1000));
    pair.post(|| b.receive(&op(0..1200, 1)));
    pair.post(|| a.send(&op(0..1000, 2)));
    assert_eq!(b.bytes(0..pair.completion(b, 1).len), pattern(7, 1000));
}

/// The strict library aborts if two calls overlap.
pub fn threads_share_a_domain_that_is_not_thread_safe(target: &Target) {
    const EACH: usize = 300;
    let wants = Wants { caps: Caps::TAGGED, threading: Threading::DOMAIN, ..Wants::default() };
    let pair @ Pair { a, b } = &target.pair_with(wants);
    a.fill(0, &pattern(6, 3 * EACH * 16));
    std::thread::scope(|scope| {
        for thread in 0..3 {
            scope.spawn(move || {
                for index in thread * EACH..(thread + 1) * EACH {
                    let transfer = Op { tag: Some(index as u64), ..op(index * 16..index * 16 + 16, index + 1) };
                    pair.post(|| b.receive(&transfer));
                    pair.post(|| a.send(&transfer));
                }
            });
        }
        for node in [a, b] {
            let mut contexts: Vec<_> = (0..3 * EACH).map(|_| pair.until(|| node.take()).unwrap().0.context.0).collect();
            contexts.sort_unstable();
            assert!(contexts.into_iter().eq(1..=3 * EACH));
        }
    });
    assert!(b.bytes(0..3 * EACH * 16) == pattern(6, 3 * EACH * 16));
}
