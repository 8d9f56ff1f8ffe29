//! Connecting on a port with no IP address. An endpoint's address is the number of a datagram queue
//! pair, over which the numbers of the reliable ones are exchanged.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_core::suspension::job;
use fabric_core::system::random;
use fabric_core::{Address, ErrorKind, IoVec, Result};
use fabric_engine::carrier::Payload;
use hashbrown::HashMap;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{CmId, ConnectionManager, Event, Path, Rejection, Request, Setup};
use crate::class::Class;
use crate::datagram::{Datagram, Datagrams, Purpose};
use crate::name::PairName;
use crate::open_port::OpenPort;
use crate::{Mtu, Port, announce};

const QKEY: u32 = 0x7266_6301;

const FIRST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(1);

const REQUEST: u8 = 1;
const ACCEPT: u8 = 2;
const ESTABLISH: u8 = 3;
const REJECT: u8 = 4;
const DISCONNECT: u8 = 5;

/// What every datagram starts with. A setup or a rejection may follow.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub(crate) struct Envelope {
    kind: u8,
    /// Drawn by the side that connects.
    cm_id: U64,
    pub from: PairName,
    to_nonce: U64,
}

impl Envelope {
    /// Also gives what follows it. `None` for a datagram that no endpoint sends.
    pub fn open(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (envelope, body) = Self::read_from_prefix(datagram).ok()?;
        let fits = match envelope.kind {
            REQUEST | ACCEPT => body.len() == size_of::<Setup>(),
            REJECT => body.len() <= Rejection::MAX_LEN,
            ESTABLISH | DISCONNECT => body.is_empty(),
            _ => false,
        };
        (fits && PairName::read(ErrorKind::Invalid, "", &envelope.from.address()).is_ok()).then_some((envelope, body))
    }
}

struct Remote {
    peer: PairName,
    is_answered: bool,
}

/// A request or an acceptance, which is repeated until it is answered.
struct Unanswered {
    kind: u8,
    setup: Setup,
    due: Instant,
    wait: Duration,
}

pub(crate) struct ByNumber {
    datagrams: Datagrams,
    /// That of its first pair, by which peers still know it after a checkpoint.
    name: PairName,
    remotes: HashMap<CmId, Remote>,
    unanswered: HashMap<CmId, Unanswered>,
    pkey_index: u16,
    listens: bool,
}

/// The pair that the endpoint of this name has now.
fn present(name: &PairName) -> PairName {
    job::present_number(name.as_bytes()).and_then(|bytes| PairName::read_from_bytes(&bytes).ok()).unwrap_or(*name)
}

impl ByNumber {
    /// One that resumes has a `name`.
    pub fn open(open_port: &Arc<OpenPort>, port: &Port, class: Class, name: Option<PairName>) -> Result<Self> {
        let max_len = size_of::<Envelope>() + Rejection::MAX_LEN;
        let purpose = Purpose { qkey: QKEY, max_len, nonce: random()?, always_routes: false, class };
        let datagrams = Datagrams::open(open_port, port, purpose)?;
        if let Some(name) = name {
            job::renumber(name.as_bytes(), datagrams.name.as_bytes());
        }
        Ok(Self {
            name: name.unwrap_or(datagrams.name),
            datagrams,
            remotes: HashMap::new(),
            unanswered: HashMap::new(),
            pkey_index: open_port.config.pkey_index as u16,
            listens: true,
        })
    }

    fn post(&mut self, kind: u8, cm_id: CmId, to: &PairName, body: &[u8]) -> Result<()> {
        let envelope = Envelope { kind, cm_id: cm_id.0.into(), from: self.name, to_nonce: to.nonce };
        let segments = [IoVec::from(envelope.as_bytes()), body.into()];
        let payload = Payload { segments: &segments, len: size_of::<Envelope>() + body.len() };
        // SAFETY: the segments are borrowed for the call.
        while !unsafe { self.datagrams.send(&present(to), payload) }? && self.datagrams.await_sends() {}
        Ok(())
    }

    /// For what is not repeated. Its loss ends in the peer's repeating itself, or in its probe.
    fn tell(&mut self, kind: u8, cm_id: CmId, to: &PairName, body: &[u8]) {
        _ = self.post(kind, cm_id, to, body);
    }

    fn insist(&mut self, kind: u8, cm_id: CmId, peer: PairName, setup: Setup) -> Result<()> {
        self.post(kind, cm_id, &peer, setup.as_bytes())?;
        self.remotes.insert(cm_id, Remote { peer, is_answered: false });
        self.unanswered.insert(cm_id, Unanswered { kind, setup, due: Instant::now() + FIRST_WAIT, wait: FIRST_WAIT });
        Ok(())
    }

    fn end(&mut self, cm_id: CmId, kind: u8, body: &[u8]) {
        self.unanswered.remove(&cm_id);
        if let Some(remote) = self.remotes.remove(&cm_id) {
            self.tell(kind, cm_id, &remote.peer, body);
        }
    }

    fn take(&mut self, Envelope { kind, cm_id, from, to_nonce }: Envelope, body: &[u8]) -> Option<Event> {
        let (cm_id, setup) = (CmId(cm_id.get()), Setup::read_from_bytes(body).ok());
        let ah_attr = present(&from).route(&self.datagrams.port, self.datagrams.source);
        let path = Path { ah_attr, mtu: Mtu::MAX, pkey_index: self.pkey_index };
        let is_ours = to_nonce == self.name.nonce;
        let Some(remote) = self.remotes.get_mut(&cm_id).filter(|remote| remote.peer == from && is_ours) else {
            match kind {
                REQUEST if is_ours && !self.listens => self.tell(REJECT, cm_id, &from, &[]),
                REQUEST if is_ours && !self.remotes.contains_key(&cm_id) => {
                    let request = Request { from: from.address(), sockets: None, setup: setup?, path };
                    self.remotes.insert(cm_id, Remote { peer: from, is_answered: false });
                    return Some(Event::Requested(request));
                }
                ACCEPT if is_ours => self.tell(DISCONNECT, cm_id, &from, &[]),
                _ => {}
            }
            return None;
        };
        let event = match kind {
            ACCEPT if remote.is_answered => {
                self.tell(ESTABLISH, cm_id, &from, &[]);
                return None;
            }
            ACCEPT => Event::Accepted(setup?, path),
            ESTABLISH => Event::Established,
            REJECT if body.is_empty() => Event::no_listener(),
            REJECT => Rejection::read(body),
            DISCONNECT => Event::closed(),
            _ => return None,
        };
        remote.is_answered = true;
        self.unanswered.remove(&cm_id);
        if matches!(kind, REJECT | DISCONNECT) {
            self.remotes.remove(&cm_id);
        }
        Some(event)
    }
}

impl ConnectionManager for ByNumber {
    fn address(&self) -> Address {
        self.name.address()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.datagrams.as_fd()
    }

    /// Nothing but silence tells that an endpoint has closed.
    fn patience(&self) -> Duration {
        Duration::from_secs(10)
    }

    fn set_listening(&mut self, listens: bool) -> Result<()> {
        self.listens = listens;
        Ok(())
    }

    fn connect(&mut self, to: &Address, setup: Setup) -> Result<CmId> {
        let cm_id = CmId(random()?);
        self.insist(REQUEST, cm_id, PairName::read(ErrorKind::Invalid, "address", to)?, setup).map(|()| cm_id)
    }

    fn accept(&mut self, cm_id: CmId, setup: Setup) -> Result<()> {
        let peer = self.remotes.get(&cm_id).ok_or(ErrorKind::NotConnected)?.peer;
        self.insist(ACCEPT, cm_id, peer, setup)
    }

    fn establish(&mut self, cm_id: CmId) -> Result<()> {
        let peer = self.remotes.get(&cm_id).ok_or(ErrorKind::NotConnected)?.peer;
        self.post(ESTABLISH, cm_id, &peer, &[])
    }

    fn reject(&mut self, cm_id: CmId, rejection: Rejection) {
        self.end(cm_id, REJECT, &rejection.to_bytes());
    }

    fn disconnect(&mut self, cm_id: CmId) {
        self.end(cm_id, DISCONNECT, &[]);
    }

    fn next(&mut self, port: &Port) -> Option<(CmId, Event)> {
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
                    Some(event) => return Some((CmId(envelope.cm_id.get()), event)),
                    None => continue,
                },
                None if self.datagrams.arm() => return None,
                _ => {}
            }
        }
    }

    fn repeat(&mut self) -> Option<Duration> {
        let (now, mut due) = (Instant::now(), Vec::new());
        for (&cm_id, waiting) in self.unanswered.iter_mut().filter(|(_, waiting)| waiting.due <= now) {
            waiting.wait = (2 * waiting.wait).min(LONGEST_WAIT);
            waiting.due = now + waiting.wait;
            due.push((waiting.kind, cm_id, self.remotes[&cm_id].peer, waiting.setup));
        }
        for (kind, cm_id, peer, setup) in due {
            self.tell(kind, cm_id, &peer, setup.as_bytes());
        }
        self.unanswered.values().map(|waiting| waiting.due - now).min()
    }
}
