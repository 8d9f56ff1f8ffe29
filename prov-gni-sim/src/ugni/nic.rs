//! A communication domain attached to the device, with its two completion queues.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use fabric_core::{ErrorKind, Fault, Result};
use fabric_engine::Key;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::channel::Channel;
use super::greeting::{Delivery, Membership};
use super::mailbox::Mailbox;
use super::packet::MAX_PACKET_LEN;
use super::queue::Queue;
use super::responder::{Report, Responder, ready, watching};
use super::socket::{Listener, Socket};
use super::timing::has_come;
use super::{Claim, FaultPlan, Injector, MailboxShape, Node, Post, Resource, Return, Timing};

/// The longest datagram.
pub const MAX_DATAGRAM_LEN: usize = 128;

/// The key of the responder's bell. Connections that this side made have the other even numbers.
const INTERRUPT: u64 = 0;

/// Beyond so many mailboxes, one that has been empty at so many looks is left alone until its sender rings.
const FEW_MAILBOXES: usize = 4;
const EMPTY_LOOKS: u32 = 256;

/// Who may talk to whom: what the launcher gives a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// The protection tag.
    pub ptag: u8,
    /// The cookie, with the protection key in its top half.
    pub cookie: u32,
}

impl Default for Credentials {
    fn default() -> Self {
        Self { ptag: 219, cookie: 0x4471_0000 }
    }
}

/// Where a NIC is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name {
    /// The device's address.
    pub node: u16,
    /// The communication domain's number on that node.
    pub cdm_id: u32,
}

/// What a NIC is attached with.
#[derive(Clone, Copy, Debug)]
pub struct NicAttr {
    /// Its node.
    pub node: Node,
    /// Its number; `None` takes the low 12 bits of the process id and a counter.
    pub cdm_id: Option<u32>,
    /// Its job.
    pub credentials: Credentials,
    /// The events that the queue of finished transactions holds.
    pub tx_queue_len: u32,
    /// The events that the queue of arrived messages holds.
    pub rx_queue_len: u32,
    /// The faults that it meets.
    pub faults: FaultPlan,
    /// How long it takes.
    pub timing: Timing,
}

/// One direction between two NICs. The side that made it sends and posts; the other receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Connection(pub(super) u64);

/// A change among the connections.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum News {
    /// A peer has connected, with this datagram.
    Connected(Connection, Vec<u8>),
    /// The other side has gone. What it sent can still be fetched.
    Ended(Connection),
}

/// The receiving side of a connection.
struct Inbox {
    mailbox: Mailbox,
    socket: Arc<Socket>,
    /// Counts of messages.
    arrived: u64,
    released: u64,
}

impl Inbox {
    /// A count that the sender's credits cannot have reached is cut to one that they can.
    fn sent(&self) -> u64 {
        self.mailbox.sent().get().clamp(self.arrived, self.released + u64::from(self.mailbox.shape.credits))
    }

    /// Has the sender ring for its next message. `false` if there is one already.
    fn falls_asleep(&self) -> bool {
        self.mailbox.sent().watch();
        self.sent() == self.arrived
    }
}

/// One endpoint's hold on the device. No call blocks.
pub struct Nic {
    name: Name,
    attr: NicAttr,
    membership: Membership,
    injector: Injector,
    responder: Responder,
    epoll: OwnedFd,
    channels: BTreeMap<Connection, Channel>,
    inboxes: BTreeMap<Connection, Inbox>,
    /// The channels with transactions or no credit, and the mailboxes that each progress looks at, with
    /// how often they have been empty. The rest cost a progress nothing.
    busy: BTreeSet<Connection>,
    lively: BTreeMap<Connection, u32>,
    last_key: u64,
    news: VecDeque<News>,
    transmitted: Queue,
    received: Queue,
    scratch: Vec<u8>,
    _queues: Claim,
}

fn listen(node: u16, cdm_id: Option<u32>, is_keyed: bool) -> Result<Listener> {
    static COUNTER: AtomicU32 = AtomicU32::new(1);
    let automatic = || (std::process::id() & 0xfff) << 12 | COUNTER.fetch_add(1, Ordering::Relaxed) & 0xfff;
    // Processes whose ids are 4096 apart would collide, so a number that is taken is skipped.
    for _ in 0..if cdm_id.is_some() { 1 } else { 4096 } {
        let name = Name { node, cdm_id: cdm_id.unwrap_or_else(automatic) };
        match Socket::listen(name, is_keyed) {
            Ok(listener) => return Ok(listener),
            Err(Errno::ADDRINUSE) => {}
            Err(error) => return Err(Fault::system("cannot create the NIC's socket", error).into()),
        }
    }
    let which = cdm_id.map_or_else(|| "every automatic CDM id".to_owned(), |id| format!("CDM id {id}"));
    let fault = Fault::new(ErrorKind::AddressInUse, format!("{which} is in use on simulated node {node}"));
    Err(fault.remedy("name another service").into())
}

impl Nic {
    /// `GNI_CdmCreate`, `GNI_CdmAttach`, and `GNI_CqCreate` twice.
    pub fn attach(attr: NicAttr) -> Result<Self> {
        Self::attach_with_key(attr, None)
    }

    /// As [`attach`](Self::attach), for a NIC that talks only to those with the same `key`.
    pub fn attach_with_key(attr: NicAttr, key: Option<Key>) -> Result<Self> {
        let queues = attr.node.claim(Resource::CompletionQueues, 2).map_err(Fault::from)?;
        let listener = listen(attr.node.id, attr.cdm_id, key.is_some())?;
        let (name, membership) = (listener.name, Membership { credentials: attr.credentials, key });
        let responder = Responder::start(listener, membership.clone())?;
        Ok(Self {
            name,
            attr,
            membership,
            injector: Injector::new(attr.faults),
            epoll: watching([responder.interrupt()], INTERRUPT)?,
            responder,
            channels: BTreeMap::new(),
            inboxes: BTreeMap::new(),
            busy: BTreeSet::new(),
            lively: BTreeMap::new(),
            last_key: INTERRUPT,
            news: VecDeque::new(),
            transmitted: Queue::new(attr.tx_queue_len),
            received: Queue::new(attr.rx_queue_len),
            scratch: vec![0; MAX_PACKET_LEN],
            _queues: queues,
        })
    }

    /// Has the next progress bring every connection that was made before now.
    pub fn catch_up(&self) {
        self.responder.catch_up();
    }

    /// Where it is.
    pub fn name(&self) -> Name {
        self.name
    }

    /// Sends `peer` a datagram and a mailbox. The connection can be used at once; a peer with other
    /// credentials or another key ends it. If only one of the two has a key, the error is `FI_EACCES`.
    pub fn connect(&mut self, peer: Name, datagram: &[u8], shape: MailboxShape) -> Result<Connection> {
        if datagram.len() > MAX_DATAGRAM_LEN {
            return Err(Return::SizeError
                .because(format_args!("a datagram has at most {MAX_DATAGRAM_LEN} bytes"))
                .into());
        } else if !shape.is_valid() {
            return Err(Return::InvalidParam.because(format_args!("there can be no {shape:?}")).into());
        }
        let is_keyed = self.membership.key.is_some();
        self.last_key += 2;
        let call = || -> Result<Channel, Errno> {
            let socket = Socket::connect(peer, is_keyed)?;
            let (mailbox, file) = Mailbox::create(shape)?;
            let greeting = self.membership.greet(Delivery::of(peer, Some(file.as_fd())), datagram, shape);
            socket.send(&greeting, &[], Some(file.as_fd()))?;
            epoll::add(&self.epoll, &socket, EventData::new_u64(self.last_key), EventFlags::IN)?;
            Ok(Channel::new(socket, mailbox, self.attr.credentials.ptag, self.attr.timing))
        };
        let channel = call().map_err(|error| {
            // The peer may have connected to this side before it went.
            self.responder.catch_up();
            let place = format!("CDM id {} on simulated node {}", peer.cdm_id, peer.node);
            match (error == Errno::CONNREFUSED).then(|| Socket::connect(peer, !is_keyed)) {
                Some(Ok(socket)) => {
                    // It too should say why the two do not meet.
                    _ = socket.send(&self.membership.magic(), &[], None);
                    Key::mismatch(place)
                }
                _ => Fault::system(format_args!("cannot reach {place}"), error),
            }
        })?;
        self.channels.insert(Connection(self.last_key), channel);
        Ok(Connection(self.last_key))
    }

    /// Ends a connection from either side. Its transactions touch no memory here afterwards.
    pub fn disconnect(&mut self, connection: Connection) {
        self.busy.remove(&connection);
        self.lively.remove(&connection);
        if let Some(channel) = self.channels.remove(&connection) {
            _ = epoll::delete(&self.epoll, &channel.socket);
            channel.socket.hang_up();
        } else if self.inboxes.remove(&connection).is_some() {
            self.responder.dismiss(connection);
        }
    }

    /// Whether the other side has gone, although the [`news`](Self::news) may not say so yet.
    pub fn has_ended(&self, connection: Connection) -> bool {
        let inbound = || self.inboxes.get(&connection).map(|inbox| &*inbox.socket);
        self.channels.get(&connection).map(|channel| &channel.socket).or_else(inbound).is_none_or(Socket::has_hung_up)
    }

    /// Whether the peer has ended a connection of this side's because its key is another.
    pub fn has_wrong_key(&self, connection: Connection) -> bool {
        self.channels.get(&connection).is_some_and(|channel| channel.has_wrong_key)
    }

    /// Moves transactions along, and fills the queues and the news.
    pub fn progress(&mut self) {
        let mut keys = ready(&self.epoll);
        let reports = if keys.contains(&INTERRUPT) { self.responder.take_reports() } else { VecDeque::new() };
        // A peer's last replies and messages come ahead of the news of its end, whichever socket brings that.
        if reports.iter().any(|report| matches!(report, Report::HungUp(_))) {
            keys.extend(self.busy.iter().map(|connection| connection.0));
        }
        reports.into_iter().for_each(|report| self.note(report));
        let mut ended = Vec::new();
        for connection in keys.into_iter().map(Connection) {
            if let Some(channel) = self.channels.get_mut(&connection).filter(|channel| !channel.ended) {
                channel.listen(&mut self.scratch);
                if channel.ended {
                    _ = epoll::delete(&self.epoll, &channel.socket);
                    ended.push(News::Ended(connection));
                }
            }
        }
        if !ended.is_empty() {
            self.responder.catch_up();
            self.responder.take_reports().into_iter().for_each(|report| self.note(report));
        }
        self.news.extend(ended);
        self.busy.retain(|&connection| {
            let Some(channel) = self.channels.get_mut(&connection) else { return false };
            (0..channel.step(&mut self.scratch)).for_each(|_| self.transmitted.push(connection, &self.injector));
            !channel.rests()
        });
        let are_few = self.inboxes.len() <= FEW_MAILBOXES;
        self.lively.retain(|&connection, empty_looks| {
            let Some(inbox) = self.inboxes.get_mut(&connection) else { return false };
            let sent = inbox.sent();
            *empty_looks = if inbox.arrived < sent || are_few { 0 } else { *empty_looks + 1 };
            while inbox.arrived < sent && has_come(inbox.mailbox.due(inbox.arrived)) {
                inbox.arrived += 1;
                self.received.push(connection, &self.injector);
            }
            *empty_looks < EMPTY_LOOKS || !inbox.falls_asleep()
        });
    }

    fn note(&mut self, report: Report) {
        match report {
            Report::Arrived { connection, datagram, mailbox, socket } => {
                self.inboxes.insert(connection, Inbox { mailbox, socket, arrived: 0, released: 0 });
                self.lively.insert(connection, 0);
                self.news.push_back(News::Connected(connection, datagram));
            }
            Report::Rang(connection) => _ = self.lively.insert(connection, 0),
            Report::HungUp(connection) => {
                // A sender may have died between its last message and its ring.
                self.lively.insert(connection, 0);
                self.news.push_back(News::Ended(connection));
            }
        }
    }

    /// The next change among the connections.
    pub fn news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    /// A connection with a message to fetch. [`Return::ErrorResource`] says that events were lost.
    pub fn rx_event(&mut self) -> Result<Connection, Return> {
        self.received.pop()
    }

    /// A connection with a finished transaction. [`Return::ErrorResource`] says that events were lost.
    pub fn tx_event(&mut self) -> Result<Connection, Return> {
        self.transmitted.pop()
    }

    /// Sends `parts`, joined, as a short message: `GNI_SmsgSendWTag`. Without a credit it returns
    /// [`Return::NotDone`], and for a message that is too long [`Return::ErrorResource`].
    pub fn smsg_send(&mut self, connection: Connection, tag: u8, parts: &[&[u8]]) -> Result<(), Return> {
        let channel = self.channels.get_mut(&connection).ok_or(Return::InvalidParam)?;
        channel.send(tag, parts, &self.injector).inspect_err(|_| _ = self.busy.insert(connection))
    }

    /// Whether the receiver has released every message.
    pub fn smsg_all_released(&self, connection: Connection) -> bool {
        self.channels.get(&connection).is_some_and(|channel| channel.unreleased() == 0)
    }

    /// Whether the last message found no credit, and [`progress`](Self::progress) has seen none since.
    pub fn smsg_was_refused(&self, connection: Connection) -> bool {
        self.channels.get(&connection).is_some_and(|channel| channel.starved)
    }

    /// Lets every message that was sent arrive now, with no event: the last look at a connection.
    pub fn smsg_flush(&mut self, connection: Connection) {
        if let Some(inbox) = self.inboxes.get_mut(&connection) {
            inbox.arrived = inbox.sent();
        }
    }

    /// The tag and the bytes of the oldest message: `GNI_SmsgGetNextWTag`.
    pub fn smsg_next(&self, connection: Connection) -> Result<(u8, &[u8]), Return> {
        let inbox = self.inboxes.get(&connection).ok_or(Return::InvalidParam)?;
        if inbox.released == inbox.arrived { Err(Return::NotDone) } else { inbox.mailbox.message(inbox.released) }
    }

    /// Frees the oldest message, and returns its credit: `GNI_SmsgRelease`.
    pub fn smsg_release(&mut self, connection: Connection) -> Result<(), Return> {
        let inbox = self.inboxes.get_mut(&connection).ok_or(Return::InvalidParam)?;
        if inbox.released == inbox.arrived {
            return Err(Return::InvalidState);
        }
        inbox.released += 1;
        if inbox.mailbox.released().set(inbox.released) {
            inbox.socket.interrupt();
        }
        Ok(())
    }

    /// Starts a transaction: `GNI_PostFma` or `GNI_PostRdma`. Those of one connection finish in order.
    ///
    /// # Safety
    ///
    /// Until it finishes or the connection is disconnected, its destination may be written, and a
    /// source without a handle can be read.
    pub unsafe fn post(&mut self, connection: Connection, post: Post) -> Result<(), Return> {
        post.check()?;
        let channel = self.channels.get_mut(&connection).ok_or(Return::InvalidParam)?;
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { channel.post(post, self.injector.loses_transaction(), &mut self.scratch) };
        self.busy.insert(connection);
        Ok(())
    }

    /// The outcome of the oldest finished transaction: `GNI_GetCompleted`.
    ///
    /// [`Return::TransactionError`] had no effect and can be posted again. [`Return::PermissionError`]
    /// means that a registration on either side is missing, closed, too small or without the right.
    pub fn completed(&mut self, connection: Connection) -> Option<Result<(), Return>> {
        self.channels.get_mut(&connection)?.finished.pop_front()
    }

    /// For sleeping on, after [`arm`](Self::arm).
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Makes the descriptor readable when [`progress`](Self::progress) has work. `false` if it has
    /// some now, or the timing model is holding some back.
    pub fn arm(&self) -> bool {
        self.news.is_empty()
            && self.received.is_empty()
            && self.transmitted.is_empty()
            && self.lively.keys().filter_map(|connection| self.inboxes.get(connection)).all(Inbox::falls_asleep)
            && self.busy.iter().filter_map(|connection| self.channels.get(connection)).all(Channel::arm)
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        self.channels.values().for_each(|channel| channel.socket.hang_up());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_progress_looks_at_no_idle_connection() {
        let (node, credentials, faults, timing) = Default::default();
        let attr = NicAttr { node, cdm_id: None, credentials, tx_queue_len: 64, rx_queue_len: 64, faults, timing };
        let mut nic = Nic::attach(attr).unwrap();
        for _ in 0..=FEW_MAILBOXES {
            let outbound = nic.connect(nic.name(), &[], MailboxShape { credits: 2, message_len: 8 }).unwrap();
            nic.smsg_send(outbound, 0, &[]).unwrap();
        }
        nic.catch_up();
        nic.progress();
        assert_eq!(nic.lively.len(), FEW_MAILBOXES + 1);
        (0..EMPTY_LOOKS).for_each(|_| nic.progress());
        assert!(nic.lively.is_empty() && nic.busy.is_empty());
    }
}
