//! The part of a NIC that works by itself: it takes connections and answers their transactions.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fabric_core::sync::{Bell, Deadline, spawn_quietly, wait_readable};
use fabric_core::{Fault, Result};
use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use zerocopy::FromBytes;

use super::mailbox::Mailbox;
use super::memory::{Place, Side};
use super::packet::{self, Greeting, MAGIC, MAX_PACKET_LEN, PIECE_LEN, Reply, Request};
use super::socket::{Heard, Socket};
use super::{Amo, AmoCommand, Connection, Credentials, MAX_DATAGRAM_LEN, MailboxShape, MemoryHandle, Return};

/// The key of the listener and of the order to stop. Connections that peers made have the other odd numbers.
const DOOR: u64 = 1;

/// The most packets of one connection in a turn.
const TURN: usize = 16;

/// What the responder tells the NIC's owner.
pub(super) enum Report {
    Arrived { connection: Connection, datagram: Vec<u8>, mailbox: Mailbox, socket: Arc<Socket> },
    HungUp(Connection),
}

pub(super) struct Responder {
    shared: Arc<Shared>,
    /// Disconnects when the thread has let go of `shared`.
    thread: mpsc::Receiver<()>,
}

struct Shared {
    credentials: Credentials,
    listener: Socket,
    epoll: OwnedFd,
    stop: Bell,
    /// Rings for a report, and for a peer's wake-up.
    interrupt: Bell,
    state: Mutex<State>,
}

struct State {
    stopping: bool,
    /// Each connection, and whether it has greeted.
    callers: HashMap<u64, (Arc<Socket>, bool)>,
    last_key: u64,
    reports: VecDeque<Report>,
    packet: Vec<u8>,
    reply: Vec<u8>,
}

impl Responder {
    pub fn start(listener: Socket, credentials: Credentials) -> Result<Self> {
        let (stop, interrupt) = (Bell::new()?, Bell::new()?);
        let epoll = watching([listener.as_fd(), stop.as_fd()], DOOR)?;
        let state = Mutex::new(State {
            stopping: false,
            callers: HashMap::new(),
            last_key: DOOR,
            reports: VecDeque::new(),
            packet: vec![0; MAX_PACKET_LEN],
            reply: vec![0; PIECE_LEN],
        });
        let shared = Arc::new(Shared { credentials, listener, epoll, stop, interrupt, state });
        let (theirs, (alive, thread)) = (shared.clone(), mpsc::channel());
        let work = move || {
            theirs.run();
            drop((theirs, alive));
        };
        spawn_quietly("gni-sim nic", work).map_err(|error| Fault::system("cannot start the NIC", error))?;
        Ok(Self { shared, thread })
    }

    pub fn interrupt(&self) -> &Bell {
        &self.shared.interrupt
    }

    /// Takes every connection that was made before now, without waiting for the thread.
    pub fn catch_up(&self) {
        let mut state = self.shared.state.lock();
        self.shared.admit(&mut state);
        let mut silent: Vec<_> = state.callers.iter().filter(|(_, caller)| !caller.1).map(|(&key, _)| key).collect();
        silent.sort_unstable();
        silent.into_iter().for_each(|key| self.shared.serve(&mut state, key));
    }

    pub fn take_reports(&self) -> VecDeque<Report> {
        self.shared.interrupt.clear();
        std::mem::take(&mut self.shared.state.lock().reports)
    }

    /// None of the connection's transactions is answered after this.
    pub fn dismiss(&self, connection: Connection) {
        self.shared.dismiss(&mut self.shared.state.lock(), connection.0);
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.shared.state.lock().stopping = true;
        self.shared.stop.ring();
        _ = self.thread.recv();
        self.shared.listener.hang_up();
        self.shared.state.lock().callers.values().for_each(|caller| caller.0.hang_up());
    }
}

impl Shared {
    fn run(&self) {
        loop {
            wait_readable(self.epoll.as_fd(), Deadline::after(None));
            let mut state = self.state.lock();
            if state.stopping {
                return;
            }
            let mut admits = true;
            for key in ready(&self.epoll) {
                if key == DOOR { admits = self.admit(&mut state) } else { self.serve(&mut state, key) }
            }
            parking_lot::MutexGuard::unlock_fair(state);
            if !admits {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    /// Accepts those who wait. `false` if the process has no descriptor for them now.
    fn admit(&self, state: &mut State) -> bool {
        loop {
            match self.listener.accept() {
                Ok(socket) => {
                    state.last_key += 2;
                    if epoll::add(&self.epoll, &socket, EventData::new_u64(state.last_key), EventFlags::IN).is_ok() {
                        state.callers.insert(state.last_key, (Arc::new(socket), false));
                        self.serve(state, state.last_key);
                    }
                }
                Err(Errno::ACCESS | Errno::CONNABORTED | Errno::INTR) => {}
                Err(error) => return error == Errno::AGAIN,
            }
        }
    }

    fn dismiss(&self, state: &mut State, key: u64) {
        if let Some((socket, _)) = state.callers.remove(&key) {
            _ = epoll::delete(&self.epoll, &socket);
            socket.hang_up();
        }
    }

    fn serve(&self, state: &mut State, key: u64) {
        for _ in 0..TURN {
            let Some((socket, greeted)) = state.callers.get_mut(&key) else { return };
            let carries_on = match socket.hear(&mut state.packet) {
                Heard::Nothing => return,
                Heard::HangUp => false,
                Heard::Packet(len, file) if !*greeted => {
                    let arrival = self.read_greeting(&state.packet[..len], file).map(|(datagram, mailbox)| {
                        Report::Arrived { connection: Connection(key), datagram, mailbox, socket: socket.clone() }
                    });
                    *greeted = arrival.is_some();
                    state.reports.extend(arrival);
                    self.interrupt.ring();
                    *greeted
                }
                Heard::Packet(1, _) => {
                    self.interrupt.ring();
                    true
                }
                Heard::Packet(len, _) => {
                    let (code, len) = match self.answer(&state.packet[..len], &mut state.reply) {
                        Ok(len) => (0, len),
                        Err(error) => (error as u8, 0),
                    };
                    let reply: Reply = [code, 0, 0, 0];
                    socket.send(&reply, &state.reply[..len], None).is_ok()
                }
            };
            if !carries_on {
                if *greeted {
                    state.reports.push_back(Report::HungUp(Connection(key)));
                    self.interrupt.ring();
                }
                return self.dismiss(state, key);
            }
        }
    }

    /// Datagrams pass only within one communication domain.
    fn read_greeting(&self, bytes: &[u8], file: Option<OwnedFd>) -> Option<(Vec<u8>, Mailbox)> {
        let (greeting, datagram) = Greeting::read_from_prefix(bytes).ok()?;
        let Credentials { ptag, cookie } = self.credentials;
        if (greeting.magic, greeting.ptag, greeting.cookie) != (MAGIC, ptag.into(), cookie) {
            return None;
        }
        let shape = MailboxShape { credits: greeting.credits, message_len: greeting.message_len };
        let mailbox = Mailbox::map(file?.as_fd(), shape).ok()?;
        (datagram.len() <= MAX_DATAGRAM_LEN).then(|| (datagram.to_vec(), mailbox))
    }

    /// Does one request, and returns how many bytes it left in `reply`.
    fn answer(&self, bytes: &[u8], reply: &mut [u8]) -> Result<usize, Return> {
        let (request, body) = Request::read_from_prefix(bytes).map_err(|_| Return::DescriptorError)?;
        let place =
            Place { ptag: self.credentials.ptag, handle: MemoryHandle(request.handle), address: request.address };
        let reply = reply.get_mut(..request.len.into()).ok_or(Return::DescriptorError)?;
        match request.kind {
            packet::PUT => {
                place.check(Side::Remote, true, request.remaining as usize)?;
                place.write(Side::Remote, body).map(|()| 0)
            }
            packet::GET => {
                place.check(Side::Remote, false, request.remaining as usize)?;
                place.read(Side::Remote, reply).map(|()| reply.len())
            }
            packet::AMO | packet::FETCHING_AMO => {
                let command = AmoCommand::from_code(request.command).ok_or(Return::IllegalOp)?;
                let amo = Amo { command, len: reply.len(), operands: request.operands };
                let fetches = request.kind == packet::FETCHING_AMO;
                amo.check(request.address)?;
                place.apply(&amo, fetches, reply).map(|()| if fetches { amo.len } else { 0 })
            }
            _ => Err(Return::IllegalOp),
        }
    }
}

/// An epoll descriptor that reports `descriptors` under `key`.
pub(super) fn watching(descriptors: impl IntoIterator<Item: AsFd>, key: u64) -> Result<OwnedFd> {
    let watch = || -> Result<OwnedFd, Errno> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        descriptors.into_iter().try_for_each(|one| epoll::add(&epoll, one, EventData::new_u64(key), EventFlags::IN))?;
        Ok(epoll)
    };
    Ok(watch().map_err(|error| Fault::system("cannot create an epoll descriptor", error))?)
}

/// The keys of some descriptors that are readable now.
pub(super) fn ready(epoll: &OwnedFd) -> smallvec::SmallVec<[u64; 32]> {
    let mut room = [MaybeUninit::<epoll::Event>::uninit(); 32];
    let events = epoll::wait(epoll, &mut room, Some(&Timespec::default()));
    events.map_or_else(|_| Default::default(), |(events, _)| events.iter().map(|event| event.data.u64()).collect())
}
