//! The connection manager: an endpoint's sockets, behind one descriptor. It also numbers the connections.

mod dialling;
mod interrupts;
mod listening;

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use fabric_core::log::Throttle;
use fabric_core::sync::{Bell, Unshared};
use fabric_core::{Address, Error, ErrorKind, Fault, Result};
use fabric_engine::Watcher;
use fabric_engine::carrier::{Calls, Cause, ConnectionId, Dispatcher, End};
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::io::Errno;
use rustix::net::Shutdown;
use slab::Slab;

use crate::event::{Event, Events};
use crate::socket::{self, Heard, Note};

const LISTENER: u64 = u64::MAX;
const BELL: u64 = u64::MAX - 1;
const INTERRUPTS: u64 = u64::MAX - 2;

/// These bound one [`Manager::service`], whatever the peers do.
const BATCH: usize = 64;
const ROUNDS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Its greeting could not be sent yet.
    Dialling,
    /// A caller that the engine has not been told of, and so cannot time out while its greeting has to wait.
    Unreported,
    /// A caller that has not greeted.
    Silent,
    Open,
    Ended,
}

struct Connection {
    socket: Option<Unshared>,
    process: Option<libc::pid_t>,
    stage: Stage,
}

pub(crate) struct Manager {
    pub events: Events,
    address: Address,
    connections: Slab<Connection>,
    pub dispatcher: Option<Dispatcher>,
    /// The connections that are still dialling, and which address and worker.
    dials: Vec<(ConnectionId, (Address, u8))>,
    epoll: OwnedFd,
    watcher: Watcher,
    bell: Bell,
    listener: Option<Unshared>,
    /// Tells callers of a suspension.
    marker: Option<Unshared>,
    /// The number in the socket's name, and the socket.
    interrupts: Option<(u64, Unshared)>,
    is_interrupted: bool,
    /// What has left the epoll set to wait for a free descriptor, or for memory, by its key there.
    stalled: BTreeSet<u64>,
}

impl Manager {
    pub fn new(address: Address, watcher: Watcher, calls: Calls) -> Result<Self> {
        let bell = Bell::new()?;
        let epoll = fabric_core::system::epoll().and_then(|it| watch(&it, &bell, BELL).map(|()| it));
        let mut manager = Self {
            events: Events::new(),
            address,
            connections: Slab::new(),
            dispatcher: None,
            dials: Vec::new(),
            epoll: epoll.map_err(|error| Fault::system("cannot create an epoll set", error))?,
            watcher,
            bell,
            listener: None,
            marker: None,
            interrupts: None,
            is_interrupted: false,
            stalled: BTreeSet::new(),
        };
        manager.open_interrupts()?;
        manager.admit(calls)?;
        Ok(manager)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The number of connections.
    pub fn len(&self) -> usize {
        self.connections.len()
    }

    /// The process at the other end, if it is in this PID namespace.
    pub fn process(&self, id: ConnectionId) -> Option<libc::pid_t> {
        self.connections.get(id.index())?.process
    }

    /// Readable while [`service`](Self::service) has work.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Makes the descriptor readable until the next service.
    pub fn ring(&self) {
        self.bell.ring();
    }

    #[cold]
    pub fn wake_peer(&self, id: ConnectionId) {
        if let Some(socket) = self.socket(id) {
            socket::wake(socket);
        }
    }

    #[cold]
    pub fn send_note(&self, id: ConnectionId, note: &Note, file: Option<BorrowedFd<'_>>) {
        if let Some(socket) = self.socket(id) {
            note.send(socket, file);
        }
    }

    /// Sleeps for a moment. Returns `false` once the peer has disconnected or died.
    pub fn nap_while_connected(&self, id: ConnectionId) -> bool {
        let moment = Timespec { tv_sec: 0, tv_nsec: 20_000 };
        let nap = |socket| rustix::event::poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&moment));
        self.socket(id).is_some_and(|socket| !matches!(nap(socket), Ok(1..)))
    }

    /// Accepts callers and reads the sockets.
    pub fn service(&mut self) {
        for _ in 0..ROUNDS {
            let mut room = [MaybeUninit::uninit(); BATCH];
            let Ok((events, _)) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) else { return };
            let mut has_more = events.len() == BATCH;
            for event in events {
                match { event.data }.u64() {
                    BELL => self.bell.clear(),
                    INTERRUPTS => has_more |= self.take_interrupts(),
                    LISTENER => has_more |= self.accept_some(),
                    id => has_more |= self.read(ConnectionId(id as u32)),
                }
            }
            if !has_more {
                return;
            }
        }
        self.watcher.wake();
    }

    /// Whether [`retry`](Self::retry) has anything to do.
    pub fn must_retry(&self) -> bool {
        !self.dials.is_empty() || !self.stalled.is_empty()
    }

    /// Takes up again what had to wait, and asks for a poll if that has work now.
    pub fn retry(&mut self) {
        let (events, stalled) = (self.events.len(), std::mem::take(&mut self.stalled));
        self.redial();
        for &key in &stalled {
            self.watch(key);
        }
        if self.events.len() > events || !stalled.is_empty() {
            self.watcher.wake();
        }
    }

    /// Disconnects. What the peer had sent by then, a greeting above all, is still read.
    pub fn shutdown(&mut self, id: ConnectionId) {
        match self.connections.get(id.index()) {
            Some(Connection { stage: Stage::Dialling, .. }) => self.end(id, closed()),
            Some(Connection { socket: Some(socket), .. }) => _ = rustix::net::shutdown(socket, Shutdown::Both),
            _ => {}
        }
    }

    /// Disconnects and reports the end, unless there has been one.
    pub fn end(&mut self, id: ConnectionId, end: Box<End>) {
        if self.disconnect(id) {
            self.events.push_back((id, Event::Ended(end)));
        }
    }

    /// Disconnects, and frees the number.
    pub fn close(&mut self, id: ConnectionId) {
        self.disconnect(id);
        self.connections.try_remove(id.index());
        self.events.retain(|event| event.0 != id);
    }

    /// Returns `false` if it had ended already.
    fn disconnect(&mut self, id: ConnectionId) -> bool {
        let Some(connection) = self.connections.get_mut(id.index()) else { return false };
        let stage = std::mem::replace(&mut connection.stage, Stage::Ended);
        if let Some(socket) = connection.socket.take() {
            self.retire(&socket, id.0.into());
        }
        if stage == Stage::Dialling {
            self.dials.retain(|dial| dial.0 != id);
        }
        stage != Stage::Ended
    }

    /// Closing alone does none of this while a child has the socket too, between `vfork` and `exec`.
    fn retire(&mut self, socket: &Unshared, key: u64) {
        self.stalled.remove(&key);
        self.watcher.forget(socket.as_fd());
        _ = epoll::delete(&self.epoll, socket);
        _ = rustix::net::shutdown(socket, Shutdown::Both);
    }

    fn socket(&self, id: ConnectionId) -> Option<&Unshared> {
        self.connections.get(id.index())?.socket.as_ref()
    }

    fn source(&self, key: u64) -> Option<&Unshared> {
        if key == LISTENER { self.listener.as_ref() } else { self.socket(ConnectionId(key as u32)) }
    }

    /// Has polls read a new connection's socket, and the watcher wait for its end.
    fn enter(&mut self, id: ConnectionId) {
        if let Some(socket) = self.socket(id) {
            self.watcher.watch_hang_up(socket.as_fd());
        }
        self.watch(id.0.into());
    }

    fn watch(&mut self, key: u64) {
        if let Some(Err(error)) = self.source(key).map(|socket| watch(&self.epoll, socket, key)) {
            self.stall(key, Fault::system("cannot watch a socket", error).into());
        }
    }

    fn stall(&mut self, key: u64, error: Error) {
        static LINES: Throttle = Throttle::new();
        if let Some(socket) = self.source(key) {
            _ = epoll::delete(&self.epoll, socket);
        }
        self.stalled.insert(key);
        LINES.announce(format_args!("{} keeps a new peer waiting: {error}", self.address));
    }

    /// Returns whether there may be more to read.
    fn read(&mut self, id: ConnectionId) -> bool {
        for _ in 0..BATCH {
            let Some(Connection { socket: Some(socket), process, stage }) = self.connections.get_mut(id.index()) else {
                return false;
            };
            let heard = socket::hear(socket, *process, *stage != Stage::Open, self.dispatcher.as_ref());
            if *stage == Stage::Unreported && matches!(heard, Ok(Heard::Nothing | Heard::Greeting(_)) | Err(_)) {
                *stage = Stage::Silent;
                self.events.push_back((id, Event::Accepted));
            }
            match heard {
                Ok(Heard::Nothing) => return false,
                Ok(Heard::Interruption) => {}
                Ok(Heard::WakeUp) if matches!(self.events.back(), Some((last, Event::Woken)) if *last == id) => {}
                Ok(Heard::WakeUp) => self.events.push_back((id, Event::Woken)),
                Ok(Heard::Note(note, file)) => self.events.push_back((id, Event::Noted(Box::new(note), file))),
                Ok(Heard::Greeting(lane)) => {
                    *stage = Stage::Open;
                    self.events.push_back((id, Event::Greeted(lane)));
                }
                Ok(Heard::Elsewhere(worker)) => self.pass_on(id, worker),
                Ok(Heard::Shortage(error)) => {
                    self.stall(id.0.into(), error);
                    return false;
                }
                Ok(Heard::HangUp) if *stage == Stage::Unreported => self.close(id),
                Ok(Heard::HangUp) => self.end(id, closed()),
                Err(error) => self.end(id, End::new(Cause::Fatal, error.into_fault())),
            }
        }
        true
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        // First, so that a peer that sees its connection end cannot call again.
        self.stop_listening();
        self.close_interrupts();
        for (id, connection) in std::mem::take(&mut self.connections) {
            if let Some(socket) = connection.socket {
                self.retire(&socket, id as u64);
            }
        }
    }
}

fn closed() -> Box<End> {
    End::new(Cause::Closed, Fault::new(ErrorKind::ConnectionReset, "the peer has closed its endpoint or died"))
}

fn watch(epoll: &OwnedFd, source: impl AsFd, key: u64) -> Result<(), Errno> {
    epoll::add(epoll, source, epoll::EventData::new_u64(key), epoll::EventFlags::IN)
}
