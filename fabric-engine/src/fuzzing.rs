//! What the fuzz target does with an input. It panics where the engine is at fault.

mod mouthpiece;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_core::*;

use crate::Simulation;
use crate::carrier::MAX_HEADER_LEN;
use mouthpiece::{Mouthpiece, Utterance};

const GUARD: u8 = 0x5a;
const LENGTHS: [usize; 8] = [0, 1, 8, 16, 100, 4096, 9000, 20_000];

/// Numbers that name real operations, keys and lengths, and some that overflow sums.
const WORDS: [u64; 16] =
    [0, 1, 2, 3, 8, 16, 100, 101, 4096, 9000, 20_000, 0x0702, 0x2_0701, 1 << 47, 1 << 63, u64::MAX];

/// Memory of which only the middle is the engine's.
struct Guarded(Vec<u8>);

impl Guarded {
    const MARGIN: usize = 32;

    fn new(len: usize) -> Self {
        Self(vec![GUARD; len + 2 * Self::MARGIN])
    }

    fn middle(&mut self) -> [IoVec; 1] {
        let end = self.0.len() - Self::MARGIN;
        [IoVec::from(&mut self.0[Self::MARGIN..end])]
    }

    fn is_intact(&self) -> bool {
        self.0[..Self::MARGIN].iter().chain(&self.0[self.0.len() - Self::MARGIN..]).all(|&byte| byte == GUARD)
    }
}

/// Time passes only in waits, and no thread acts by itself.
struct Clock(Cell<(Instant, u64)>);

impl Simulation for Clock {
    fn now(&self) -> Instant {
        self.0.get().0
    }

    fn nonce(&self) -> u64 {
        self.0.update(|(now, count)| (now, count + 1));
        self.0.get().1 << 32
    }

    fn wait(&self) {
        self.0.update(|(now, count)| (now + Duration::from_secs(4000), count));
    }
}

/// Two peers say what the input tells them, while the application posts what it tells it. Nothing
/// is touched that was not offered, and once the peers have failed every operation has ended, once.
pub fn frames(input: &[u8]) {
    let Some((&mode, mut script)) = input.split_first() else { return };
    let clock = Rc::new(Clock(Cell::new((Instant::now(), 0))));
    crate::simulate(Some(clock.clone()));
    let (mouthpiece, has_key) = (Mouthpiece::default(), mode % 16 < 2);
    let registry: Registry = [Arc::new(mouthpiece.clone()) as _].into_iter().collect();
    let mut hints =
        Info { caps: Caps::MSG | Caps::TAGGED | Caps::RMA | Caps::ATOMIC | Caps::DIRECTED_RECV, ..Info::default() };
    (hints.domain.mr_mode, hints.domain.auth_key) = (MrMode::ALLOCATED, if has_key { vec![1] } else { Vec::new() });
    hints.protection.encrypts = mode % 16 == 1;
    let info = registry.discover(&Query::from_hints(&hints)).unwrap().remove(0);
    let (mut writable, mut readable, mut buffers) = (Guarded::new(20_000), Guarded::new(100), Vec::<Guarded>::new());

    let domain = registry.open_fabric(&info.fabric).unwrap().open_domain(&info).unwrap();
    let queue = domain.open_completion_queue(&CqAttr::default()).unwrap();
    let vector = domain.open_address_vector(&AvAttr::default()).unwrap();
    let endpoint = domain.open_endpoint(&info).unwrap();
    endpoint.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV).unwrap();
    endpoint.bind_address_vector(&vector, BindFlags::empty()).unwrap();
    endpoint.enable().unwrap();
    (0..2).for_each(|peer| _ = vector.insert(&mouthpiece::address_of(peer)).unwrap());
    let register = |memory: &mut Guarded, access, requested_key| {
        // SAFETY: the memory outlives the region.
        unsafe {
            domain.register(&RegionAttr { segments: &memory.middle(), access, requested_key, ..RegionAttr::default() })
        }
        .ok()
    };
    let mut region = register(&mut writable, Access::REMOTE_READ | Access::REMOTE_WRITE, 1);
    let _read_only = register(&mut readable, Access::REMOTE_READ, 2).unwrap();

    let mut has_ended = Vec::new();
    let read_queue = |has_ended: &mut Vec<bool>| {
        let mut quiet_polls = 0;
        loop {
            let mut room = [Completion::default()];
            let (completion, has_succeeded) =
                match queue.read(&mut Entries::new(&mut room)).map_err(|error| error.kind()) {
                    Ok(()) => (room[0], true),
                    // A handshake takes a few polls.
                    Err(ErrorKind::Again) if quiet_polls < 4 => {
                        quiet_polls += 1;
                        continue;
                    }
                    Err(ErrorKind::Again) => break,
                    Err(_) => (queue.read_failure().unwrap().completion, false),
                };
            assert!(!(has_key && has_succeeded), "a peer without the key was taken");
            // A write with CQ data belongs to no operation.
            if let Some(index) = completion.context.0.checked_sub(1) {
                assert!(!std::mem::replace(&mut has_ended[index], true), "an operation ended twice");
            }
        }
    };
    while let Some((&[action, shape, detail], rest)) = script.split_first_chunk() {
        let (peer, len) = (action & 1, LENGTHS[usize::from(shape % 8)]);
        script = rest;
        match action >> 1 & 15 {
            kind @ 0..5 => {
                let mut buffer = Guarded::new(len);
                // SAFETY: the buffer outlives the endpoint.
                let posted =
                    unsafe { post(&endpoint, kind, peer, &buffer.middle(), Context(buffers.len() + 1), detail) };
                buffers.push(buffer);
                has_ended.push(posted.is_err());
            }
            5 => {
                let (numbers, rest) = script.split_at(script.len().min(if shape % 4 == 3 { 6 } else { 0 }));
                script = rest;
                mouthpiece.say(
                    peer,
                    match shape % 4 {
                        0 => Utterance::Failure,
                        1 => Utterance::Reset,
                        2 => Utterance::Call,
                        _ => Utterance::Hello(detail, numbers.to_vec()),
                    },
                );
            }
            6 => drop(region.take()),
            7 => mouthpiece.say(peer, Utterance::Rest(usize::from(detail) << 7)),
            kind => {
                let raw_len = usize::from(detail) % (MAX_HEADER_LEN + 1);
                let (bytes, rest) =
                    script.split_at(script.len().min(if kind == 8 { raw_len } else { 5 + raw_len % 7 }));
                let header = if kind == 8 { bytes.to_vec() } else { likely_header(bytes) };
                script = rest;
                mouthpiece.say(peer, Utterance::Frame { header, len, is_whole: shape & 8 == 0 });
            }
        }
        read_queue(&mut has_ended);
    }
    // A peer that has said that it is suspended is called again only after a while.
    for _ in 0..8 {
        (0..2).for_each(|peer| mouthpiece.say(peer, Utterance::Failure));
        read_queue(&mut has_ended);
        clock.wait();
        read_queue(&mut has_ended);
    }
    (1..=buffers.len()).for_each(|context| endpoint.cancel(Context(context)).unwrap());
    read_queue(&mut has_ended);
    drop((endpoint, region));
    assert!(has_ended.iter().all(|&has_ended| has_ended), "an operation hangs");
    assert!(buffers.iter().chain([&writable]).all(Guarded::is_intact) && readable.0.iter().all(|&byte| byte == GUARD));
    assert!(!has_key || writable.0.iter().all(|&byte| byte == GUARD));
}

/// A kind, flags and an operation's number, and then one byte for each word.
fn likely_header(bytes: &[u8]) -> Vec<u8> {
    let Some((&[kind, flags, op], words)) = bytes.split_first_chunk() else { return Vec::new() };
    let words = words.iter().flat_map(|&byte| WORDS[usize::from(byte % 16)].to_le_bytes());
    [kind % 26, flags % 32, flags & 0xf0, 0, op % 4, 0, 0, op >> 7].into_iter().chain(words).collect()
}

/// # Safety
///
/// The memory stays valid until the endpoint has closed.
unsafe fn post(endpoint: &Endpoint, kind: u8, peer: u8, memory: &[IoVec], context: Context, detail: u8) -> Result<()> {
    let (buffers, peer, tag) =
        (Buffers::new(memory), Addr(peer.into()), (detail & 1 == 0).then_some(u64::from(detail >> 1 & 1)));
    let levels = [OpFlags::empty(), OpFlags::INJECT, OpFlags::DELIVERY_COMPLETE, OpFlags::MATCH_COMPLETE];
    let (flags, remote) = (OpFlags::empty(), &[RemoteSpan { address: 0, len: buffers.len(), key: 1 }]);
    // SAFETY: the caller vouches for the memory.
    unsafe {
        match kind {
            0 => {
                endpoint.send(Message { buffers, peer, tag, data: 0, context, flags: levels[usize::from(detail >> 6)] })
            }
            1 => endpoint.receive(Receive { buffers, peer, tag, ignore: 0, context, flags }),
            2 => endpoint.receive(Receive { buffers, peer: Addr::UNSPEC, tag, ignore: u64::MAX, context, flags }),
            3 => endpoint.read(Rma { buffers, peer, remote, data: 0, context, flags }),
            _ => endpoint.write(Rma { buffers, peer, remote, data: 0, context, flags }),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_target_accepts_seeded_inputs(input in proptest::collection::vec(any::<u8>(), 0..400)) {
            super::frames(&input);
        }
    }
}
