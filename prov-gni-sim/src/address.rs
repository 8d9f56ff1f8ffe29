//! Addresses: the 48 bytes of `FI_ADDR_GNI`, and their string form.

use std::net::IpAddr;

use fabric_core::settings::parse_size;
use fabric_core::{Address, AddressFormat, Error, ErrorKind, Fault, InfoFlags, Query, Result};
use zerocopy::{FromBytes, IntoBytes};

use crate::Config;
use crate::ugni::Name;

pub(crate) const LEN: usize = 48;

const UNBOUND: u32 = 1;
const BOUND: u32 = 2;

/// What an address says. A CDM id of 0 is chosen when the endpoint is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GniAddress {
    pub name: Name,
    pub cookie: u32,
}

impl GniAddress {
    /// The name type follows from the CDM id, so that an endpoint has only one spelling.
    fn name_type(self) -> u32 {
        if (1..=u16::MAX.into()).contains(&self.name.cdm_id) { BOUND } else { UNBOUND }
    }

    pub fn spell(self, format: AddressFormat) -> Address {
        let Self { name: Name { node, cdm_id }, cookie } = self;
        let (name_type, connection_id) = (self.name_type(), cdm_id & 0xff_ffff);
        if format == AddressFormat::STR {
            return Address::from_text(&format!(
                "gni;NONE;NONE;0001;{node:#010x};{cdm_id:#010x};{name_type:02};{connection_id:#08x};{cookie:#010x};00"
            ));
        }
        let mut words = [0; LEN / 4];
        words[..4].copy_from_slice(&[node.into(), cdm_id, name_type | connection_id << 8, cookie]);
        Address::new(AddressFormat::GNI, words.as_bytes())
    }

    pub fn read(field: &str, address: &Address) -> Result<Self> {
        address.as_text().map_or_else(|| Self::from_bytes(address.as_bytes()), Self::from_text).ok_or_else(|| {
            let fault = Fault::value(ErrorKind::Invalid, field, address, "is no gni address");
            fault.accepted(format!("the {LEN} bytes or the gni;… string that fi_getname gave")).into()
        })
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let [node, cdm_id, name_type, cookie, ..] = <[u32; LEN / 4]>::read_from_bytes(bytes).ok()?;
        Self::checked(node, cdm_id, name_type & 0xff, cookie)
    }

    fn from_text(text: &str) -> Option<Self> {
        let fields: Vec<_> = text.trim().split(';').collect();
        let ["gni", _, _, version, node, cdm_id, name_type, _, cookie, _] = fields[..] else { return None };
        let number = |text| u32::try_from(parse_size(text)?).ok();
        Self::checked(number(node)?, number(cdm_id)?, number(name_type)?, number(cookie)?)
            .filter(|_| number(version) == Some(1))
    }

    fn checked(node: u32, cdm_id: u32, name_type: u32, cookie: u32) -> Option<Self> {
        let name = Name { node: node.try_into().ok()?, cdm_id };
        matches!(name_type, UNBOUND | BOUND).then_some(Self { name, cookie })
    }
}

/// The source and the destination that a search names.
pub(crate) fn resolve(query: &Query<'_>, config: &Config) -> Result<[Option<GniAddress>; 2]> {
    let hinted = |field, address: Option<&Address>| address.map(|address| GniAddress::read(field, address)).transpose();
    let source = || hinted("src_addr", query.hints.and_then(|hints| hints.source.as_ref()));
    let destination = || hinted("dest_addr", query.hints.and_then(|hints| hints.destination.as_ref()));
    let named = || from_parts(query.node.map_or("", str::trim), query.service.map_or("", str::trim), config).map(Some);
    let [source, destination] = match (query.node.or(query.service), query.flags.contains(InfoFlags::SOURCE)) {
        (None, _) => [source()?, destination()?],
        (Some(_), true) => [named()?, destination()?],
        (Some(_), false) => [source()?, named()?],
    };
    if let Some(source) =
        source.filter(|own| (own.name.node, own.cookie) != (config.node.id, config.credentials.cookie))
    {
        let (value, reason) = (source.spell(AddressFormat::STR), "is on another node or in another job");
        let fault = Fault::value(ErrorKind::AddressUnavailable, "the source address", value, reason);
        return Err(fault
            .accepted(format!("node {} with cookie {:#x}", config.node.id, config.credentials.cookie))
            .into());
    }
    // As on a real Aries, there is always a source: Mercury checks its length.
    Ok([Some(source.map_or_else(|| from_parts("", "", config), Ok)?), destination])
}

fn from_parts(node: &str, service: &str, config: &Config) -> Result<GniAddress> {
    if node.starts_with("gni;") {
        return GniAddress::read("node", &Address::from_text(node));
    }
    let refuse = |field, text, accepted| -> Error {
        Fault::value(ErrorKind::Invalid, field, format!("\"{text}\""), "names nothing here").accepted(accepted).into()
    };
    let is_local = |ip: IpAddr| ip.is_loopback() || ip.is_unspecified();
    let node = match node.to_ascii_lowercase() {
        name if name.is_empty() || name == "localhost" || name.parse().is_ok_and(is_local) => config.node.id,
        name => (name.strip_prefix("nid").and_then(|number| number.parse().ok()))
            .ok_or_else(|| refuse("node", node, "localhost, a loopback address, or nid00000 to nid65535"))?,
    };
    let port: u16 = match service {
        "" => 0,
        _ => service.parse().map_err(|_| refuse("service", service, "a number from 0 to 65535"))?,
    };
    Ok(GniAddress { name: Name { node, cdm_id: port.into() }, cookie: config.credentials.cookie })
}
