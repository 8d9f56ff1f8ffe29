//! Opening the endpoint with which a command meets its other run.

use std::net::IpAddr;

use rfabric::{Endpoint, Hints, Offer};

/// An endpoint at `address` if the provider has one there, and otherwise the one that a job would get.
pub fn open(hints: &Hints, address: Option<IpAddr>) -> rfabric::Result<Endpoint> {
    let offers = hints.offers()?;
    let own = |offer: &Offer| Some(offer.info().source.as_ref()?.as_socket()?.ip());
    let there = offers.iter().find(|offer| address.is_some() && own(offer) == address);
    there.unwrap_or(&offers[0]).open()?.endpoint()?.enable()
}
