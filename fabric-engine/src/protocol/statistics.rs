//! The record of an endpoint's traffic that `FI_RFABRIC_STATS` asks for.

use std::collections::BTreeMap;

use fabric_core::suspension::job;
use fabric_core::{cache, statistics};
use serde_json::{Value, json};

use super::Engine;
use super::route::Route;
use crate::peer::{PairState, RouteInfo, Stream};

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

/// What a route has carried. A stream counts by its positions, so that no frame pays for this.
#[derive(Clone, Copy, Default)]
pub(super) struct RouteBytes {
    pub(super) sent: u64,
    pub(super) received: u64,
    /// The positions of the streams when they left it, less those when they came.
    streams: [u64; 2],
}

impl RouteBytes {
    pub(super) fn add_stream(&mut self, stream: &Stream) {
        self.streams = [self.streams[0].wrapping_add(stream.sent), self.streams[1].wrapping_add(stream.received)];
    }

    pub(super) fn subtract_stream(&mut self, stream: &Stream) {
        self.streams = [self.streams[0].wrapping_sub(stream.sent), self.streams[1].wrapping_sub(stream.received)];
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
    /// The state and the bytes of each of the endpoint's rails.
    pub(super) fn describe_rails(&self) -> Vec<Value> {
        let mut bytes = self.state.route_bytes.clone();
        for peer in self.state.peers.iter() {
            if let Some(connection) = peer.path.connection() {
                bytes[connection.route()].add_stream(&peer.stream);
            }
        }
        let routes = self.state.peers.sessions.config().routes.iter().zip(&self.transport.routes.list).zip(bytes);
        let describe = |((info, route), bytes): ((&RouteInfo, &Route), RouteBytes)| {
            let (rail, [sent, received]) = (info.rail.as_ref()?, bytes.streams);
            let (sent, received) = (sent.wrapping_add(bytes.sent), received.wrapping_add(bytes.received));
            let state = match rail.state {
                _ if route.dormant.is_some() => PairState::Down,
                // A peer with one rail has no pairs.
                PairState::Untried | PairState::Unreachable if sent > 0 || received > 0 => PairState::Up,
                state => state,
            };
            Some(json!({
                "name": rail.name,
                "route": route.properties.name,
                "address": rail.advert.address.to_string(),
                "present_address": rail.advert.address.as_socket().map(job::present_address),
                "state": state.name(),
                "failures": rail.failures,
                "sent": sent,
                "received": received,
            }))
        };
        routes.filter_map(describe).collect()
    }

    pub(crate) fn record_statistics(&self, provider: &str) {
        statistics::record(|| self.statistics(provider));
    }

    fn statistics(&self, provider: &str) -> Value {
        let mut routes = self.state.past_traffic.clone();
        self.state.peers.iter().for_each(|peer| routes.add(&peer.traffic));
        let sent: BTreeMap<_, _> = routes
            .0
            .into_iter()
            .map(|(route, (operations, bytes))| (route, json!({"operations": operations, "bytes": bytes})))
            .collect();
        let cache = cache::statistics();
        json!({
            "provider": provider,
            "address": self.address().to_string(),
            "sent": sent,
            "rails": self.describe_rails(),
            "received": self.state.received,
            "by_device": self.state.by_device, "unexpected": self.state.unexpected,
            "cache": {"hits": cache.hits, "misses": cache.misses},
        })
    }
}
