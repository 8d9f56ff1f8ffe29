//! Seeded properties of the parsers, and of an outbound stream that feeds an inbound one.

use fabric_engine::carrier::{ConnectionId, MAX_HEADER_LEN, Payload, Token};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Inbound, MAX_STASH_LEN, Outbound, Pool, Segments};
use crate::recorder::{Frame, Recorder, Remains, Salvaged};
use crate::wire::{EMPTY_ACK, Kind, PREAMBLE, Prefix, Violation, strip_preamble};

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
        self.inbound.feed(&buffer, ConnectionId(0), &mut Outbound::new(), &mut self.sink)
    }
}

#[test]
fn a_large_frame_is_still_expected_after_a_rendezvous_but_not_after_small_messages() {
    let expects_after = |lens: &[usize]| {
        let mut reader = Reader::default();
        reader.take(&PREAMBLE).unwrap();
        for &payload_len in [&[1 << 20], lens].concat().iter() {
            let prefix = Prefix { kind: Kind::Copied, header_len: 24, payload_len, ack: 0 }.encode();
            reader.take(&[&prefix[..], &vec![0; 24 + payload_len]].concat()).unwrap();
        }
        reader.inbound.expects_large_frame()
    };
    assert!(expects_after(&[0; 6]));
    assert!(!expects_after(&[8; 3]) && !expects_after(&[0; 12]));
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Sent,
    Lent,
    LentAndCopied,
}

#[derive(Clone, Debug)]
enum Step {
    Send { header_len: usize, payload_len: usize, way: Way },
    SendAck,
    Write(usize),
    Release,
    Acknowledge,
    Reclaim(prop::sample::Index),
    Tidy,
}

fn step() -> impl Strategy<Value = Step> {
    let len = || prop_oneof![0..3usize, 0..300usize, 8100..8300usize, 0..40_000usize];
    let way = prop::sample::select(&[Way::Sent, Way::Lent, Way::LentAndCopied][..]);
    prop_oneof![
        5 => (0..=MAX_HEADER_LEN, len(), way)
            .prop_map(|(header_len, payload_len, way)| Step::Send { header_len, payload_len, way }),
        1 => Just(Step::SendAck),
        7 => len().prop_map(Step::Write),
        1 => Just(Step::Release),
        3 => Just(Step::Acknowledge),
        1 => any::<prop::sample::Index>().prop_map(Step::Reclaim),
        1 => Just(Step::Tidy),
    ]
}

/// An outbound stream that feeds a reader. A frame's token is its place in `sent`.
struct Pipe {
    outbound: Outbound,
    pool: Pool,
    reader: Reader,
    sent: Vec<(Frame, Way)>,
    /// What each payload is lent from. It is spoiled as soon as it should no longer be read.
    memory: Vec<Vec<u8>>,
    released: Vec<Token>,
    acknowledged: usize,
}

impl Pipe {
    fn after(steps: Vec<Step>) -> Self {
        let (pool, reader, sent, memory, released, acknowledged) = Default::default();
        let mut pipe = Self { outbound: Outbound::new(), pool, reader, sent, memory, released, acknowledged };
        for step in steps {
            pipe.take(step);
        }
        pipe
    }

    fn take(&mut self, step: Step) {
        let Self { outbound, pool, reader, sent, memory, released, acknowledged } = self;
        match step {
            Step::Send { header_len, payload_len, way } => {
                let (frame, token) = (Frame::numbered(sent.len(), header_len, payload_len), Token(sent.len() as u64));
                memory.push(frame.payload.clone());
                let (front, back) = memory[sent.len()].split_at(payload_len / 2);
                let payload = Payload { segments: &[front.into(), back.into()], len: payload_len };
                let kind = if way == Way::Lent { [Kind::Lent, Kind::Answered][sent.len() % 2] } else { Kind::Copied };
                let prefix = Prefix { kind, header_len, payload_len, ack: 0 }.encode();
                if way == Way::Lent {
                    outbound.open_frame(&prefix, &frame.header, pool);
                    // SAFETY: the memory is kept until it is released or reclaimed.
                    unsafe { outbound.lend(payload, token) };
                } else {
                    // SAFETY: the memory is borrowed for the call.
                    unsafe { outbound.copy(&prefix, &frame.header, payload, pool) };
                }
                if way == Way::LentAndCopied {
                    outbound.release_when_written(token);
                }
                sent.push((frame, way));
            }
            Step::SendAck => outbound.open_frame(&EMPTY_ACK, &[], pool),
            Step::Write(limit) => {
                let (mut segments, mut bytes) = (Segments::new(), Vec::new());
                outbound.gather(&mut segments);
                assert!(!segments.spilled());
                for segment in segments {
                    // SAFETY: the stream has not changed, and the test keeps every lent frame.
                    bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(segment.base, segment.len) });
                }
                bytes.truncate(limit);
                outbound.advance(bytes.len());
                reader.take(&bytes).unwrap();
            }
            Step::Release | Step::Acknowledge => {
                released.extend(std::iter::from_fn(|| outbound.take_written_loan()));
                if matches!(step, Step::Acknowledge) {
                    outbound.acknowledge(reader.inbound.tell(), |token| released.push(token)).unwrap();
                    *acknowledged = reader.sink.frames.len();
                }
                for token in released {
                    assert!((token.0 as usize) < reader.sink.frames.len());
                    memory[token.0 as usize].fill(0xee);
                }
            }
            Step::Reclaim(index) if sent.len() > *acknowledged => {
                let number = *acknowledged + index.index(sent.len() - *acknowledged);
                let copy = sent[number].0.payload.clone();
                outbound.reclaim(Token(number as u64), Payload { segments: &[copy[..].into()], len: copy.len() });
                std::mem::replace(&mut memory[number], copy).fill(0xee);
            }
            Step::Reclaim(_) => {}
            Step::Tidy => outbound.tidy(pool),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn frames_survive_any_cuts_and_acknowledgements(steps in vec(step(), 0..80)) {
        let mut pipe = Pipe::after(steps);
        while pipe.outbound.unwritten() > 0 {
            pipe.take(Step::Write(usize::MAX));
        }
        pipe.take(Step::Acknowledge);
        pipe.released.sort_by_key(|token| token.0);
        let loans = (0..).zip(&pipe.sent).filter(|(_, sent)| sent.1 != Way::Sent).map(|(number, _)| Token(number));
        prop_assert_eq!(pipe.released, loans.collect::<Vec<_>>());
        prop_assert_eq!(pipe.reader.sink.frames, pipe.sent.into_iter().map(|sent| sent.0).collect::<Vec<_>>());
    }

    #[test]
    fn exactly_the_unacknowledged_frames_are_salvaged(steps in vec(step(), 0..80)) {
        let (pipe, mut remains) = (Pipe::after(steps), Remains::default());
        let expected = (0..).map(Token).zip(pipe.sent).skip(pipe.acknowledged).map(|(token, (frame, way))| {
            if way == Way::Sent || pipe.released.contains(&token) { Salvaged::Copied(frame) } else { Salvaged::Lent(token) }
        });
        pipe.outbound.salvage(&mut remains);
        prop_assert_eq!(remains.0, expected.collect::<Vec<_>>());
    }

    #[test]
    fn damaged_frames_never_deliver_or_keep_more_than_arrived(
        shapes in vec((0..6u8, any::<u8>(), prop_oneof![0..40u64, 8000..9000u64, 0..1u64 << 48], 0..300usize), 1..12),
        cut in 1..500usize,
    ) {
        let frame = |&(kind, header_len, payload_len, body_len): &(u8, u8, u64, usize)| {
            [&[kind, header_len][..], &payload_len.to_le_bytes()[..6], &[0; 8], &vec![1; body_len]].concat()
        };
        let bytes: Vec<_> = PREAMBLE.into_iter().chain(shapes.iter().flat_map(frame)).collect();
        let mut reader = Reader::default();
        let _ = bytes.chunks(cut).try_for_each(|chunk| reader.take(chunk));
        let delivered: usize = reader.sink.frames.iter().map(|frame| frame.header.len() + frame.payload.len()).sum();
        prop_assert!(delivered + reader.inbound.resume(&mut [0; MAX_STASH_LEN]) <= bytes.len());
        prop_assert!(reader.sink.frames.iter().all(|frame| frame.header.len() <= MAX_HEADER_LEN));
    }

    #[test]
    fn a_damaged_preamble_is_refused(at in 0..PREAMBLE.len(), damage in 1..=u8::MAX) {
        let mut bytes = PREAMBLE;
        bytes[at] ^= damage;
        let names_a_worker = (0x81..0xc0).contains(&bytes[0]);
        prop_assert_eq!(strip_preamble(&bytes).is_ok(), names_a_worker);
    }
}
