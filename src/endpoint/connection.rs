//! `fi_cm` on an endpoint: its name and its connection.

use std::ffi::{c_int, c_void};

use fabric_abi::{fi_ops_cm, fid, fid_ep};
use fabric_core::{Address, AddressFormat, ErrorKind, Fault, Info, Result};

use super::Portal;
use crate::address_vector::read_address;
use crate::arguments;
use crate::boundary::{call, probe};
use crate::handle::Handle;

pub(super) static OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: Some(getpeer),
    connect: Some(connect),
    listen: absent!(call, "fi_listen", "way to listen on an active endpoint", A),
    accept: Some(accept),
    reject: absent!(call, "fi_reject", "way to reject on an active endpoint", A B C D),
    shutdown: Some(shutdown),
    join: absent!(call, "fi_join", "multicast", A B C D E),
};

/// The address that `fi_setname` is given for the object that `info` describes.
///
/// # Safety
///
/// `name` is null or can be read for `len` bytes.
pub(crate) unsafe fn read_name(info: &Info, name: *const c_void, len: usize) -> Result<Address> {
    if let Some(fault) = Fault::above_limit(ErrorKind::Invalid, "addrlen", len, Address::MAX_LEN) {
        return Err(fault.into());
    }
    // SAFETY: the caller vouches for it.
    let bytes = unsafe { arguments::array("addr", name.cast::<u8>(), len) }?;
    // A socket address tells its own family, which need not be the endpoint's so far.
    let is_ip = AddressFormat::SOCKADDR_IP.includes(info.addr_format);
    let socket = Address::new(AddressFormat::SOCKADDR, bytes).as_socket().filter(|_| is_ip);
    Ok(socket.map_or_else(|| Address::new(info.addr_format, bytes), Address::from))
}

/// # Safety
///
/// `len` is null or valid, and `buf` is null or can be written for `*len` bytes.
pub(crate) unsafe fn give_address(address: &Address, buf: *mut c_void, len: *mut usize) -> Result<usize> {
    // SAFETY: the caller vouches for both.
    let room = unsafe { arguments::write_sized(address.as_bytes(), buf, len) }?;
    arguments::check_room("addrlen", room, address.as_bytes().len())
}

unsafe extern "C" fn setname(this: *mut fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) describes them.
    call("fi_setname", || unsafe {
        let endpoint = &Handle::<Portal>::get(this).inner;
        endpoint.rename(&read_name(endpoint.info(), name, len)?).map(|()| 0)
    })
}

unsafe extern "C" fn getname(this: *mut fid, buf: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) describes them.
    probe("fi_getname", || unsafe { give_address(&Handle::<Portal>::get(this).inner.address()?, buf, len) })
}

unsafe extern "C" fn getpeer(this: *mut fid_ep, buf: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) describes them.
    probe("fi_getpeer", || unsafe { give_address(&Handle::<Portal>::get(this).inner.peer()?, buf, len) })
}

unsafe extern "C" fn connect(this: *mut fid_ep, address: *const c_void, data: *const c_void, len: usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) describes them, and a peer's address is as long as ours.
    call("fi_connect", || unsafe {
        let endpoint = &Handle::<Portal>::get(this).inner;
        let fixed_len =
            endpoint.address().ok().or(endpoint.info().destination.clone()).map(|like| like.as_bytes().len());
        let read = || read_address(endpoint.info().addr_format, address.cast(), fixed_len);
        let address = (!address.is_null()).then(read).transpose()?;
        endpoint.connect(address.as_ref(), arguments::array("param", data.cast(), len)?).map(|()| 0)
    })
}

unsafe extern "C" fn accept(this: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) describes them.
    call("fi_accept", || unsafe {
        let portal = Handle::<Portal>::get(this);
        portal.inner.accept(arguments::array("param", data.cast(), len)?)?;
        portal.forget_request();
        Ok(0)
    })
}

/// Programs shut every endpoint down before they close it, connected or not.
unsafe extern "C" fn shutdown(this: *mut fid_ep, flags: u64) -> c_int {
    probe("fi_shutdown", || {
        // SAFETY: the call came through this type's table.
        arguments::unused_flags("fi_shutdown", flags)
            .and_then(|()| unsafe { Handle::<Portal>::get(this) }.inner.shutdown())
            .map(|()| 0)
    })
}
