//! The two numbered byte streams of a connection, with no sockets in sight.

mod burst;
mod inbound;
mod outbound;
mod pool;
#[cfg(test)]
mod tests;

pub(crate) use burst::Burst;
pub(crate) use inbound::{Inbound, MAX_STASH_LEN};
pub(crate) use outbound::{Outbound, Segments};
pub(crate) use pool::Pool;
