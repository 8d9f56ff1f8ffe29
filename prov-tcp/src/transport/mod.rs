//! The transport of one endpoint: its listener, its sessions and their connections.

mod attention;
mod calling;
mod chores;
mod drain;
mod ending;
mod greeting;
mod poller;
mod receive;
mod session;
mod silence;
mod suspension;
#[cfg(test)]
mod tests;
mod transmit;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use fabric_core::log::Throttle;
use fabric_core::settings::peer_timeout;
use fabric_core::sync::{Deadline, Unshared};
use fabric_core::{Address, ErrorKind, Fault, Result};
use fabric_engine::checkpoint::{Condition, Departure, History};
use fabric_engine::transport::{Full, MAX_EAGER_LEN, Payload, PeerId, Route, Sink, Token};
use fabric_engine::{Alarm, Key, Transport};
use rustix::net::{Shutdown, shutdown};
use slab::Slab;

use crate::discovery::resolve::socket_address;
use crate::socket;
use crate::stream::Pool;
use attention::Attention;
use poller::Poller;
use session::{Link, LinkKey, Peers, Session};
use silence::Silence;
use suspension::Leaving;

/// Above this, waiting for an acknowledgement is cheaper than keeping a copy.
const COPY_MAX: usize = 128 << 10;

/// What no call can return, such as a stranger's visit, is announced at this pace.
static ANNOUNCEMENTS: Throttle = Throttle::new();

/// Moves one endpoint's frames over TCP. [`TcpNetwork`](crate::TcpNetwork) opens it.
pub struct TcpTransport {
    name: SocketAddr,
    /// What seals every hello.
    key: Option<Key>,
    listener: Unshared,
    poller: Poller,
    links: Slab<Link>,
    peers: Peers,
    pool: Pool,
    /// Where every link is read to, but for payloads that land in place.
    buffer: Vec<u8>,
    attention: Attention,

    /// Counts polls and flushes, each of which ends a burst.
    round: u64,
    /// The sessions with frames that wait for the end of a burst, and the alarm that ends the wait.
    held: Vec<PeerId>,
    hold_alarm: Alarm,
    /// The sessions whose socket is full or connecting, and the alarm that tries them again.
    blocked: Vec<PeerId>,
    retry_alarm: Alarm,
    retry_delay: Duration,

    /// The sessions that the next poll has news of: they have been reached, or are doomed.
    news: Vec<PeerId>,
    /// The links whose caller has not said who it is, oldest first.
    newcomers: Vec<LinkKey>,
    /// The sessions that wait to call again.
    calling_later: Vec<PeerId>,
    /// The sessions that have memory to give back once they are quiet.
    untidy: Vec<PeerId>,
    tidy_at: Option<Instant>,
    /// Set while there is no descriptor to accept with.
    listen_again_at: Option<Instant>,
    silence: Silence,
    history: History,
    /// Set from the first step of a suspension on. Nothing is written to a session then.
    leaving: Option<Leaving>,
    /// No later than the end of the first wait for a suspended peer.
    absence_ends: Option<Instant>,
    /// No later than the first of all those times.
    chores_at: Option<Instant>,

    /// A child that was made without `fork` shares the sockets, and must not shut them down.
    process: u32,
}

impl TcpTransport {
    pub(crate) fn new(listener: Unshared, name: SocketAddr, key: Option<Key>, alarm: Alarm) -> Result<Self> {
        let timeout = peer_timeout()?;
        socket::keep_alive(&listener, timeout).map_err(|errno| Fault::system("cannot set up keepalive", errno))?;
        let poller = Poller::new(&listener).map_err(|errno| Fault::system("cannot set up epoll", errno))?;
        Ok(Self {
            name,
            key,
            listener,
            poller,
            links: Slab::new(),
            peers: Peers::default(),
            pool: Pool::default(),
            buffer: Vec::new(),
            attention: Attention::default(),
            round: 1,
            held: Vec::new(),
            blocked: Vec::new(),
            retry_alarm: alarm.sibling(),
            hold_alarm: alarm,
            retry_delay: transmit::FIRST_RETRY,
            news: Vec::new(),
            newcomers: Vec::new(),
            calling_later: Vec::new(),
            untidy: Vec::new(),
            tidy_at: None,
            listen_again_at: None,
            silence: Silence::new(timeout),
            history: History::new()?,
            leaving: None,
            absence_ends: None,
            chores_at: None,
            process: std::process::id(),
        })
    }

    fn announce(&self, message: impl std::fmt::Display) {
        ANNOUNCEMENTS.announce(format_args!("tcp endpoint {}: {message}", self.name));
    }
}

// SAFETY: a copied payload is read only during `send`. A lent one is read through its session's
// `Outbound`, which forgets it before it is released and is dropped before a failure is reported.
// The only foreign memory that is written is a landing, in the read that follows the request for it.
unsafe impl Transport for TcpTransport {
    fn address(&self) -> Address {
        self.name.into()
    }

    fn introduce(&mut self, peer: PeerId, address: &Address) -> Result<Route> {
        if self.peers.get(peer).is_none() {
            let address = socket_address(ErrorKind::Invalid, "address", address)?;
            self.peers.insert(peer, Session::new(address, self.name)).is_awaited = true;
            if let Err(fault) = self.call(peer) {
                self.peers.remove(peer);
                return Err(fault.into());
            }
        }
        let connected = self.peers.get(peer).is_some_and(|session| !session.is_awaited);
        Ok(Route { name: crate::NAME, copy_max: COPY_MAX, eager_max: MAX_EAGER_LEN, connected })
    }

    #[inline]
    unsafe fn send(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the contract is the same.
        unsafe { self.send_copy(peer, header, payload) }
    }

    unsafe fn lend(&mut self, peer: PeerId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        // SAFETY: the contract is the same.
        unsafe { self.send_loan(peer, header, payload, token) }
    }

    fn reclaim(&mut self, peer: PeerId, token: Token) {
        if self.peers.get(peer).is_some_and(|session| !session.outbound.reclaim(token)) {
            self.condemn(peer, Fault::new(ErrorKind::NoMemory, "there is no memory to copy a transfer under way"));
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        self.end_bursts();
        self.look_around(sink);
        if !self.news.is_empty() {
            self.report_news(sink);
        }
    }

    #[inline]
    fn flush(&mut self) {
        self.end_bursts();
        if !self.blocked.is_empty() && !self.retry_alarm.is_set() {
            self.retry_blocked();
        }
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.forget(peer);
    }

    fn release(&mut self, peer: PeerId) -> bool {
        self.peers.release(peer).then(|| self.history.forget_one()).is_some()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.descriptor()
    }

    fn arm(&mut self) -> bool {
        self.end_bursts();
        self.attention.sweep_next();
        self.chores_at = self.next_chore();
        self.poller.wake_at(self.chores_at);
        self.watch_all() && self.news.is_empty()
    }

    fn drain(&mut self, deadline: Deadline) {
        self.take_leave(deadline);
    }

    fn suspend(&mut self, sink: &mut impl Sink) -> Result<Departure> {
        self.step_back(sink)
    }

    fn resume(&mut self) -> Result<()> {
        self.come_back()
    }

    fn describe(&self, condition: &mut Condition) {
        self.state_condition(condition);
    }
}

impl Drop for TcpTransport {
    /// Peers must see the end even if a forked child holds the sockets.
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let _ = shutdown(&self.listener, Shutdown::Read);
            self.links.iter().for_each(|(_, link)| _ = shutdown(&link.socket, Shutdown::Write));
        }
    }
}
