//! An endpoint's listener and connections, behind one descriptor.

mod calling;
mod directory;
mod strangers;
mod suspension;

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use fabric_core::log::Throttle;
use fabric_core::sync::{Bell, Unshared};
use fabric_core::{Address, Error, ErrorKind, Fault, Result};
use fabric_engine::Alarm;
use fabric_engine::transport::PeerId;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::Shutdown;

pub(crate) use calling::Unsent;
use directory::Directory;
pub(crate) use directory::{Connection, Line};

use crate::greeting::{self, Greeting, Identity};
use crate::socket::{self, Heard, Mark};

const LISTENER: u64 = u64::MAX;
const BELL: u64 = u64::MAX - 1;

/// These bound one [`Switchboard::service`], whatever the peers do.
const BATCH: usize = 64;
const ROUNDS: usize = 128;

pub(crate) struct Switchboard {
    pub lines: Directory,
    /// The peers that have sent a wake-up, until the transport takes them.
    pub wakers: Vec<PeerId>,
    identity: Identity,
    epoll: OwnedFd,
    /// `None` while the endpoint is suspended.
    listener: Option<Unshared>,
    marker: Option<Unshared>,
    _key_marker: Option<Unshared>,
    /// Whether a wake-up has found a peer gone, and the alarm that has that looked into.
    has_missed: Cell<bool>,
    alarm: Alarm,
    bell: Bell,
    /// What has left the epoll set to wait for a free descriptor, or for memory.
    parked: BTreeSet<Line>,
    listener_parked: bool,
    /// Oldest first.
    silent: VecDeque<strangers::Silent>,
    /// Whether some connection has a lane to take or has ended.
    has_news: bool,
}

impl Switchboard {
    pub fn new(identity: Identity, alarm: Alarm) -> Result<Self> {
        let address = &identity.address;
        let mark = || identity.key.as_ref().map(|_| Mark::Keyed.leave_at(address)).transpose();
        let listening =
            if Mark::Suspended.is_at(address) { Err(Errno::ADDRINUSE) } else { socket::listen(address, mark) };
        let (listener, key_marker) = listening.map_err(|error| name_refused(address, error))?;
        let bell = Bell::new()?;
        let watch = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            watch(&epoll, &listener, LISTENER)?;
            watch(&epoll, &bell, BELL)?;
            rustix::io::Result::Ok(epoll)
        };
        Ok(Self {
            lines: Directory::default(),
            wakers: Vec::new(),
            _key_marker: key_marker,
            identity,
            epoll: watch().map_err(|error| Fault::system("cannot create an epoll set", error))?,
            listener: Some(listener),
            marker: None,
            has_missed: Cell::new(false),
            alarm,
            bell,
            parked: BTreeSet::new(),
            listener_parked: false,
            silent: VecDeque::new(),
            has_news: false,
        })
    }

    pub fn address(&self) -> &Address {
        &self.identity.address
    }

    /// Readable while [`service`](Self::service) has work.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Makes the descriptor readable until the next service.
    pub fn ring(&self) {
        self.bell.ring();
    }

    pub fn has_news(&self) -> bool {
        self.has_news
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Whether [`retry`](Self::retry) has anything to do.
    pub fn has_parked(&self) -> bool {
        self.listener_parked || !self.parked.is_empty()
    }

    #[cold]
    pub fn wake(&self, line: Option<Line>) {
        if line.and_then(|line| self.lines.get(line)).is_some_and(|it| !socket::wake(&it.socket)) {
            self.has_missed.set(true);
            _ = self.alarm.set(std::time::Duration::ZERO);
        }
    }

    #[inline(always)]
    pub fn has_missed(&self) -> bool {
        self.has_missed.get()
    }

    pub fn take_missed(&mut self) -> bool {
        self.has_missed.take()
    }

    /// Accepts and reads until a round brings nothing new. So whatever a peer did before it hung
    /// up, or before it called again, is known together with that.
    pub fn service(&mut self) {
        for _ in 0..ROUNDS {
            let mut room = [MaybeUninit::uninit(); BATCH];
            let Ok((events, _)) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) else { return };
            let mut again = events.len() == BATCH;
            for event in events {
                match { event.data }.u64() {
                    BELL => self.bell.clear(),
                    LISTENER => again |= self.accept(),
                    line => again |= self.read(Line(line as u32)),
                }
            }
            if !again {
                return;
            }
        }
    }

    /// Takes up again what had to wait.
    pub fn retry(&mut self) {
        self.listener_parked = self.listener_parked
            && self.listener.as_ref().is_some_and(|listener| watch(&self.epoll, listener, LISTENER).is_err());
        let fails = |line: Line, socket| watch(&self.epoll, socket, line.0.into()).is_err();
        self.parked
            .retain(|&line| self.lines.get(line).is_some_and(|it| it.ended.is_none() && fails(line, &it.socket)));
        self.service();
    }

    pub fn close(&mut self, line: Line) {
        if let Some(connection) = self.lines.remove(line) {
            self.parked.remove(&line);
            // Closing alone does neither while a child has the socket too, between `vfork` and `exec`.
            let _ = epoll::delete(&self.epoll, &connection.socket);
            let _ = rustix::net::shutdown(&connection.socket, Shutdown::Both);
        }
    }

    /// Refuses later calls, and hangs up on those that wait.
    pub fn stop_listening(&mut self) {
        if let Some(listener) = self.listener.take() {
            let _ = epoll::delete(&self.epoll, &listener);
            let _ = rustix::net::shutdown(&listener, Shutdown::Both);
            while socket::accept(&listener).is_ok() {}
        }
    }

    fn enter(&mut self, socket: Unshared) -> Result<Line> {
        let process = socket::check_owner(&socket)?;
        let line = self.lines.insert(socket, process);
        // A caller may have handed over its lane already.
        if let Some(Err(error)) = self.lines.get(line).map(|it| watch(&self.epoll, &it.socket, line.0.into())) {
            self.park(line, Fault::system("cannot watch a socket", error).into());
        }
        Ok(line)
    }

    fn accept(&mut self) -> bool {
        for _ in 0..BATCH {
            match self.listener.as_ref().map_or(Err(Errno::AGAIN), socket::accept) {
                Ok(socket) => match self.enter(socket) {
                    Ok(line) => {
                        self.read(line);
                        self.await_greeting(line);
                    }
                    Err(error) => self.log_other_user(error),
                },
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(error) => {
                    self.listener.iter().for_each(|listener| _ = epoll::delete(&self.epoll, listener));
                    self.listener_parked = true;
                    self.announce_shortage(Fault::system("cannot take a call", error).into());
                    break;
                }
            }
        }
        true
    }

    /// Returns whether there was more than wake-ups.
    fn read(&mut self, line: Line) -> bool {
        let mut eventful = false;
        for _ in 0..BATCH {
            let Some(connection) = self.lines.get_mut(line).filter(|it| it.ended.is_none()) else { break };
            let ended = match socket::hear(&connection.socket, (!connection.greeted).then_some(&self.identity)) {
                Ok(Heard::Nothing) => break,
                Ok(Heard::Interruption) => continue,
                Ok(Heard::Excuse) => {
                    connection.is_excused = true;
                    continue;
                }
                Ok(Heard::WakeUp) if connection.address().is_none() => greeting::stray().into(),
                Ok(Heard::WakeUp) => {
                    self.wakers.extend(connection.peer().filter(|peer| self.wakers.last() != Some(peer)));
                    continue;
                }
                Ok(Heard::Greeting(Greeting { from, lane, terms })) => {
                    (connection.greeted, connection.lane) = (true, Some(Box::new((lane, terms))));
                    self.lines.name(line, from);
                    eventful = true;
                    continue;
                }
                Ok(Heard::Shortage(error)) => {
                    self.park(line, error);
                    break;
                }
                Ok(Heard::HangUp) => {
                    Fault::new(ErrorKind::ConnectionReset, "the peer has closed its endpoint or died").into()
                }
                Err(error) => error,
            };
            let _ = epoll::delete(&self.epoll, &connection.socket);
            connection.ended = Some(ended);
            eventful = true;
        }
        if eventful {
            self.lines.note_event(line);
            self.has_news = true;
        }
        eventful
    }

    fn park(&mut self, line: Line, error: Error) {
        self.lines.get(line).inspect(|connection| _ = epoll::delete(&self.epoll, &connection.socket));
        self.parked.insert(line);
        self.announce_shortage(error);
    }

    fn announce_shortage(&self, error: Error) {
        static LINES: Throttle = Throttle::new();
        LINES.announce(format_args!("{} keeps a new peer waiting: {error}", self.address()));
    }
}

fn name_refused(address: &Address, error: Errno) -> Fault {
    let fault = Fault::system(format!("cannot take the name {address}"), error);
    if error == Errno::ADDRINUSE { fault.remedy("close the endpoint that has it, or pick another") } else { fault }
}

fn watch(epoll: &OwnedFd, source: impl AsFd, key: u64) -> Result<(), Errno> {
    epoll::add(epoll, source, epoll::EventData::new_u64(key), epoll::EventFlags::IN)
}
