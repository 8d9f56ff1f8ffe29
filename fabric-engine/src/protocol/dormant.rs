//! A rail that could not be resumed, as when its port is down. The others go on, and it is tried again.

use std::os::fd::{AsFd, BorrowedFd};

use fabric_core::sync::Bell;
use fabric_core::{Address, Error, Fault, Result};

use super::route::{Polled, Route};
use crate::carrier::{Calls, Carrier, Cause, ConnectionId, End, Full, Payload, Properties, Salvage, Sink};

/// Stands in for a carrier that stays suspended.
struct StandIn {
    address: Address,
    properties: Properties,
    fault: Fault,
    never_rung: Bell,
}

impl Route {
    /// Puts the carrier aside, which has failed with `error`.
    pub(super) fn lay_aside(&mut self, error: Error) -> Result<()> {
        let (address, properties, fault) = (self.carrier.address(), self.properties, error.into_fault());
        let stand_in: Box<dyn Polled> = Box::new(StandIn { address, properties, fault, never_rung: Bell::new()? });
        self.carrier.suspend()?;
        self.dormant = Some(self.replace_carrier(stand_in));
        Ok(())
    }

    /// Returns whether a carrier that was put aside runs again.
    pub(super) fn revive(&mut self, calls: Calls) -> bool {
        let revived = self.dormant.take_if(|carrier| {
            carrier.resume().and_then(|()| carrier.admit(calls)).inspect_err(|_| _ = carrier.suspend()).is_ok()
        });
        revived.map(|carrier| self.replace_carrier(carrier)).is_some()
    }
}

// SAFETY: it has no connection, and touches no memory.
unsafe impl Carrier for StandIn {
    fn address(&self) -> Address {
        self.address.clone()
    }

    fn properties(&self) -> Properties {
        self.properties
    }

    fn dial(&mut self, _to: &Address, _from: Option<&Address>) -> Result<ConnectionId, Box<End>> {
        Err(End::new(Cause::Unreachable, self.fault.clone()))
    }

    unsafe fn send(&mut self, _connection: ConnectionId, _header: &[u8], _payload: Payload<'_>) -> Result<(), Full> {
        Err(Full)
    }

    fn poll(&mut self, _sink: &mut impl Sink) {}

    fn shutdown(&mut self, _connection: ConnectionId) {}

    fn close(&mut self, _connection: ConnectionId, _salvage: &mut dyn Salvage) {}

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.never_rung.as_fd()
    }

    fn arm(&mut self) -> bool {
        true
    }

    fn check_suspension(&self) -> Result<()> {
        Ok(())
    }
}
