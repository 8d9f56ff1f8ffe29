use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::wait;
use crate::lifecycle::{Hold, Node, Object, object};
use crate::sync::{Bell, Deadline, wait_readable};
use crate::{Error, ErrorKind, Fabric, Fault, Faults, QueueFlags, Result, WaitObject};

/// How to open an event queue: `fi_eq_attr`.
#[derive(Clone, Debug, Default)]
pub struct EqAttr {
    /// Modifies it.
    pub flags: QueueFlags,
    /// How a thread can wait for it.
    pub wait: WaitObject,
}

/// An entry of an event queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The kind of event.
    pub code: u32,
    /// Its content.
    pub bytes: Vec<u8>,
}

/// Where events other than transfers are reported. It grows as needed.
#[derive(Clone)]
pub struct EventQueue(Arc<Shared>);

struct Shared {
    events: Mutex<VecDeque<Event>>,
    /// Rung exactly while there are events.
    bell: Option<Bell>,
    wait: WaitObject,
    node: Node,
    fabric: Hold<Fabric>,
}

object!(EventQueue);

impl EventQueue {
    /// The most bytes in an event.
    pub const MAX_EVENT_LEN: usize = 1 << 16;

    pub(super) fn open(fabric: &Fabric, attr: &EqAttr) -> Result<Self> {
        let mut faults = Faults::new();
        faults.add(Fault::stray_flags("flag", attr.flags, QueueFlags::WRITE | QueueFlags::AFFINITY));
        faults.add(wait::unsupported(attr.wait));
        faults.into_result()?;
        let bell = (attr.wait != WaitObject::NONE).then(Bell::new).transpose()?;
        let node = fabric.node().child("event queue");
        let fabric = Hold::new(fabric, &node);
        Ok(Self(Arc::new(Shared { events: Mutex::default(), bell, wait: attr.wait, node, fabric })))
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
        let mut events = self.0.events.lock();
        events.push_back(Event { code, bytes: bytes.to_vec() });
        self.0.bell.iter().for_each(Bell::ring);
        Ok(())
    }

    /// The oldest event, if it has at most `room` bytes; with `peek` it also stays in the queue.
    /// The error is [`ErrorKind::Again`] if there is none.
    pub fn read(&self, room: usize, peek: bool) -> Result<Event> {
        let mut events = self.0.events.lock();
        let event = events.front().ok_or(ErrorKind::Again)?.clone();
        if event.bytes.len() > room {
            let fault = Fault::value(ErrorKind::TooSmall, "len", room, "is too small for the event");
            return Err(
                Error::from(fault.accepted(format!("at least {}", event.bytes.len()))).during("fi_eq_read", self)
            );
        }
        if !peek {
            events.pop_front();
            self.0.bell.iter().filter(|_| events.is_empty()).for_each(Bell::clear);
        }
        Ok(event)
    }

    /// As [`read`](Self::read), but waits for an event or the timeout.
    pub fn read_blocking(&self, room: usize, peek: bool, timeout: Option<Duration>) -> Result<Event> {
        wait::check_can_block(self.0.wait).map_err(self.0.node.in_call("fi_eq_sread"))?;
        let deadline = Deadline::after(timeout);
        let sleep = || self.0.bell.as_ref().is_some_and(|bell| wait_readable(bell.as_fd(), deadline));
        loop {
            match self.read(room, peek) {
                Err(error) if error.kind() == ErrorKind::Again && sleep() => {}
                outcome => return outcome,
            }
        }
    }

    /// A descriptor that is readable while there are events.
    pub fn descriptor(&self) -> Result<RawFd> {
        wait::check_has_descriptor(self.0.wait, ErrorKind::NoData).map_err(self.0.node.in_call("fi_control"))?;
        Ok(self.0.bell.as_ref().ok_or(ErrorKind::NoData)?.as_fd().as_raw_fd())
    }

    /// Prepares for a sleep on the descriptor; [`ErrorKind::Again`] says to read first.
    pub fn try_wait(&self) -> Result<()> {
        wait::check_has_descriptor(self.0.wait, ErrorKind::Invalid).map_err(self.0.node.in_call("fi_trywait"))?;
        if self.0.events.lock().is_empty() { Ok(()) } else { Err(ErrorKind::Again.into()) }
    }
}
