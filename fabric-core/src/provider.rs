//! The traits that a provider implements.
//!
//! Every call arrives validated: its flags belong to it, its sizes are within what the provider
//! offered, and its objects are in the right state and of the same domain. Dropping an object
//! closes it, and happens only once nothing that was opened from it or bound to it is left.
//!
//! Any method may be called from any thread at any time. [`Gate`](crate::sync::Gate) makes that
//! nearly free for an object that one thread uses.

use std::any::Any;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use crate::settings::Setting;
use crate::{
    Addr, Address, Atomic, AtomicClass, AtomicOp, AvAttr, BindFlags, Context, CounterAttr, CqAttr, Datatype,
    Descriptor, EndpointOption, Entries, Error, ErrorKind, FabricAttr, Failure, Fault, Info, Message, Query, Receive,
    RegionAttr, Result, Rma, Version,
};

/// The refusal of something that a provider does not have.
pub fn lacks(what: &str) -> Error {
    Fault::new(ErrorKind::NotImplemented, format!("this provider has no {what}")).into()
}

/// A way of reaching a network.
pub trait Provider: Send + Sync + 'static {
    /// The name that selects it.
    fn name(&self) -> &str;

    /// Other names that select it. An answer carries the name that was asked for.
    fn aliases(&self) -> &[&str] {
        &[]
    }

    /// Its version.
    fn version(&self) -> Version {
        Version::CURRENT
    }

    /// The environment variables that it reads.
    fn settings(&self) -> Vec<&'static Setting> {
        Vec::new()
    }

    /// Whether it is offered only to those who name it.
    fn is_on_request(&self) -> bool {
        false
    }

    /// Whether [`offers`](Self::offers) has already applied the hints, so that the core must not.
    fn negotiates(&self) -> bool {
        false
    }

    /// Everything that it can do for `query`, best first, or why there is nothing.
    ///
    /// The provider resolves the node, the service and the hints' addresses. The core applies all
    /// other hints, so an offer states the most that is possible and the modes that are required.
    /// An unspecified progress or address vector type means that each is possible.
    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>>;

    /// Opens the fabric of one of its offers.
    fn open_fabric(&self, attr: &FabricAttr) -> Result<Box<dyn Fabric>>;
}

/// One network.
pub trait Fabric: Send + Sync {
    /// Opens the domain that `info` describes.
    fn open_domain(&self, info: &Info) -> Result<Box<dyn Domain>>;
}

/// One interface to a network, and the source of every other object.
///
/// # Safety
///
/// Each call opens a new object, and an endpoint reports only to the queues that it is given.
pub unsafe trait Domain: Send + Sync {
    /// Opens an address vector.
    fn open_address_vector(&self, attr: &AvAttr) -> Result<Arc<dyn AddressVector>>;

    /// Opens a completion queue.
    fn open_completion_queue(&self, attr: &CqAttr) -> Result<Arc<dyn CompletionQueue>>;

    /// Opens a counter.
    fn open_counter(&self, _attr: &CounterAttr) -> Result<Arc<dyn Counter>> {
        Err(lacks("counters"))
    }

    /// Opens the endpoint that `info` describes.
    fn open_endpoint(&self, info: &Info) -> Result<Box<dyn Endpoint>>;

    /// Registers memory.
    ///
    /// # Safety
    ///
    /// The memory can be read, and written if the access allows that, until the region is dropped.
    unsafe fn register(&self, _attr: &RegionAttr<'_>) -> Result<Box<dyn Region>> {
        Err(lacks("memory registration"))
    }

    /// The most elements in one atomic operation of this kind, or why there can be none.
    fn atomic_limit(&self, _class: AtomicClass, _datatype: Datatype, _op: AtomicOp) -> Result<usize> {
        Err(Fault::new(ErrorKind::Unsupported, "this provider has no atomic operations").into())
    }

    /// Operations that only this provider has, as a type that its crate exports.
    fn extension(&self) -> Option<&dyn Any> {
        None
    }
}

/// A table of peers.
pub trait AddressVector: Any + Send + Sync {
    /// Adds a peer.
    fn insert(&self, address: &Address) -> Result<Addr>;

    /// Removes a peer.
    fn remove(&self, addr: Addr) -> Result<()>;

    /// The address of a peer.
    fn lookup(&self, addr: Addr) -> Result<Address>;

    /// The length of each address, in a format that does not tell.
    fn address_len(&self) -> Option<usize> {
        None
    }
}

/// Something that a thread can sleep on.
pub trait Waitable {
    /// A descriptor that becomes readable when there may be something to read. It lasts as long as
    /// the object.
    fn descriptor(&self) -> Result<RawFd> {
        Err(lacks("wait descriptors"))
    }

    /// Prepares for a sleep on the descriptor; [`ErrorKind::Again`] says to read first.
    fn try_wait(&self) -> Result<()> {
        Err(lacks("wait descriptors"))
    }
}

/// A queue of finished operations. Reading it moves its endpoints along.
///
/// # Safety
///
/// It reports only operations that were posted, each with its own context, and only once their
/// buffers will not be touched again: callers free memory on its word.
pub unsafe trait CompletionQueue: Waitable + Any + Send + Sync {
    /// Moves completions into `entries`, up to the first failure.
    ///
    /// The error is [`ErrorKind::Again`] if the queue is empty, and
    /// [`ErrorKind::FailureAvailable`] if a failure comes first.
    fn read(&self, entries: &mut Entries<'_>) -> Result<()>;

    /// As [`read`](Self::read), but waits for an entry, a [`signal`](Self::signal) or the timeout.
    fn read_blocking(&self, _entries: &mut Entries<'_>, _timeout: Option<Duration>) -> Result<()> {
        Err(lacks("blocking reads"))
    }

    /// Takes the failure at the front; the error is [`ErrorKind::Again`] if there is none.
    fn read_failure(&self) -> Result<Failure>;

    /// Ends a blocking read: the one under way, or else the next.
    fn signal(&self) -> Result<()> {
        Err(lacks("blocking reads"))
    }
}

/// A count of finished operations. Reading it moves its endpoints along.
pub trait Counter: Waitable + Any + Send + Sync {
    /// The number of successes.
    fn read(&self) -> u64;

    /// The number of failures.
    fn read_errors(&self) -> u64;

    /// Adds to the successes.
    fn add(&self, value: u64) -> Result<()>;

    /// Adds to the failures.
    fn add_errors(&self, value: u64) -> Result<()>;

    /// Replaces the successes.
    fn set(&self, value: u64) -> Result<()>;

    /// Replaces the failures.
    fn set_errors(&self, value: u64) -> Result<()>;

    /// Waits until the successes reach `threshold`. A change in the failures ends the wait with
    /// [`ErrorKind::FailureAvailable`], and the timeout with [`ErrorKind::TimedOut`].
    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()>;
}

/// Registered memory.
///
/// # Safety
///
/// Once it is dropped, no peer's access touches the memory.
pub unsafe trait Region: Send + Sync {
    /// What peers name it by.
    fn key(&self) -> u64;

    /// What local operations name it by.
    fn descriptor(&self) -> Descriptor;

    /// Counts the peers' writes to it.
    fn bind_counter(&self, _counter: Arc<dyn Counter>) -> Result<()> {
        Err(lacks("counters on regions"))
    }

    /// Ties it to an endpoint.
    fn bind_endpoint(&self, _endpoint: &dyn Endpoint) -> Result<()> {
        Ok(())
    }

    /// Opens it to access, once everything is bound.
    fn enable(&self) -> Result<()> {
        Ok(())
    }
}

/// A completion queue as one direction of an endpoint uses it.
#[derive(Clone)]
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
}

/// Sends and receives.
///
/// An operation reports success to the queue exactly if it has
/// [`OpFlags::COMPLETION`](crate::OpFlags), and always reports failure. A call that returns an
/// error has no effect; [`ErrorKind::Again`] asks the caller to read its queues and repeat it.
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

    /// Fails one operation that has this context with [`ErrorKind::Canceled`], if it is not too
    /// late. Finding none is no error.
    fn cancel(&self, context: Context) -> Result<()>;
}
