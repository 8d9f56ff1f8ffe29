//! The passive side of connections.

use std::any::Any;

use super::{Reporter, lacks};
use crate::{Address, Result};

/// Takes requests for connections: a passive endpoint.
pub trait Listener: Any + Send + Sync {
    /// The name that callers reach it by.
    fn address(&self) -> Result<Address>;

    /// Gives it another address, before it listens.
    fn rename(&self, _address: &Address) -> Result<()> {
        Err(lacks("way to rename an endpoint"))
    }

    /// The most bytes that go with a request or its answer.
    fn data_limit(&self) -> Result<usize>;

    /// Limits the requests that wait for an answer.
    fn set_backlog(&self, backlog: usize) -> Result<()>;

    /// Reports requests from now until it is dropped, with no further call.
    fn listen(&self, events: Reporter) -> Result<()>;
}

/// A caller that waits for an answer. Dropping it refuses the caller, unless it has had one or an
/// endpoint was opened from it.
pub trait Request: Any + Send + Sync {
    /// Refuses the caller.
    fn reject(&self, data: &[u8]) -> Result<()>;
}

/// What a connected endpoint is opened from. It can be downcast through [`Any`].
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// The endpoint is to accept this.
    Request(&'a dyn Request),
    /// The endpoint gets this one's address, and outlives it.
    Listener(&'a dyn Listener),
}
