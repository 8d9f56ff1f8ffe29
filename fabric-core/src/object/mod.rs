//! The objects that applications hold. Each checks a call before its provider sees it.
//!
//! A handle is cheap to clone. An object closes when its last handle is dropped and nothing that
//! was opened from it or bound to it is left, so handles can be dropped in any order.

mod address_vector;
mod completion_queue;
mod counter;
mod deferred;
mod domain;
mod endpoint;
mod event_queue;
mod fabric;
mod listener;
mod poll_set;
mod region;
mod wait;
mod wait_set;

pub use address_vector::{AddressVector, AvAttr};
pub use completion_queue::{CompletionQueue, CqAttr};
pub use counter::{Counter, CounterAttr};
pub use deferred::{CounterChange, Threshold};
pub use domain::Domain;
pub use endpoint::{Alias, Direction, Endpoint, Role};
pub use event_queue::{EqAttr, Event, EventFailure, EventQueue, Reporter};
pub use fabric::Fabric;
pub use listener::{ConnectionRequest, Listener};
pub use poll_set::{PollMember, PollSet};
pub use region::{Region, RegionAttr};
pub use wait_set::WaitSet;
