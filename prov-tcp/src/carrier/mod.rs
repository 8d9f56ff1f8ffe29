//! The carrier of one endpoint: its listener and its connections.

mod attention;
mod chores;
mod connection;
mod dial;
mod ending;
mod listener;
mod poller;
mod receive;
#[cfg(test)]
mod tests;
mod transmit;
mod workers;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use fabric_core::settings::peer_timeout;
use fabric_core::sync::Unshared;
use fabric_core::{Address, Fault, Result};
use fabric_engine::carrier::{
    Blockers, Calls, ConnectionId, Dispatcher, End, Full, Inline, Payload, Properties, Salvage, Sink, Token,
};
use fabric_engine::{Carrier, Timer, Watcher};
use slab::Slab;

use crate::socket;
use crate::stream::Pool;
use attention::Attention;
use chores::Chores;
use connection::Connection;
use listener::Listener;
use poller::Poller;

/// Above this, waiting for an acknowledgement is cheaper than keeping a copy.
const COPY_MAX: usize = 128 << 10;

/// After how long a rail that carries nothing is found dead. Nothing waits for that but the user's wish to know.
const IDLE_RAIL_TIMEOUT: Duration = Duration::from_secs(5);

/// Moves one endpoint's frames over TCP. [`TcpNetwork`](crate::TcpNetwork) opens it.
pub struct TcpCarrier {
    name: SocketAddr,
    peer_timeout: Duration,
    listener: Listener,
    dispatcher: Option<Dispatcher>,
    /// The bound sockets of connected endpoints that have not dialled yet, by name.
    reserved: HashMap<SocketAddr, Unshared>,
    /// A connection's key is its number.
    connections: Slab<Box<Connection>>,
    poller: Poller,
    watcher: Watcher,
    attention: Attention,
    chores: Chores,
    pool: Pool,
    /// Where every connection is read to, but for payloads that land in place.
    buffer: Vec<u8>,

    /// Counts polls and flushes, each of which ends a burst.
    round: u64,
    /// The connections with frames that wait for the end of a burst, and the timer that ends the wait.
    held: Vec<usize>,
    hold_timer: Timer,
    /// The connections that have opened, or have written a loan, since the last poll.
    news: Vec<usize>,
    /// The coarse time at which a poll last looked at every socket.
    swept_tick: i64,
    /// What the engine has asked for since the last poll.
    is_armed: bool,
    is_roused: bool,
}

impl TcpCarrier {
    pub(crate) fn new(listener: Unshared, name: SocketAddr, timer: Timer) -> Result<Self> {
        let address = socket::local_address(&listener).map_err(|errno| Fault::system("cannot find the port", errno))?;
        let mut carrier = Self::without_listener(address, name, timer)?;
        carrier.listen_with(listener).map_err(|errno| Fault::system(format!("cannot listen on {address}"), errno))?;
        Ok(carrier)
    }

    fn without_listener(address: SocketAddr, name: SocketAddr, timer: Timer) -> Result<Self> {
        Ok(Self {
            name,
            peer_timeout: peer_timeout()?,
            listener: Listener::new(address),
            dispatcher: None,
            reserved: HashMap::new(),
            connections: Slab::new(),
            poller: Poller::new().map_err(|errno| Fault::system("cannot set up epoll", errno))?,
            watcher: timer.watcher(),
            attention: Attention::default(),
            chores: Chores::new(timer.sibling()),
            pool: Pool::default(),
            buffer: Vec::new(),
            round: 1,
            held: Vec::new(),
            hold_timer: timer,
            news: Vec::new(),
            swept_tick: 0,
            is_armed: false,
            is_roused: false,
        })
    }

    /// Takes a connection on, and returns its key.
    fn insert(&mut self, connection: Connection) -> rustix::io::Result<usize> {
        self.poller.add(&connection.socket, self.connections.vacant_key(), false)?;
        self.watcher.watch_hang_up(connection.socket.as_fd());
        self.attention.sweep_next();
        Ok(self.connections.insert(Box::new(connection)))
    }

    /// No socket tells of this, so the progress thread polls for whoever may be asleep.
    fn note_news(&mut self, key: usize) {
        if self.news.last() != Some(&key) {
            self.news.push(key);
        }
        if std::mem::take(&mut self.is_armed) {
            self.watcher.wake();
        }
    }

    #[cold]
    fn report_news(&mut self, sink: &mut impl Sink) {
        for key in self.news.drain(..) {
            if let Some(connection) = self.connections.get_mut(key) {
                connection.report(id(key), self.name, sink);
            }
        }
    }
}

#[inline(always)]
fn id(key: usize) -> ConnectionId {
    ConnectionId(key as u32)
}

// SAFETY: a copied payload is read only during `send` or `lend`. A larger one is read through its connection's
// `Outbound`, which forgets it before it is released, and goes when the connection is closed. The only
// foreign memory that is written is a landing, in the read that follows the request for it.
unsafe impl Carrier for TcpCarrier {
    fn address(&self) -> Address {
        self.name.into()
    }

    fn properties(&self) -> Properties {
        Properties {
            copy_max: COPY_MAX,
            retains: true,
            resets_on_input: true,
            survives_fork: true,
            ..Properties::new(crate::NAME)
        }
    }

    fn dial(&mut self, to: &Address, from: Option<&Address>) -> Result<ConnectionId, Box<End>> {
        self.dial_worker(to, from, 0)
    }

    fn dial_worker(&mut self, to: &Address, from: Option<&Address>, worker: u8) -> Result<ConnectionId, Box<End>> {
        self.start_connecting(to, from.and_then(Address::as_socket), worker).map(id)
    }

    fn branches(&self) -> bool {
        true
    }

    fn dispatch_with(&mut self, dispatcher: Dispatcher) {
        self.dispatcher = Some(dispatcher);
    }

    fn branch(&self, timer: Timer) -> Result<Option<Self>> {
        Self::without_listener(self.listener.address, self.name, timer).map(Some)
    }

    fn adopt(&mut self, socket: Unshared) {
        self.take_caller(socket);
    }

    #[inline]
    unsafe fn send(&mut self, connection: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the contract is the same.
        unsafe { self.send_copy(connection.index(), header, payload, false) }
    }

    #[inline(always)]
    fn send_inline(&mut self, connection: ConnectionId, frame: Inline<'_>) -> bool {
        let (header, bytes) = frame.parts();
        let payload = Payload { segments: &[bytes.into()], len: bytes.len() };
        // SAFETY: the payload is borrowed for the call.
        unsafe { self.send_copy(connection.index(), header, payload, false) }.is_ok()
    }

    #[inline]
    unsafe fn send_lazily(
        &mut self,
        connection: ConnectionId,
        header: &[u8],
        payload: Payload<'_>,
    ) -> Result<(), Full> {
        // SAFETY: the contract is the same.
        unsafe { self.send_copy(connection.index(), header, payload, true) }
    }

    unsafe fn lend(
        &mut self,
        connection: ConnectionId,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        // SAFETY: the contract is the same.
        unsafe { self.send_loan(connection.index(), header, payload, token) }
    }

    unsafe fn lend_lazily(
        &mut self,
        connection: ConnectionId,
        header: &[u8],
        payload: Payload<'_>,
        token: Token,
    ) -> Result<(), Full> {
        // SAFETY: the contract is the same.
        unsafe { self.send_lazy_loan(connection.index(), header, payload, token) }
    }

    fn reclaim(&mut self, connection: ConnectionId, token: Token, copy: Payload<'_>) {
        if let Some(connection) = self.connections.get_mut(connection.index()) {
            connection.outbound.reclaim(token, copy);
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        self.is_armed = false;
        self.end_bursts();
        self.look_around(sink);
        if !self.news.is_empty() {
            self.report_news(sink);
        }
    }

    fn rouse(&mut self) {
        self.is_roused = true;
        self.watch_all();
        self.attention.sweep_next();
    }

    #[inline]
    fn flush(&mut self) {
        self.end_bursts();
        if self.chores.have_expired() {
            self.do_chores_unpolled();
        }
    }

    fn undelivered(&mut self, connection: ConnectionId) -> usize {
        self.connections.get(connection.index()).map_or(0, |connection| connection.undelivered())
    }

    fn set_patience(&mut self, connection: ConnectionId, patience: Duration) {
        if let Some(connection) = self.connections.get_mut(connection.index())
            && connection.upkeep.set_patience(patience)
        {
            let _ = socket::keep_alive(&connection.socket, IDLE_RAIL_TIMEOUT.min(self.peer_timeout));
        }
    }

    fn shutdown(&mut self, connection: ConnectionId) {
        self.shut_down(connection.index());
    }

    fn close(&mut self, connection: ConnectionId, salvage: &mut dyn Salvage) {
        if self.connections.contains(connection.index()) {
            self.retire(connection.index());
            let Connection { socket, outbound, passes_to, .. } = *self.connections.remove(connection.index());
            outbound.salvage(salvage);
            if let Some((dispatcher, worker)) = self.dispatcher.as_ref().zip(passes_to) {
                dispatcher.pass(worker, socket);
            }
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.descriptor()
    }

    fn arm(&mut self) -> bool {
        self.end_bursts();
        self.attention.sweep_next();
        self.is_armed = self.watch_all() && self.news.is_empty();
        self.is_armed
    }

    fn admit(&mut self, calls: Calls) -> Result<()> {
        let address = self.listener.address;
        let (attempt, outcome) = match calls {
            Calls::Accept => ("listen", self.open_listener()),
            Calls::Defer => ("hold callers off", self.defer_callers()),
            Calls::Refuse => {
                self.close_listener();
                return Ok(());
            }
        };
        Ok(outcome.map_err(|errno| Fault::system(format!("cannot {attempt} on {address}"), errno))?)
    }

    fn reserve(&mut self, source: Option<&Address>) -> Result<Option<Address>> {
        self.reserve_name(source).map(|name| Some(name.into()))
    }

    fn unreserve(&mut self, name: &Address) {
        if let Some(name) = name.as_socket() {
            self.reserved.remove(&name);
        }
    }

    /// A checkpointer can save the listener and the reserved sockets as they are.
    fn check_suspension(&self) -> Result<()> {
        Ok(())
    }

    fn suspend(&mut self) -> Result<()> {
        let address = self.listener.address;
        Ok(self
            .detach_listener()
            .map_err(|errno| Fault::system(format!("cannot hold the port of {address}"), errno))?)
    }

    fn describe(&self, blockers: &mut Blockers) {
        blockers.holds(self.connections.len(), "TCP connection");
    }
}

impl Drop for TcpCarrier {
    fn drop(&mut self) {
        self.close_listener();
        let keys: Vec<_> = self.connections.iter().map(|(key, _)| key).collect();
        for key in keys {
            self.retire(key);
        }
    }
}
