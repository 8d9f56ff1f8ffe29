//! The provider on cards that Soft-RoCE cannot play: InfiniBand, mixed, strict, small and failing ones.

mod absences;
mod cards;
mod checker;
mod conformance;
mod counts;
mod cq_data;
mod crowds;
mod driver;
mod failures;
mod heap;
mod rails;
mod reports;
mod rma;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
mod transfers;

use driver::{Card, Model, PortModel, personalities, provider};
use fabric_core::*;
use prov_verbs::sys::*;
use prov_verbs::{Config, Mtu, Port};
use support::*;

/// Runs `test` in a process of its own, which gives a peer up after 2 s.
fn impatiently(test: impl FnOnce()) {
    let short_timeout = |command: &mut std::process::Command| _ = command.env("FI_RFABRIC_PEER_TIMEOUT", "2");
    test_support::run_isolated_with(120, short_timeout, test);
}

/// Two cards on one network, `near` and `far`.
struct Hosts {
    near: Place,
    far: Place,
    cards: [Card; 2],
}

impl Hosts {
    fn of(port: fn() -> PortModel, config: Config, change: impl Fn(&mut Model)) -> Self {
        let cards = ["near", "far"].map(|name| Card::install(Model::new(name, [port()])));
        cards.iter().for_each(|card| card.change(&change));
        let [near, far] = ["near", "far"].map(|name| Place::new(provider(config.clone()), name));
        Self { near, far, cards }
    }

    fn usual() -> Self {
        Self::of(PortModel::infiniband, Config::default(), |_| {})
    }

    fn linked(&self) -> (Side, Side) {
        linked(&self.near, &self.far)
    }
}
