//! What an address vector holds. It only stores addresses: endpoints connect when they first send.

mod entries;
mod journal;

use std::sync::atomic::{AtomicU64, Ordering};

use fabric_core::sync::rank::{self, Mutex, RwLock};
use fabric_core::{Addr, Address, AvAttr, AvFlags, ErrorKind, Fault, Result};

use entries::Entries;
use journal::{Change, Journal};

#[derive(Default)]
pub(crate) struct AddressTable {
    /// Counts the changes after which a peer may have another number or id.
    generation: AtomicU64,
    entries: RwLock<rank::AddressTable, Entries>,
    /// What makes a named table the same in every process.
    journal: Option<Mutex<rank::Journal, Journal>>,
    context_bits: u32,
    /// Completions name no peer that has no user id.
    needs_user_ids: bool,
}

impl AddressTable {
    /// Processes share a named table within domains of one name.
    pub(crate) fn open(domain: &str, attr: &AvAttr) -> Result<Self> {
        let open = |name| Journal::open(domain, name, attr.flags.contains(AvFlags::READ)).map(Mutex::new);
        let table = Self {
            journal: attr.name.as_deref().map(open).transpose()?,
            context_bits: attr.rx_ctx_bits,
            needs_user_ids: attr.flags.contains(AvFlags::AV_USER_ID),
            ..Self::default()
        };
        table.entries.write().is_shared = table.journal.is_some();
        Ok(table)
    }

    pub(crate) fn insert(&self, address: Address) -> Result<Addr> {
        self.change(Change::Insert(address))
    }

    pub(crate) fn remove(&self, addr: Addr) -> Result<()> {
        self.change(Change::Remove(addr)).map(drop)
    }

    /// The address of `addr`, which may name a receive context too.
    pub(crate) fn look_up(&self, addr: Addr) -> Result<Address> {
        self.get(addr.split_context(self.context_bits).0)
    }

    pub(crate) fn set_user_id(&self, addr: Addr, id: Addr) -> Result<()> {
        self.get(addr)?;
        self.entries.write().user_ids.insert(addr, id);
        self.generation.fetch_add(1, Ordering::Release);
        Ok(())
    }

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
