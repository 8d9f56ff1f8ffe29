//! Address vectors, and the buffers in which addresses cross to C.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use fabric_abi::{fi_av_attr, fid_av};
use fabric_core::{Addr, Address, AddressFormat, AvAttr, ErrorKind, Fault, Info, Result, provider};

use crate::domain::Scope;
use crate::object::Object;

/// The library decides how much of an address it reads, so there is always room for the longest,
/// and a zero byte to end text.
#[repr(C, align(16))]
struct Room([u8; Address::MAX_LEN + 1]);

impl Room {
    fn new() -> Self {
        Self([0; _])
    }
}

fn check_len(kind: ErrorKind, len: usize) -> Result<()> {
    Fault::above_limit(kind, "addrlen", len, Address::MAX_LEN).map_or(Ok(()), |fault| Err(fault.into()))
}

/// The address that `call` writes. It is given a buffer, and its size to replace with the length.
pub fn fetch(format: AddressFormat, call: impl FnOnce(*mut c_void, &mut usize) -> Result<usize>) -> Result<Address> {
    let (mut room, mut len) = (Room::new(), Address::MAX_LEN);
    call(room.0.as_mut_ptr().cast(), &mut len)?;
    check_len(ErrorKind::TooSmall, len)?;
    Ok(Address::new(format, &room.0[..len]))
}

/// fi_av(3) says that text is inserted as `char **`. These providers agree; shm reads a `char *`.
fn takes_text_by_reference(info: &Info) -> bool {
    info.addr_format == AddressFormat::STR
        && matches!(info.fabric.prov_name.as_deref(), Some("psm2" | "psm3" | "usnic"))
}

pub struct AddressVector(pub Object<fid_av>);

impl AddressVector {
    pub fn open(scope: &Arc<Scope>, attr: &AvAttr) -> Result<Self> {
        let mut attr = fi_av_attr {
            type_: attr.kind.0,
            rx_ctx_bits: attr.rx_ctx_bits.cast_signed(),
            count: attr.count,
            flags: attr.flags.bits(),
            ..fi_av_attr::default()
        };
        let domain = scope.domain();
        // SAFETY: the domain is open, and `attr` outlives the call.
        let open = |out| unsafe { call!((*domain).ops, av_open(domain, &mut attr, out, null_mut())) };
        Object::open(scope, "fi_av_open", open).map(Self)
    }
}

impl provider::AddressVector for AddressVector {
    fn insert(&self, address: &Address) -> Result<Addr> {
        let (bytes, mut room, mut addr) = (address.as_bytes(), Room::new(), Addr::UNSPEC);
        check_len(ErrorKind::Invalid, bytes.len())?;
        room.0[..bytes.len()].copy_from_slice(bytes);
        let text = room.0.as_ptr();
        let start = if takes_text_by_reference(&self.0.scope.info) { (&raw const text).cast() } else { text.cast() };
        // SAFETY: the vector is open, and the room is as long as any address.
        let insert = |av: *mut fid_av| unsafe { call!((*av).ops, insert(av, start, 1, &mut addr.0, 0, null_mut())) };
        if self.0.call("fi_av_insert", insert)? == 0 {
            let happened = format!("fi_av_insert returned 0 for {address}");
            return Err(self.0.scope.api.fault(ErrorKind::AddressUnavailable.errno(), happened).into());
        }
        Ok(addr)
    }

    fn remove(&self, mut addr: Addr) -> Result<()> {
        // SAFETY: the vector is open, and `addr` outlives the call.
        self.0.call("fi_av_remove", |av| unsafe { call!((*av).ops, remove(av, &mut addr.0, 1, 0)) }).map(drop)
    }

    fn lookup(&self, addr: Addr) -> Result<Address> {
        fetch(self.0.scope.info.addr_format, |room, len| {
            // SAFETY: the vector is open, and `len` is the size of the room.
            self.0.call("fi_av_lookup", |av| unsafe { call!((*av).ops, lookup(av, addr.0, room, len)) })
        })
    }
}
