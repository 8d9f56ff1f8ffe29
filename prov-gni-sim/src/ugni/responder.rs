//! The part of a NIC that works by itself: it takes connections and answers their transactions.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use fabric_core::settings::peer_timeout;
use fabric_core::sync::{Bell, Deadline, spawn_quietly, wait_readable};
use fabric_core::{Error, Fault, Result};
use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use zerocopy::FromBytes;

use super::greeting::{Delivery, Membership, Objection};
use super::mailbox::Mailbox;
use super::memory::{Place, Side};
use super::packet::{self, MAX_PACKET_LEN, PIECE_LEN, Reply, Request};
use super::socket::{Heard, Listener, Socket};
use super::{Amo, AmoCommand, Connection, MemoryHandle, Return};
use crate::announce;

/// The key of the listener and of the nudge. Connections that peers made have the other odd numbers.
const DOOR: u64 = 1;

/// The most packets of one connection in a turn.
const TURN: usize = 16;

/// How soon callers are tried again that the process had no descriptor or memory for.
const RETRY: Duration = Duration::from_millis(10);

/// A caller that has to wait must not keep the thread awake, so only news of it is reported.
const NEWS: EventFlags = EventFlags::IN.union(EventFlags::ET);

/// What the responder tells the NIC's owner.
pub(super) enum Report {
    Arrived {
        connection: Connection,
        datagram: Vec<u8>,
        mailbox: Mailbox,
        socket: Arc<Socket>,
    },
    /// A mailbox that was watched has a message.
    Rang(Connection),
    HungUp(Connection),
}

pub(super) struct Responder {
    shared: Arc<Shared>,
    /// Disconnects when the thread has let go of `shared`.
    thread: mpsc::Receiver<()>,
}

struct Shared {
    membership: Membership,
    listener: Listener,
    /// How long a caller may take to greet.
    patience: Duration,
    epoll: OwnedFd,
    /// Has the thread look at the state.
    nudge: Bell,
    /// Rings for a report.
    interrupt: Bell,
    state: Mutex<State>,
}

struct State {
    stopping: bool,
    /// The connections that have not been let in, oldest first, each with the end of its time.
    strangers: BTreeMap<u64, (Socket, Instant)>,
    callers: HashMap<u64, Arc<Socket>>,
    /// When to try again, if callers wait for a descriptor or for memory.
    retry_at: Option<Instant>,
    last_key: u64,
    reports: VecDeque<Report>,
    rung: BTreeSet<Connection>,
    packet: Vec<u8>,
    reply: Vec<u8>,
}

impl State {
    /// When there is work with no word from a peer.
    fn due(&self) -> Option<Instant> {
        self.retry_at.or_else(|| self.strangers.values().next().map(|stranger| stranger.1))
    }
}

impl Responder {
    pub fn start(listener: Listener, membership: Membership) -> Result<Self> {
        let (nudge, interrupt, patience) = (Bell::new()?, Bell::new()?, peer_timeout()?);
        let epoll = watching([&nudge], DOOR)?;
        epoll::add(&epoll, &listener.socket, EventData::new_u64(DOOR), NEWS)
            .map_err(|error| Fault::system("cannot watch the NIC's socket", error))?;
        let state = Mutex::new(State {
            stopping: false,
            strangers: BTreeMap::new(),
            callers: HashMap::new(),
            retry_at: None,
            last_key: DOOR,
            reports: VecDeque::new(),
            rung: BTreeSet::new(),
            packet: vec![0; MAX_PACKET_LEN],
            reply: vec![0; PIECE_LEN],
        });
        let shared = Arc::new(Shared { membership, listener, patience, epoll, nudge, interrupt, state });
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
        let due = state.due();
        self.shared.attend_door(&mut state);
        if state.due() != due {
            self.shared.nudge.ring();
        }
    }

    pub fn take_reports(&self) -> VecDeque<Report> {
        self.shared.interrupt.clear();
        let mut state = self.shared.state.lock();
        let mut reports = std::mem::take(&mut state.reports);
        reports.extend(std::mem::take(&mut state.rung).into_iter().map(Report::Rang));
        reports
    }

    /// None of the connection's transactions is answered after this.
    pub fn dismiss(&self, connection: Connection) {
        self.shared.state.lock().callers.remove(&connection.0).inspect(|socket| self.shared.dismiss(socket));
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.shared.state.lock().stopping = true;
        self.shared.nudge.ring();
        _ = self.thread.recv();
        self.shared.listener.socket.hang_up();
        let state = self.shared.state.lock();
        state.callers.values().for_each(|socket| socket.hang_up());
        state.strangers.values().for_each(|stranger| stranger.0.hang_up());
    }
}

impl Shared {
    fn run(&self) {
        let mut due: Option<Instant> = None;
        loop {
            let wait = due.map(|due| due.saturating_duration_since(Instant::now()));
            wait_readable(self.epoll.as_fd(), Deadline::after(wait));
            let mut state = self.state.lock();
            if state.stopping {
                return;
            }
            let mut is_door_due = state.due().is_some_and(|due| due <= Instant::now());
            for key in ready(&self.epoll) {
                is_door_due |= !state.callers.contains_key(&key);
                self.serve(&mut state, key);
            }
            if is_door_due {
                self.nudge.clear();
                self.attend_door(&mut state);
            }
            due = state.due();
            parking_lot::MutexGuard::unlock_fair(state);
        }
    }

    /// Lets in or drops all who have called, as far as the process has the means.
    fn attend_door(&self, state: &mut State) {
        let waiting: Vec<_> = state.strangers.keys().copied().collect();
        // Each is looked at, since the descriptor that one lacks may be held by another whose time is over.
        let outcomes: Vec<_> = waiting.into_iter().map(|key| self.vet(state, key)).collect();
        let outcome = outcomes.into_iter().collect::<Result<(), _>>().and_then(|()| self.admit(state));
        if let (Err(error), None) = (outcome, state.retry_at) {
            announce(self.listener.name, Error::from(Fault::system("keeps a new peer waiting", error)));
        }
        state.retry_at = outcome.err().map(|_| Instant::now() + RETRY);
    }

    fn admit(&self, state: &mut State) -> Result<(), Errno> {
        loop {
            match self.listener.socket.accept() {
                Ok(socket) => {
                    state.last_key += 2;
                    epoll::add(&self.epoll, &socket, EventData::new_u64(state.last_key), NEWS)?;
                    state.strangers.insert(state.last_key, (socket, Instant::now() + self.patience));
                    self.vet(state, state.last_key)?;
                }
                Err(Errno::ACCESS) => announce(self.listener.name, "drops a caller that is another user's"),
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(()),
                // The kernel looks for a descriptor before it looks for a caller.
                Err(_) if !wait_readable(self.listener.socket.as_fd(), Deadline::after(Some(Duration::ZERO))) => {
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Reads a stranger's greeting, if it has come. An error leaves that for another try.
    fn vet(&self, state: &mut State, key: u64) -> Result<(), Errno> {
        let Entry::Occupied(stranger) = state.strangers.entry(key) else { return Ok(()) };
        let (socket, end) = stranger.get();
        let behaviour = match socket.peek(&mut state.packet) {
            Heard::Nothing if Instant::now() < *end => return Ok(()),
            Heard::Nothing => "has not greeted in time",
            Heard::HangUp => "has hung up without a greeting",
            Heard::Packet(_, Some(Err(error))) => return Err(error),
            Heard::Packet(len, file) => match self.membership.vet(self.delivery(&file), &state.packet[..len]) {
                Ok((datagram, shape)) => match file.transpose()?.map(|file| Mailbox::map(file.as_fd(), shape)) {
                    Some(Ok(mailbox)) => {
                        epoll::modify(&self.epoll, socket, EventData::new_u64(key), EventFlags::IN)?;
                        let (datagram, socket) = (datagram.to_vec(), Arc::new(stranger.remove().0));
                        socket.hear(&mut state.packet);
                        state.callers.insert(key, socket.clone());
                        state.reports.push_back(Report::Arrived {
                            connection: Connection(key),
                            datagram,
                            mailbox,
                            socket,
                        });
                        self.interrupt.ring();
                        self.serve(state, key);
                        return Ok(());
                    }
                    Some(Err(Errno::NOMEM)) => return Err(Errno::NOMEM),
                    _ => "has sent no mailbox that can be used",
                },
                Err(objection) => {
                    if objection == Objection::WrongKey {
                        _ = socket.send(&packet::WRONG_KEY, &[], None);
                    }
                    objection.words()
                }
            },
        };
        announce(self.listener.name, format_args!("drops a caller that {behaviour}"));
        self.dismiss(&stranger.remove().0);
        Ok(())
    }

    fn delivery(&self, file: &Option<Result<OwnedFd, Errno>>) -> Delivery {
        Delivery::of(self.listener.name, file.iter().flatten().next().map(AsFd::as_fd))
    }

    fn dismiss(&self, socket: &Socket) {
        _ = epoll::delete(&self.epoll, socket);
        socket.hang_up();
    }

    fn serve(&self, state: &mut State, key: u64) {
        for _ in 0..TURN {
            let Some(socket) = state.callers.get(&key) else { return };
            let carries_on = match socket.hear(&mut state.packet) {
                Heard::Nothing => return,
                Heard::HangUp => false,
                Heard::Packet(1, _) => {
                    state.rung.insert(Connection(key));
                    self.interrupt.ring();
                    true
                }
                Heard::Packet(len, _) => {
                    let (code, len) =
                        match answer(self.membership.credentials.ptag, &state.packet[..len], &mut state.reply) {
                            Ok(len) => (0, len),
                            Err(error) => (error as u8, 0),
                        };
                    let reply: Reply = [code, 0, 0, 0];
                    socket.send(&reply, &state.reply[..len], None).is_ok()
                }
            };
            if !carries_on {
                self.dismiss(socket);
                state.callers.remove(&key);
                state.reports.push_back(Report::HungUp(Connection(key)));
                return self.interrupt.ring();
            }
        }
    }
}

/// Does one request, and returns how many bytes it left in `reply`.
pub(super) fn answer(ptag: u8, bytes: &[u8], reply: &mut [u8]) -> Result<usize, Return> {
    let (request, body) = Request::read_from_prefix(bytes).map_err(|_| Return::DescriptorError)?;
    let place = Place { ptag, handle: MemoryHandle(request.handle), address: request.address };
    let reply = reply.get_mut(..request.len.into()).ok_or(Return::DescriptorError)?;
    match request.kind {
        packet::PUT if body.len() != reply.len() => Err(Return::DescriptorError),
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
