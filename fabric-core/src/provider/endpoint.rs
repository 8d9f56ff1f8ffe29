//! The endpoint, and what is bound to it.

use std::any::Any;
use std::sync::Arc;

use super::{AddressVector, CompletionQueue, Counter, Reporter, Service, Trigger, lacks};
use crate::{
    Addr, Address, Atomic, BindFlags, Context, Direction, EndpointOption, Info, InjectShape, Message, Receive, Result,
    Rma, Transfer,
};

/// A completion queue as one direction of an endpoint uses it.
#[derive(Clone)]
#[non_exhaustive]
pub struct QueueBinding {
    /// The queue.
    pub queue: Arc<dyn CompletionQueue>,
    /// Whether the application chooses which operations report success.
    pub selective: bool,
}

/// Everything that is bound to an endpoint. The objects are the provider's own, and can be
/// downcast through [`Any`].
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Bindings {
    /// The peers.
    pub address_vector: Option<Arc<dyn AddressVector>>,
    /// Where outbound operations are reported.
    pub transmit: Option<QueueBinding>,
    /// Where inbound operations are reported.
    pub receive: Option<QueueBinding>,
    /// Each counter, and what it counts.
    pub counters: Vec<(Arc<dyn Counter>, BindFlags)>,
    /// Where the events of its connection go.
    pub events: Option<Reporter>,
    /// The transmit context that it shares with other endpoints.
    pub shared_transmit: Option<SharedContext>,
    /// The context whose receives take its messages.
    pub shared_receive: Option<SharedContext>,
}

/// A context that several endpoints are bound to.
#[derive(Clone)]
pub struct SharedContext(pub(crate) crate::Endpoint);

impl SharedContext {
    /// What [`Domain::open_shared_context`](super::Domain::open_shared_context) gave.
    pub fn object(&self) -> &dyn Endpoint {
        self.0.inner()
    }
}

/// Sends and receives. A scalable endpoint and each kind of context is one too, and gets only the
/// calls that suit it.
///
/// An operation reports success to the queue exactly if it has
/// [`OpFlags::COMPLETION`](crate::OpFlags), and always reports failure. A call that returns an
/// error has no effect; [`ErrorKind::Again`](crate::ErrorKind::Again) asks the caller to read its queues and repeat it.
///
/// Each transfer is unsafe to call: its buffers must stay valid, and those that are written must be
/// left alone, until it completes or the endpoint is dropped.
///
/// # Safety
///
/// It touches only the bytes that it was given, writes only to those meant for writing, and
/// touches none after the operation's completion or its own drop. The source of an operation with
/// [`OpFlags::INJECT`](crate::OpFlags) is not touched after the call.
#[expect(clippy::missing_safety_doc, reason = "the trait states the one contract of all transfers")]
pub unsafe trait Endpoint: Any + Send + Sync {
    /// The name that peers reach it by.
    fn address(&self) -> Result<Address>;

    /// Makes it ready for transfers. After an error it can be called again.
    fn enable(&self, bindings: &Bindings) -> Result<()>;

    /// Takes further bindings once it is enabled, for a C program that binds late. They include all the earlier ones.
    fn rebind(&self, _bindings: &Bindings) -> Result<()> {
        Err(lacks("way to bind to an endpoint that is enabled"))
    }

    /// The value of an option; `None` leaves it to the core.
    fn option(&self, _option: EndpointOption) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Sets an option; `false` leaves it to the core.
    fn set_option(&self, _option: EndpointOption, _value: usize) -> Result<bool> {
        Ok(false)
    }

    /// Sends a message.
    unsafe fn send(&self, message: &Message<'_>) -> Result<()>;

    /// As [`send`](Self::send), for the message that [`InjectShape::message`] makes of these.
    #[doc(hidden)]
    unsafe fn inject(&self, base: *mut u8, shape: InjectShape, peer: Addr, tag: u64, data: u64) -> Result<()> {
        // SAFETY: the contract is the same.
        shape.message(base, peer, tag, data, |message| unsafe { self.send(message) })
    }

    /// Posts a receive.
    unsafe fn receive(&self, receive: &Receive<'_>) -> Result<()>;

    /// Reads a peer's memory.
    unsafe fn read(&self, _rma: &Rma<'_>) -> Result<()> {
        Err(lacks("RMA"))
    }

    /// Writes a peer's memory.
    unsafe fn write(&self, _rma: &Rma<'_>) -> Result<()> {
        Err(lacks("RMA"))
    }

    /// Works on a peer's memory atomically.
    unsafe fn atomic(&self, _atomic: &Atomic<'_>) -> Result<()> {
        Err(lacks("atomic operations"))
    }

    /// Fails one operation that has this context with [`ErrorKind::Canceled`](crate::ErrorKind::Canceled), if it is not too
    /// late. Finding none is no error.
    fn cancel(&self, context: Context) -> Result<()>;

    /// Starts a transfer once `trigger` is met.
    unsafe fn defer(&self, _transfer: &Transfer<'_>, _trigger: Trigger) -> Result<()> {
        Err(lacks("triggered operations"))
    }

    /// Opens a context of a scalable endpoint. It is enabled with the endpoint's address vector,
    /// perhaps before the endpoint is.
    fn open_context(&self, _direction: Direction, _index: usize, _info: &Info) -> Result<Box<dyn Endpoint>> {
        Err(lacks("scalable endpoints"))
    }

    /// Gives it another address, before it is enabled.
    fn rename(&self, _address: &Address) -> Result<()> {
        Err(lacks("way to rename an endpoint"))
    }

    /// Asks the listener at `address` for a connection, and later reports the answer.
    fn connect(&self, _address: &Address, _data: &[u8]) -> Result<()> {
        Err(lacks("connected endpoints"))
    }

    /// Grants the request that it was opened from, and later reports the connection.
    fn accept(&self, _data: &[u8]) -> Result<()> {
        Err(lacks("connected endpoints"))
    }

    /// Ends its connection.
    fn shutdown(&self) -> Result<()> {
        Err(lacks("connected endpoints"))
    }

    /// The other end of its connection.
    fn peer(&self) -> Result<Address> {
        Err(lacks("connected endpoints"))
    }

    /// What it can do beyond libfabric.
    #[doc(hidden)]
    fn service(&self) -> Option<&dyn Service> {
        None
    }
}
