//! The traits that a provider implements.
//!
//! Every call arrives validated: its flags belong to it, its sizes are within what the provider
//! offered, and its objects are in the right state and of the same domain. Dropping an object
//! closes it, and happens only once nothing that was opened from it or bound to it is left.
//!
//! Any method may be called from any thread at any time. [`BiasedLock`](crate::sync::BiasedLock) makes that
//! nearly free for an object that one thread uses.

mod connection;
mod endpoint;
mod service;

use std::any::Any;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

pub use connection::{Listener, Origin, Request};
pub use endpoint::{Bindings, Endpoint, QueueBinding, SharedContext};
#[doc(hidden)]
pub use service::{Fed, PeerChange, PeerFeed, PeerReporter, Service};

pub use crate::object::Reporter;
use crate::settings::Setting;
use crate::{
    Addr, Address, AtomicClass, AtomicOp, AvAttr, Context, CounterAttr, CounterChange, CqAttr, Datatype, Descriptor,
    Direction, Entries, Error, ErrorKind, FabricAttr, Failure, Fault, Info, Query, RegionAttr, Result, Version,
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

    /// Whether it is offered under this alias unasked, too: programs search the answers for names that they know.
    fn is_listed_as(&self, _alias: &str) -> bool {
        false
    }

    /// Makes an offer what clients expect under the alias `name`. `false` withdraws it.
    fn adapt(&self, _name: &str, _offer: &mut Info) -> bool {
        true
    }

    /// Whether C programs that know it by `name` may enable an endpoint before they bind its queues.
    fn binds_late(&self, _name: &str) -> bool {
        false
    }

    /// Whether such an endpoint encrypts what leaves the host when it is [asked to](crate::Protection), or sends
    /// nothing there. If not, it is not offered to those who ask.
    fn is_confidential(&self, _offer: &Info) -> bool {
        false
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

    /// Whether it refuses C programs too a region whose access has bits that mean nothing.
    fn checks_access(&self) -> bool {
        false
    }

    /// Its offers under one of its names, if each name has settings of its own.
    fn offers_as(&self, _name: &str, query: &Query<'_>) -> Result<Vec<Info>> {
        self.offers(query)
    }

    /// Opens the fabric of one of its offers.
    ///
    /// # Safety
    ///
    /// Every call on it, and on what it opens, has been validated against this provider's own offer, as
    /// [this module](self) describes. [`Registry::open_fabric`](crate::Registry::open_fabric) sees to that.
    unsafe fn open_fabric(&self, attr: &FabricAttr) -> Result<Box<dyn Fabric>>;
}

/// One network.
pub trait Fabric: Send + Sync {
    /// Opens the domain that `info` describes.
    fn open_domain(&self, info: &Info) -> Result<Box<dyn Domain>>;

    /// Opens the passive endpoint that `info` describes.
    fn open_listener(&self, _info: &Info) -> Result<Box<dyn Listener>> {
        Err(lacks("connected endpoints"))
    }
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

    /// Opens a connected endpoint that answers a request or takes over a listener's address.
    fn open_endpoint_from(&self, _info: &Info, _origin: Origin<'_>) -> Result<Box<dyn Endpoint>> {
        Err(lacks("connected endpoints"))
    }

    /// Opens an endpoint that transfers through its [contexts](Endpoint::open_context).
    fn open_scalable_endpoint(&self, _info: &Info) -> Result<Box<dyn Endpoint>> {
        Err(lacks("scalable endpoints"))
    }

    /// Opens a context for endpoints to share. It is never enabled, and one for receiving takes
    /// receives at once.
    fn open_shared_context(&self, _direction: Direction, _info: &Info) -> Result<Box<dyn Endpoint>> {
        Err(lacks("shared contexts"))
    }

    /// Changes `counter` once `trigger` is met.
    fn defer_change(&self, _counter: Arc<dyn Counter>, _change: CounterChange, _trigger: Trigger) -> Result<()> {
        Err(lacks("deferred work"))
    }

    /// Drops the deferred work that has this [`id`](Work::id). The error is [`ErrorKind::NotFound`] if
    /// none is waiting.
    fn cancel_work(&self, _id: Context) -> Result<()> {
        Err(lacks("deferred work"))
    }

    /// Drops the deferred work that waits for `counter`, or all of it.
    fn flush_work(&self, _counter: Option<Arc<dyn Counter>>) -> Result<()> {
        Err(lacks("deferred work"))
    }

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

    /// Whether the provider has enrolled all that it holds for a [suspension](crate::suspension). If not,
    /// the process cannot be suspended while the domain is open.
    fn can_be_suspended(&self) -> bool {
        false
    }

    /// Operations that only this provider has, as a type that its crate exports.
    fn extension(&self) -> Option<&dyn Any> {
        None
    }
}

/// When something that was put off starts.
#[derive(Clone)]
#[non_exhaustive]
pub struct Trigger {
    /// The counter that it waits for.
    pub counter: Arc<dyn Counter>,
    /// The count that starts it.
    pub threshold: u64,
    /// What makes it deferred work, as against a triggered operation.
    pub work: Option<Work>,
}

/// Deferred work starts on successes and failures together. The endpoint's counters count it only if
/// it has [`OpFlags::COMPLETION`](crate::OpFlags).
#[derive(Clone)]
#[non_exhaustive]
pub struct Work {
    /// What cancels it.
    pub id: Context,
    /// Counts its end.
    pub completion: Option<Arc<dyn Counter>>,
}

/// A table of peers.
pub trait AddressVector: Any + Send + Sync {
    /// Adds a peer.
    fn insert(&self, address: &Address) -> Result<Addr>;

    /// Removes a peer.
    fn remove(&self, addr: Addr) -> Result<()>;

    /// The address of a peer.
    fn lookup(&self, addr: Addr) -> Result<Address>;

    /// Makes completions name the peer `addr` by `id`.
    fn set_user_id(&self, _addr: Addr, _id: Addr) -> Result<()> {
        Err(lacks("user ids"))
    }

    /// Adds a peer that completions name by `id`.
    fn insert_with_id(&self, address: &Address, id: Addr) -> Result<Addr> {
        let addr = self.insert(address)?;
        self.set_user_id(addr, id).inspect_err(|_| _ = self.remove(addr)).map(|()| addr)
    }

    /// The length of each address, in a format that does not tell.
    fn address_len(&self) -> Option<usize> {
        None
    }
}

/// Something that a thread can sleep on.
///
/// # Safety
///
/// The descriptor stays open for as long as the object.
pub unsafe trait Waitable {
    /// A descriptor that becomes readable when there may be something to read.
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
/// It reports only operations whose call succeeded, each at most once and with its own context, and only
/// once their buffers will not be touched again: callers free memory on its word.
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

    /// The same, without moving its endpoints along.
    fn errors_so_far(&self) -> u64 {
        self.read_errors()
    }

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
