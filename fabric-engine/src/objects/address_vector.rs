//! The address vector that the application holds.

use std::sync::Arc;

use fabric_core::{Addr, Address, AvAttr, ErrorKind, Fault, Result, provider};

use super::domain::Common;
use crate::address_table::AddressTable;

pub(super) struct AddressVector {
    pub(super) table: Arc<AddressTable>,
    common: Arc<Common>,
    address_len: Option<usize>,
}

impl AddressVector {
    pub(super) fn open(common: Arc<Common>, domain: &str, address_len: Option<usize>, attr: &AvAttr) -> Result<Self> {
        Ok(Self { table: Arc::new(AddressTable::open(domain, attr)?), common, address_len })
    }
}

impl provider::AddressVector for AddressVector {
    fn insert(&self, address: &Address) -> Result<Addr> {
        let address = self.common.peer_address(address)?;
        if let Some(fault) =
            Fault::above_limit(ErrorKind::Invalid, "address length", address.as_bytes().len(), Address::MAX_LEN)
        {
            return Err(fault.into());
        }
        self.table.insert(address)
    }

    fn remove(&self, addr: Addr) -> Result<()> {
        self.table.remove(addr)
    }

    fn lookup(&self, addr: Addr) -> Result<Address> {
        self.table.look_up(addr)
    }

    fn set_user_id(&self, addr: Addr, id: Addr) -> Result<()> {
        self.table.set_user_id(addr, id)
    }

    fn address_len(&self) -> Option<usize> {
        self.address_len
    }
}
