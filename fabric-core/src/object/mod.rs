//! The objects that applications hold. Each checks a call before its provider sees it.
//!
//! A handle is cheap to clone. An object closes when its last handle is dropped and nothing that
//! was opened from it or bound to it is left, so handles can be dropped in any order.

mod address_vector;
mod completion_queue;
mod counter;
mod domain;
mod endpoint;
mod event_queue;
mod fabric;
mod region;
mod wait;

pub use address_vector::{AddressVector, AvAttr};
pub use completion_queue::{CompletionQueue, CqAttr};
pub use counter::{Counter, CounterAttr};
pub use domain::Domain;
pub use endpoint::Endpoint;
pub use event_queue::{EqAttr, Event, EventQueue};
pub use fabric::Fabric;
pub use region::{Region, RegionAttr};
