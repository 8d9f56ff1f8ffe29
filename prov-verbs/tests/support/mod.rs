//! What the tests on the stand-in and on the kernel share.
#![allow(dead_code, reason = "each test program uses a part")]

pub mod scenarios;
mod side;
pub mod stderr;

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_core::provider::Provider;
use fabric_core::{EndpointType, Info, MrMode, Query, Registry, Result};
pub use side::*;

/// It only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(40);

/// Repeats `step` until it gives something.
#[track_caller]
pub fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "nothing happens");
        std::thread::yield_now();
    }
}

pub fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<_> = (1..=251).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:#?} in:\n{text}");
}

/// Where endpoints are opened: a provider, and the hints that choose one of its domains.
#[derive(Clone)]
pub struct Place {
    pub registry: Registry,
    pub hints: Info,
}

impl Place {
    pub fn new(provider: impl Provider, domain: &str) -> Self {
        let mut hints = Info::default();
        (hints.endpoint.kind, hints.domain.mr_mode) = (EndpointType::RDM, MrMode::ALLOCATED);
        hints.domain.name = Some(domain.to_owned()).filter(|name| !name.is_empty());
        Self { registry: [Arc::new(provider) as Arc<dyn Provider>].into_iter().collect(), hints }
    }

    pub fn with(&self, change: impl FnOnce(&mut Info)) -> Self {
        let mut place = self.clone();
        change(&mut place.hints);
        place
    }

    /// An empty key is none.
    pub fn with_key(&self, key: &str) -> Self {
        self.with(|hints| hints.endpoint.auth_key = key.into())
    }

    pub fn offers(&self) -> Result<Vec<Info>> {
        self.registry.discover(&Query::from_hints(&self.hints))
    }

    pub fn best(&self) -> Info {
        self.offers().unwrap().swap_remove(0)
    }
}
