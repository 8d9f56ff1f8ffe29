//! Registered memory. A region is an entry in its domain's table of keys, and pins nothing unless
//! the network has a device that does.

use std::any::Any;
use std::sync::{Arc, Weak};

use fabric_core::sync::rank::{self, Mutex};
use fabric_core::{Access, Descriptor, ErrorKind, Fault, MrMode, RegionAttr, Reserve, Result, provider};
use hashbrown::HashMap;

use super::counter::Counter;
use super::roster::Roster;
use super::worker::Worker;
use crate::carrier::DeviceRegion;
use crate::protocol::{RegionEntry, RegionSource};

struct Registered {
    entry: Arc<RegionEntry>,
    /// The endpoints that remember the region, and must be told when it closes.
    users: Vec<Weak<Worker>>,
}

#[derive(Default)]
pub(super) struct RegionTable(Mutex<rank::RegionTable, HashMap<u64, Registered>>);

impl RegionTable {
    /// One endpoint's way into the table.
    pub(super) fn source(self: Arc<Self>, user: Weak<Worker>) -> RegionSource {
        Box::new(move |key| {
            let mut table = self.0.lock();
            let registered = table.get_mut(&key)?;
            registered.users.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&user));
            registered.users.push(user.clone());
            Some(registered.entry.clone())
        })
    }
}

pub(super) struct Region {
    key: u64,
    /// A region that peers cannot reach is not in the table, and its key means nothing.
    listed: bool,
    descriptor: Descriptor,
    pub(super) entry: Arc<RegionEntry>,
    table: Arc<RegionTable>,
    roster: Arc<Roster>,
}

impl Region {
    pub(super) fn new(
        table: &Arc<RegionTable>,
        roster: &Arc<Roster>,
        mode: MrMode,
        attr: &RegionAttr<'_>,
        device: Option<Box<dyn DeviceRegion>>,
    ) -> Result<Self> {
        let first = attr.segments.first().map_or(0, |first| first.base.addr() as u64);
        let descriptor = device.as_ref().map_or(Descriptor::default(), |device| device.descriptor());
        let attr = &RegionAttr { keeps_pages: attr.keeps_pages || mode.contains(MrMode::ALLOCATED), ..*attr };
        let entry = Arc::new(RegionEntry::new(attr, if mode.contains(MrMode::VIRT_ADDR) { first } else { 0 }, device));
        let mut keys = table.0.lock();
        Reserve::check()?;
        keys.try_reserve(1).map_err(|_| Reserve::refusal("another region"))?;
        let key = if mode.contains(MrMode::PROV_KEY) { unused_key(&keys)? } else { attr.requested_key };
        let listed = attr.access.intersects(Access::REMOTE_READ | Access::REMOTE_WRITE);
        if listed && keys.try_insert(key, Registered { entry: entry.clone(), users: Vec::new() }).is_err() {
            let fault = Fault::value(ErrorKind::NoKey, "requested_key", format!("{key:#x}"), "is in use");
            return Err(fault.accepted("a key that no open region of this domain has").into());
        }
        Ok(Self { key, listed, descriptor, entry, table: table.clone(), roster: roster.clone() })
    }
}

/// A key that a peer cannot guess. All ones is `FI_KEY_NOTAVAIL`.
fn unused_key(keys: &HashMap<u64, Registered>) -> Result<u64> {
    loop {
        let key = fabric_core::system::random()?;
        if key != u64::MAX && !keys.contains_key(&key) {
            return Ok(key);
        }
    }
}

// SAFETY: the drop revokes the key from every endpoint that has used it.
unsafe impl provider::Region for Region {
    fn key(&self) -> u64 {
        self.key
    }

    fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    fn bind_counter(&self, counter: Arc<dyn provider::Counter>) -> Result<()> {
        let counter: Arc<Counter> = super::domain::ours(counter as Arc<dyn Any + Send + Sync>)?;
        if self.entry.counter.get().is_some() {
            return Err(Fault::new(ErrorKind::Invalid, "a counter is already bound")
                .accepted("one for each region")
                .into());
        }
        self.roster.add_counter(&counter)?;
        self.entry.counter.get_or_init(|| counter);
        // What the device writes, the counter would not see.
        self.entry.close_to_device();
        let users = self.table.0.lock().get(&self.key).map_or(Vec::new(), |registered| registered.users.clone());
        for user in users.iter().filter_map(Weak::upgrade).filter(|user| !user.is_inherited()) {
            _ = user.manage(|engine| engine.revoke_mappings(Some(self.key)));
        }
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.entry.close_to_device();
        let registered = self.listed.then(|| self.table.0.lock().remove(&self.key)).flatten();
        for user in registered.iter().flat_map(|registered| &registered.users).filter_map(Weak::upgrade) {
            user.revoke(self.key, &self.entry);
        }
    }
}
