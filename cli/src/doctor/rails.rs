//! Trying each rail of one host against each of the other's.

use std::net::IpAddr;
use std::time::Duration;

use prov_verbs::Verbs;
use rfabric::Hints;
use rfabric::raw::Rails;
use serde::{Deserialize, Serialize};

use super::finding::{Finding, Level};
use super::trial::{Outcome, Trial};
use crate::Result;

/// Many pairs lead nowhere, and each of those costs this long.
const PATIENCE: Duration = Duration::from_secs(1);

/// An interface or a port that an endpoint could use.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rail {
    provider: String,
    name: String,
    address: IpAddr,
}

/// A host's rails.
#[derive(Default, Serialize, Deserialize)]
pub struct Choice {
    rails: Vec<Rail>,
    /// Whether `FI_RFABRIC_RAILS` names them one by one.
    are_named: bool,
}

impl Choice {
    /// Those that `FI_RFABRIC_RAILS` chooses, or else all.
    pub fn of_this_host() -> Self {
        let mut rails = Vec::<Rail>::new();
        let providers = ["tcp"].into_iter().chain(Verbs::default().addresses().is_ok().then_some("verbs"));
        for provider in providers {
            for offer in Hints::new().provider(provider).offers().unwrap_or_default() {
                let (info, provider) = (offer.info(), provider.to_owned());
                let address = info.source.as_ref().and_then(|it| it.as_socket()).map(|it| it.ip());
                let found = address.filter(|it| !it.is_loopback()).zip(info.domain.name.clone());
                let found =
                    found.filter(|(_, name)| rails.iter().all(|it| (&it.provider, &it.name) != (&provider, name)));
                rails.extend(found.map(|(address, name)| Rail { provider, name, address }));
            }
        }
        Self { rails, are_named: Rails::of(None).is_ok_and(|rails| rails.is_some_and(|it| it.are_named())) }
    }

    fn of<'a>(&'a self, provider: &'a str) -> impl Iterator<Item = &'a Rail> {
        self.rails.iter().filter(move |rail| rail.provider == provider).take(Rails::MAX)
    }
}

/// Runs `trial` from each rail of the first host to each of the second, if either has several.
pub fn examine(
    hosts: [(&str, &Choice); 2],
    trial: &Trial,
    mut order: impl FnMut(&Trial) -> Result<Outcome>,
) -> Result<Vec<Finding>> {
    let [ours, theirs] = hosts.map(|(_, choice)| Vec::from_iter(choice.of(&trial.provider)));
    let (mut findings, mut working) = (Vec::new(), Vec::new());
    if ours.len() * theirs.len() < 2 {
        return Ok(findings);
    }
    let end = |side: usize, rail: &Rail| format!("{} ({}) on {}", rail.name, rail.address, hosts[side].0);
    for (own, other) in ours.iter().flat_map(|own| theirs.iter().map(move |other| (own, other))) {
        let (sources, patience) = (Some([own.address, other.address]), trial.patience.min(PATIENCE));
        let is_shared = own.address != other.address || ours.iter().zip(&theirs).all(|(a, b)| a.address == b.address);
        let traffic = is_shared.then(|| order(&Trial { sources, patience, ..trial.clone() })).transpose()?;
        let (level, what) = match traffic.map(|outcome| outcome.traffic) {
            Some(Some(Ok(time))) => (Level::Ok, format!("connects, and a round trip takes {time:.0?}")),
            Some(Some(Err(stop))) if !stop.is_at_the_first_message() => {
                (Level::Warning, format!("small messages pass, but a large one does not within {patience:?}"))
            }
            Some(Some(Err(_))) => (Level::Note, "does not connect".to_owned()),
            Some(None) => (Level::Note, "an endpoint does not open".to_owned()),
            None => (Level::Note, "not tried: both hosts have that address".to_owned()),
        };
        working.extend((level == Level::Ok).then_some([own.address, other.address]));
        findings.push(
            level.finding("rails", format!("{} from {} to {}: {what}", trial.provider, end(0, own), end(1, other))),
        );
    }
    for (side, rails) in [ours, theirs].iter().enumerate().filter(|(side, _)| hosts[*side].1.are_named) {
        for rail in rails.iter().filter(|rail| working.iter().all(|pair| pair[side] != rail.address)) {
            let finding =
                Level::Problem.finding("rails", format!("{} reaches no rail of the other host", end(side, rail)));
            findings.push(finding.remedy("check its link, routes and firewall, or take it out of FI_RFABRIC_RAILS"));
        }
    }
    Ok(findings)
}
