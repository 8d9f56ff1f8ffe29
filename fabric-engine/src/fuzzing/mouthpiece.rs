//! A carrier whose peers say what they are told to. They finish a handshake by themselves, unless that is told too.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, LazyLock};

use fabric_core::provider::{Fabric, Provider};
use fabric_core::sync::Bell;
use fabric_core::{Address, AddressFormat, ErrorKind, FabricAttr, Fault, Info, Query, Result};
use rustix_futex_sync::Mutex;

use crate::carrier::{Cause, ConnectionId, End, Full, Payload, Properties, SMALL_PAYLOAD_LEN, Salvage, Sink, Token};
use crate::peer::{Control, Hello};
use crate::{Carrier, Network, Routes, Timer};

static PAYLOAD: [u8; 1 << 15] = [0x11; 1 << 15];

pub(super) enum Utterance {
    Frame {
        header: Vec<u8>,
        len: usize,
        is_whole: bool,
    },
    /// Up to this much more of the payload that has begun.
    Rest(usize),
    /// A connection of its own, on which the next frames come in place of a handshake.
    Call,
    /// A well-formed hello of this kind, with these bytes laid over its numbers.
    Hello(u8, Vec<u8>),
    Reset,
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

    fn is_confidential(&self, _offer: &Info) -> bool {
        true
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
    fn open(&self, info: &Info, _timer: Timer) -> Result<Routes> {
        let ear = Ear { mouthpiece: self.clone(), lines: slab::Slab::new(), calls: 0 };
        Ok(if info.protection.encrypts { Routes::new(crate::Encrypted::new(ear)) } else { Routes::new(ear) })
    }

    fn canonical(&self, address: &Address) -> Result<Address> {
        Ok(address.clone())
    }
}

struct Ear {
    mouthpiece: Mouthpiece,
    lines: slab::Slab<Line>,
    calls: u64,
}

#[derive(Default)]
struct Line {
    peer: u8,
    /// Tells the latest connection.
    serial: u64,
    /// The answers to the engine's hellos and to its Noise handshake, with their headers.
    replies: Vec<([u8; 2], Vec<u8>)>,
    /// What is missing of a payload that has begun.
    due: usize,
    loans: Vec<Token>,
    end: Option<Cause>,
    is_reported: bool,
}

impl Line {
    fn go_on(&mut self, id: ConnectionId, most: usize, sink: &mut impl Sink) {
        let len = most.min(self.due);
        if len > 0 {
            sink.absorb(id, &PAYLOAD[..len]);
            self.due -= len;
        }
    }
}

impl Ear {
    fn open(&mut self, peer: u8) -> ConnectionId {
        self.calls += 1;
        ConnectionId(self.lines.insert(Line { peer, serial: self.calls, ..Line::default() }) as u32)
    }

    fn hear(&mut self, peer: u8, utterance: Utterance, sink: &mut impl Sink) {
        if matches!(utterance, Utterance::Call) {
            return sink.accepted(self.open(peer), None);
        }
        let mut lines: Vec<_> =
            self.lines.iter_mut().filter(|(_, line)| line.peer == peer && line.end.is_none()).collect();
        if matches!(utterance, Utterance::Failure) {
            return lines.iter_mut().for_each(|(_, line)| line.end = Some(Cause::Fatal));
        }
        let Some((id, line)) = lines.into_iter().max_by_key(|(_, line)| line.serial) else { return };
        let id = ConnectionId(id as u32);
        line.go_on(id, if let Utterance::Rest(len) = utterance { len } else { usize::MAX }, sink);
        match utterance {
            Utterance::Frame { header, len, is_whole } if is_whole || len <= SMALL_PAYLOAD_LEN => {
                sink.deliver(id, &header, &PAYLOAD[..len])
            }
            Utterance::Frame { header, len, .. } => {
                sink.begin(id, &header, len);
                line.due = len;
            }
            Utterance::Hello(kind, bytes) => {
                sink.deliver(id, &Control::HELLO, &Hello::forge(kind, address_of(peer), &bytes))
            }
            Utterance::Rest(_) => line.loans.drain(..).for_each(|token| sink.released(id, token)),
            _ => line.end = Some(Cause::Closed),
        }
    }
}

// SAFETY: it reads a payload only during the call, and writes only through the sink.
unsafe impl Carrier for Ear {
    fn address(&self) -> Address {
        address_of(2)
    }

    fn properties(&self) -> Properties {
        Properties { copy_max: SMALL_PAYLOAD_LEN, eager_max: 10_000, ..Properties::new("mouthpiece") }
    }

    fn dial(&mut self, to: &Address, _from: Option<&Address>) -> Result<ConnectionId, Box<End>> {
        Ok(self.open(u8::from(*to == address_of(1))))
    }

    unsafe fn send(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the caller vouches for it, and the sanitizer holds it to that.
        let (bytes, line) = (unsafe { payload.to_vec() }, &mut self.lines[id.index()]);
        if header == Control::HELLO {
            line.replies.extend(Hello::oblige(&bytes, u64::from(line.peer) + 1).map(|reply| (Control::HELLO, reply)));
        } else if header == Control::ENCRYPTION && line.peer == 0 {
            line.replies.extend(crate::encrypted::oblige(&bytes).map(|reply| (Control::ENCRYPTION, reply)));
        }
        Ok(())
    }

    unsafe fn lend(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        self.lines[id.index()].loans.push(token);
        // SAFETY: the caller's promise includes the one that is needed.
        unsafe { self.send(id, header, payload) }
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        for (id, line) in self.lines.iter_mut().filter(|(_, line)| line.end.is_none() && line.due == 0) {
            for (header, reply) in line.replies.drain(..) {
                sink.deliver(ConnectionId(id as u32), &header, &reply);
            }
        }
        for (peer, utterance) in std::mem::take(&mut *self.mouthpiece.clone().0.lock()) {
            self.hear(peer, utterance, sink);
        }
        for (id, line) in &mut self.lines {
            if let Some(cause) = line.end.filter(|_| !std::mem::replace(&mut line.is_reported, true)) {
                sink.ended(
                    ConnectionId(id as u32),
                    End::new(cause, Fault::new(ErrorKind::AccessDenied, "it was told to end")),
                );
            }
        }
    }

    fn shutdown(&mut self, id: ConnectionId) {
        self.lines[id.index()].end.get_or_insert(Cause::Closed);
    }

    fn close(&mut self, id: ConnectionId, _salvage: &mut dyn Salvage) {
        self.lines.remove(id.index());
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        static NEVER_RUNG: LazyLock<Bell> = LazyLock::new(|| Bell::new().unwrap());
        NEVER_RUNG.as_fd()
    }

    fn arm(&mut self) -> bool {
        false
    }
}
