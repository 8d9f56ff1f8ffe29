//! A parking whose peers say whatever an input tells them to.

use std::os::fd::{AsFd, BorrowedFd};

use fabric_core::sync::{Bell, Deadline};
use fabric_core::{Address, AddressFormat, ErrorKind, Fault, IoVec, Result};
use zerocopy::{FromBytes, IntoBytes};

use super::Parking;
use super::berth::Phase;
use super::signal::{Kinds, Signal, is_signal};
use crate::Transport;
use crate::checkpoint::{Departure, Lineage};
use crate::transport::{Full, Payload, PeerId, Route, SMALL_PAYLOAD_LEN, Sink, Token};

const PEERS: usize = 2;

const FRAME: &[u8] = b"the engine's";

fn address(peer: PeerId) -> Address {
    Address::new(AddressFormat::UNSPEC, &[peer.0 as u8])
}

/// The inner transport.
struct Puppet {
    bell: Bell,
    /// What the next poll brings: a header, or else the end of the connection.
    news: Option<(PeerId, Option<Vec<u8>>)>,
    is_linked: [bool; PEERS],
    is_full: bool,
    sent: Vec<Vec<u8>>,
}

impl Puppet {
    fn open() -> Result<Self> {
        Ok(Self { bell: Bell::new()?, news: None, is_linked: [false; PEERS], is_full: false, sent: Vec::new() })
    }
}

// SAFETY: it touches no payload.
unsafe impl Transport for Puppet {
    fn address(&self) -> Address {
        address(PeerId(PEERS as u32))
    }

    fn introduce(&mut self, peer: PeerId, at: &Address) -> Result<Route> {
        assert_eq!(*at, address(peer));
        self.is_linked[peer.index()] = true;
        Ok(Route { name: "puppet", copy_max: SMALL_PAYLOAD_LEN, eager_max: SMALL_PAYLOAD_LEN, connected: true })
    }

    unsafe fn send(&mut self, peer: PeerId, header: &[u8], _payload: Payload<'_>) -> Result<(), Full> {
        assert!(self.is_linked[peer.index()], "a frame for a peer that was not introduced");
        (!self.is_full).then(|| self.sent.push(header.to_vec())).ok_or(Full)
    }

    unsafe fn lend(&mut self, _: PeerId, _: &[u8], _: Payload<'_>, _: Token) -> Result<(), Full> {
        Err(Full)
    }

    fn reclaim(&mut self, _peer: PeerId, _token: Token) {}

    fn poll(&mut self, sink: &mut impl Sink) {
        match self.news.take() {
            Some((peer, Some(header))) => {
                if !std::mem::replace(&mut self.is_linked[peer.index()], true) {
                    assert_eq!(sink.identify(&address(peer)), peer);
                }
                sink.deliver(peer, &header, &[]);
            }
            Some((peer, None)) if std::mem::take(&mut self.is_linked[peer.index()]) => {
                sink.failed(peer, Fault::new(ErrorKind::ConnectionReset, "it has hung up"));
            }
            _ => {}
        }
    }

    fn flush(&mut self) {}

    fn disconnect(&mut self, peer: PeerId) {
        self.is_linked[peer.index()] = false;
    }

    fn release(&mut self, peer: PeerId) -> bool {
        !self.is_linked[peer.index()]
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.news.is_none()
    }

    fn drain(&mut self, _deadline: Deadline) {}
}

/// What the engine would hear.
#[derive(Default)]
struct Witness {
    failures: [usize; PEERS],
    is_outdated: bool,
}

// SAFETY: it gives no landing but its own memory.
unsafe impl Sink for Witness {
    fn identify(&mut self, address: &Address) -> PeerId {
        PeerId(address.as_bytes()[0].into())
    }

    fn deliver(&mut self, _peer: PeerId, header: &[u8], _payload: &[u8]) {
        assert!(!is_signal(header), "a signal has reached the engine");
    }

    fn begin(&mut self, _peer: PeerId, _header: &[u8], _len: usize) {
        unreachable!("every frame is whole");
    }

    fn absorb(&mut self, _peer: PeerId, _bytes: &[u8]) {
        unreachable!("every frame is whole");
    }

    fn landing(&mut self, _peer: PeerId) -> IoVec {
        unreachable!("every frame is whole");
    }

    fn landed(&mut self, _peer: PeerId, _len: usize) {
        unreachable!("every frame is whole");
    }

    fn released(&mut self, _token: Token) {
        unreachable!("nothing is lent");
    }

    fn pulled(&mut self, _token: Token, _succeeded: bool) {
        unreachable!("nothing is pulled");
    }

    fn connected(&mut self, _peer: PeerId) {}

    fn outdated(&mut self, _peer: PeerId) {
        self.is_outdated = true;
    }

    fn failed(&mut self, peer: PeerId, _fault: Fault) {
        self.failures[peer.index()] += 1;
    }
}

struct Stage {
    parking: Parking<Puppet>,
    witness: Witness,
}

impl Stage {
    fn new() -> Self {
        let parking = Puppet::open().and_then(|puppet| Parking::new(puppet, |_| Puppet::open()));
        Self { parking: parking.expect("there are descriptors"), witness: Witness::default() }
    }

    fn puppet(&mut self) -> &mut Puppet {
        self.parking.inner.as_mut().expect("a suspension ends within its step")
    }

    /// What one peer says is no concern of the other's.
    fn bring(&mut self, peer: PeerId, news: Option<Vec<u8>>) {
        let other = PeerId(1 - peer.0);
        let standing = |it: &Self| (it.witness.failures[other.index()], it.parking.harbour.is_stranger(other));
        let before = standing(self);
        self.puppet().news = Some((peer, news));
        self.parking.poll(&mut self.witness);
        assert_eq!(standing(self), before);
    }

    /// A signal that is well formed, with the fields that `choices` picks.
    fn signal(&mut self, peer: PeerId, kind: Kinds, choices: u8) {
        let mut lineage = Lineage::default();
        let bytes = lineage.as_mut_bytes();
        // The low bytes of its life, its era and the last era in which it spoke.
        (bytes[0], bytes[16], bytes[20]) = (1 + (choices >> 2 & 1), choices >> 3 & 1, choices >> 4 & 1);
        let to_life = if choices & 2 == 0 { self.parking.harbour.history.life() } else { 0 };
        let signal = Signal::new(kind, choices & 1 != 0, (choices >> 5).into(), to_life, lineage);
        self.bring(peer, Some(signal.as_bytes().to_vec()));
    }

    fn send(&mut self, peer: PeerId) {
        self.parking.introduce(peer, &address(peer)).expect("a puppet reaches everyone");
        let is_open = matches!(self.parking.harbour.berth(peer).phase, Phase::Open);
        // SAFETY: there is no payload.
        let has_passed = unsafe { self.parking.send(peer, FRAME, Payload::default()) }.is_ok();
        assert!(is_open || !has_passed, "a frame has followed the last one");
    }

    fn suspend_and_resume(&mut self) {
        let departure = self.parking.suspend(&mut self.witness).expect("a step cannot fail");
        assert_eq!(departure == Departure::Done, self.parking.inner.is_none());
        self.parking.resume().expect("there are descriptors");
    }

    fn play(&mut self, mut input: &[u8]) {
        while let [order, choices, rest @ ..] = input {
            input = rest;
            let peer = PeerId((order & 1).into());
            match order >> 1 & 15 {
                bit @ 0..6 => self.signal(peer, Kinds::from_bits_retain(1 << bit), *choices),
                6 => self.bring(peer, None),
                7 => self.bring(peer, Some(FRAME.to_vec())),
                8 => self.send(peer),
                9 => self.suspend_and_resume(),
                10 => self.puppet().is_full ^= true,
                11 => {
                    let is_linked = self.puppet().is_linked[peer.index()];
                    assert!(!(self.parking.release(peer) && is_linked));
                }
                _ => {
                    let header = input.split_off(..input.len().min((*choices).into())).unwrap_or_default();
                    self.bring(peer, Some(header.to_vec()));
                }
            }
            assert!(self.parking.harbour.history.has_resumed() || !self.witness.is_outdated);
            let is_whole = |header: Vec<u8>| header == FRAME || Signal::read_from_bytes(&header).is_ok();
            assert!(self.puppet().sent.drain(..).all(is_whole));
        }
    }
}

impl Parking<()> {
    /// Whatever peers signal, each harms only itself, and nothing is left of it once it is dropped.
    #[doc(hidden)]
    pub fn fuzz(input: &[u8]) {
        let mut stage = Stage::new();
        stage.play(input);
        for peer in (0..PEERS as u32).map(PeerId) {
            stage.parking.disconnect(peer);
            assert!(stage.parking.release(peer));
        }
        stage.parking.poll(&mut stage.witness);
        let harbour = &stage.parking.harbour;
        assert!(harbour.listed.is_empty() && harbour.berths.iter().all(|berth| berth.address.is_none()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Acquaintance;

    const PEER: PeerId = PeerId(0);

    #[test]
    fn every_three_steps_with_one_peer_pass() {
        for steps in 0..13 * 13 * 13u32 {
            Parking::fuzz([1, 13, 169].map(|place| [((steps / place % 13) << 1) as u8, 1]).as_flattened());
        }
    }

    #[test]
    fn only_a_peer_that_has_met_an_endpoint_can_call_it_outdated() {
        let mut stage = Stage::new();
        stage.suspend_and_resume();
        stage.signal(PEER, Kinds::OUTDATED, 2);
        assert_eq!((stage.witness.is_outdated, stage.witness.failures), (false, [1, 0]));
        stage.signal(PEER, Kinds::OUTDATED, 0);
        assert!(stage.witness.is_outdated);
    }

    #[test]
    fn a_peer_that_has_parted_keeps_its_number() {
        let mut stage = Stage::new();
        [Kinds::PAUSE, Kinds::HEARD].into_iter().for_each(|kind| stage.signal(PEER, kind, 1));
        stage.bring(PEER, None);
        assert!(!stage.parking.release(PEER) && stage.witness.failures == [0, 0]);
    }

    #[test]
    fn a_peer_that_was_forgotten_does_not_take_a_later_era_for_an_outdated_one() {
        let (mut stage, mut theirs) = (Stage::new(), Acquaintance::default());
        for _ in 0..3 {
            stage.suspend_and_resume();
            stage.send(PEER);
            let hello = Signal::read_from_bytes(&stage.puppet().sent[0]).unwrap();
            assert!(!theirs.finds_outdated(&hello.lineage));
            theirs.note(&hello.lineage);
            stage.bring(PEER, None);
            assert!(stage.parking.release(PEER));
        }
    }
}
