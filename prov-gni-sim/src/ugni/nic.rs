//! A communication domain attached to the device, with its two completion queues.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fmt, io};

use fabric_core::{ErrorKind, Fault, Result};
use rustix::io::Errno;

use super::channel::Channel;
use super::connections::{Connections, Report};
use super::greeting::Greeting;
use super::mailbox::Mailbox;
use super::packet::PIECE_LEN;
use super::queue::Queue;
use super::responder::Responder;
use super::socket::Socket;
use super::timing::has_come;
use super::{Claim, FaultPlan, Injector, MailboxShape, Node, Objection, Post, Resource, Return, Timing};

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

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CDM id {} on simulated node {}", self.cdm_id, self.node)
    }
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
    /// The mailbox that it fills on each connection.
    pub mailbox: MailboxShape,
    /// The events that the queue of finished transactions holds.
    pub tx_queue_len: u32,
    /// The events that the queue of arrived messages holds.
    pub rx_queue_len: u32,
    /// The faults that it meets.
    pub faults: FaultPlan,
    /// How long it takes.
    pub timing: Timing,
}

impl NicAttr {
    fn name(&self) -> Name {
        Name { node: self.node.id, cdm_id: self.cdm_id.unwrap_or(0) }
    }
}

/// A connection between two NICs, with a mailbox in each direction: `gni_ep_handle_t`. The numbers are
/// dense, and one is used again only after [`Nic::disconnect`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Connection(pub u32);

impl Connection {
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A change among the connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    /// Someone has connected. This side can send on the connection once it has a [`peer`](Nic::peer).
    Accepted(Connection),
    /// One side has ended it. What the other sent can still be fetched.
    Ended(Connection, Option<Objection>),
}

/// The inbound half of a connection.
struct Inbox {
    peer: Name,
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
    attr: NicAttr,
    injector: Injector,
    responder: Responder,
    channels: BTreeMap<Connection, Channel>,
    inboxes: BTreeMap<Connection, Inbox>,
    /// The channels with transactions or no credit, and the mailboxes that each progress looks at, with
    /// how often they have been empty. The rest cost a progress nothing.
    busy: BTreeSet<Connection>,
    lively: BTreeMap<Connection, u32>,
    news: VecDeque<News>,
    transmitted: Queue,
    received: Queue,
    scratch: Vec<u8>,
    _queues: Claim,
}

impl Nic {
    /// `GNI_CdmCreate`, `GNI_CdmAttach`, and `GNI_CqCreate` twice. Peers reach it once it [listens](Self::listen).
    ///
    /// `on_change` is called, on any thread, when there is [`News`]. Traffic never calls it.
    pub fn attach(attr: NicAttr, on_change: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        if !attr.mailbox.is_valid() {
            return Err(Return::InvalidParam.because(format_args!("there can be no {:?}", attr.mailbox)).into());
        }
        let queues = attr.node.claim(Resource::CompletionQueues, 2).map_err(Fault::from)?;
        let own = Greeting { name: attr.name(), credentials: attr.credentials, shape: attr.mailbox };
        Ok(Self {
            attr,
            injector: Injector::new(attr.faults),
            responder: Responder::start(own, Box::new(on_change))?,
            channels: BTreeMap::new(),
            inboxes: BTreeMap::new(),
            busy: BTreeSet::new(),
            lively: BTreeMap::new(),
            news: VecDeque::new(),
            transmitted: Queue::new(attr.tx_queue_len),
            received: Queue::new(attr.rx_queue_len),
            scratch: vec![0; PIECE_LEN],
            _queues: queues,
        })
    }

    /// Takes its name, unless it has it, and accepts connections. The first call chooses a CDM id if none was given.
    pub fn listen(&mut self) -> Result<()> {
        static COUNTER: AtomicU32 = AtomicU32::new(1);
        let automatic = || (std::process::id() & 0xfff) << 12 | COUNTER.fetch_add(1, Ordering::Relaxed) & 0xfff;
        if self.responder.with(|connections| connections.is_listening()) {
            return Ok(());
        }
        let (node, cdm_id) = (self.attr.node.id, self.attr.cdm_id);
        // Processes whose ids are 4096 apart would collide, so a number that is taken is skipped.
        for _ in 0..if cdm_id.is_some() { 1 } else { 4096 } {
            let name = Name { node, cdm_id: cdm_id.unwrap_or_else(automatic) };
            match self.responder.with(|connections| connections.listen(name)) {
                Ok(()) => {
                    self.attr.cdm_id = Some(name.cdm_id);
                    return Ok(());
                }
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(Fault::system("cannot create the NIC's socket", error).into()),
            }
        }
        let which = cdm_id.map_or_else(|| "every automatic CDM id".to_owned(), |id| format!("CDM id {id}"));
        let fault = Fault::new(ErrorKind::AddressInUse, format!("{which} is in use on simulated node {node}"));
        Err(fault.remedy("name another service").into())
    }

    /// Accepts those who have connected already, refuses all others, and frees its name.
    pub fn stop_listening(&mut self) {
        self.responder.with(Connections::stop_listening);
    }

    /// Has the next progress bring all the [`News`] that is due by now.
    pub fn catch_up(&self) {
        self.responder.with(Connections::catch_up);
    }

    /// Where it is.
    pub fn name(&self) -> Name {
        self.attr.name()
    }

    /// Who is at the other end, once that has greeted.
    pub fn peer(&self, connection: Connection) -> Option<Name> {
        self.inboxes.get(&connection).map(|inbox| inbox.peer)
    }

    /// Sends `peer` a mailbox. The connection can be used at once; a peer with other credentials ends it.
    pub fn connect(&mut self, peer: Name) -> io::Result<Connection> {
        let (connection, socket, mailbox) = self.responder.with(|connections| connections.connect(peer))?;
        self.add_channel(connection, socket, mailbox);
        Ok(connection)
    }

    fn add_channel(&mut self, connection: Connection, socket: Arc<Socket>, mailbox: Mailbox) {
        self.channels.insert(connection, Channel::new(socket, mailbox, self.attr.credentials.ptag, self.attr.timing));
    }

    /// Ends a connection for both sides. The next progress brings its [`News::Ended`].
    pub fn shutdown(&mut self, connection: Connection) {
        self.responder.with(|connections| connections.shutdown(connection));
    }

    /// Ends a connection and forgets it. Its transactions touch no memory here afterwards.
    pub fn disconnect(&mut self, connection: Connection) {
        self.responder.with(|connections| connections.remove(connection));
        self.news.retain(|&(News::Accepted(about) | News::Ended(about, _))| about != connection);
        self.busy.remove(&connection);
        self.lively.remove(&connection);
        self.channels.remove(&connection);
        self.inboxes.remove(&connection);
    }

    /// Whether either side has ended it, although the [`news`](Self::news) may not say so yet.
    pub fn has_ended(&self, connection: Connection) -> bool {
        self.channels.get(&connection).is_some_and(|channel| channel.socket.has_hung_up())
    }

    /// Moves transactions along, and fills the queues and the news.
    pub fn progress(&mut self) {
        for report in self.responder.take_reports() {
            self.note(report);
        }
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
            Report::Accepted(connection) => self.news.push_back(News::Accepted(connection)),
            Report::Greeted { connection, peer, socket, inbound, outbound } => {
                if let Some(mailbox) = outbound {
                    self.add_channel(connection, socket.clone(), mailbox);
                }
                self.inboxes.insert(connection, Inbox { peer, mailbox: inbound, socket, arrived: 0, released: 0 });
                self.lively.insert(connection, 0);
            }
            Report::Rang(connection) => _ = self.lively.insert(connection, 0),
            Report::Replied(connection, reply) => {
                if let Some(channel) = self.channels.get_mut(&connection)
                    && channel.take_reply(&reply).is_none()
                {
                    // Later replies would be taken for those of other pieces.
                    self.end_channel(connection);
                    self.responder.with(|connections| connections.end(connection.index(), Some(Objection::StrayReply)));
                }
            }
            Report::Ended(connection, objection) => {
                self.end_channel(connection);
                // A sender may have died between its last message and its ring.
                self.lively.insert(connection, 0);
                self.news.push_back(News::Ended(connection, objection));
            }
        }
    }

    fn end_channel(&mut self, connection: Connection) {
        for _ in 0..self.channels.get_mut(&connection).map_or(0, Channel::end) {
            self.transmitted.push(connection, &self.injector);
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
    /// [`Return::NotDone`], for a message that is too long [`Return::ErrorResource`], and on a
    /// connection that has ended [`Return::InvalidState`].
    pub fn smsg_send(&mut self, connection: Connection, tag: u8, parts: &[&[u8]]) -> Result<(), Return> {
        let channel = self.channels.get_mut(&connection).ok_or(Return::InvalidParam)?;
        channel.send(tag, parts, &self.injector).inspect_err(|_| _ = self.busy.insert(connection))
    }

    /// How many messages the receiver has not released.
    pub fn smsg_unreleased(&self, connection: Connection) -> u64 {
        self.channels.get(&connection).map_or(0, Channel::unreleased)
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
        if channel.socket.is_shut_down() {
            return Err(Return::InvalidState);
        }
        // SAFETY: the caller's promise is the one that is needed.
        unsafe { channel.post(post, self.injector.loses_transaction(), &mut self.scratch) };
        self.busy.insert(connection);
        Ok(())
    }

    /// Fails the oldest unfinished transaction, which writes nothing here afterwards.
    pub fn cancel(&mut self, connection: Connection) {
        if let Some(channel) = self.channels.get_mut(&connection) {
            channel.cancel();
        }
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
        self.responder.interrupt()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_progress_looks_at_no_idle_connection() {
        let (node, credentials, faults, timing) = Default::default();
        let (cdm_id, mailbox) = (None, MailboxShape { credits: 2, message_len: 8 });
        let attr = NicAttr { node, cdm_id, credentials, mailbox, tx_queue_len: 64, rx_queue_len: 64, faults, timing };
        let [mut sender, mut nic] = [(); 2].map(|()| Nic::attach(attr, || {}).unwrap());
        nic.listen().unwrap();
        for _ in 0..=FEW_MAILBOXES {
            let connection = sender.connect(nic.name()).unwrap();
            sender.smsg_send(connection, 0, &[]).unwrap();
        }
        nic.catch_up();
        nic.progress();
        assert_eq!(nic.lively.len(), FEW_MAILBOXES + 1);
        (0..EMPTY_LOOKS).for_each(|_| nic.progress());
        assert!(nic.lively.is_empty() && nic.busy.is_empty());
    }
}
