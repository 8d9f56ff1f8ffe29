//! What the fuzz target does with an input. It panics where a parser is at fault.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use fabric_core::{Address, AddressFormat, ErrorKind, InfoFlags, IoVec, Query};
use fabric_engine::carrier::{
    ConnectionId, DeviceOutcome, End, MAX_HEADER_LEN, Payload, SMALL_PAYLOAD_LEN, Salvage, Sink, SocketPair, Token,
};

use crate::direct::{Pull, Seal, Step};
use crate::greeting::{self, GREETING};
use crate::inbound::Inbound;
use crate::lane::Lane;
use crate::name;
use crate::outbound::Outbound;
use crate::ring::Memory;
use crate::socket::MAX_ADDRESS_LEN;

const CONNECTION: ConnectionId = ConnectionId(0);

const PARSERS: [fn(&[u8]); 5] = [records, receipts, greetings, rkeys, names];

/// The first byte picks a parser, which gets the rest.
pub fn rings(input: &[u8]) {
    if let Some((&parser, rest)) = input.split_first() {
        PARSERS[usize::from(parser) % PARSERS.len()](rest);
    }
}

/// Holds a lane's reader to the contract of a carrier.
struct Checker {
    rings: [Range<*const u8>; 2],
    due: usize,
    /// The length of each frame's header, and what has come of its payload.
    frames: VecDeque<(usize, Vec<u8>)>,
}

impl Checker {
    fn new(lane: &Lane) -> Self {
        let rings = lane.rings().map(|ring| ring.line(0).cast_const()..ring.line(ring.lines()).cast_const());
        Self { rings, due: 0, frames: VecDeque::new() }
    }

    fn check(&self, bytes: &[u8]) {
        let Range { start, end } = bytes.as_ptr_range();
        assert!(self.rings.iter().any(|ring| ring.start <= start && end <= ring.end), "a record left its ring");
    }

    fn start(&mut self, header: &[u8], payload: &[u8]) {
        assert!(self.due == 0 && header.len() <= MAX_HEADER_LEN && payload.len() <= SMALL_PAYLOAD_LEN);
        self.check(header);
        self.frames.push_back((header.len(), payload.into()));
    }
}

// SAFETY: it gives no landing but its own memory.
unsafe impl Sink for Checker {
    fn deliver(&mut self, _: ConnectionId, header: &[u8], payload: &[u8]) {
        self.check(payload);
        self.start(header, payload);
    }

    fn begin(&mut self, _: ConnectionId, header: &[u8], len: usize) {
        assert!(len > SMALL_PAYLOAD_LEN);
        self.start(header, &[]);
        self.due = len;
    }

    fn absorb(&mut self, _: ConnectionId, bytes: &[u8]) {
        assert!((1..=self.due).contains(&bytes.len()));
        self.check(bytes);
        self.due -= bytes.len();
        self.frames.back_mut().expect("a frame has begun").1.extend_from_slice(bytes);
    }

    fn accepted(&mut self, _: ConnectionId, _: Option<SocketPair>) {
        unreachable!("a lane only delivers")
    }

    fn opened(&mut self, _: ConnectionId) {
        unreachable!("a lane only delivers")
    }

    fn landing(&mut self, _: ConnectionId) -> IoVec {
        unreachable!("a lane only delivers")
    }

    fn landed(&mut self, _: ConnectionId, _: usize) {
        unreachable!("a lane only delivers")
    }

    fn released(&mut self, _: ConnectionId, _: Token) {
        unreachable!("a lane only delivers")
    }

    fn pulled(&mut self, _: Token, _: bool) {
        unreachable!("a lane only delivers")
    }

    fn transacted(&mut self, _: Token, _: DeviceOutcome) {
        unreachable!("a lane only delivers")
    }

    fn ended(&mut self, _: ConnectionId, _: Box<End>) {
        unreachable!("a lane only delivers")
    }
}

/// What a salvage gave: the header's length and the payload of each frame that begins in it, or `None` for a loan.
struct Salvaged {
    checker: Checker,
    frames: Vec<Option<(usize, Vec<u8>)>>,
    due: usize,
}

impl Salvage for Salvaged {
    fn begin(&mut self, header: &[u8], len: usize) {
        assert!(self.due == 0 && header.len() <= MAX_HEADER_LEN);
        self.frames.push(Some((header.len(), Vec::new())));
        self.due = len;
    }

    fn absorb(&mut self, bytes: &[u8]) {
        self.checker.check(bytes);
        if let Some(Some((_, payload))) = self.frames.last_mut() {
            self.due = self.due.checked_sub(bytes.len()).expect("a payload is no longer than it said");
            payload.extend_from_slice(bytes);
        }
    }

    fn lent(&mut self, _: Token) {
        if std::mem::take(&mut self.due) > 0 {
            self.frames.pop();
        }
        self.frames.push(None);
    }
}

fn lane() -> Lane {
    Lane::create().expect("there is memory").0
}

/// Whatever records a sender stamps, the receiver stays in its rings and delivers only well-formed frames.
fn records(input: &[u8]) {
    let lane = lane();
    let (mut inbound, mut checker) = (Inbound::new(CONNECTION, lane.clone(), None), Checker::new(&lane));
    for &[place, a, b, c, d, word @ ..] in input.as_chunks::<13>().0 {
        let ring = &lane.rings()[usize::from(place & 1)];
        let position = ring.head().load(Relaxed) + u64::from(place >> 2);
        let line = (position % ring.lines() as u64) as usize;
        // SAFETY: a line has room for a word behind its stamp.
        unsafe { ring.line(line).add(8).cast::<[u8; 8]>().write(word) };
        ring.stamp(line).store(position << 32 | u64::from(u32::from_le_bytes([a, b, c, d])), Relaxed);
        if place & 2 == 0 && inbound.receive(&mut checker).is_err() {
            // A peer that has failed is read once more.
            _ = inbound.receive_remains(&mut checker);
            return;
        }
        checker.frames.drain(..checker.frames.len().saturating_sub(1));
    }
}

/// A sender's frames arrive, and are salvaged, as they were sent until its receiver lies. After that it
/// stays in its rings.
fn receipts(input: &[u8]) {
    static BYTES: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| (0..=250).cycle().take(1 << 19).collect());
    let lane = lane();
    let (mut outbound, mut checker) = (Outbound::new(lane.clone()), Checker::new(&lane));
    let mut inbound = Inbound::new(CONNECTION, lane.clone(), None);
    let (mut sent, mut has_lied) = (VecDeque::new(), false);
    let mut receive = |sent: &mut VecDeque<(usize, &[u8])>, has_lied: bool| {
        assert!(inbound.receive(&mut checker).is_ok() || has_lied);
        for (header_len, payload) in checker.frames.drain(..checker.frames.len() - usize::from(checker.due > 0)) {
            assert!(has_lied || sent.pop_front() == Some((header_len, &payload[..])));
        }
    };
    for (seal, &[action, small, low, high]) in (1..=256).zip(input.as_chunks().0) {
        let (number, header) = (usize::from(u16::from_le_bytes([low, high])), &BYTES[..usize::from(small) % 161]);
        let len = if action % 8 == 0 { SMALL_PAYLOAD_LEN + 1 + number * 5 } else { number % (SMALL_PAYLOAD_LEN + 1) };
        let bytes = &BYTES[usize::from(action)..][..len];
        let payload = Payload { segments: &[bytes.into()], len };
        let mut note = |accepted: bool| sent.extend(accepted.then_some((header.len(), bytes)));
        match action % 8 {
            // SAFETY: the bytes last for ever.
            0 => note(unsafe { outbound.lend(header, payload, Token(0), Some(seal)) }.is_ok()),
            2 if outbound.takes_follower() => {
                sent.extend(outbound.follow(header).is_ok().then_some((header.len(), &[][..])))
            }
            // SAFETY: as above.
            1 | 2 => note(unsafe { outbound.send_at_once(header, payload) || outbound.send(header, payload).is_ok() }),
            3 => _ = outbound.push(|_| {}),
            4 => receive(&mut sent, has_lied),
            5 => _ = outbound.sweep(),
            6 => outbound.share_budget(small.into()),
            _ => {
                let change = (i64::from(number as i16) << (small >> 2)) as u64;
                lane.rings()[usize::from(small & 1)].head().fetch_add(change, Relaxed);
                has_lied = true;
                _ = outbound.still_lacks_room() | (outbound.unread_lines() > 0);
            }
        }
        assert!(has_lied || outbound.corrupt().is_none());
    }
    let mut salvaged = Salvaged { checker: Checker::new(&lane), frames: Vec::new(), due: 0 };
    outbound.salvage(&mut salvaged, |_| None);
    let frames = salvaged.frames;
    assert_eq!(frames.contains(&None) || outbound.held_frames() > 0, outbound.has_loan());
    // Only further loans and bare frames can follow a loan.
    assert!(frames.iter().skip_while(|it| it.is_some()).flatten().all(|(_, payload)| payload.is_empty()));
    assert!(frames.iter().filter(|it| it.is_none()).count() <= crate::offer::MAX_OFFERS);
    if !has_lied {
        // Only the first frame is left out, if the receiver is part of the way through it.
        assert!(frames.len() == sent.len() || frames.len() + 1 == sent.len() && sent[0].1.len() > SMALL_PAYLOAD_LEN);
        for (given, &(header_len, payload)) in frames.iter().rev().zip(sent.iter().rev()) {
            assert!(given.as_ref().map_or(payload.len() > SMALL_PAYLOAD_LEN, |it| *it == (header_len, payload.into())));
        }
    }
    for _ in 0..if has_lied { 0 } else { 64 } {
        outbound.push(|_| {});
        receive(&mut sent, false);
    }
    assert!(has_lied || sent.is_empty());
    let controls = std::ptr::from_ref(lane.opposite().controls());
    // SAFETY: the other lane's slot has this size, and follows the small ring in the memory that `lane` keeps.
    assert_eq!(unsafe { controls.cast::<[u8; 2048]>().read() }, [0; 2048]);
}

/// Only the one greeting is taken, and only with memory.
fn greetings(input: &[u8]) {
    let (_, memory) = Lane::create().expect("there is memory");
    for file in [Some(memory.as_fd()), None] {
        match greeting::read(input, file, None) {
            Ok(_) => assert!(file.is_some() && input == GREETING),
            Err(error) => {
                assert!(error.kind() == ErrorKind::Protocol && error.to_string().lines().count() <= 3, "{error}");
                assert!(file.is_none() || input != GREETING, "{error}");
            }
        }
    }
}

/// `original` with the bits of `input` flipped, and as long as the longer.
fn changed(original: &[u8], input: &[u8]) -> Vec<u8> {
    let byte = |bytes: &[u8], index: usize| bytes.get(index).copied().unwrap_or(0);
    (0..original.len().max(input.len())).map(|index| byte(original, index) ^ byte(input, index)).collect()
}

/// A pull writes only to its room, and succeeds only with the seal's value.
fn rkeys(input: &[u8]) {
    const GUARD: usize = 64;
    let Some((&[len, cut], input)) = input.split_first_chunk() else { return };
    let message: Vec<u8> = (0..=255).collect();
    let parts = <[_; 2]>::from(message.split_at(cut.into())).map(IoVec::from);
    let mut seal = Seal::default();
    let issued = seal.issue(Payload { segments: &parts, len: 256 }, 0x5ea1).expect("two parts fit");
    let (rkey, len) = (changed(&issued, input), usize::from(len));
    let mut memory = vec![0xee; len + 2 * GUARD];
    let room = <[_; 2]>::from(memory[GUARD..][..len].split_at_mut(len / 2)).map(IoVec::from);
    // SAFETY: the room outlasts the pull.
    let pull = unsafe { Pull::new(CONNECTION, Token(0), 0, &rkey, Payload { segments: &room, len }) };
    let finished = pull.is_some_and(|mut pull| matches!(pull.step(std::process::id() as _), Step::Finished));
    assert!(memory[..GUARD] == [0xee; GUARD] && memory[GUARD + len..] == [0xee; GUARD]);
    assert!(rkey != issued[..] || finished && memory[GUARD..][..len] == message[..len]);
    assert!(!finished || rkey[..8] != issued[..8] || rkey[8..16] == issued[8..16]);
}

/// Whatever becomes an address has one spelling, and fits the name of a socket.
fn names(input: &[u8]) {
    let Some((&format, bytes)) = input.split_first() else { return };
    if let Ok(address) = name::canonical(&Address::new(AddressFormat(format.into()), bytes)) {
        check_name(&address);
    }
    let text = String::from_utf8_lossy(bytes);
    let (node, service) = text.split_once('|').map_or((&*text, None), |(node, service)| (node, Some(service)));
    let flags = if format & 1 == 0 { InfoFlags::SOURCE } else { InfoFlags::empty() };
    let query = Query { node: Some(node), service, flags, ..Query::default() };
    if let Ok((source, destination)) = name::resolve(&query) {
        source.iter().chain(&destination).for_each(check_name);
    }
    assert!(name::other_host(&query).is_none() || service.is_some());
}

fn check_name(address: &Address) {
    let text = address.to_string();
    assert!(text.starts_with("fi_shm://") && !text.contains(char::is_control), "{text:?}");
    assert!(text.len() <= MAX_ADDRESS_LEN && address.as_bytes().len() <= MAX_ADDRESS_LEN + 1, "{text:?}");
    assert_eq!(name::canonical(address).as_ref(), Ok(address));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_parser_takes_usual_and_random_inputs() {
        let mut state = 1u64;
        let mut random = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 56) as u8
        };
        let noise = (0..100).map(|len| (0..len * 4).map(|_| random()).collect());
        for input in noise.chain([GREETING.to_vec(), vec![0; 40], b"\x01host|7471".to_vec()]) {
            (0..PARSERS.len() as u8).for_each(|parser| rings(&[&[parser], &input[..]].concat()));
        }
    }
}
