//! Endpoints that have something in common: an address, or their receives.

use std::sync::Arc;

use fabric_core::{self as raw, AvAttr, BindFlags, ErrorKind, Fault, Info, Result};

use crate::peers::{PeerTable, Peers};
use crate::wording::Called;
use crate::{Domain, Endpoint};

/// `FI_SHARED_CONTEXT`.
const SHARED: usize = usize::MAX;

fn check_count(count: usize) -> Result<()> {
    let fault = || Fault::value(ErrorKind::Invalid, "count", count, "cannot be opened").accepted("1 to 65,536");
    if (1..=1 << 16).contains(&count) { Ok(()) } else { Err(fault().into()) }
}

impl Domain {
    /// Opens `count` endpoints that have one address and the same peers, and each its own receives
    /// and events: a scalable endpoint. [`Endpoint::context_of`] chooses among a peer's. The hints
    /// must have asked for [`contexts`](crate::Hints::contexts).
    pub fn contexts(&self, count: usize) -> Result<Vec<Endpoint>> {
        self.open_contexts(count).called("contexts")
    }

    fn open_contexts(&self, count: usize) -> Result<Vec<Endpoint>> {
        check_count(count)?;
        let vector =
            self.open_vector(AvAttr { rx_ctx_bits: count.next_power_of_two().ilog2(), ..AvAttr::default() })?;
        let scalable = self.pool.domain.open_scalable_endpoint(&self.with_contexts(count, count))?;
        scalable.bind_address_vector(&vector, BindFlags::empty())?;
        let open = |index| -> Result<_> {
            let queue = self.open_queue()?;
            let raw = enabled(scalable.open_transmit_context(index, None)?, &queue, BindFlags::TRANSMIT)?;
            Ok((raw, enabled(scalable.open_receive_context(index, None)?, &queue, BindFlags::RECV)?, queue))
        };
        let contexts: Vec<_> = (0..count).map(open).collect::<Result<_>>()?;
        scalable.enable()?;
        let (peers, address) = (Arc::new(Peers::new(PeerTable::new(Some(vector)))), scalable.address()?);
        let wrap = |(raw, receiver, queue)| {
            Ok(Endpoint::group(self, (queue, peers.clone()), vec![(raw, receiver, address.clone())], None)?.remove(0))
        };
        contexts.into_iter().map(wrap).collect()
    }

    /// Opens `count` endpoints that each have an address, and share their peers, their events and a
    /// receive context: a receive that is posted to any of them takes a message for any of them.
    ///
    /// Dropping one ends its posted transmissions with no event; their buffers go with the last.
    pub fn sharing_receives(&self, count: usize) -> Result<Vec<Endpoint>> {
        self.open_sharing(count).called("sharing_receives")
    }

    fn open_sharing(&self, count: usize) -> Result<Vec<Endpoint>> {
        check_count(count)?;
        let (vector, queue, info) =
            (self.open_vector(AvAttr::default())?, self.open_queue()?, self.with_contexts(1, SHARED));
        let receiver = self.pool.domain.open_shared_receive_context(None)?;
        let open = |_| {
            let raw = self.pool.domain.open_endpoint(&info)?;
            raw.bind_address_vector(&vector, BindFlags::empty())?;
            raw.bind_shared_context(&receiver, BindFlags::empty())?;
            let raw = enabled(raw, &queue, BindFlags::TRANSMIT | BindFlags::RECV)?;
            raw.address().map(|address| (raw, receiver.clone(), address))
        };
        let members = (0..count).map(open).collect::<Result<_>>()?;
        Endpoint::group(self, (queue, Arc::new(Peers::new(PeerTable::new(Some(vector))))), members, None)
    }

    fn with_contexts(&self, transmit: usize, receive: usize) -> Info {
        let mut info = self.info().clone();
        (info.endpoint.tx_ctx_cnt, info.endpoint.rx_ctx_cnt) = (transmit, receive);
        info
    }
}

fn enabled(endpoint: raw::Endpoint, queue: &raw::CompletionQueue, directions: BindFlags) -> Result<raw::Endpoint> {
    endpoint.bind_completion_queue(queue, directions)?;
    endpoint.enable().map(|()| endpoint)
}
