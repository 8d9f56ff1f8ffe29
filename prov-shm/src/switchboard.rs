//! An endpoint's listener and connections, behind one descriptor.

mod suspension;

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use fabric_core::log::{self, Level, Subsystem, Throttle};
use fabric_core::sync::{Bell, Unshared};
use fabric_core::{Address, Error, ErrorKind, Fault, Result};
use fabric_engine::Alarm;
use fabric_engine::transport::PeerId;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::Shutdown;
use slab::Slab;

use crate::lane::{Deed, Farewell, Lane};
use crate::socket::{self, Heard, Terms};

const LISTENER: u64 = u64::MAX;
const BELL: u64 = u64::MAX - 1;

/// These bound one [`Switchboard::service`], whatever the peers do.
const BATCH: usize = 64;
const ROUNDS: usize = 128;

/// Checks the address in a greeting, and returns its one spelling.
pub type Canonical = Box<dyn Fn(&Address) -> Result<Address> + Send>;

/// The number of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Line(usize);

pub(crate) struct Connection {
    socket: OwnedFd,
    /// Orders the connections by age.
    serial: u64,
    greeted: bool,
    /// Whether it has left the epoll set to wait for a free descriptor.
    parked: bool,
    pub process: Option<libc::pid_t>,
    /// The address that was dialled, or else the one in the greeting.
    pub address: Option<Address>,
    pub peer: Option<PeerId>,
    /// The lane of a greeting, until the transport takes it.
    pub lane: Option<Box<(Lane, Terms)>>,
    /// Why nothing more will be heard.
    pub ended: Option<Error>,
}

/// Why a greeting was not sent.
pub(crate) enum Unsent {
    /// The peer's backlog is full.
    NotYet,
    /// The user has too many descriptors in flight, so no other greeting would go either.
    NoneYet,
    /// The peer is suspended.
    Suspended,
    Failed(Error),
}

pub(crate) struct Switchboard {
    pub connections: Slab<Connection>,
    address: Address,
    canonical: Canonical,
    epoll: OwnedFd,
    /// `None` while the endpoint is suspended.
    listener: Option<Unshared>,
    marker: Option<Unshared>,
    /// Whether a wake-up has found a peer gone, and the alarm that has that looked into.
    has_missed: Cell<bool>,
    alarm: Alarm,
    bell: Bell,
    serials: u64,
    listener_parked: bool,
    /// Whether anything is parked.
    short_of_descriptors: bool,
    /// Whether some connection has a lane to take or has ended.
    has_news: bool,
}

impl Switchboard {
    pub fn new(address: Address, canonical: Canonical, alarm: Alarm) -> Result<Self> {
        let listener =
            if socket::is_marked_suspended(&address) { Err(Errno::ADDRINUSE) } else { socket::listen(&address) };
        let listener = listener.map_err(|error| name_refused(&address, error))?;
        let bell = Bell::new()?;
        let watch = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            watch(&epoll, &listener, LISTENER)?;
            watch(&epoll, &bell, BELL)?;
            rustix::io::Result::Ok(epoll)
        };
        Ok(Self {
            connections: Slab::new(),
            address,
            canonical,
            epoll: watch().map_err(|error| Fault::system("cannot create an epoll set", error))?,
            listener: Some(listener),
            marker: None,
            has_missed: Cell::new(false),
            alarm,
            bell,
            serials: 0,
            listener_parked: false,
            short_of_descriptors: false,
            has_news: false,
        })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Readable while [`service`](Self::service) has work.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Makes the descriptor readable until the next service.
    pub fn ring(&self) {
        self.bell.ring();
    }

    pub fn get(&mut self, line: Line) -> Option<&mut Connection> {
        self.connections.get_mut(line.0)
    }

    /// The connections that `wanted` picks, oldest first.
    pub fn lines(&self, wanted: impl Fn(&Connection) -> bool) -> Vec<Line> {
        let mut lines: Vec<_> =
            self.connections.iter().filter(|entry| wanted(entry.1)).map(|entry| Line(entry.0)).collect();
        lines.sort_by_key(|line| self.connections[line.0].serial);
        lines
    }

    pub fn has_ended(&self, line: Line) -> bool {
        self.connections.get(line.0).is_none_or(|connection| connection.ended.is_some())
    }

    pub fn has_news(&self) -> bool {
        self.has_news
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Whether [`retry`](Self::retry) has anything to do.
    pub fn is_short_of_descriptors(&self) -> bool {
        self.short_of_descriptors
    }

    #[cold]
    pub fn wake(&self, line: Option<Line>) {
        if line.and_then(|line| self.connections.get(line.0)).is_some_and(|it| !socket::wake(&it.socket)) {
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

    /// Gives `peer`, at `address`, a lane.
    pub fn greet(
        &mut self,
        line: Line,
        (peer, address): (PeerId, &Address),
        deed: &Deed,
        terms: Terms,
    ) -> Result<(), Unsent> {
        let connection = &mut self.connections[line.0];
        match socket::greet(&connection.socket, &self.address, deed, terms) {
            Ok(()) => {
                connection.peer = Some(peer);
                Ok(())
            }
            Err(Errno::TOOMANYREFS) => Err(Unsent::NoneYet),
            // A peer that has hung up may have been suspended, which the next call will tell.
            Err(Errno::AGAIN | Errno::INTR | Errno::PIPE | Errno::CONNRESET) => Err(Unsent::NotYet),
            Err(error) => Err(Unsent::Failed(Fault::system(format!("cannot greet {address}"), error).into())),
        }
    }

    /// A connection to `address`: the one that it made, if any, to save a descriptor.
    pub fn find_or_dial(&mut self, address: &Address) -> Result<Line, Unsent> {
        let known = self.lines(|connection| connection.address.as_ref() == Some(address));
        let has_left = |line: &Line| {
            let offer = self.connections[line.0].lane.as_ref();
            offer.is_some_and(|offer| offer.0.controls().farewell() == Some(Farewell::Suspended))
        };
        // What an end means is settled first, so that a successor never gets its predecessor's lane.
        if known.iter().any(|line| self.has_ended(*line) && !has_left(line)) {
            return Err(Unsent::NotYet);
        }
        if let Some(&line) = known.iter().find(|&&line| !self.has_ended(line)) {
            return Ok(line);
        }
        // A peer that resumes listens before it removes its mark.
        let dial = || socket::connect(address);
        let dialled = match dial() {
            Err(Errno::CONNREFUSED) if socket::is_marked_suspended(address) => return Err(Unsent::Suspended),
            Err(Errno::CONNREFUSED) => dial(),
            dialled => dialled,
        };
        let socket = dialled.map_err(|error| match error {
            Errno::AGAIN => Unsent::NotYet,
            Errno::CONNREFUSED => Unsent::Failed(
                Fault::new(ErrorKind::ConnectionRefused, format!("no endpoint has the address {address}"))
                    .remedy("check that the peer is running, on this host and in this network namespace")
                    .into(),
            ),
            _ => Unsent::Failed(Fault::system(format!("cannot connect to {address}"), error).into()),
        })?;
        self.enter(socket, Some(address.clone())).map_err(Unsent::Failed)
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
                    line => again |= self.read(Line(line as usize)),
                }
            }
            if !again {
                return;
            }
        }
    }

    /// Takes up again what had to wait for a free descriptor.
    pub fn retry(&mut self) {
        if !std::mem::take(&mut self.short_of_descriptors) {
            return;
        }
        self.listener_parked = self.listener_parked
            && self.listener.as_ref().is_some_and(|listener| watch(&self.epoll, listener, LISTENER).is_err());
        self.short_of_descriptors = self.listener_parked;
        for (line, connection) in self.connections.iter_mut().filter(|entry| entry.1.parked) {
            connection.parked = watch(&self.epoll, &connection.socket, line as u64).is_err();
            self.short_of_descriptors |= connection.parked;
        }
        self.service();
    }

    pub fn close(&mut self, line: Line) {
        if let Some(connection) = self.connections.try_remove(line.0) {
            // Closing alone does neither while a forked child has the socket too.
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

    fn enter(&mut self, socket: OwnedFd, address: Option<Address>) -> Result<Line> {
        let process = socket::check_owner(&socket)?;
        let line = self.connections.vacant_key();
        watch(&self.epoll, &socket, line as u64).map_err(|error| Fault::system("cannot watch a socket", error))?;
        self.serials += 1;
        self.connections.insert(Connection {
            socket,
            serial: self.serials,
            greeted: false,
            parked: false,
            process,
            address,
            peer: None,
            lane: None,
            ended: None,
        });
        Ok(Line(line))
    }

    fn accept(&mut self) -> bool {
        for _ in 0..BATCH {
            match self.listener.as_ref().map_or(Err(Errno::AGAIN), socket::accept) {
                Ok(socket) => match self.enter(socket, None) {
                    Ok(line) => _ = self.read(line),
                    Err(error) => self.log_refusal(error),
                },
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(error) => {
                    self.listener.iter().for_each(|listener| _ = epoll::delete(&self.epoll, listener));
                    self.listener_parked = true;
                    self.run_short(error);
                    break;
                }
            }
        }
        true
    }

    /// Returns whether there was more than wake-ups.
    fn read(&mut self, line: Line) -> bool {
        let Some(connection) = self.connections.get_mut(line.0) else { return false };
        let mut eventful = false;
        for _ in 0..BATCH {
            let ended = match socket::hear(&connection.socket, connection.greeted) {
                Ok(Heard::Nothing) => break,
                Ok(Heard::WakeUp) => continue,
                Ok(Heard::Greeting(address, lane, terms)) => match (self.canonical)(&address) {
                    Ok(address) => {
                        connection.address.get_or_insert(address);
                        (connection.greeted, connection.lane) = (true, Some(Box::new((lane, terms))));
                        eventful = true;
                        continue;
                    }
                    Err(error) => {
                        Fault::new(ErrorKind::Protocol, "the peer's greeting has a bad address").cause(error).into()
                    }
                },
                Ok(Heard::NoDescriptor) => {
                    let _ = epoll::delete(&self.epoll, &connection.socket);
                    connection.parked = true;
                    self.run_short(Errno::MFILE);
                    return false;
                }
                Ok(Heard::HangUp) => {
                    Fault::new(ErrorKind::ConnectionReset, "the peer has closed its endpoint or died").into()
                }
                Err(error) => error,
            };
            let _ = epoll::delete(&self.epoll, &connection.socket);
            connection.ended = Some(ended);
            eventful = true;
            break;
        }
        self.has_news |= eventful;
        eventful
    }

    pub fn log_refusal(&self, error: Error) {
        let message = format_args!("{} refused a caller: {error}", self.address);
        log::write(crate::NAME, Level::Warn, Subsystem::EndpointControl, message);
    }

    fn run_short(&mut self, error: Errno) {
        static THROTTLE: Throttle = Throttle::new();
        self.short_of_descriptors = true;
        THROTTLE.announce(Error::from(Fault::system(format!("{} keeps a new peer waiting", self.address), error)));
    }
}

fn name_refused(address: &Address, error: Errno) -> Fault {
    let fault = Fault::system(format!("cannot take the name {address}"), error);
    if error == Errno::ADDRINUSE { fault.remedy("close the endpoint that has it, or pick another") } else { fault }
}

fn watch(epoll: &OwnedFd, source: impl AsFd, key: u64) -> Result<(), Errno> {
    epoll::add(epoll, source, epoll::EventData::new_u64(key), epoll::EventFlags::IN)
}
