//! Fitting a provider's offers to an application's hints, as fi_getinfo(3) describes it.

mod answer;
mod faults;
mod habits;
#[cfg(test)]
mod tests;

use crate::provider::Provider;
use crate::{EndpointType, Error, ErrorKind, Fault, Info, Protection, Query, Result};

pub(crate) use habits::tolerated;

/// What `provider`, under `name`, can do for `query`; or the faults of the offer that came closest.
pub(crate) fn negotiate(provider: &dyn Provider, name: &str, query: &Query<'_>) -> Result<Vec<Info>> {
    let mut offers = provider.offers_as(name, query)?;
    offers.retain_mut(|offer| provider.adapt(name, offer));
    if query.hints.map(|hints| hints.protection).unwrap_or_default().with_settings()?.encrypts {
        let is_wanted = |offer: &&Info| {
            query.hints.is_none_or(|hints| [EndpointType::UNSPEC, offer.endpoint.kind].contains(&hints.endpoint.kind))
        };
        if !offers.is_empty() && !offers.iter().filter(is_wanted).any(|offer| provider.is_confidential(offer)) {
            return Err(Protection::cannot_encrypt(ErrorKind::NoData, "such an endpoint of this provider").into());
        }
        offers.retain(|offer| provider.is_confidential(offer));
    }
    let mut answers = if provider.negotiates() { offers } else { fit(&offers, query)? };
    if answers.is_empty() {
        return Err(Fault::new(ErrorKind::NoData, "it has nothing to offer on this host").into());
    }
    for answer in &mut answers {
        answer.fabric.api_version = query.version;
        if !provider.negotiates() {
            answer.fabric.prov_name = Some(name.to_owned());
            answer.fabric.prov_version = provider.version();
        }
    }
    Ok(answers)
}

fn fit(offers: &[Info], query: &Query<'_>) -> Result<Vec<Info>> {
    let mut answers = Vec::new();
    let mut closest: Option<Vec<Fault>> = None;
    for offer in offers {
        let found = query.hints.map_or_else(Vec::new, |hints| faults::between(offer, hints, query.version, offers));
        if found.is_empty() {
            answers.push(answer::to(query, offer));
        } else if closest.as_ref().is_none_or(|closest| found.len() < closest.len()) {
            closest = Some(found);
        }
    }
    match closest {
        Some(faults) if answers.is_empty() => Err(Error::with_faults(ErrorKind::NoData, faults)),
        _ => Ok(answers),
    }
}

/// The full description of the object that an application asks to open with `info`.
pub(crate) fn confirm(provider: &dyn Provider, name: &str, info: &Info) -> Result<Info> {
    if provider.negotiates() {
        return Ok(info.clone());
    }
    let info = &tolerated(info);
    let invalid = |fault| Fault { kind: ErrorKind::Invalid, ..fault };
    let mut answer = negotiate(provider, name, &Query::from_hints(info))
        .map_err(|error| {
            Error::with_faults(ErrorKind::Invalid, error.into_faults().into_iter().map(invalid).collect())
        })?
        .swap_remove(0);
    // What was only an offer in hints is a choice here.
    let chosen = info.domain.mr_mode.expanded();
    answer.domain.mr_mode |= chosen & answer::CHOOSABLE_MR_MODES;
    // A program that refreshes its regions does change their pages.
    if !chosen.contains(crate::MrMode::MMU_NOTIFY) {
        answer.domain.mr_mode |= chosen & crate::MrMode::ALLOCATED;
    }
    Ok(answer)
}
