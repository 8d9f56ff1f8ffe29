//! From a node, a service and hints to socket addresses, as fi_getinfo(3) describes it.

use std::ffi::{CStr, CString};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr;

use fabric_core::{Address, AddressFormat, ErrorKind, Fault, InfoFlags, Query, Result};

/// The addresses that a query allows at each end, best first. None means any.
pub(super) struct Ends {
    pub sources: Vec<SocketAddr>,
    pub destinations: Vec<SocketAddr>,
}

pub(super) fn ends(query: &Query<'_>) -> Result<Ends> {
    let (sources, destinations) = query.ends(|node, service| resolve(node, service, query.flags), hinted)?;
    Ok(Ends { sources, destinations })
}

fn hinted(field: &str, address: Option<&Address>) -> Result<Vec<SocketAddr>> {
    address.map(|address| socket_address(ErrorKind::NoData, field, address)).into_iter().collect()
}

/// The one spelling of `address`: IPv4 as such, and a scope only where it means something.
pub(crate) fn socket_address(kind: ErrorKind, field: &str, address: &Address) -> Result<SocketAddr> {
    let socket = address.as_socket().or_else(|| Address::parse_without_lookup(address.as_text()?).ok()?.as_socket());
    socket.map(plain).ok_or_else(|| {
        let fault = Fault::value(kind, field, address, "is no IP address");
        fault.one_of([AddressFormat::SOCKADDR_IN, AddressFormat::SOCKADDR_IN6]).into()
    })
}

pub(crate) fn plain(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => address,
        _ => SocketAddr::new(address.ip().to_canonical(), address.port()),
    }
}

fn resolve(node: Option<&str>, service: Option<&str>, flags: InfoFlags) -> Result<Vec<SocketAddr>> {
    if let Some(text) = node.filter(|node| node.contains("://")) {
        if let Some(service) = service {
            return Err(refuse("service", service, "cannot go with a node that is a whole address").into());
        }
        // The manual lets further fields and options follow the port.
        let start = text.find("://").map_or(0, |at| at + 3);
        let end = text[start..].find(['/', '?']).map_or(text.len(), |at| start + at);
        let address = text[..end].parse::<Address>().ok().as_ref().and_then(Address::as_socket);
        let unreadable =
            || refuse("node", text, "is no IP address").accepted("such as fi_sockaddr_in://192.0.2.1:7471");
        return Ok(vec![plain(address.ok_or_else(unreadable)?)]);
    }
    let port = service.map_or(Ok(0), port)?;
    // As for getaddrinfo, a star is no host in particular.
    let mut addresses = match node.filter(|node| *node != "*") {
        Some(node) => host(node, flags.contains(InfoFlags::NUMERICHOST))?,
        None if flags.contains(InfoFlags::SOURCE) => both(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED),
        None => both(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST),
    };
    addresses.iter_mut().for_each(|address| address.set_port(port));
    Ok(addresses)
}

fn both(v4: Ipv4Addr, v6: Ipv6Addr) -> Vec<SocketAddr> {
    vec![(v4, 0).into(), (v6, 0).into()]
}

fn host(node: &str, numeric: bool) -> Result<Vec<SocketAddr>> {
    let bare = node.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(node);
    if let Ok(ip) = bare.parse::<IpAddr>() {
        return Ok(vec![plain((ip, 0).into())]);
    }
    let reason = if numeric { "is not the numeric address that FI_NUMERICHOST promises" } else { "cannot be resolved" };
    let flags = if numeric { libc::AI_NUMERICHOST } else { 0 };
    Ok(look_up(Some(bare), None, flags).map_err(|cause| refuse("node", node, reason).cause(cause))?)
}

fn port(service: &str) -> Result<u16> {
    let unknown = || refuse("service", service, "is no port").accepted("0 to 65535, or the name of a TCP service");
    // The resolver would take a number modulo 65536.
    if service.trim_start_matches(['-', '+']).bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok(service.parse().map_err(|_| unknown())?);
    }
    Ok(look_up(None, Some(service), 0).map_err(|cause| unknown().cause(cause))?[0].port())
}

fn refuse(field: &str, text: &str, reason: &str) -> Fault {
    Fault::value(ErrorKind::NoData, field, format!("\"{text}\""), reason)
}

/// At least one address, or what the resolver said.
fn look_up(node: Option<&str>, service: Option<&str>, flags: libc::c_int) -> Result<Vec<SocketAddr>, String> {
    let terminated = |text: Option<&str>| text.map(CString::new).transpose().map_err(|error| error.to_string());
    let (node, service) = (terminated(node)?, terminated(service)?);
    let pointer = |text: &Option<CString>| text.as_deref().map_or(ptr::null(), CStr::as_ptr);
    let mut list = ptr::null_mut();
    // SAFETY: zeros are valid hints, the strings outlive the call, and the list is read before it is freed.
    let found: Vec<_> = unsafe {
        let hints = libc::addrinfo { ai_flags: flags, ai_socktype: libc::SOCK_STREAM, ..std::mem::zeroed() };
        match libc::getaddrinfo(pointer(&node), pointer(&service), &hints, &mut list) {
            0 => {}
            libc::EAI_SYSTEM => return Err(std::io::Error::last_os_error().to_string()),
            code => return Err(CStr::from_ptr(libc::gai_strerror(code)).to_string_lossy().into_owned()),
        }
        let entries = std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref());
        let found = entries.filter_map(|entry| read_socket_address(entry.ai_addr)).map(plain).collect();
        libc::freeaddrinfo(list);
        found
    };
    if found.is_empty() { Err("it has no IP address".to_owned()) } else { Ok(found) }
}

/// # Safety
///
/// `address` is null, or points to a whole socket address of the family that it states.
pub(super) unsafe fn read_socket_address(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the length is that of the address's own family.
    let bytes = unsafe {
        let len = Address::socket_len(address.as_ref()?.sa_family.to_ne_bytes())?;
        std::slice::from_raw_parts(address.cast(), len)
    };
    Address::new(AddressFormat::SOCKADDR, bytes).as_socket()
}
