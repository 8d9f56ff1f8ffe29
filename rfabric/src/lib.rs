//! libfabric, written anew in Rust: messages, tagged messages, RMA and atomics with no `unsafe`.
//!
//! ```
//! use rfabric::{Endpoint, Hints};
//! use std::time::Duration;
//!
//! let hints = Hints::new().bind("127.0.0.1", None);
//! let (alice, bob) = (Endpoint::open(&hints)?, Endpoint::open(&hints)?);
//! let to_bob = alice.add_peer(bob.address())?;
//!
//! let receiving = bob.receive(bob.buffer(64)?).tag(7).start()?;
//! alice.send(to_bob, alice.buffer_from(b"hello")?).tag(7).wait(Duration::from_secs(5))?;
//! assert_eq!(&receiving.wait(Duration::from_secs(5))?.buffer[..], b"hello");
//! # Ok::<(), rfabric::Error>(())
//! ```
//!
//! [`Hints`] say what is needed and find a [`Domain`], which opens an [`Endpoint`]. Each of an
//! endpoint's transfers takes a [`Buffer`] and gives a [`Request`], which is run in one of three
//! ways. They can be mixed freely, from any number of threads.
//!
//! | Style | Start | Finish |
//! |---|---|---|
//! | Post and poll | [`Request::post`] | [`Endpoint::poll`] |
//! | Blocking | [`Request::start`] | [`Operation::wait`]; or both at once, [`Request::wait`] |
//! | Futures, on any executor | [`Request::start`] | `.await`; or await the request itself |
//!
//! An operation owns its buffer until it has finished, so dropping, cancelling or forgetting it
//! never frees memory in flight. Memory that peers may write is a [`Region`], which is never a
//! slice. The program's own memory is used with no copy through [`Domain::share`] and [`Endpoint::expose_owned`],
//! and [`Endpoint::write_batch`] moves thousands of its pages with one outcome.
//!
//! A service answers [`Done::reply_to`], follows [`Endpoint::peer_events`], and can [`Endpoint::evict`] a peer.
//!
//! [`suspend`] readies the whole process for a checkpoint in the middle of its traffic, and [`resume`] carries on.
//!
//! The rest of libfabric's API, and the traits that a provider implements, are in [`raw`].

mod atomic;
mod background;
mod batch;
mod blocking;
mod buffer;
mod closing;
mod connection;
mod contexts;
mod counter;
mod delivery;
mod domain;
mod endpoint;
mod event;
mod exposed;
mod hints;
mod inflight;
#[cfg(feature = "tracing")]
mod logging;
mod memory;
#[cfg(doctest)]
mod misuse;
mod news;
mod operation;
mod peer_events;
mod peers;
mod polling;
mod providers;
mod reactor;
mod region;
mod remote_key;
mod request;
mod shareable;
mod transfer;
mod view;
mod waiters;
mod wording;
mod yielding;

pub use atomic::Element;
pub use background::resolve;
pub use batch::{Batch, BatchFailed, BatchRequest};
pub use buffer::Buffer;
pub use connection::{Caller, Connecting, Connection, Listener, Refused};
pub use counter::{CounterExt, Reaching};
pub use domain::{DisabledEndpoint, Domain};
pub use endpoint::Endpoint;
pub use event::{Done, Envelope, Event, Failed};
pub use exposed::{NotExposed, OwnedRegion, Revoked, SharedRegion};
/// The objects underneath, which follow libfabric's one for one, and the provider traits.
pub use fabric_core as raw;
pub use fabric_core::suspension::control::Controlled;
pub use fabric_core::suspension::{resume, status, suspend};
pub use fabric_core::{
    Address, AtomicOp, BindFlags, Caps, Counter, Error, ErrorKind, Fault, Info, Order, Reserve, Result,
};
pub use hints::{Hints, Offer};
pub use operation::{Operation, Running};
pub use peer_events::{PeerEvent, PeerEvents};
pub use peers::Peer;
pub use polling::NextEvent;
#[doc(hidden)]
pub use prov_ofi::upstream;
pub use providers::{register, registry};
pub use region::{Region, Rights};
pub use remote_key::RemoteKey;
pub use request::Request;
pub use transfer::kind;
pub use view::View;
