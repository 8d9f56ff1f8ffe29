//! The passive side of connections.

use std::fmt;
use std::sync::Arc;

use rustix_futex_sync::Mutex;

use super::event_queue::Subscription;
use crate::lifecycle::{Hold, Node, Object, object};
use crate::{Address, Context, EndpointType, ErrorKind, EventQueue, Fabric, Fault, Info, Result, provider};

/// Takes requests for connections, and reports them to its event queue: a passive endpoint.
#[derive(Clone)]
pub struct Listener(Arc<Shared>);

/// The provider's listener comes first, so that it has stopped when its events are withdrawn.
struct Shared {
    inner: Box<dyn provider::Listener>,
    setup: Mutex<Setup>,
    info: Info,
    node: Node,
    fabric: Hold<Fabric>,
}

#[derive(Default)]
struct Setup {
    events: Option<Subscription>,
    listening: bool,
}

object!(Listener);

impl Listener {
    pub(super) fn open(fabric: &Fabric, info: &Info) -> Result<Self> {
        let mut wanted = info.clone();
        if wanted.endpoint.kind == EndpointType::UNSPEC {
            wanted.endpoint.kind = EndpointType::MSG;
        }
        check_connected(&wanted)?;
        let info = fabric.confirm(&wanted)?;
        let (inner, node) = (fabric.inner().open_listener(&info)?, fabric.node().child("passive endpoint"));
        Ok(Self(Arc::new(Shared { inner, setup: Mutex::default(), info, fabric: Hold::new(fabric, &node), node })))
    }

    /// What it was opened with, with nothing left unspecified.
    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// The fabric that it was opened from.
    pub fn fabric(&self) -> &Fabric {
        &self.0.fabric
    }

    /// The name that callers reach it by.
    pub fn address(&self) -> Result<Address> {
        self.0.inner.address().map_err(self.0.node.in_call("fi_getname"))
    }

    /// Gives it another address, before it listens.
    pub fn rename(&self, address: &Address) -> Result<()> {
        let setup = self.0.setup.lock();
        setup
            .check_not_listening()
            .and_then(|()| self.0.inner.rename(address))
            .map_err(self.0.node.in_call("fi_setname"))
    }

    /// The most bytes that go with a request or its answer.
    pub fn data_limit(&self) -> Result<usize> {
        self.0.inner.data_limit().map_err(self.0.node.in_call("fi_getopt"))
    }

    /// Refuses callers while this many wait for an answer.
    pub fn set_backlog(&self, backlog: usize) -> Result<()> {
        self.0.inner.set_backlog(backlog).map_err(self.0.node.in_call("fi_control"))
    }

    /// Binds the queue for its requests, which will name it by `subject`.
    pub fn bind_event_queue(&self, queue: &EventQueue, subject: Context) -> Result<()> {
        let mut setup = self.0.setup.lock();
        if let Some(bound) = &setup.events {
            return Err(self.0.node.in_call("fi_pep_bind")(super::endpoint::already_bound(bound.queue.node()).into()));
        }
        setup.events = Some(Subscription::new(queue, &self.0.node, subject));
        Ok(())
    }

    /// Starts to take requests.
    pub fn listen(&self) -> Result<()> {
        let mut setup = self.0.setup.lock();
        let listen = || {
            setup.check_not_listening()?;
            let unbound =
                || Fault::new(ErrorKind::NoEventQueue, "no event queue is bound").remedy("bind one with fi_pep_bind");
            self.0.inner.listen(setup.events.as_ref().ok_or_else(unbound)?.reporter.clone())
        };
        listen().map_err(self.0.node.in_call("fi_listen"))?;
        setup.listening = true;
        Ok(())
    }

    pub(super) fn inner(&self) -> &dyn provider::Listener {
        &*self.0.inner
    }
}

impl Setup {
    fn check_not_listening(&self) -> Result<()> {
        if self.listening { Err(Fault::new(ErrorKind::BadState, "it is already listening").into()) } else { Ok(()) }
    }
}

/// A caller that waits for an answer: [open an endpoint](crate::Domain::open_from_request) from it, or
/// reject it. Dropping it does the latter.
#[derive(Clone)]
pub struct ConnectionRequest(Arc<Caller>);

struct Caller {
    inner: Box<dyn provider::Request>,
    info: Info,
    data_limit: usize,
}

impl ConnectionRequest {
    pub(super) fn new(inner: Box<dyn provider::Request>, info: Info, data_limit: usize) -> Self {
        Self(Arc::new(Caller { inner, info, data_limit }))
    }

    /// Describes the endpoint that would accept it. Its destination is the caller.
    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// Refuses the caller, who gets [`ErrorKind::ConnectionRefused`] and `data`.
    pub fn reject(&self, data: &[u8]) -> Result<()> {
        let rejected = check_data(data, self.0.data_limit).and_then(|()| self.0.inner.reject(data));
        rejected.map_err(|error| error.during("fi_reject", self))
    }

    pub(super) fn inner(&self) -> &dyn provider::Request {
        &*self.0.inner
    }
}

impl PartialEq for ConnectionRequest {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Display for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} connection request", self.0.info.fabric.prov_name.as_deref().unwrap_or("core"))?;
        self.0.info.destination.iter().try_for_each(|caller| write!(f, " from {caller}"))
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(super) fn check_connected(info: &Info) -> Result<()> {
    let kind = info.endpoint.kind;
    let fault =
        || Fault::value(ErrorKind::Invalid, "ep_attr.type", kind, "has no connections").accepted(EndpointType::MSG);
    if kind == EndpointType::MSG { Ok(()) } else { Err(fault().into()) }
}

pub(super) fn check_data(data: &[u8], limit: usize) -> Result<()> {
    let too_long = Fault::above_limit(ErrorKind::Invalid, "paramlen", data.len(), limit);
    too_long.map_or(Ok(()), |fault| Err(fault.remedy("FI_OPT_CM_DATA_SIZE gives the limit").into()))
}
