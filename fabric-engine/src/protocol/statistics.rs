//! The record of an endpoint's traffic that `FI_RFABRIC_STATS` asks for.

use std::collections::BTreeMap;
use std::io::Write;

use fabric_core::settings::STATISTICS;
use fabric_core::{Fault, log};
use serde_json::json;

use super::Engine;
use crate::transport::Transport;

/// What was initiated towards one peer.
#[derive(Default)]
pub(super) struct Traffic {
    operations: u64,
    bytes: u64,
    pub(super) route: &'static str,
}

impl Traffic {
    #[inline(always)]
    pub(super) fn count(&mut self, len: usize) {
        self.operations += 1;
        self.bytes = self.bytes.wrapping_add(len as u64);
    }
}

impl<T: Transport> Engine<T> {
    pub(crate) fn record_statistics(&self, provider: &str) {
        let Some(path) = STATISTICS.text() else { return };
        let mut routes = BTreeMap::<_, (u64, u64)>::new();
        for traffic in self.state.peers.iter().map(|peer| &peer.traffic).filter(|traffic| traffic.operations > 0) {
            let (operations, bytes) = routes.entry(traffic.route).or_default();
            (*operations, *bytes) = (*operations + traffic.operations, bytes.wrapping_add(traffic.bytes));
        }
        let sent: BTreeMap<_, _> = routes
            .into_iter()
            .map(|(route, (operations, bytes))| (route, json!({"operations": operations, "bytes": bytes})))
            .collect();
        let record = json!({
            "pid": std::process::id(),
            "provider": provider,
            "address": self.address().to_string(),
            "sent": sent,
            "received": self.state.received,
            "unexpected": self.state.unexpected,
        });
        // One write in append mode, so that the processes of a job can share the file.
        let file = std::fs::File::options().create(true).append(true).open(&path);
        if let Err(error) = file.and_then(|mut file| file.write_all(format!("{record}\n").as_bytes())) {
            let fault: Fault = STATISTICS.refuse(&path, "cannot be written").cause(error);
            log::announce_once(&fault.into());
        }
    }
}
