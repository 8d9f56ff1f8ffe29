//! The core of rfabric: what every provider implements and every caller goes through.
//!
//! A provider implements the unvalidated traits of [`provider`]. Callers never hold those: they
//! find a provider in a [`Registry`] and use [`Fabric`], [`Domain`], [`Endpoint`] and the other
//! objects, which check each call first and explain a refusal with an [`Error`].

mod address;
pub mod cache;
mod codes;
mod completion;
mod error;
mod flags;
#[doc(hidden)]
pub mod fork;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod info;
#[doc(hidden)]
pub mod key_file;
mod lifecycle;
pub mod log;
mod negotiate;
#[doc(hidden)]
pub mod nic;
mod object;
#[doc(hidden)]
pub mod parcel;
mod protection;
pub mod provider;
mod rails;
mod registry;
mod reserve;
pub mod settings;
#[doc(hidden)]
pub mod statistics;
pub mod suspension;
pub mod sync;
#[doc(hidden)]
pub mod system;
#[doc(hidden)]
pub mod tolerance;
mod transfer;

#[doc(hidden)]
pub use address::Secret;
pub use address::{Addr, Address};
pub use codes::{
    AddressFormat, AtomicOp, AvType, Code, CounterEvents, Datatype, EndpointOption, EndpointType, Progress, Protocol,
    ResourceManagement, Threading, WaitCondition, WaitObject,
};
pub use completion::{Completion, Entries, Failure};
pub use error::{Error, ErrorKind, Fault, Faults, Printable, Rejected, Result};
pub use flags::{
    Access, AtomicFlags, AvFlags, BindFlags, Caps, CompletionFlags, FlagSet, InfoFlags, Mode, MrFlags, MrMode, OpFlags,
    Order, QueueFlags,
};
pub use info::{DomainAttr, EndpointAttr, FabricAttr, Info, Query, RxAttr, TxAttr, Version};
#[doc(inline)]
pub use nic::{DeviceAttr, LinkAttr, Nic, NicAttr, PciAddress};
pub use object::{
    AddressVector, Alias, AvAttr, CompletionQueue, ConnectionRequest, Counter, CounterAttr, CounterChange, CqAttr,
    Direction, Domain, Endpoint, EqAttr, Event, EventFailure, EventQueue, Fabric, Listener, PollMember, PollSet,
    Region, RegionAttr, Role, Threshold, WaitSet,
};
pub use protection::Protection;
#[doc(hidden)]
pub use rails::Rails;
#[doc(hidden)]
pub use registry::Fallback;
pub use registry::Registry;
pub use reserve::Reserve;
pub use transfer::{
    Atomic, AtomicClass, Buffers, Context, Descriptor, InjectShape, IoVec, Message, Receive, RemoteSpan, Rma, Transfer,
};

/// The last field of a struct that grows with libfabric's. Unlike the attribute, it allows `..Default::default()`.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NonExhaustive;
