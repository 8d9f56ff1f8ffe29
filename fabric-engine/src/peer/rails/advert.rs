//! What an endpoint tells its peers of its rails, and which of theirs each of its own is paired with.

use std::net::IpAddr;

use fabric_core::{Address, AddressFormat};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::peer::MAX_ROUTES;

/// A route of this endpoint, and one of its peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PairId {
    pub(crate) ours: u8,
    pub(crate) theirs: u8,
}

/// One rail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Advert {
    pub(crate) route: u8,
    /// The start of its carrier's name. Only rails of one kind reach each other.
    pub(crate) kind: [u8; 8],
    pub(crate) address: Address,
    /// Of its IP network.
    pub(crate) prefix_len: u8,
    /// In bits a second, or 0.
    pub(crate) speed: u64,
    pub(crate) is_chosen: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fields {
    route: u8,
    prefix_len: u8,
    is_chosen: u8,
    address_len: u8,
    address_format: U32,
    speed: U64,
    kind: [u8; 8],
}

impl Advert {
    pub(crate) fn kind_of(carrier: &str) -> [u8; 8] {
        std::array::from_fn(|index| carrier.as_bytes().get(index).copied().unwrap_or(0))
    }

    pub(in crate::peer) fn encode(&self, bytes: &mut Vec<u8>) {
        let (&Self { route, kind, prefix_len, speed, is_chosen, .. }, address) = (self, self.address.without_secret());
        let (address_len, address_format) = (address.as_bytes().len() as u8, address.format().0.into());
        let (is_chosen, speed) = (is_chosen.into(), speed.into());
        bytes.extend(Fields { route, prefix_len, is_chosen, address_len, address_format, speed, kind }.as_bytes());
        bytes.extend(&address.as_bytes()[..address_len.into()]);
    }

    /// The routes must ascend, which also bounds their number.
    pub(in crate::peer) fn decode_all(mut bytes: &[u8]) -> Option<Vec<Self>> {
        let mut all = Vec::<Self>::new();
        while !bytes.is_empty() {
            let (Fields { route, prefix_len, is_chosen, address_len, address_format, speed, kind }, rest) =
                Fields::read_from_prefix(bytes).ok()?;
            let (address, rest) = rest.split_at_checked(address_len.into())?;
            let is_next = usize::from(route) < MAX_ROUTES && all.last().is_none_or(|last| last.route < route);
            if !is_next || !(1..=Address::MAX_LEN).contains(&address.len()) {
                return None;
            }
            let address = Address::new(AddressFormat(address_format.get()), address);
            all.push(Self { route, kind, address, prefix_len, speed: speed.get(), is_chosen: is_chosen != 0 });
            bytes = rest;
        }
        Some(all)
    }

    pub(super) fn ip(&self) -> Option<IpAddr> {
        self.address.as_socket().map(|socket| socket.ip())
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.kind == other.kind && self.address.format() == other.address.format()
    }

    fn shares_network(&self, other: &Self) -> bool {
        let common = match (self.ip(), other.ip()) {
            (Some(IpAddr::V4(one)), Some(IpAddr::V4(two))) => (one.to_bits() ^ two.to_bits()).leading_zeros(),
            (Some(IpAddr::V6(one)), Some(IpAddr::V6(two))) => (one.to_bits() ^ two.to_bits()).leading_zeros(),
            _ => return false,
        };
        self.is_like(other) && common >= self.prefix_len.max(other.prefix_len).into()
    }
}

/// The pairs that are worth a try, each with whether its rails share a network.
///
/// Every rail gets a partner on its own network if there is one, and for preference one to itself. The rest may reach each
/// other through routers, and are paired in their order, after `known`, which works.
pub(super) fn pairs(ours: &[&Advert], theirs: &[Advert], known: PairId) -> Vec<(PairId, bool)> {
    let id = |own: &Advert, other: &Advert| PairId { ours: own.route, theirs: other.route };
    let is_ours = |other: &Advert| other.ip().is_some() && ours.iter().any(|own| own.ip() == other.ip());
    // An address that both hosts have, such as docker0's, leads nowhere.
    let is_here = theirs.iter().any(|other| other.route == known.theirs && is_ours(other));
    let is_twin = |own: &Advert| own.ip().is_some() && theirs.iter().any(|other| own.ip() == other.ip());
    let all = ours.iter().flat_map(|&own| theirs.iter().map(move |other| (own, other)));
    let mut all = Vec::from_iter(all.filter(|(own, other)| {
        own.is_like(other) && (is_here || id(own, other) == known || !is_ours(other) && !is_twin(own))
    }));
    all.sort_by_key(|(own, other)| id(own, other) != known);

    let mut found = Vec::<(PairId, bool)>::new();
    for (wants_network, free_ends) in [(true, 2), (true, 1), (false, 2)] {
        for (own, other) in &all {
            let pair = id(own, other);
            let is_ours_free = found.iter().all(|(it, _)| it.ours != pair.ours);
            let is_theirs_free = found.iter().all(|(it, _)| it.theirs != pair.theirs);
            if own.shares_network(other) == wants_network
                && u8::from(is_ours_free) + u8::from(is_theirs_free) >= free_ends
            {
                found.push((pair, wants_network));
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(addresses: &[&str]) -> Vec<Advert> {
        let advert = |(route, ip): (u8, &&str)| {
            let address = std::net::SocketAddr::new(ip.parse().unwrap(), 7471).into();
            Advert { route, kind: Advert::kind_of("tcp"), address, prefix_len: 24, speed: 1, is_chosen: true }
        };
        (0..).zip(addresses).map(advert).collect()
    }

    fn paired(ours: &[&str], theirs: &[&str]) -> Vec<(u8, u8)> {
        let found = pairs(&Vec::from_iter(&host(ours)), &host(theirs), PairId { ours: 0, theirs: 0 });
        found.iter().map(|(pair, _)| (pair.ours, pair.theirs)).collect()
    }

    #[test]
    fn rails_are_paired_by_network_and_then_in_order() {
        assert_eq!(paired(&["10.1.0.1", "10.2.0.1"], &["10.2.0.2", "10.1.0.2"]), [(0, 1), (1, 0)]);
        assert_eq!(paired(&["10.1.0.1", "10.1.0.3"], &["10.1.0.2", "10.1.0.4"]), [(0, 0), (1, 1)]);
        assert_eq!(paired(&["10.1.0.1", "10.1.0.3"], &["10.1.0.2"]), [(0, 0), (1, 0)]);
        assert_eq!(paired(&["10.1.0.1", "10.2.0.1"], &["10.3.0.2", "10.4.0.2", "10.5.0.2"]), [(0, 0), (1, 1)]);
    }

    #[test]
    fn an_address_that_both_hosts_have_is_left_out() {
        assert_eq!(paired(&["10.1.0.1", "172.17.0.1"], &["10.1.0.2", "172.17.0.1"]), [(0, 0)]);
        assert_eq!(paired(&["10.1.0.1", "172.17.0.1"], &["10.1.0.1", "172.17.0.1"]), [(0, 0), (1, 1)]);
    }

    #[test]
    fn a_list_is_read_back_and_one_that_is_cut_or_repeats_a_route_is_refused() {
        let (adverts, mut bytes) = (host(&["10.1.0.1", "fd00::1"]), Vec::new());
        adverts.iter().for_each(|advert| advert.encode(&mut bytes));
        assert_eq!(Advert::decode_all(&bytes), Some(adverts));
        assert_eq!([&bytes[..bytes.len() - 1], &bytes.repeat(2)].map(Advert::decode_all), [None, None]);
    }
}
