//! The seam for a network's own datagrams.

use std::os::fd::BorrowedFd;

use fabric_core::{Address, Result};

use crate::carrier::{Blockers, Full, cannot_be_suspended};

/// Sends and receives datagrams, which may be lost. No method blocks.
pub trait DatagramSocket: Send + 'static {
    /// What statistics call it, such as "udp".
    fn name(&self) -> &'static str;

    /// The name that peers reach it by.
    fn address(&self) -> Address;

    /// Sends one datagram to a canonical address, unless there is no room now.
    fn send_to(&mut self, to: &Address, bytes: &[u8]) -> Result<(), Full>;

    /// The next datagram, and its sender's canonical address.
    fn receive(&mut self) -> Option<(Address, &[u8])>;

    /// A descriptor, the same one for the socket's whole life, for [`arm`](Self::arm).
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Makes the descriptor readable as soon as there is a datagram. `false` says that there is one.
    fn arm(&mut self) -> bool {
        true
    }

    /// Gives up what a checkpointer cannot save. Datagrams may be lost meanwhile.
    fn suspend(&mut self) -> Result<()> {
        Err(cannot_be_suspended().into())
    }

    /// Carries on at the same address. After a failure it can be called again.
    fn resume(&mut self) -> Result<()> {
        Ok(())
    }

    /// As [`Carrier::describe`](crate::Carrier::describe).
    fn describe(&self, _blockers: &mut Blockers) {}
}
