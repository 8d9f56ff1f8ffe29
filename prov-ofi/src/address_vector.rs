//! Address vectors.

use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use fabric_abi::{fi_av_attr, fi_ops_av, fid_av};
use fabric_core::{Addr, Address, AddressFormat, AvAttr, AvFlags, ErrorKind, Info, Result, provider};

use crate::address_room::{fetch, lend};
use crate::api::c_text;
use crate::domain::Scope;
use crate::object::Object;

/// fi_av(3) says that text is inserted as `char **`. These providers agree; shm reads a `char *`.
fn takes_text_by_reference(info: &Info) -> bool {
    info.addr_format == AddressFormat::STR
        && matches!(info.fabric.prov_name.as_deref(), Some("psm2" | "psm3" | "usnic"))
}

pub struct AddressVector(pub Object<fid_av>);

impl AddressVector {
    pub fn open(scope: &Arc<Scope>, attr: &AvAttr) -> Result<Self> {
        let name = attr.name.as_deref().map(|name| c_text("name", name)).transpose()?;
        let mut attr = fi_av_attr {
            name: name.as_deref().map_or(null(), CStr::as_ptr),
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

    /// `addr` holds the user id, if `flags` say that there is one.
    fn insert_as(&self, address: &Address, mut addr: Addr, flags: AvFlags) -> Result<Addr> {
        let inserted = lend(address, |text| {
            let start =
                if takes_text_by_reference(&self.0.scope.info) { (&raw const text).cast() } else { text.cast_const() };
            // SAFETY: the vector is open, and the room is as long as any address.
            self.0.call("fi_av_insert", |av| unsafe {
                call!((*av).ops, insert(av, start, 1, &mut addr.0, flags.bits(), null_mut()))
            })
        });
        if inserted? == 0 {
            let happened = format!("fi_av_insert returned 0 for {address}");
            return Err(self.0.scope.api.fault(ErrorKind::AddressUnavailable.errno(), happened).into());
        }
        Ok(addr)
    }
}

impl provider::AddressVector for AddressVector {
    fn insert(&self, address: &Address) -> Result<Addr> {
        self.insert_as(address, Addr::UNSPEC, AvFlags::empty())
    }

    fn insert_with_id(&self, address: &Address, id: Addr) -> Result<Addr> {
        self.insert_as(address, id, AvFlags::AV_USER_ID)
    }

    fn set_user_id(&self, addr: Addr, id: Addr) -> Result<()> {
        // SAFETY: the vector is open, and an older library's table ends before this entry.
        let set = |av: *mut fid_av| unsafe {
            let table = if (*(*av).ops).size >= size_of::<fi_ops_av>() { (*av).ops } else { null_mut() };
            call!(table, set_user_id(av, addr.0, id.0, 0))
        };
        self.0.call("fi_av_set_user_id", set).map(drop)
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
