//! A transport whose peers say what they are told to, and whose own frames go nowhere.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, LazyLock};

use fabric_core::provider::{Fabric, Provider};
use fabric_core::sync::{Bell, Deadline};
use fabric_core::{Address, AddressFormat, ErrorKind, FabricAttr, Fault, Info, Query, Result};
use parking_lot::Mutex;

use crate::transport::{Full, Payload, PeerId, Route, SMALL_PAYLOAD_LEN, Sink, Token};
use crate::{Alarm, Network, Transport};

static PAYLOAD: [u8; 1 << 15] = [0x11; 1 << 15];

pub(super) enum Utterance {
    Frame {
        header: Vec<u8>,
        len: usize,
        is_whole: bool,
    },
    /// Up to this much more of the payload that has begun.
    Rest(usize),
    Failure,
}

#[derive(Clone, Default)]
pub(super) struct Mouthpiece(Arc<Mutex<Vec<(u8, Utterance)>>>);

pub(super) fn address_of(peer: u8) -> Address {
    Address::from_text(["peer://0", "peer://1", "peer://self"][usize::from(peer)])
}

impl Mouthpiece {
    /// The next poll hears it.
    pub(super) fn say(&self, peer: u8, utterance: Utterance) {
        self.0.lock().push((peer, utterance));
    }
}

impl Provider for Mouthpiece {
    fn name(&self) -> &str {
        "mouthpiece"
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        Ok(vec![Info { addr_format: AddressFormat::STR, ..crate::offer(query) }])
    }

    unsafe fn open_fabric(&self, _attr: &FabricAttr) -> Result<Box<dyn Fabric>> {
        let network = self.clone();
        Ok(crate::fabric(move |_| Ok(network.clone())))
    }
}

impl Network for Mouthpiece {
    type Transport = Ear;

    fn open(&self, _info: &Info, _alarm: Alarm) -> Result<Ear> {
        Ok(Ear { mouthpiece: self.clone(), due: Vec::new(), loans: Vec::new() })
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        Ok(address.clone())
    }
}

pub(super) struct Ear {
    mouthpiece: Mouthpiece,
    /// What is missing of each payload that has begun.
    due: Vec<(PeerId, usize)>,
    loans: Vec<(PeerId, Token)>,
}

impl Ear {
    fn go_on(&mut self, peer: PeerId, most: usize, sink: &mut impl Sink) {
        for (_, due) in self.due.iter_mut().filter(|(of, due)| *of == peer && most.min(*due) > 0) {
            sink.absorb(peer, &PAYLOAD[..most.min(*due)]);
            *due -= most.min(*due);
        }
    }
}

// SAFETY: it reads a payload only during the call, and writes only through the sink.
unsafe impl Transport for Ear {
    fn address(&self) -> Address {
        address_of(2)
    }

    fn introduce(&mut self, _peer: PeerId, _address: &Address) -> Result<Route> {
        Ok(Route { name: "mouthpiece", copy_max: SMALL_PAYLOAD_LEN, eager_max: 10_000, connected: true })
    }

    unsafe fn send(&mut self, _peer: PeerId, _header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the caller vouches for it, and the sanitizer holds it to that.
        unsafe { crate::memory::gather(payload.segments, std::hint::black_box(&mut Vec::new())) };
        Ok(())
    }

    unsafe fn lend(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        self.loans.push((peer, token));
        // SAFETY: the caller's promise includes the one that is needed.
        unsafe { self.send(peer, header, payload) }
    }

    fn reclaim(&mut self, peer: PeerId, token: Token) {
        self.loans.retain(|&loan| loan != (peer, token));
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        for (number, utterance) in std::mem::take(&mut *self.mouthpiece.clone().0.lock()) {
            let peer = sink.identify(&address_of(number));
            match utterance {
                Utterance::Frame { header, len, is_whole } => {
                    self.go_on(peer, usize::MAX, sink);
                    if is_whole || len <= SMALL_PAYLOAD_LEN {
                        sink.deliver(peer, &header, &PAYLOAD[..len]);
                    } else {
                        sink.begin(peer, &header, len);
                        self.due.push((peer, len));
                    }
                }
                Utterance::Rest(len) => {
                    self.go_on(peer, len, sink);
                    self.loans.extract_if(.., |loan| loan.0 == peer).for_each(|(_, token)| sink.released(token));
                }
                Utterance::Failure => {
                    self.disconnect(peer);
                    sink.failed(peer, Fault::new(ErrorKind::ConnectionReset, "it was told to fail"));
                }
            }
        }
    }

    fn flush(&mut self) {}

    fn disconnect(&mut self, peer: PeerId) {
        self.due.retain(|(of, _)| *of != peer);
        self.loans.retain(|(of, _)| *of != peer);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        static NEVER_RUNG: LazyLock<Bell> = LazyLock::new(|| Bell::new().unwrap());
        NEVER_RUNG.as_fd()
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn drain(&mut self, _deadline: Deadline) {}
}
