//! Seeded properties of the parsers, and of an outbound stream that feeds an inbound one.

use fabric_engine::transport::{MAX_HEADER_LEN, Payload, PeerId, Token};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Inbound, MAX_STASH_LEN, Outbound, Pool, Segments};
use crate::recorder::{Frame, Recorder};
use crate::wire::{HELLO_LEN, Hello, Kind, Prefix, Role, Violation};

#[derive(Default)]
struct Reader {
    inbound: Inbound,
    sink: Recorder,
}

impl Reader {
    fn take(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        let mut buffer = vec![0; MAX_STASH_LEN];
        let kept = self.inbound.resume(&mut buffer);
        buffer.truncate(kept);
        buffer.extend_from_slice(bytes);
        self.inbound.feed(&buffer, PeerId(0), &mut Outbound::default(), &mut self.sink)
    }
}

#[derive(Clone, Debug)]
enum Step {
    Send {
        header_len: usize,
        payload_len: usize,
        lent: bool,
    },
    Write(usize),
    /// All that has been received but this much.
    Acknowledge(u64),
    Reconnect,
    Reclaim(prop::sample::Index),
    Tidy,
}

fn step() -> impl Strategy<Value = Step> {
    let len = || prop_oneof![0..3usize, 0..300usize, 8100..8300usize, 0..40_000usize];
    prop_oneof![
        5 => (0..=MAX_HEADER_LEN, len(), any::<bool>())
            .prop_map(|(header_len, payload_len, lent)| Step::Send { header_len, payload_len, lent }),
        7 => len().prop_map(Step::Write),
        3 => len().prop_map(|len| Step::Acknowledge(len as u64)),
        1 => Just(Step::Reconnect),
        1 => any::<prop::sample::Index>().prop_map(Step::Reclaim),
        1 => Just(Step::Tidy),
    ]
}

/// Moves up to `limit` bytes over a link that has come to `position`.
fn write(outbound: &mut Outbound, position: &mut u64, limit: usize, reader: &mut Reader) {
    let (mut segments, mut bytes) = (Segments::new(), Vec::new());
    outbound.gather(&mut segments);
    assert!(!segments.spilled());
    for segment in segments {
        // SAFETY: the stream has not changed, and the test keeps every lent frame.
        bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(segment.base, segment.len) });
    }
    bytes.truncate(limit);
    outbound.advance(bytes.len());
    let repeated = bytes.len().min((reader.inbound.received() - *position) as usize);
    reader.take(&bytes[repeated..]).unwrap();
    *position += bytes.len() as u64;
}

fn hello() -> impl Strategy<Value = Hello> {
    let address = || {
        (any::<std::net::IpAddr>().prop_map(|ip| ip.to_canonical()), 1..=u16::MAX)
            .prop_filter("one host", |(ip, _)| !ip.is_unspecified() && !ip.is_multicast())
            .prop_map_into()
    };
    let role = prop::sample::select(&[Role::Call, Role::Answer, Role::Refusal][..]);
    (role, any::<u32>(), address(), address(), 1..u64::MAX, any::<[u64; 3]>()).prop_map(
        |(role, generation, from, to, from_nonce, [to_nonce, start, received])| Hello {
            role,
            generation,
            from,
            to,
            from_nonce,
            to_nonce,
            start,
            received,
            lineage: Default::default(),
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn frames_survive_any_cuts_acknowledgements_and_reconnections(steps in vec(step(), 0..80)) {
        let (mut outbound, mut pool, mut reader) = (Outbound::default(), Pool::default(), Reader::default());
        let (mut sent, mut loans, mut released, mut position) = (Vec::new(), Vec::new(), Vec::new(), 0);
        let mut lent_memory = Vec::new();
        for step in steps {
            match step {
                Step::Send { header_len, payload_len, lent } => {
                    let frame = Frame::numbered(sent.len(), header_len, payload_len);
                    let memory = frame.payload.clone();
                    let (front, back) = memory.split_at(payload_len / 2);
                    let payload = Payload { segments: &[front.into(), back.into()], len: payload_len };
                    let kind = if lent { Kind::Lent } else { Kind::Copied };
                    let prefix = Prefix { kind, header_len, payload_len, ack: 0 }.encode();
                    if lent {
                        loans.push(Token(sent.len() as u64));
                        outbound.open_frame(&prefix, &frame.header, &mut pool);
                        // SAFETY: the memory is kept to the end.
                        unsafe { outbound.lend(payload, Token(sent.len() as u64)) };
                    } else {
                        // SAFETY: the memory is borrowed for the call.
                        unsafe { outbound.copy(&prefix, &frame.header, payload, &mut pool) };
                    }
                    lent_memory.push(memory);
                    sent.push(frame);
                }
                Step::Write(limit) => write(&mut outbound, &mut position, limit, &mut reader),
                Step::Acknowledge(lag) => {
                    let ack = reader.inbound.received().saturating_sub(lag);
                    outbound.acknowledge(ack, |token| released.push(token)).unwrap();
                    released.iter().for_each(|token| lent_memory[token.0 as usize].fill(0xee));
                }
                Step::Reconnect => position = outbound.rewind(),
                Step::Reclaim(index) if loans.len() > released.len() => {
                    let token = loans.remove(released.len() + index.index(loans.len() - released.len()));
                    prop_assert!(outbound.reclaim(token));
                    lent_memory[token.0 as usize].fill(0xee);
                }
                Step::Reclaim(_) => {}
                Step::Tidy => outbound.tidy(&mut pool),
            }
        }
        while outbound.unwritten() > 0 {
            write(&mut outbound, &mut position, usize::MAX, &mut reader);
        }
        outbound.acknowledge(reader.inbound.received(), |token| released.push(token)).unwrap();
        outbound.tidy(&mut pool);
        prop_assert_eq!((reader.sink.frames, released), (sent, loans));
        prop_assert!(!outbound.is_bulky());
    }

    #[test]
    fn damaged_frames_never_deliver_or_keep_more_than_arrived(
        shapes in vec((0..6u8, any::<u8>(), prop_oneof![0..40u64, 8000..9000u64, 0..1u64 << 48], 0..300usize), 1..12),
        cut in 1..500usize,
    ) {
        let frame = |&(kind, header_len, payload_len, body_len): &(u8, u8, u64, usize)| {
            [&[kind, header_len][..], &payload_len.to_le_bytes()[..6], &[0; 8], &vec![1; body_len]].concat()
        };
        let (bytes, mut reader) = (shapes.iter().flat_map(frame).collect::<Vec<_>>(), Reader::default());
        let _ = bytes.chunks(cut).try_for_each(|chunk| reader.take(chunk));
        let delivered: usize = reader.sink.frames.iter().map(|frame| frame.header.len() + frame.payload.len()).sum();
        prop_assert!(delivered + reader.inbound.resume(&mut [0; MAX_STASH_LEN]) <= bytes.len());
        prop_assert!(reader.sink.frames.iter().all(|frame| frame.header.len() <= MAX_HEADER_LEN));
    }

    #[test]
    fn a_hello_is_read_back_once_it_is_whole(hello in hello(), cut in 0..HELLO_LEN) {
        prop_assert_eq!(Hello::decode(&hello.encode(None), None), Ok(Some(hello)));
        prop_assert_eq!(Hello::decode(&hello.encode(None)[..cut], None), Ok(None));
    }

    #[test]
    fn a_damaged_hello_is_refused_or_means_what_it_says(hello in hello(), at in 0..HELLO_LEN, byte in any::<u8>()) {
        let mut bytes = hello.encode(None);
        bytes[at] = byte;
        match Hello::decode(&bytes, None) {
            Ok(Some(decoded)) => prop_assert_eq!(decoded.encode(None), bytes),
            Ok(None) => prop_assert!(Hello::len(&bytes) > HELLO_LEN),
            Err(_) => {}
        }
    }
}
