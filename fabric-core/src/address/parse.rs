//! Reading an address as it prints, or as people write it.

use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use super::{Address, gni, secret};
use crate::{AddressFormat, Error, ErrorKind, Fault, Result};

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse_with(text, &|text| host_and_port(text).map(look_up))
            .map_err(|error| error.for_rust("parse", |_| {}))
    }
}

impl Address {
    /// As `parse`, but with no host names: for text that a peer may have chosen.
    #[doc(hidden)]
    pub fn parse_without_lookup(text: &str) -> Result<Self> {
        Self::parse_with(text, &|_| None)
    }

    /// `by_name` gives `None` for text that it does not take as a host's name and a port.
    fn parse_with(text: &str, by_name: &dyn Fn(&str) -> Option<Result<Self>>) -> Result<Self> {
        let text = text.trim();
        let is_socket =
            |(plain, _): &(&str, &str)| plain.to_ascii_lowercase().starts_with("fi_sockaddr") || !plain.contains("://");
        if let Some((plain, digits)) = text.split_once('#').filter(is_socket) {
            let fault =
                || Fault::value(ErrorKind::Invalid, "address", format!("\"{plain}#...\""), "has a damaged secret");
            return Ok(Self::parse_with(plain, by_name)?.with_secret(Some(secret::parse(digits).ok_or_else(fault)?)));
        }
        let parsed = match text.split_once("://") {
            None => match text.parse::<SocketAddr>() {
                Ok(socket) => Some(socket.into()),
                Err(_) => by_name(text).transpose()?,
            },
            Some((scheme, rest)) => match &*scheme.to_ascii_lowercase() {
                "fi_sockaddr" | "fi_sockaddr_ip" => parse_socket(rest).map(Self::from),
                "fi_sockaddr_in" => parse_socket(rest).filter(SocketAddr::is_ipv4).map(Self::from),
                "fi_sockaddr_in6" => parse_socket(rest).filter(SocketAddr::is_ipv6).map(Self::from),
                "fi_addr" => parse_bytes(rest),
                "fi_addr_gni" => gni::parse(rest),
                _ => (!text.contains(char::is_control)).then(|| Self::from_text(text)),
            },
        };
        parsed.filter(|address| address.bytes.len() <= Self::MAX_LEN).ok_or_else(|| {
            Fault::value(ErrorKind::Invalid, "address", format!("\"{text}\""), "cannot be read")
                .accepted("HOST:PORT, [IPV6]:PORT or an address as it prints, of at most 1024 bytes")
                .into()
        })
    }
}

/// Digits and dots alone are a mistyped IP address, which the resolver might read as another.
fn host_and_port(text: &str) -> Option<(&str, u16)> {
    let (host, port) = text.split_once(':')?;
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        && host.bytes().any(|byte| !byte.is_ascii_digit() && byte != b'.');
    Some((host, port.parse().ok()?)).filter(|_| is_name)
}

/// IPv4 comes first, as it does among an interface's offers.
fn look_up((host, port): (&str, u16)) -> Result<Address> {
    let fault = || Fault::value(ErrorKind::AddressUnavailable, "host", format!("\"{host}\""), "cannot be resolved");
    let found = (host, port).to_socket_addrs().map_err(|error| fault().cause(error))?;
    Ok(found.min_by_key(SocketAddr::is_ipv6).ok_or_else(fault)?.into())
}

/// The port may be left out.
fn parse_socket(text: &str) -> Option<SocketAddr> {
    text.parse().or_else(|_| format!("{}:0", text.trim_end_matches(':')).parse()).ok()
}

fn parse_bytes(text: &str) -> Option<Address> {
    let (format, digits) = text.split_once('/')?;
    let nibble = |digit: u8| char::from(digit).to_digit(16);
    let byte = |pair: &[u8]| Some((nibble(pair[0])? << 4 | nibble(*pair.get(1)?)?) as u8);
    let bytes = digits.as_bytes().chunks(2).map(byte).collect::<Option<_>>()?;
    Some(Address { format: AddressFormat(format.parse().ok()?), bytes })
}
