//! Calls on a port with no IP address. An endpoint's address is the number of a datagram queue
//! pair, over which the numbers of the reliable ones are exchanged.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_core::system::random;
use fabric_core::{Address, ErrorKind, IoVec, Result};
use fabric_engine::transport::Payload;
use hashbrown::HashMap;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Call, Event, Hello, Path, Refusal, Switchboard, closed};
use crate::datagram::{Datagram, Datagrams, Purpose};
use crate::name::PairName;
use crate::site::Site;
use crate::{Mtu, Port, announce};

const QKEY: u32 = 0x7266_6301;

const FIRST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(1);

const REQUEST: u8 = 1;
const ACCEPT: u8 = 2;
const CONFIRM: u8 = 3;
const REFUSE: u8 = 4;
const GOODBYE: u8 = 5;

/// What every datagram starts with. A hello or a refusal may follow.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub(crate) struct Envelope {
    kind: u8,
    /// Drawn by the caller.
    call: U64,
    pub from: PairName,
    to_nonce: U64,
}

impl Envelope {
    /// Also gives what follows it. `None` for a datagram that no endpoint sends.
    pub fn open(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (envelope, body) = Self::read_from_prefix(datagram).ok()?;
        let fits = match envelope.kind {
            REQUEST | ACCEPT => body.len() == size_of::<Hello>(),
            REFUSE => body.len() <= Refusal::MAX_LEN,
            CONFIRM | GOODBYE => body.is_empty(),
            _ => false,
        };
        (fits && PairName::read(ErrorKind::Invalid, "", &envelope.from.address()).is_ok()).then_some((envelope, body))
    }
}

struct Line {
    peer: PairName,
    is_answered: bool,
}

/// A request or an acceptance, which is repeated until it is answered.
struct Unanswered {
    kind: u8,
    hello: Hello,
    due: Instant,
    wait: Duration,
}

pub(crate) struct NumberedSwitchboard {
    datagrams: Datagrams,
    lines: HashMap<Call, Line>,
    unanswered: HashMap<Call, Unanswered>,
    pkey_index: u16,
}

impl NumberedSwitchboard {
    pub fn open(site: &Arc<Site>, port: &Port) -> Result<Self> {
        let max_len = size_of::<Envelope>() + Refusal::MAX_LEN;
        let purpose = Purpose { qkey: QKEY, max_len, nonce: random()?, always_routes: false };
        let datagrams = Datagrams::open(site, port, purpose)?;
        Ok(Self {
            datagrams,
            lines: HashMap::new(),
            unanswered: HashMap::new(),
            pkey_index: site.config.pkey_index as u16,
        })
    }

    fn post(&mut self, kind: u8, call: Call, to: &PairName, body: &[u8]) -> Result<()> {
        let envelope = Envelope { kind, call: call.0.into(), from: self.datagrams.name, to_nonce: to.nonce };
        let segments = [IoVec::from(envelope.as_bytes()), body.into()];
        let payload = Payload { segments: &segments, len: size_of::<Envelope>() + body.len() };
        // SAFETY: the segments are borrowed for the call.
        while !unsafe { self.datagrams.send(to, payload) }? && self.datagrams.await_sends() {}
        Ok(())
    }

    /// For what is not repeated. Its loss ends in the peer's repeating itself, or in its probe.
    fn tell(&mut self, kind: u8, call: Call, to: &PairName, body: &[u8]) {
        _ = self.post(kind, call, to, body);
    }

    fn insist(&mut self, kind: u8, call: Call, peer: PairName, hello: Hello) -> Result<()> {
        self.post(kind, call, &peer, hello.as_bytes())?;
        self.lines.insert(call, Line { peer, is_answered: false });
        self.unanswered.insert(call, Unanswered { kind, hello, due: Instant::now() + FIRST_WAIT, wait: FIRST_WAIT });
        Ok(())
    }

    fn end(&mut self, call: Call, kind: u8, body: &[u8]) {
        self.unanswered.remove(&call);
        if let Some(line) = self.lines.remove(&call) {
            self.tell(kind, call, &line.peer, body);
        }
    }

    fn take(&mut self, Envelope { kind, call, from, to_nonce }: Envelope, body: &[u8]) -> Option<Event> {
        let (call, hello) = (Call(call.get()), Hello::read_from_bytes(body).ok());
        let ah_attr = from.route(&self.datagrams.port, self.datagrams.source);
        let path = Path { ah_attr, mtu: Mtu::MAX, pkey_index: self.pkey_index };
        let is_ours = to_nonce == self.datagrams.name.nonce;
        let Some(line) = self.lines.get_mut(&call).filter(|line| line.peer == from && is_ours) else {
            match kind {
                REQUEST if is_ours && !self.lines.contains_key(&call) => {
                    let called = Event::Called(from.address(), hello?, path);
                    self.lines.insert(call, Line { peer: from, is_answered: false });
                    return Some(called);
                }
                ACCEPT if is_ours => self.tell(GOODBYE, call, &from, &[]),
                _ => {}
            }
            return None;
        };
        let event = match kind {
            ACCEPT if line.is_answered => {
                self.tell(CONFIRM, call, &from, &[]);
                return None;
            }
            ACCEPT => Event::Answered(hello?, path),
            CONFIRM => Event::Confirmed,
            REFUSE => Refusal::event(body),
            GOODBYE => closed(),
            _ => return None,
        };
        line.is_answered = true;
        self.unanswered.remove(&call);
        if matches!(kind, REFUSE | GOODBYE) {
            self.lines.remove(&call);
        }
        Some(event)
    }
}

impl Switchboard for NumberedSwitchboard {
    fn address(&self) -> Address {
        self.datagrams.name.address()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.datagrams.as_fd()
    }

    /// Nothing but silence tells that an endpoint has closed.
    fn patience(&self) -> Duration {
        Duration::from_secs(10)
    }

    fn dial(&mut self, to: &Address, hello: Hello) -> Result<Call> {
        let call = Call(random()?);
        self.insist(REQUEST, call, PairName::read(ErrorKind::Invalid, "address", to)?, hello).map(|()| call)
    }

    fn accept(&mut self, call: Call, hello: Hello) -> Result<()> {
        let peer = self.lines.get(&call).ok_or(ErrorKind::NotConnected)?.peer;
        self.insist(ACCEPT, call, peer, hello)
    }

    fn confirm(&mut self, call: Call) -> Result<()> {
        let peer = self.lines.get(&call).ok_or(ErrorKind::NotConnected)?.peer;
        self.post(CONFIRM, call, &peer, &[])
    }

    fn refuse(&mut self, call: Call, refusal: Refusal) {
        self.end(call, REFUSE, &refusal.to_bytes());
    }

    fn hang_up(&mut self, call: Call) {
        self.end(call, GOODBYE, &[]);
    }

    fn next(&mut self, port: &Port) -> Option<(Call, Event)> {
        loop {
            let open = |Datagram { payload, .. }| {
                let opened = Envelope::open(payload).map(|(envelope, body)| (envelope, body.to_vec()));
                if opened.is_none() {
                    announce(format_args!("drops {} bytes on {port} that are not rfabric's", payload.len()));
                }
                opened
            };
            match self.datagrams.receive().map(open) {
                Some(Some((envelope, body))) => match self.take(envelope, &body) {
                    Some(event) => return Some((Call(envelope.call.get()), event)),
                    None => continue,
                },
                None if self.datagrams.arm() => return None,
                _ => {}
            }
        }
    }

    fn repeat(&mut self) -> Option<Duration> {
        let (now, mut due) = (Instant::now(), Vec::new());
        for (&call, waiting) in self.unanswered.iter_mut().filter(|(_, waiting)| waiting.due <= now) {
            waiting.wait = (2 * waiting.wait).min(LONGEST_WAIT);
            waiting.due = now + waiting.wait;
            due.push((waiting.kind, call, self.lines[&call].peer, waiting.hello));
        }
        due.into_iter().for_each(|(kind, call, peer, hello)| self.tell(kind, call, &peer, hello.as_bytes()));
        self.unanswered.values().map(|waiting| waiting.due - now).min()
    }

    fn linger(&mut self) {
        self.datagrams.await_sends();
    }
}
