//! The table of peers. It only stores addresses: endpoints connect when they first send.

mod entries;
mod journal;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fabric_core::{Addr, Address, AvAttr, AvFlags, ErrorKind, Fault, Result, provider};
use parking_lot::{Mutex, RwLock};

use super::domain::Common;
use entries::Entries;
use journal::{Change, Journal};

pub(super) struct AddressVector {
    pub(super) table: Arc<AddressTable>,
    common: Arc<Common>,
    address_len: Option<usize>,
}

impl AddressVector {
    pub(super) fn open(common: Arc<Common>, domain: &str, address_len: Option<usize>, attr: &AvAttr) -> Result<Self> {
        let open = |name| Journal::open(domain, name, attr.flags.contains(AvFlags::READ)).map(Mutex::new);
        let table = AddressTable {
            journal: attr.name.as_deref().map(open).transpose()?,
            context_bits: attr.rx_ctx_bits,
            needs_user_ids: attr.flags.contains(AvFlags::AV_USER_ID),
            ..AddressTable::default()
        };
        table.entries.write().is_shared = table.journal.is_some();
        Ok(Self { table: Arc::new(table), common, address_len })
    }
}

impl provider::AddressVector for AddressVector {
    fn insert(&self, address: &Address) -> Result<Addr> {
        let address = (self.common.canonical)(address)?;
        if let Some(fault) =
            Fault::above_limit(ErrorKind::Invalid, "address length", address.as_bytes().len(), Address::MAX_LEN)
        {
            return Err(fault.into());
        }
        self.table.change(Change::Insert(address))
    }

    fn remove(&self, addr: Addr) -> Result<()> {
        self.table.change(Change::Remove(addr)).map(drop)
    }

    fn lookup(&self, addr: Addr) -> Result<Address> {
        self.table.get(addr.split_context(self.table.context_bits).0)
    }

    fn set_user_id(&self, addr: Addr, id: Addr) -> Result<()> {
        self.table.get(addr)?;
        self.table.entries.write().user_ids.insert(addr, id);
        self.table.generation.fetch_add(1, Ordering::Release);
        Ok(())
    }

    fn address_len(&self) -> Option<usize> {
        self.address_len
    }
}

#[derive(Default)]
pub(crate) struct AddressTable {
    /// Counts the changes after which a peer may have another number or id.
    generation: AtomicU64,
    entries: RwLock<Entries>,
    /// What makes a named table the same in every process.
    journal: Option<Mutex<Journal>>,
    context_bits: u32,
    /// Completions name no peer that has no user id.
    needs_user_ids: bool,
}

impl AddressTable {
    #[inline(always)]
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    /// The peer's own number, and the receive context that `addr` names there.
    pub(crate) fn split_context(&self, addr: Addr) -> Result<(Addr, u8)> {
        let (peer, context) = if addr == Addr::UNSPEC { (addr, 0) } else { addr.split_context(self.context_bits) };
        let fault = |_| Fault::value(ErrorKind::Invalid, "rx_index", context, "is too large").accepted("at most 255");
        Ok((peer, u8::try_from(context).map_err(fault)?))
    }

    pub(crate) fn get(&self, addr: Addr) -> Result<Address> {
        self.catch_up()?;
        self.entries.read().get(addr)
    }

    pub(crate) fn find(&self, address: &Address) -> Option<Addr> {
        let find = || self.entries.read().find(address).map(|index| Addr(index as u64));
        find().or_else(|| self.journal.as_ref().and_then(|_| self.catch_up().ok()).and_then(|()| find()))
    }

    /// What completions call the peer at `address`.
    pub(crate) fn source(&self, address: &Address) -> Addr {
        let Some(addr) = self.find(address) else { return Addr::UNSPEC };
        self.entries.read().user_ids.get(&addr).copied().unwrap_or(if self.needs_user_ids {
            Addr::UNSPEC
        } else {
            addr
        })
    }

    fn catch_up(&self) -> Result<()> {
        self.journal.iter().try_for_each(|journal| journal.lock().catch_up(|change| self.apply(change)))
    }

    fn change(&self, change: Change) -> Result<Addr> {
        match &self.journal {
            Some(journal) => journal.lock().record(&change, |change| self.apply(change)),
            None => self.apply(&change),
        }
    }

    fn apply(&self, change: &Change) -> Result<Addr> {
        let mut entries = self.entries.write();
        match *change {
            Change::Insert(ref address) => entries.insert(address),
            Change::Remove(addr) => {
                if entries.remove(addr)? {
                    self.generation.fetch_add(1, Ordering::Release);
                }
                Ok(addr)
            }
        }
    }
}
