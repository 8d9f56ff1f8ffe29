//! Addresses: `fi_shm://` and a name.

use std::net::IpAddr;

use fabric_core::system::random;
use fabric_core::{Address, ErrorKind, Fault, InfoFlags, Query, Result};

use crate::socket::MAX_ADDRESS_LEN;

const SCHEME: &str = "fi_shm://";

/// What libfabric calls an address that was formed from a service.
const SERVICE_SCHEME: &str = "fi_ns://";

/// As with a port of 0, an endpoint gets a name of its own when it is opened at this one.
const WILDCARD: &str = "fi_shm://*";
const MAX_NAME_LEN: usize = MAX_ADDRESS_LEN - SCHEME.len();

/// An address that no endpoint has had. All of them have one length.
fn generate() -> Result<Address> {
    Ok(Address::from_text(&format!("{SCHEME}{:016x}{:06x}", random()?, random()? >> 40)))
}

/// The address of an endpoint that is opened at `source`.
pub(crate) fn choose(source: Option<&Address>) -> Result<Address> {
    source.filter(|source| source.as_text() != Some(WILDCARD)).map_or_else(generate, canonical)
}

pub(crate) fn canonical(address: &Address) -> Result<Address> {
    match address.as_text() {
        Some(text) => parse("address", text),
        None => Err(refuse("address", &address.to_string())),
    }
}

/// The source and the destination that a search names.
pub(crate) fn resolve(query: &Query<'_>) -> Result<(Option<Address>, Option<Address>)> {
    let is_source = query.flags.contains(InfoFlags::SOURCE);
    let named = from_parts(query.node, query.service, is_source)?;
    let hinted = |address: Option<&Address>| address.map(canonical).transpose();
    let source = || hinted(query.hints.and_then(|hints| hints.source.as_ref()));
    let destination = || hinted(query.hints.and_then(|hints| hints.destination.as_ref()));
    let (source, destination) = match (query.node.or(query.service), is_source) {
        (None, _) => (source()?, destination()?),
        (Some(_), true) => (named, destination()?),
        (Some(_), false) => (source()?, named),
    };
    Ok((source.or_else(|| Some(Address::from_text(WILDCARD))), destination))
}

/// The fault of a search for a service on a host that has another name than this one.
pub(crate) fn other_host(query: &Query<'_>) -> Option<Fault> {
    let node = query.node.filter(|_| query.service.is_some() && !query.flags.contains(InfoFlags::SOURCE))?.trim();
    let own = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let first_label = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
    let is_a_name = !(node.is_empty() || node.contains("://") || node.parse::<IpAddr>().is_ok() || is_any_host(node));
    (is_a_name && first_label(node) != first_label(&own)).then(|| {
        Fault::value(ErrorKind::NoData, "node", format!("\"{node}\""), "is not this host").one_of(["localhost", &own])
    })
}

fn from_parts(node: Option<&str>, service: Option<&str>, is_source: bool) -> Result<Option<Address>> {
    let node = node.map(str::trim).filter(|node| !node.is_empty());
    let service = service.map(str::trim).filter(|service| !matches!(*service, "" | "0"));
    let name = match (node, service) {
        (Some(node), _) if node.contains("://") => return parse("node", node).map(Some),
        (Some(node), Some(service)) if !is_any_host(node) => format!("{node}:{service}"),
        (_, Some(service)) => service.to_owned(),
        (Some(node), None) if !is_source => node.to_owned(),
        (_, None) => return Ok(None),
    };
    parse("node and service", &format!("{SCHEME}{name}")).map(Some)
}

/// Whether `node` says no more than leaving it out does.
fn is_any_host(node: &str) -> bool {
    node.eq_ignore_ascii_case("localhost")
        || node.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
}

fn parse(field: &str, text: &str) -> Result<Address> {
    let after = |scheme: &str| text.split_at_checked(scheme.len()).filter(|parts| parts.0.eq_ignore_ascii_case(scheme));
    let name = after(SCHEME).or(after(SERVICE_SCHEME)).map_or("", |parts| parts.1);
    if !(1..=MAX_NAME_LEN).contains(&name.len()) || name.contains(char::is_control) {
        return Err(refuse(field, text));
    }
    Ok(Address::from_text(&format!("{SCHEME}{name}")))
}

fn refuse(field: &str, text: &str) -> fabric_core::Error {
    Fault::value(ErrorKind::Invalid, field, format!("\"{text}\""), "is no shm address")
        .accepted(format!("{SCHEME} and a name of 1 to {MAX_NAME_LEN} bytes with no control character"))
        .into()
}
