//! A NIC's sockets: the listener, and one for each connection.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_core::log::Throttle;
use fabric_core::sync::{Deadline, wait_readable};
use fabric_core::{Error, Fault};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use slab::Slab;

use super::greeting::{Greeting, Objection};
use super::mailbox::Mailbox;
use super::packet::{self, MAX_PACKET_LEN, PIECE_LEN, Reply, WINDOW};
use super::socket::{Heard, Socket};
use super::target::answer;
use super::{Connection, Name};

/// The epoll keys that are no connection's.
const LISTENER: u64 = u64::MAX;
const NUDGE: u64 = u64::MAX - 1;

/// The most sockets in a turn, and the most packets of each.
const SOCKETS: usize = 32;
const PACKETS: usize = 16;

/// How soon peers are tried again that the process had no descriptor or memory for.
const RETRY: Duration = Duration::from_millis(10);

/// A peer that has to wait must not keep the thread awake, so only new input from it is reported.
const EDGES: EventFlags = EventFlags::IN.union(EventFlags::ET);

/// What the NIC's owner is told.
pub(super) enum Report {
    Accepted(Connection),
    /// The peer's greeting has come. An accepted connection gets its own mailbox only now.
    Greeted {
        connection: Connection,
        peer: Name,
        socket: Arc<Socket>,
        inbound: Mailbox,
        outbound: Option<Mailbox>,
    },
    /// A mailbox that was watched has a message or a credit.
    Rang(Connection),
    Replied(Connection, Vec<u8>),
    Ended(Connection, Option<Objection>),
}

impl Report {
    fn connection(&self) -> Connection {
        let (Self::Accepted(connection)
        | Self::Greeted { connection, .. }
        | Self::Rang(connection)
        | Self::Replied(connection, _)
        | Self::Ended(connection, _)) = *self;
        connection
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// This side has greeted, and the peer has not.
    Dialled,
    /// Neither has greeted.
    Accepted,
    Open,
    Ended,
}

struct Entry {
    socket: Arc<Socket>,
    stage: Stage,
    /// Of the reports that have not been taken: whether one is a ring, and the cost of the replies.
    has_rung: bool,
    replies: usize,
}

pub(super) struct Connections {
    own: Greeting,
    epoll: Arc<OwnedFd>,
    listener: Option<Socket>,
    entries: Slab<Entry>,
    /// The connections whose greetings wait for a descriptor or for memory.
    waiting: BTreeSet<usize>,
    retry_at: Option<Instant>,
    reports: Vec<Report>,
    /// A connection has been accepted, or has ended.
    has_changed: bool,
    packet: Vec<u8>,
    reply: Vec<u8>,
}

impl Connections {
    pub fn new(own: Greeting, nudge: BorrowedFd<'_>) -> Result<Self, Errno> {
        let epoll = Arc::new(fabric_core::system::epoll()?);
        epoll::add(&epoll, nudge, EventData::new_u64(NUDGE), EventFlags::IN)?;
        let (listener, entries, waiting, retry_at, reports, has_changed) = Default::default();
        let (packet, reply) = (vec![0; MAX_PACKET_LEN], vec![0; PIECE_LEN]);
        Ok(Self { own, epoll, listener, entries, waiting, retry_at, reports, has_changed, packet, reply })
    }

    pub fn epoll(&self) -> Arc<OwnedFd> {
        self.epoll.clone()
    }

    /// When there is work with no word from a peer.
    pub fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    pub fn has_reports(&self) -> bool {
        !self.reports.is_empty()
    }

    pub fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub fn take_reports(&mut self) -> Vec<Report> {
        for report in &self.reports {
            let entry = &mut self.entries[report.connection().index()];
            (entry.has_rung, entry.replies) = (false, 0);
        }
        std::mem::take(&mut self.reports)
    }

    pub fn is_listening(&self) -> bool {
        self.listener.is_some()
    }

    pub fn listen(&mut self, name: Name) -> Result<(), Errno> {
        let listener = Socket::listen(name)?;
        epoll::add(&self.epoll, &listener, EventData::new_u64(LISTENER), EDGES)?;
        (self.listener, self.own.name) = (Some(listener), name);
        Ok(())
    }

    /// Accepts those who have connected already, and frees the name.
    pub fn stop_listening(&mut self) {
        if let Some(listener) = &self.listener {
            listener.shutdown();
            _ = epoll::delete(&self.epoll, listener);
            self.admit();
            // One that the thread has accepted may have greeted since.
            self.catch_up();
            self.listener = None;
        }
    }

    pub fn connect(&mut self, peer: Name) -> Result<(Connection, Arc<Socket>, Mailbox), Errno> {
        let socket = Socket::connect(peer)?;
        let mailbox = self.greet(&socket)?;
        let key = self.insert(socket, Stage::Dialled)?;
        Ok((Connection(key as u32), self.entries[key].socket.clone(), mailbox))
    }

    /// Ends a connection, after all that the peer has sent by now.
    pub fn shutdown(&mut self, connection: Connection) {
        let Some(entry) = self.entries.get(connection.index()) else { return };
        entry.socket.shutdown();
        _ = self.serve(connection.index(), usize::MAX);
        self.end(connection.index(), None);
    }

    /// Frees a connection's number. None of its transactions is answered after this.
    pub fn remove(&mut self, connection: Connection) {
        if let Some(entry) = self.entries.try_remove(connection.index()) {
            _ = epoll::delete(&self.epoll, &entry.socket);
            entry.socket.shutdown();
            self.waiting.remove(&connection.index());
            self.reports.retain(|report| report.connection() != connection);
        }
    }

    /// One turn of the thread. Returns how many descriptors were ready.
    pub fn serve_ready(&mut self, clear_nudge: impl Fn()) -> usize {
        let mut room = [MaybeUninit::<epoll::Event>::uninit(); SOCKETS];
        let ready = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default()));
        let events = ready.map(|(events, _)| &*events).unwrap_or_default();
        let mut must_admit = self.retry_at.is_some_and(|due| due <= Instant::now());
        for event in events {
            match event.data.u64() {
                LISTENER => must_admit = true,
                NUDGE => clear_nudge(),
                key => must_admit |= self.serve(key as usize, PACKETS).is_err(),
            }
        }
        if must_admit {
            self.admit();
        }
        events.len()
    }

    /// Takes in every caller, greeting and end that has come by now.
    pub fn catch_up(&mut self) {
        for _ in 0..=self.entries.len() / SOCKETS + 1 {
            if self.serve_ready(|| {}) < SOCKETS {
                break;
            }
        }
    }

    /// Lets in all who wait, as far as the process has the means.
    fn admit(&mut self) {
        static LINES: Throttle = Throttle::new();
        let waiting = std::mem::take(&mut self.waiting);
        let greeted = waiting.into_iter().map(|key| self.serve(key, PACKETS)).fold(Ok(()), Result::and);
        let outcome = greeted.and_then(|()| self.accept_all());
        if let (Err(error), None) = (outcome, self.retry_at) {
            let reason = format_args!("{}, at {}, keeps a new peer waiting", crate::NAME, self.own.name);
            LINES.announce(Error::from(Fault::system(reason, error)));
        }
        self.retry_at = outcome.err().map(|_| Instant::now() + RETRY);
    }

    fn accept_all(&mut self) -> Result<(), Errno> {
        while let Some(listener) = &self.listener {
            match listener.accept() {
                Ok(socket) => {
                    let is_foreign = socket.is_foreign();
                    let key = self.insert(socket, Stage::Accepted)?;
                    self.reports.push(Report::Accepted(Connection(key as u32)));
                    self.has_changed = true;
                    if is_foreign {
                        self.end(key, Some(Objection::OtherUser));
                    }
                    self.serve(key, PACKETS)?;
                }
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                // The kernel looks for a descriptor before it looks for a caller.
                Err(_) if !wait_readable(listener.as_fd(), Deadline::after(Some(Duration::ZERO))) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn insert(&mut self, socket: Socket, stage: Stage) -> Result<usize, Errno> {
        epoll::add(&self.epoll, &socket, EventData::new_u64(self.entries.vacant_key() as u64), EDGES)?;
        Ok(self.entries.insert(Entry { socket: Arc::new(socket), stage, has_rung: false, replies: 0 }))
    }

    pub fn end(&mut self, key: usize, objection: Option<Objection>) {
        let entry = &mut self.entries[key];
        if std::mem::replace(&mut entry.stage, Stage::Ended) != Stage::Ended {
            _ = epoll::delete(&self.epoll, &entry.socket);
            entry.socket.shutdown();
            self.reports.push(Report::Ended(Connection(key as u32), objection));
            self.has_changed = true;
        }
    }

    /// Sends this side's greeting, with a new mailbox.
    fn greet(&self, socket: &Socket) -> Result<Mailbox, Errno> {
        let (mailbox, file) = Mailbox::create(self.own.shape)?;
        match socket.send(&self.own.to_bytes(), &[], Some(file.as_fd())) {
            // The end of a peer that has gone is read in its turn.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(mailbox),
            Err(error) => Err(error),
        }
    }

    /// Reads the peer's greeting, if it has come. An error leaves that for another try.
    fn take_greeting(&mut self, key: usize) -> Result<(), Errno> {
        let (socket, is_accepted) = (self.entries[key].socket.clone(), self.entries[key].stage == Stage::Accepted);
        let (len, file) = match socket.peek(&mut self.packet) {
            Heard::Nothing => return Ok(()),
            Heard::HangUp => {
                self.end(key, None);
                return Ok(());
            }
            Heard::Packet(len, file) => (len, file.transpose()?),
        };
        let objection = match Greeting::read(&self.packet[..len], self.own.credentials) {
            Ok(greeting) => match file.map(|file| Mailbox::map(file.as_fd(), greeting.shape)) {
                Some(Ok(inbound)) => {
                    let outbound = is_accepted.then(|| self.greet(&socket)).transpose()?;
                    socket.hear(&mut self.packet);
                    _ = epoll::modify(&self.epoll, &socket, EventData::new_u64(key as u64), EventFlags::IN);
                    self.entries[key].stage = Stage::Open;
                    let (connection, peer) = (Connection(key as u32), greeting.name);
                    self.reports.push(Report::Greeted { connection, peer, socket, inbound, outbound });
                    return Ok(());
                }
                Some(Err(Errno::NOMEM)) => return Err(Errno::NOMEM),
                _ => Objection::NoMailbox,
            },
            Err(objection) => objection,
        };
        if is_accepted && matches!(objection, Objection::OtherJob | Objection::OtherVersion) {
            // From this the caller comes to the same objection, and does not try again.
            _ = socket.send(&self.own.to_bytes(), &[], None);
        }
        self.end(key, Some(objection));
        Ok(())
    }

    /// Reads up to so many packets. An error says that the greeting waits.
    fn serve(&mut self, key: usize, packets: usize) -> Result<(), Errno> {
        if matches!(self.entries[key].stage, Stage::Dialled | Stage::Accepted) {
            self.take_greeting(key).inspect_err(|_| _ = self.waiting.insert(key))?;
        }
        let connection = Connection(key as u32);
        for _ in 0..packets {
            let Entry { socket, stage: Stage::Open, has_rung, replies } = &mut self.entries[key] else { break };
            match socket.hear(&mut self.packet) {
                Heard::Nothing => break,
                Heard::HangUp => self.end(key, None),
                Heard::Packet(1, _) => {
                    if !std::mem::replace(has_rung, true) {
                        self.reports.push(Report::Rang(connection));
                    }
                }
                Heard::Packet(len, _) if self.packet[0] == packet::REPLY => {
                    *replies += packet::cost(len.saturating_sub(size_of::<Reply>()));
                    match *replies <= WINDOW {
                        true => self.reports.push(Report::Replied(connection, self.packet[..len].to_vec())),
                        false => self.end(key, Some(Objection::StrayReply)),
                    }
                }
                // What cannot be answered must have no effect.
                Heard::Packet(..) if socket.is_shut_down() => {}
                Heard::Packet(len, _) => {
                    let (code, len) = match answer(self.own.credentials.ptag, &self.packet[..len], &mut self.reply) {
                        Ok(len) => (0, len),
                        Err(error) => (error as u8, 0),
                    };
                    let reply: Reply = [packet::REPLY, code, 0, 0];
                    if socket.send(&reply, &self.reply[..len], None).is_err() {
                        socket.shutdown();
                    }
                }
            }
        }
        Ok(())
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        for socket in self.entries.iter().map(|(_, entry)| &*entry.socket).chain(&self.listener) {
            socket.shutdown();
        }
    }
}
