//! Opening the endpoint with which a command meets its other run.

use std::net::IpAddr;

use rfabric::{Endpoint, Hints, Offer};

/// An endpoint at `address` if the provider has one there, and otherwise the one that a job would get.
pub fn open(hints: &Hints, address: Option<IpAddr>) -> rfabric::Result<Endpoint> {
    offer(hints, address)?.open()?.endpoint()?.enable()
}

/// The offer that [`open`] takes.
pub fn offer(hints: &Hints, address: Option<IpAddr>) -> rfabric::Result<Offer> {
    let mut offers = hints.offers()?;
    let own = |offer: &Offer| Some(offer.info().source.as_ref()?.as_socket()?.ip());
    let there = offers.iter().position(|offer| address.is_some() && own(offer) == address);
    Ok(offers.swap_remove(there.unwrap_or(0)))
}
