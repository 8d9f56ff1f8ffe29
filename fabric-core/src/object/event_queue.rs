use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use super::wait;
use super::wait_set::Membership;
use crate::fork::Birth;
use crate::lifecycle::{Hold, Node, Object, object};
use crate::provider::{self, Waitable};
use crate::sync::rank::{self, Mutex};
use crate::sync::{Bell, Deadline, wait_readable};
use crate::{
    ConnectionRequest, Context, Error, ErrorKind, Fabric, Fault, Faults, Info, QueueFlags, Result, WaitObject, WaitSet,
    tolerance,
};

/// How to open an event queue: `fi_eq_attr`.
#[derive(Clone, Debug, Default)]
pub struct EqAttr {
    /// Modifies it.
    pub flags: QueueFlags,
    /// How a thread can wait for it.
    pub wait: WaitObject,
    /// The set that it joins under [`WaitObject::SET`].
    pub wait_set: Option<WaitSet>,
    #[doc(hidden)]
    pub _non_exhaustive: crate::NonExhaustive,
}

/// An entry of an event queue. A `subject` is the word that its object was bound to the queue with.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant tells of its fields")]
pub enum Event {
    /// A caller has asked a listener for a connection, and sent `data` along.
    Requested { subject: Context, request: ConnectionRequest, data: Vec<u8> },
    /// An endpoint is connected. A caller gets the `data` of the acceptance.
    Connected { subject: Context, data: Vec<u8> },
    /// An endpoint's connection has ended.
    Shutdown { subject: Context },
    /// The insertion that was given `context` has added `count` addresses.
    Inserted { subject: Context, context: Context, count: usize },
    /// The application's own.
    Written { code: u32, bytes: Vec<u8> },
}

/// A connection or an insertion that has failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EventFailure {
    /// The word that the object was bound to the queue with.
    pub subject: Context,
    /// For an insertion, its context and the index of the address.
    pub insertion: Option<(Context, usize)>,
    /// What a listener sent along with its refusal.
    pub data: Vec<u8>,
    /// What went wrong.
    pub error: Error,
}

/// Where events other than transfers are reported. It grows as needed, and needs no reading to fill.
#[derive(Clone)]
pub struct EventQueue(Arc<Shared>);

struct Shared {
    entries: Arc<Entries>,
    wait: WaitObject,
    _membership: Option<Membership>,
    node: Node,
    fabric: Hold<Fabric>,
}

type Entry = Result<Event, EventFailure>;

/// Each entry has the serial number of the object that it goes with when that closes, or zero.
struct Entries {
    list: Mutex<rank::EventQueue, VecDeque<(u64, Entry)>>,
    /// Rung exactly while there are entries.
    bell: Option<Bell>,
    birth: Birth,
}

object!(EventQueue);

impl EventQueue {
    /// The most bytes in an event.
    pub const MAX_EVENT_LEN: usize = 1 << 16;

    pub(super) fn open(fabric: &Fabric, attr: &EqAttr) -> Result<Self> {
        let mut faults = Faults::new();
        let accepted = QueueFlags::WRITE | QueueFlags::AFFINITY;
        faults.add(tolerance::stray_flags("fi_eq_open", "flag", attr.flags, accepted, QueueFlags::PEER));
        faults.add(wait::unsupported(attr.wait, attr.wait_set.as_ref()));
        faults.into_result()?;
        let bell = (attr.wait != WaitObject::NONE).then(Bell::new).transpose()?;
        let (entries, node) = (
            Arc::new(Entries { list: Mutex::default(), bell, birth: Birth::now() }),
            fabric.node().child("event queue"),
        );
        let _membership = wait::join(attr.wait, attr.wait_set.as_ref(), entries.clone(), &node)?;
        Ok(Self(Arc::new(Shared { entries, wait: attr.wait, _membership, fabric: Hold::new(fabric, &node), node })))
    }

    /// The fabric that it was opened from.
    pub fn fabric(&self) -> &Fabric {
        &self.0.fabric
    }

    /// How a thread can wait for it.
    pub fn wait_object(&self) -> WaitObject {
        self.0.wait
    }

    /// Adds an event.
    pub fn write(&self, code: u32, bytes: &[u8]) -> Result<()> {
        if let Some(fault) = Fault::above_limit(ErrorKind::MessageSize, "len", bytes.len(), Self::MAX_EVENT_LEN) {
            return Err(Error::from(fault).during("fi_eq_write", self));
        }
        self.add(Ok(Event::Written { code, bytes: bytes.to_vec() }));
        Ok(())
    }

    /// Takes the oldest event. The error is [`ErrorKind::Again`] if there is none, and
    /// [`ErrorKind::FailureAvailable`] if [`read_failure`](Self::read_failure) must come first.
    pub fn read(&self) -> Result<Event> {
        self.read_if(|_| Ok(true))
    }

    /// As [`read`](Self::read), but the event stays in the queue unless `takes` says otherwise.
    pub fn read_if(&self, takes: impl FnOnce(&Event) -> Result<bool>) -> Result<Event> {
        self.0.entries.front(|entry| {
            let event = entry.as_ref().map_err(|_| ErrorKind::FailureAvailable)?;
            Ok((event.clone(), takes(event).map_err(self.0.node.in_call("fi_eq_read"))?))
        })
    }

    /// As [`read`](Self::read), but waits for an entry or the timeout.
    pub fn read_blocking(&self, timeout: Option<Duration>) -> Result<Event> {
        self.read_blocking_if(|_| Ok(true), timeout)
    }

    /// As [`read_if`](Self::read_if), but waits for an entry or the timeout.
    pub fn read_blocking_if(&self, takes: impl Fn(&Event) -> Result<bool>, timeout: Option<Duration>) -> Result<Event> {
        if self.0.wait == WaitObject::NONE {
            let read = wait::poll_queue("fi_eq_sread", timeout, || self.read_if(&takes));
            return read.map_err(self.0.node.in_call("fi_eq_sread"));
        }
        let deadline = Deadline::after(timeout);
        let sleep = || self.0.entries.bell.as_ref().is_some_and(|bell| wait_readable(bell.as_fd(), deadline));
        loop {
            match self.read_if(&takes) {
                Err(error) if error.kind() == ErrorKind::Again && sleep() => {}
                outcome => return outcome,
            }
        }
    }

    /// The failure at the front, which with `peek` stays there. The error is [`ErrorKind::Again`] if
    /// there is none.
    pub fn read_failure(&self, peek: bool) -> Result<EventFailure> {
        self.read_failure_with(peek, EventFailure::clone)
    }

    /// As [`read_failure`](Self::read_failure). The failure's subject cannot close while `read` runs.
    #[doc(hidden)]
    pub fn read_failure_with<T>(&self, peek: bool, read: impl FnOnce(&EventFailure) -> T) -> Result<T> {
        self.0.entries.front(|entry| Ok((read(entry.as_ref().err().ok_or(ErrorKind::Again)?), !peek)))
    }

    /// A descriptor that is readable while there are entries.
    pub fn descriptor(&self) -> Result<RawFd> {
        wait::check_has_descriptor(self.0.wait, ErrorKind::NoData).map_err(self.0.node.in_call("fi_control"))?;
        self.0.entries.descriptor()
    }

    /// Prepares for a sleep on the descriptor; [`ErrorKind::Again`] says to read first.
    pub fn try_wait(&self) -> Result<()> {
        wait::check_has_descriptor(self.0.wait, ErrorKind::Invalid).map_err(self.0.node.in_call("fi_trywait"))?;
        self.0.entries.try_wait()
    }

    /// Adds an entry that outlives its object.
    pub(super) fn add(&self, entry: Entry) {
        self.0.entries.push(0, entry);
    }
}

impl Entries {
    fn push(&self, owner: u64, entry: Entry) {
        let mut list = self.list.lock();
        list.push_back((owner, entry));
        self.bell.iter().for_each(Bell::ring);
    }

    /// What `look` makes of the oldest entry, which is removed if it says so.
    fn front<T>(&self, look: impl FnOnce(&Entry) -> Result<(T, bool)>) -> Result<T> {
        self.birth.note_use();
        let mut list = self.list.lock();
        let (seen, remove) = look(&list.front().ok_or(ErrorKind::Again)?.1)?;
        if remove {
            list.pop_front();
            self.bell.iter().filter(|_| list.is_empty()).for_each(Bell::clear);
        }
        Ok(seen)
    }
}

// SAFETY: the descriptor belongs to something that it keeps.
unsafe impl Waitable for Entries {
    fn descriptor(&self) -> Result<RawFd> {
        Ok(self.bell.as_ref().ok_or(ErrorKind::NoData)?.as_fd().as_raw_fd())
    }

    fn try_wait(&self) -> Result<()> {
        self.birth.note_use();
        if self.list.lock().is_empty() { Ok(()) } else { Err(ErrorKind::Again.into()) }
    }
}

/// An endpoint's hold on its event queue. Dropping it withdraws the endpoint's unread events.
pub(super) struct Subscription {
    pub(super) queue: Hold<EventQueue>,
    pub(super) reporter: Reporter,
}

impl Subscription {
    pub(super) fn new(queue: &EventQueue, owner: &Node, subject: Context) -> Self {
        let reporter = Reporter { entries: queue.0.entries.clone(), owner: owner.serial(), subject };
        Self { queue: Hold::new(queue, owner), reporter }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let Reporter { entries, owner, .. } = &self.reporter;
        let mut list = entries.list.lock();
        let (withdrawn, kept): (VecDeque<_>, _) = list.drain(..).partition(|(of, _)| of == owner);
        *list = kept;
        entries.bell.iter().filter(|_| list.is_empty()).for_each(Bell::clear);
        // Dropping a request calls its provider, which may be reporting.
        drop(list);
        drop(withdrawn);
    }
}

/// How a provider tells of one endpoint's connections. It can be used from any thread.
#[derive(Clone)]
pub struct Reporter {
    entries: Arc<Entries>,
    owner: u64,
    subject: Context,
}

impl Reporter {
    /// A caller waits for an answer of at most `data_limit` bytes. `info` describes the endpoint
    /// that would accept it.
    pub fn requested(&self, request: Box<dyn provider::Request>, info: Info, data: Vec<u8>, data_limit: usize) {
        let request = ConnectionRequest::new(request, info, data_limit);
        self.entries.push(self.owner, Ok(Event::Requested { subject: self.subject, request, data }));
    }

    /// The connection stands.
    pub fn connected(&self, data: Vec<u8>) {
        self.entries.push(self.owner, Ok(Event::Connected { subject: self.subject, data }));
    }

    /// The connection has ended.
    pub fn shut_down(&self) {
        self.entries.push(self.owner, Ok(Event::Shutdown { subject: self.subject }));
    }

    /// The connection could not be made.
    pub fn failed(&self, error: Error, data: Vec<u8>) {
        self.entries.push(self.owner, Err(EventFailure { subject: self.subject, insertion: None, data, error }));
    }
}
