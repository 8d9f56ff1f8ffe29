//! What the fuzz target does with an input. It panics where a parser is at fault.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use fabric_core::{Address, AddressFormat, ErrorKind, Fault, InfoFlags, IoVec, Query};
use fabric_engine::Key;
use fabric_engine::transport::{MAX_HEADER_LEN, Payload, PeerId, SMALL_PAYLOAD_LEN, Sink, Token};

use crate::direct::{Pull, Seal, Step};
use crate::greeting::{self, Identity, Terms};
use crate::inbound::Inbound;
use crate::lane::{Lane, Lanes};
use crate::name;
use crate::outbound::Outbound;
use crate::ring::Memory;
use crate::socket::MAX_ADDRESS_LEN;

const PEER: PeerId = PeerId(0);

const PARSERS: [fn(&[u8]); 5] = [records, receipts, greetings, tickets, names];

/// The first byte picks a parser, which gets the rest.
pub fn rings(input: &[u8]) {
    if let Some((&parser, rest)) = input.split_first() {
        PARSERS[usize::from(parser) % PARSERS.len()](rest);
    }
}

/// Holds a lane's reader to the contract of a transport.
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
    fn deliver(&mut self, _peer: PeerId, header: &[u8], payload: &[u8]) {
        self.check(payload);
        self.start(header, payload);
    }

    fn begin(&mut self, _peer: PeerId, header: &[u8], len: usize) {
        assert!(len > SMALL_PAYLOAD_LEN);
        self.start(header, &[]);
        self.due = len;
    }

    fn absorb(&mut self, _peer: PeerId, bytes: &[u8]) {
        assert!((1..=self.due).contains(&bytes.len()));
        self.check(bytes);
        self.due -= bytes.len();
        self.frames.back_mut().expect("a frame has begun").1.extend_from_slice(bytes);
    }

    fn identify(&mut self, _address: &Address) -> PeerId {
        unreachable!("a lane only delivers")
    }

    fn landing(&mut self, _peer: PeerId) -> IoVec {
        unreachable!("a lane only delivers")
    }

    fn landed(&mut self, _peer: PeerId, _len: usize) {
        unreachable!("a lane only delivers")
    }

    fn released(&mut self, _token: Token) {
        unreachable!("a lane only delivers")
    }

    fn pulled(&mut self, _token: Token, _succeeded: bool) {
        unreachable!("a lane only delivers")
    }

    fn connected(&mut self, _peer: PeerId) {
        unreachable!("a lane only delivers")
    }

    fn failed(&mut self, _peer: PeerId, _fault: Fault) {
        unreachable!("a lane only delivers")
    }
}

/// Whatever records a sender stamps, the receiver stays in its rings and delivers only well-formed frames.
fn records(input: &[u8]) {
    let lane = Lane::private().expect("there is memory");
    let (mut inbound, mut checker) = (Inbound::new(PEER, lane.clone(), 1, None, None), Checker::new(&lane));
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

/// A sender's frames arrive as they were sent until its receiver lies, and after that it stays in its rings.
fn receipts(input: &[u8]) {
    static BYTES: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| (0..=250).cycle().take(1 << 19).collect());
    let lane = Lane::private().expect("there is memory");
    let (mut outbound, mut checker) = (Outbound::new(lane.clone()), Checker::new(&lane));
    let mut inbound = Inbound::new(PEER, lane.clone(), 1, None, None);
    let (mut sent, mut has_lied) = (VecDeque::new(), false);
    let mut receive = |sent: &mut VecDeque<(usize, &[u8])>, has_lied: bool| {
        assert!(inbound.receive(&mut checker).is_ok() || has_lied);
        for (header_len, payload) in checker.frames.drain(..checker.frames.len() - usize::from(checker.due > 0)) {
            assert!(has_lied || sent.pop_front() == Some((header_len, &payload[..])));
        }
    };
    for &[action, small, low, high] in input.as_chunks().0.iter().take(256) {
        let (number, header) = (usize::from(u16::from_le_bytes([low, high])), &BYTES[..usize::from(small) % 161]);
        let len = if action % 8 == 0 { SMALL_PAYLOAD_LEN + 1 + number * 5 } else { number % (SMALL_PAYLOAD_LEN + 1) };
        let bytes = &BYTES[usize::from(action)..][..len];
        let payload = Payload { segments: &[bytes.into()], len };
        let mut note = |accepted: bool| sent.extend(accepted.then_some((header.len(), bytes)));
        match action % 8 {
            // SAFETY: the bytes last for ever.
            0 => note(unsafe { outbound.lend(header, payload, Token(0)) }.is_ok()),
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
                _ = outbound.still_lacks_room() | outbound.is_unread();
            }
        }
        assert!(has_lied || outbound.corrupt().is_none());
    }
    for _ in 0..if has_lied { 0 } else { 64 } {
        outbound.push(|_| {});
        receive(&mut sent, false);
    }
    assert!(has_lied || sent.is_empty());
    let small = &lane.rings()[0];
    // SAFETY: a private lane has a whole page, of which its slot is the start.
    assert_eq!(unsafe { small.line(small.lines()).cast::<[u8; 1024]>().read() }, [0; 1024]);
}

/// A greeting is taken only if it is one that could have been written, and with a key only if it was.
fn greetings(input: &[u8]) {
    let identity = |name: &str, key: Option<&[u8]>| Identity {
        address: Address::from_text(name),
        key: key.map(Key::new),
        canonical: Box::new(name::canonical),
    };
    let (plain, keyed) = (identity("fi_shm://to", None), identity("fi_shm://to", Some(b"key")));
    let (_, deed) = Lanes::default().allocate().expect("there is memory");
    let (file, input) = (Some(deed.file.as_fd()), &input[..input.len().min(greeting::MAX_LEN + 1)]);
    for (reader, file) in [(&plain, file), (&plain, None), (&keyed, file)] {
        match reader.read(input, file) {
            Ok(greeting) => {
                assert!(reader.key.is_none() && file.is_some() && input.starts_with(b"rfabshm\x01"));
                check_name(&greeting.from);
            }
            Err(error) => {
                assert!(matches!(error.kind(), ErrorKind::Protocol | ErrorKind::AccessDenied), "{error}");
                assert!(error.to_string().lines().count() <= 3, "{error}");
            }
        }
    }
    let sealed = identity("fi_shm://from", Some(b"key")).compose(&keyed.address, Some(&deed), Terms::default());
    let changed = changed(&sealed, input);
    assert_eq!(keyed.read(&changed, file).is_ok(), changed == sealed);
}

/// `original` with the bits of `input` flipped, and as long as the longer.
fn changed(original: &[u8], input: &[u8]) -> Vec<u8> {
    let byte = |bytes: &[u8], index: usize| bytes.get(index).copied().unwrap_or(0);
    (0..original.len().max(input.len())).map(|index| byte(original, index) ^ byte(input, index)).collect()
}

/// A pull writes only to its room, and succeeds only with the seal's value.
fn tickets(input: &[u8]) {
    const GUARD: usize = 64;
    let Some((&[len, cut], input)) = input.split_first_chunk() else { return };
    let message: Vec<u8> = (0..=255).collect();
    let parts = <[_; 2]>::from(message.split_at(cut.into())).map(IoVec::from);
    let (_seal, issued) = Seal::issue(Payload { segments: &parts, len: 256 }, 0x5ea1).expect("two parts fit");
    let (ticket, len) = (changed(&issued, input), usize::from(len));
    let mut memory = vec![0xee; len + 2 * GUARD];
    let room = <[_; 2]>::from(memory[GUARD..][..len].split_at_mut(len / 2)).map(IoVec::from);
    // SAFETY: the room outlasts the pull.
    let pull = unsafe { Pull::new(PEER, Token(0), 0, &ticket, Payload { segments: &room, len }) };
    let finished = pull.is_some_and(|mut pull| matches!(pull.step(std::process::id() as _), Step::Finished));
    assert!(memory[..GUARD] == [0xee; GUARD] && memory[GUARD + len..] == [0xee; GUARD]);
    assert!(ticket != issued[..] || finished && memory[GUARD..][..len] == message[..len]);
    assert!(!finished || ticket[..8] != issued[..8] || ticket[8..16] == issued[8..16]);
}

/// Whatever becomes an address has one spelling, and fits a greeting and the name of a socket.
fn names(input: &[u8]) {
    let Some((&format, bytes)) = input.split_first() else { return };
    name::canonical(&Address::new(AddressFormat(format.into()), bytes)).iter().for_each(check_name);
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
        let greeting = [&b"rfabshm\x01\0\0\0\0"[..], &AddressFormat::STR.0.to_ne_bytes(), &[0; 40], b"fi_shm://a\0"];
        let mut state = 1u64;
        let mut random = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 56) as u8
        };
        let noise = (0..100).map(|len| (0..len * 4).map(|_| random()).collect());
        for input in noise.chain([greeting.concat(), vec![0; 40], b"\x01host|7471".to_vec()]) {
            (0..PARSERS.len() as u8).for_each(|parser| rings(&[&[parser], &input[..]].concat()));
        }
    }
}
