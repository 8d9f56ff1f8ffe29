//! The engine's transport over one simulated NIC.

mod atomic;
mod bounce;
pub(crate) mod frames;
mod jobs;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bounce::BouncePool;
use fabric_core::sync::Deadline;
use fabric_core::{Access, Address, AddressFormat, Descriptor, ErrorKind, Fault, Result};
use fabric_engine::checkpoint::Condition;
use fabric_engine::native::{DeviceAccess, DeviceHandle};
use fabric_engine::transport::{Full, Payload, PeerId, Route, Sink, Ticket, Token};
use fabric_engine::{Key, Transport};
pub(crate) use frames::FRAMING_LEN;
use frames::Loan;
use hashbrown::HashMap;
use jobs::{Job, Purpose};
use zerocopy::{FromBytes, IntoBytes};

use crate::address::GniAddress;
use crate::memory::{self, LOCAL_READ, Lease};
use crate::ugni::{self, Connection, MailboxShape, News, Nic, NicAttr, Return};
use crate::{Config, DomainOps, Knob, NAME, Tuning, announce};

/// The NIC comes first, so that it has stopped before any memory is given back.
pub(crate) struct GniTransport {
    nic: Nic,
    links: Vec<Link>,
    peers: HashMap<Connection, PeerId>,
    /// The peers whose loans wait for credits.
    lending: Vec<PeerId>,
    /// What the next poll reports.
    released: Vec<(PeerId, Token)>,
    failing: Vec<PeerId>,
    unposted: Vec<PeerId>,
    /// Registered by enabling.
    bounce: Option<BouncePool>,
    own: GniAddress,
    format: AddressFormat,
    tuning: Tuning,
    domain: Arc<DomainOps>,
}

/// All that is under way with one peer.
#[derive(Default)]
struct Link {
    /// `None` while there is nothing at all.
    address: Option<GniAddress>,
    outbound: Option<Connection>,
    inbound: Option<Connection>,
    /// Why it will be reported as failed. Until then its frames are taken and dropped.
    fault: Option<Box<Fault>>,
    loan: Option<Loan>,
    /// What is still to come of a frame that has begun to arrive.
    due: usize,
    jobs: VecDeque<Job>,
    exposures: HashMap<Token, Lease>,
}

impl GniTransport {
    pub fn open(
        domain: Arc<DomainOps>,
        cdm_id: Option<u32>,
        tuning: Tuning,
        format: AddressFormat,
        key: Option<Key>,
    ) -> Result<Self> {
        let Config { node, credentials, faults, timing, .. } = domain.config();
        let (tx_queue_len, rx_queue_len) = (tuning.get(Knob::TxQueueSize), tuning.get(Knob::RxQueueSize));
        let attr = NicAttr { node, cdm_id, credentials, tx_queue_len, rx_queue_len, faults, timing };
        let nic = Nic::attach_with_key(attr, key)?;
        Ok(Self {
            own: GniAddress { name: nic.name(), cookie: credentials.cookie },
            nic,
            links: Vec::new(),
            peers: HashMap::new(),
            lending: Vec::new(),
            released: Vec::new(),
            failing: Vec::new(),
            unposted: Vec::new(),
            bounce: None,
            format,
            tuning,
            domain,
        })
    }

    pub fn tuning(&self) -> Tuning {
        self.tuning
    }

    fn link(&mut self, peer: PeerId) -> &mut Link {
        if self.links.len() <= peer.index() {
            self.links.resize_with(peer.index() + 1, Link::default);
        }
        &mut self.links[peer.index()]
    }

    /// Where `peer` is, as the application spells it.
    fn place(&mut self, peer: PeerId) -> String {
        self.link(peer).address.map(|address| address.spell(self.format).to_string()).unwrap_or_default()
    }

    fn knob(&self, knob: Knob) -> usize {
        self.tuning.get(knob) as usize
    }

    /// A fault, with what it takes to meet it again if it was injected.
    fn replayable(&self, fault: Fault) -> Box<Fault> {
        let faults = self.domain.config().faults;
        let replay = format!("to replay the injected faults, run with FI_GNI_SIM_SEED={}", faults.seed);
        Box::new(if faults.transaction_errors > 0.0 { fault.remedy(replay) } else { fault })
    }

    fn fail_later(&mut self, peer: PeerId, fault: Box<Fault>) {
        self.link(peer).fault.get_or_insert(fault);
        self.failing.push(peer);
    }

    fn take_news(&mut self, news: News, sink: &mut impl Sink) {
        match news {
            News::Connected(connection, datagram) => {
                let Some(address) = GniAddress::from_bytes(&datagram).filter(|address| address.name != self.own.name)
                else {
                    announce(self.own.name, "drops a caller that has given no address of its own");
                    return self.nic.disconnect(connection);
                };
                let peer = sink.identify(&address.spell(self.format));
                let Link { inbound, outbound, .. } = *self.link(peer);
                let is_lost = self.link(peer).fault.is_some() || outbound.is_some_and(|own| self.nic.has_ended(own));
                // A live connection from a peer that was lost belongs to its successor.
                if inbound.is_some() || is_lost && !self.nic.has_ended(connection) {
                    self.end(peer, sink);
                }
                (self.link(peer).address, self.link(peer).inbound) = (Some(address), Some(connection));
                self.peers.insert(connection, peer);
            }
            News::Ended(connection) => {
                if let Some(&peer) = self.peers.get(&connection) {
                    self.end(peer, sink);
                }
            }
        }
    }

    /// Delivers what did arrive from `peer`, and reports its end.
    fn end(&mut self, peer: PeerId, sink: &mut impl Sink) {
        if let Some(inbound) = self.link(peer).inbound {
            self.nic.smsg_flush(inbound);
            self.receive(peer, sink);
        }
        self.released.extract_if(.., |(to, _)| *to == peer).for_each(|(_, token)| sink.released(token));
        let has_wrong_key = self.link(peer).outbound.is_some_and(|outbound| self.nic.has_wrong_key(outbound));
        let fault = match (self.link(peer).fault.take(), self.place(peer)) {
            (Some(fault), _) => *fault,
            (None, place) if has_wrong_key => Key::mismatch(place),
            (None, place) => {
                let reason = format!("the peer at {place} has closed or died, or has another ptag");
                Fault::new(ErrorKind::ConnectionReset, reason)
            }
        };
        self.disconnect(peer);
        sink.failed(peer, fault);
    }

    /// The peers that a hardware queue has events for. After an overrun that is all of them.
    fn take_events(&mut self, next: fn(&mut Nic) -> Result<Connection, Return>) -> Vec<PeerId> {
        let mut peers = Vec::new();
        loop {
            match next(&mut self.nic) {
                Ok(connection) => peers.extend(self.peers.get(&connection)),
                Err(Return::NotDone) => break,
                Err(_) => {
                    self.domain.counts.overruns.add_one();
                    peers.extend((0..self.links.len() as u32).map(PeerId));
                }
            }
        }
        peers.dedup();
        peers
    }
}

// SAFETY: payloads are copied or held as each method says. Only `poll` writes, through the sink or
// a job's destination. Disconnecting forgets a peer's jobs and stops its transactions.
unsafe impl Transport for GniTransport {
    const NATIVE: bool = true;

    fn address(&self) -> Address {
        self.own.spell(self.format)
    }

    fn enable(&mut self) -> Result<()> {
        if self.bounce.is_none() {
            self.bounce = Some(BouncePool::register(&self.domain)?);
        }
        Ok(())
    }

    fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        let GniAddress { name, cookie } = GniAddress::read("address", address)?;
        if cookie != self.own.cookie {
            let fault =
                Fault::value(ErrorKind::AccessDenied, "the peer's cookie", format!("{cookie:#x}"), "is another job's");
            return Err(fault.accepted(format!("{:#x}", self.own.cookie)).into());
        }
        let payload_max = self.knob(Knob::MailboxMessageSize);
        let shape = MailboxShape {
            credits: self.tuning.get(Knob::MailboxCredits),
            message_len: (payload_max + FRAMING_LEN) as u32,
        };
        self.link(peer).address = Some(GniAddress { name, cookie });
        match self.nic.connect(name, self.own.spell(AddressFormat::GNI).as_bytes(), shape) {
            Ok(connection) => {
                self.link(peer).outbound = Some(connection);
                self.peers.insert(connection, peer);
            }
            Err(error) => {
                let mut fault = error.into_fault();
                fault.reason = format!("{address} is out of reach: {}", fault.reason);
                self.fail_later(peer, Box::new(fault));
            }
        }
        let (eager_max, connected) = (self.knob(Knob::RendezvousThreshold) - 1, self.link(peer).outbound.is_some());
        Ok(Route { name: NAME, copy_max: payload_max, eager_max, connected })
    }

    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.send_whole(peer, header, payload) }
    }

    unsafe fn lend(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.begin_loan(peer, header, payload, token) }
    }

    fn reclaim(&mut self, peer: PeerId, token: Token) {
        self.released.retain(|&loan| loan != (peer, token));
        self.link(peer).loan.iter_mut().for_each(|loan| loan.reclaim(token));
    }

    unsafe fn expose(
        &mut self,
        peer: PeerId,
        payload: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> Option<Ticket> {
        let &[source] = payload.segments else { return None };
        // SAFETY: the caller vouches for the payload until it is concealed.
        let lease =
            unsafe { self.domain.lease_buffer(descriptor, memory::range(source), LOCAL_READ | Access::REMOTE_READ) }
                .ok()?;
        let ticket = Ticket::from_slice([source.base.addr() as u64, lease.handle().0].as_bytes());
        self.link(peer).exposures.insert(token, lease);
        Some(ticket)
    }

    fn conceal(&mut self, peer: PeerId, token: Token) {
        let exposures = &mut self.link(peer).exposures;
        if exposures.remove(&token).is_some() && exposures.is_empty() {
            exposures.shrink_to_fit();
        }
    }

    unsafe fn pull(
        &mut self,
        peer: PeerId,
        ticket: &[u8],
        room: Payload<'_>,
        descriptor: Descriptor,
        token: Token,
    ) -> bool {
        let (Ok([address, registration]), &[room]) = (<[u64; 2]>::read_from_bytes(ticket), room.segments) else {
            return false;
        };
        let source = DeviceHandle { address, registration };
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.start_job(peer, DeviceAccess::Read(room), descriptor, source, Purpose::Pull(token)) }
    }

    unsafe fn access(
        &mut self,
        peer: PeerId,
        access: DeviceAccess<'_>,
        descriptor: Descriptor,
        target: DeviceHandle,
        token: Token,
    ) -> bool {
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { self.start_job(peer, access, descriptor, target, Purpose::Access(token)) }
    }

    fn has_delivered_all(&self, peer: PeerId) -> bool {
        let link = self.links.get(peer.index()).filter(|link| link.loan.is_none());
        link.and_then(|link| link.outbound).is_some_and(|outbound| self.nic.smsg_all_released(outbound))
    }

    fn atomic_unit(&self) -> Option<&'static Mutex<()>> {
        Some(ugni::atomic_unit())
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        // Taken first: the progress that follows brings all that these peers sent before they went.
        let mut failing = std::mem::take(&mut self.failing);
        self.nic.progress();
        for peer in self.take_events(Nic::tx_event).into_iter().chain(std::mem::take(&mut self.unposted)) {
            self.step_jobs(peer, sink);
        }
        while let Some(news) = self.nic.news() {
            self.take_news(news, sink);
        }
        for peer in self.take_events(Nic::rx_event) {
            self.receive(peer, sink);
        }
        for peer in std::mem::take(&mut self.lending) {
            self.continue_loan(peer);
        }
        self.released.drain(..).for_each(|(_, token)| sink.released(token));
        while let Some(peer) = failing.pop() {
            if self.link(peer).fault.is_some() {
                self.end(peer, sink);
            }
        }
    }

    /// Nothing is held back.
    fn flush(&mut self) {}

    fn disconnect(&mut self, peer: PeerId) {
        let link = std::mem::take(self.link(peer));
        for connection in [link.outbound, link.inbound].into_iter().flatten() {
            self.nic.disconnect(connection);
            self.peers.remove(&connection);
        }
        self.released.retain(|(to, _)| *to != peer);
        link.jobs.into_iter().for_each(|job| self.retire(job));
    }

    fn release(&mut self, peer: PeerId) -> bool {
        self.links.get(peer.index()).is_none_or(|link| link.address.is_none())
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.nic.descriptor()
    }

    fn arm(&mut self) -> bool {
        self.released.is_empty() && self.failing.is_empty() && self.unposted.is_empty() && self.nic.arm()
    }

    fn await_room(&mut self, deadline: Deadline) -> bool {
        let is_stalled = |link: &Link| {
            let outbound = link.outbound.filter(|_| link.fault.is_none());
            outbound.is_some_and(|outbound| self.nic.smsg_was_refused(outbound) && !self.nic.has_ended(outbound))
        };
        if deadline.has_passed() || !self.links.iter().any(is_stalled) {
            return false;
        }
        std::thread::sleep(Duration::from_micros(100));
        std::mem::take(&mut self.lending).into_iter().for_each(|peer| self.continue_loan(peer));
        true
    }

    /// Whatever was reported as sent is in a mailbox that the peer holds.
    fn drain(&mut self, _deadline: Deadline) {}

    fn catch_up(&mut self) {
        self.nic.catch_up();
    }

    fn describe(&self, condition: &mut Condition) {
        condition.holds(self.peers.len(), "simulated connection");
    }
}
