//! `fid_av`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::IpAddr;

use fabric_abi::{FI_CLASS_AV, fi_addr_t, fi_av_attr, fi_ops_av, fid, fid_av, fid_domain, info};
use fabric_core::{
    Addr, Address, AddressFormat, AddressVector, AvAttr, AvFlags, AvType, Domain, ErrorKind, Fault, Faults, FlagSet,
    Result,
};

use crate::arguments::{self, no_flags};
use crate::boundary::{Voice, call, opening, probe, refuse};
use crate::event_queue::Events;
use crate::handle::{Handle, Object};

/// The fewest numbers that a named vector lists at its `map_addr`.
const MIN_MAP_LEN: usize = 1024;

pub(crate) struct Vector {
    pub(crate) inner: AddressVector,
    /// Programs read the numbers of a named vector here, as upstream's sockets provider lets them.
    map: Box<[fi_addr_t]>,
}

impl std::fmt::Display for Vector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}

impl Object for Vector {
    type Public = fid_av;
    const CLASS: usize = FI_CLASS_AV;
    const NAME: &'static str = "an address vector";

    fn check_close(&self) -> Result<()> {
        self.inner.check_close()
    }

    unsafe fn bind(&self, other: *mut fid, flags: u64) -> Result<()> {
        // SAFETY: the caller vouches for it.
        let queue = arguments::unused_flags("fi_av_bind", flags)
            .and_then(|()| unsafe { Handle::<Events>::checked("fid", other) });
        let queue = queue.map_err(|error| error.during("fi_av_bind", self))?;
        self.inner.bind_event_queue(&queue.inner, Handle::fid_of(self).into())
    }
}

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insertsvc),
    insertsym: Some(insertsym),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(straddr),
    av_set: absent!(probe, "fi_av_set", "collectives", A B C D),
    insert_auth_key: absent!(call, "fi_av_insert_auth_key", "keys in address vectors", A B C D E),
    lookup_auth_key: absent!(call, "fi_av_lookup_auth_key", "keys in address vectors", A B C D),
    set_user_id: Some(set_user_id),
    lookup2: absent!(call, "fi_av_lookup2", "addresses for an accelerator (FI_XPU); fi_av_lookup gives the others", A B C D E F),
};

pub(crate) unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_av(3) describes them.
    opening("fi_av_open", || unsafe {
        let (given, out) = (*arguments::required("attr", attr)?, arguments::output("av", out)?);
        let vector = Handle::<Domain>::get(domain).open_address_vector(&AvAttr {
            kind: AvType(given.type_),
            rx_ctx_bits: given.rx_ctx_bits as u32,
            count: given.count,
            name: info::read_name("name", given.name)?,
            flags: AvFlags::from_raw(given.flags),
            _non_exhaustive: Default::default(),
        })?;
        if AvType(given.type_) == AvType::UNSPEC {
            (*attr).type_ = vector.attr().kind.0;
        }
        let map_len = if given.name.is_null() { 0 } else { given.count.clamp(MIN_MAP_LEN, MIN_MAP_LEN << 14) };
        let mut vector = Vector { inner: vector, map: (0..map_len as u64).collect() };
        if map_len > 0 && given.map_addr.is_null() {
            (*attr).map_addr = vector.map.as_mut_ptr().cast();
        }
        out.write(Handle::publish(vector, context, |fid| fid_av { fid, ops: (&raw const OPS).cast_mut() }));
        Ok(0)
    })
}

/// Reads the address at `bytes`, whose length C does not give.
///
/// # Safety
///
/// `bytes` is an address in `format`, of the `fixed_len` where the format does not tell.
pub(crate) unsafe fn read_address(
    format: AddressFormat,
    bytes: *const u8,
    fixed_len: Option<usize>,
) -> Result<Address> {
    let unknown =
        |field, value: u32| Fault::value(ErrorKind::Invalid, field, value, "does not tell the address's length");
    // SAFETY: the caller vouches for the address, and every socket address starts with its family.
    unsafe {
        let len = if format == AddressFormat::STR {
            libc::strnlen(bytes.cast(), Address::MAX_LEN) + 1
        } else if AddressFormat::SOCKADDR.includes(format) && format != AddressFormat::SOCKADDR_IB {
            let family = bytes.cast::<[u8; 2]>().read();
            Address::socket_len(family).ok_or_else(|| {
                unknown("address family", u16::from_ne_bytes(family).into()).accepted("AF_INET, AF_INET6")
            })?
        } else {
            fixed_len.ok_or_else(|| unknown("addr_format", format.0))?
        };
        Ok(Address::new(format, std::slice::from_raw_parts(bytes, len)))
    }
}

/// The manual has strings passed as an array of pointers, and upstream's shm takes them packed end
/// to end. A scheme's letters cannot be mistaken for a pointer, whose top bytes are zero, and a
/// shorter text is not aligned or points nowhere.
///
/// # Safety
///
/// `list` is one or the other.
unsafe fn is_array_of_pointers(list: *const u8) -> bool {
    let list = list.cast::<usize>();
    // SAFETY: an aligned word lies within one page, and the call only looks whether an address is mapped.
    list.is_aligned()
        && unsafe {
            let (first, page) = (list.read_volatile(), libc::sysconf(libc::_SC_PAGESIZE) as usize);
            let start = std::ptr::without_provenance_mut(first / page * page);
            let is_text = first.to_ne_bytes()[..7].iter().all(u8::is_ascii_graphic);
            !is_text && (first == 0 || libc::msync(start, 1, libc::MS_ASYNC) == 0)
        }
}

/// Inserts each address, and reports each outcome as fi_av_insert(3) describes.
///
/// # Safety
///
/// `out` is null or has room for `count` numbers, and with `FI_SYNC_ERR` so has `context` for ints.
unsafe fn insert_each(
    name: &'static str,
    vector: &AddressVector,
    (count, mut address): (usize, impl FnMut(usize) -> Result<Address>),
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> Result<usize> {
    let accepted = AvFlags::MORE | AvFlags::SYNC_ERR | AvFlags::AV_USER_ID | AvFlags::FIREWALL_ADDR;
    let flags =
        arguments::known_flags(name, flags, accepted, AvFlags::AUTH_KEY).map_err(|error| error.during(name, vector))?;
    if let Some(fault) = Fault::above_limit(ErrorKind::Invalid, "count", count, c_int::MAX as usize) {
        return Err(fault.into());
    }
    let statuses =
        flags.contains(AvFlags::SYNC_ERR).then(|| arguments::output("context", context.cast::<c_int>())).transpose()?;
    let ids = flags.contains(AvFlags::AV_USER_ID).then(|| arguments::output("fi_addr", out)).transpose()?;
    // SAFETY: the caller vouches for the room, which holds the user ids if there are any.
    let insertions = (0..count).map(|index| unsafe {
        let outcome = address(index).and_then(|address| match ids {
            Some(ids) => vector.insert_with_id(&address, Addr(ids.add(index).read())),
            None => vector.insert(&address),
        });
        let outcome = outcome.map_err(|error| error.during(name, format_args!("{vector}, address {index}")));
        let errno = outcome.as_ref().map_or_else(|error| -refuse(error.clone(), Voice::Loud), |_| 0);
        statuses.iter().for_each(|statuses| statuses.add(index).write(errno as c_int));
        if !out.is_null() {
            out.add(index).write(outcome.as_ref().unwrap_or(&Addr::UNSPEC).0);
        }
        outcome
    });
    if vector.reports_insertions() {
        vector.insert_with_events(insertions, context.into()).map(|()| 0)
    } else {
        Ok(insertions.filter(Result::is_ok).count())
    }
}

unsafe extern "C" fn insert(
    this: *mut fid_av,
    list: *const c_void,
    count: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the list holds that many addresses in the domain's format.
    call("fi_av_insert", || unsafe {
        let vector = &Handle::<Vector>::get(this).inner;
        let (format, fixed_len) = (vector.domain().info().addr_format, vector.address_len());
        let mut next = if count > 0 { arguments::present("addr", list)?.cast::<u8>() } else { list.cast() };
        let indirect = count > 0 && format == AddressFormat::STR && is_array_of_pointers(next);
        let read = |index| {
            if indirect {
                return read_address(
                    format,
                    arguments::present("addr", list.cast::<*const u8>().add(index).read())?,
                    None,
                );
            }
            let address = read_address(format, next, fixed_len);
            next = next.add(address.as_ref().map_or(fixed_len.unwrap_or(0), |address| address.as_bytes().len()));
            address
        };
        insert_each("fi_av_insert", vector, (count, read), out, flags, context)
    })
}

unsafe extern "C" fn insertsvc(
    this: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_av(3) describes them.
    call("fi_av_insertsvc", || unsafe {
        let vector = &Handle::<Vector>::get(this).inner;
        let (node, service) =
            (info::read_name("node", arguments::present("node", node)?)?, info::read_name("service", service)?);
        insert_each(
            "fi_av_insertsvc",
            vector,
            (1, |_| vector.resolve(node.as_deref(), service.as_deref())),
            out,
            flags,
            context,
        )
    })
}

unsafe extern "C" fn insertsym(
    this: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_av(3) describes them.
    call("fi_av_insertsym", || unsafe {
        let vector = &Handle::<Vector>::get(this).inner;
        let text = |name, text| info::read_name(name, arguments::present(name, text)?).map(Option::unwrap_or_default);
        let (node, service) = (text("node", node)?, text("service", service)?);
        let resolve = |index: usize| {
            let (node, service) =
                (successor("node", &node, index / services)?, successor("service", &service, index % services)?);
            vector.resolve(Some(&node), Some(&service))
        };
        insert_each("fi_av_insertsym", vector, (nodes.saturating_mul(services), resolve), out, flags, context)
    })
}

/// The name that is `steps` after `first`: the next IP addresses, or the next numbers at its end.
fn successor(field: &str, first: &str, steps: usize) -> Result<String> {
    let counted = || {
        let stem = first.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &first[stem.len()..];
        Some(format!("{stem}{:0width$}", digits.parse::<usize>().ok()?.checked_add(steps)?, width = digits.len()))
    };
    let next = match first.parse() {
        _ if steps == 0 => Some(first.to_owned()),
        Ok(IpAddr::V4(ip)) => {
            u32::try_from(ip.to_bits() as usize + steps).ok().map(|bits| std::net::Ipv4Addr::from(bits).to_string())
        }
        Ok(IpAddr::V6(ip)) => {
            ip.to_bits().checked_add(steps as u128).map(|bits| std::net::Ipv6Addr::from(bits).to_string())
        }
        Err(_) => counted(),
    };
    let fault = || Fault::value(ErrorKind::Invalid, field, format!("\"{first}\""), "cannot be counted up");
    next.ok_or_else(|| fault().accepted("an IP address, or a name that ends in a number").into())
}

unsafe extern "C" fn remove(this: *mut fid_av, list: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
    // SAFETY: the list holds that many numbers.
    call("fi_av_remove", || unsafe {
        let vector = &Handle::<Vector>::get(this).inner;
        let remove_all = || {
            arguments::known_flags("fi_av_remove", flags, AvFlags::empty(), AvFlags::AUTH_KEY)?;
            let list = arguments::array("fi_addr", list, count)?;
            // A refused call changes nothing.
            let mut faults = Faults::new();
            list.iter().for_each(|&addr| _ = faults.absorb(vector.lookup(Addr(addr))));
            faults.into_result()?;
            list.iter().try_for_each(|&addr| vector.remove(Addr(addr))).map(|()| 0)
        };
        remove_all().map_err(|error| error.during("fi_av_remove", vector))
    })
}

unsafe extern "C" fn set_user_id(this: *mut fid_av, addr: fi_addr_t, id: fi_addr_t, flags: u64) -> c_int {
    // SAFETY: the call came through this type's table.
    let vector = unsafe { &Handle::<Vector>::get(this).inner };
    call("fi_av_set_user_id", || no_flags(flags).and_then(|()| vector.set_user_id(Addr(addr), Addr(id))).map(|()| 0))
}

unsafe extern "C" fn lookup(this: *mut fid_av, addr: fi_addr_t, buf: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the pointers are as fi_av(3) describes them.
    probe("fi_av_lookup", || unsafe {
        arguments::write_sized(Handle::<Vector>::get(this).inner.lookup(Addr(addr))?.as_bytes(), buf, len).map(|_| 0)
    })
}

unsafe extern "C" fn straddr(
    this: *mut fid_av,
    bytes: *const c_void,
    buf: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the pointers are as fi_av(3) describes them.
    let status: c_int = call("fi_av_straddr", || unsafe {
        let vector = &Handle::<Vector>::get(this).inner;
        let address = read_address(
            vector.domain().info().addr_format,
            arguments::present("addr", bytes)?.cast(),
            vector.address_len(),
        )?;
        let text: &CStr = &arguments::c_string(address);
        arguments::write_text(text.to_bytes(), buf, arguments::output("len", len)?.replace(text.count_bytes() + 1));
        Ok(0)
    });
    if status == 0 { buf } else { std::ptr::null() }
}

#[cfg(test)]
mod tests {
    use super::successor;

    #[test]
    fn names_count_up() {
        for (first, third) in [
            ("10.0.0.255", "10.0.1.1"),
            ("fd00::ff", "fd00::101"),
            ("node09", "node11"),
            ("n008", "n010"),
            ("7471", "7473"),
        ] {
            assert_eq!(successor("node", first, 2).unwrap(), third);
        }
        assert_eq!(successor("node", "head", 0).unwrap(), "head");
        assert!(successor("node", "head", 1).is_err() && successor("node", "255.255.255.255", 1).is_err());
    }
}
