//! The record of an endpoint's traffic that `FI_RFABRIC_STATS` asks for.

use std::collections::BTreeMap;
use std::io::Write;

use fabric_core::settings::STATISTICS;
use fabric_core::{Fault, cache, log};
use serde_json::json;

use super::Engine;

/// What was initiated towards one peer. Side by side, its counts would be added as a vector, which takes longer.
#[derive(Default)]
#[repr(C)]
pub(super) struct Traffic {
    pub(super) operations: u64,
    pub(super) route: &'static str,
    bytes: u64,
}

impl Traffic {
    #[inline(always)]
    pub(super) fn count(&mut self, len: usize) {
        self.operations += 1;
        self.bytes = self.bytes.wrapping_add(len as u64);
    }
}

/// Operations and bytes, by route.
#[derive(Clone, Default)]
pub(super) struct Totals(BTreeMap<&'static str, (u64, u64)>);

impl Totals {
    pub(super) fn add(&mut self, traffic: &Traffic) {
        if traffic.operations > 0 {
            let (operations, bytes) = self.0.entry(traffic.route).or_default();
            (*operations, *bytes) = (*operations + traffic.operations, bytes.wrapping_add(traffic.bytes));
        }
    }
}

impl Engine {
    pub(crate) fn record_statistics(&self, provider: &str) {
        let Some(path) = STATISTICS.text() else { return };
        let mut routes = self.state.past_traffic.clone();
        self.state.peers.iter().for_each(|peer| routes.add(&peer.traffic));
        let sent: BTreeMap<_, _> = routes
            .0
            .into_iter()
            .map(|(route, (operations, bytes))| (route, json!({"operations": operations, "bytes": bytes})))
            .collect();
        let cache = cache::statistics();
        let record = json!({
            "host": rustix::system::uname().nodename().to_string_lossy(),
            "pid": std::process::id(),
            "provider": provider,
            "address": self.address().to_string(),
            "sent": sent,
            "received": self.state.received,
            "by_device": self.state.by_device, "unexpected": self.state.unexpected,
            "cache": {"hits": cache.hits, "misses": cache.misses},
        });
        // One write in append mode, so that the processes of a job can share the file.
        let file = std::fs::File::options().create(true).append(true).open(&path);
        if let Err(error) = file.and_then(|mut file| file.write_all(format!("{record}\n").as_bytes())) {
            let fault: Fault = STATISTICS.refuse(&path, "cannot be written").cause(error);
            log::announce_once(&fault.into());
        }
    }
}
