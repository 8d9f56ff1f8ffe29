//! The regions that descriptors name. A transfer with its buffer's descriptor needs no lookup in the
//! cache, because an open region's pages cannot change.

use std::ops::Range;
use std::sync::Arc;

use fabric_core::{Access, Descriptor, Result};
use rustix_futex_sync::Mutex;
use slab::Slab;

use crate::memory::Lease;

/// A descriptor is a place in this table plus one, so a stale or wild one can do no harm.
#[derive(Default)]
pub(crate) struct Described(Mutex<Slab<Entry>>);

struct Entry {
    range: Range<usize>,
    access: Access,
    /// `None` while the process is suspended.
    local: Option<Lease>,
    /// The part that a peer was last allowed to read. Another part needs its own registration.
    exposed: Option<(Range<usize>, Lease)>,
}

/// A region's place in the table.
pub(crate) struct Description(Arc<Described>, usize);

impl Described {
    pub fn add(self: &Arc<Self>, range: Range<usize>, access: Access) -> Description {
        Description(self.clone(), self.0.lock().insert(Entry { range, access, local: None, exposed: None }))
    }

    /// The described region's registration of `range`, or else what `acquire` gives.
    pub fn lease(
        &self,
        descriptor: Descriptor,
        range: &Range<usize>,
        access: Access,
        acquire: impl FnOnce() -> Result<Lease>,
    ) -> Result<Lease> {
        let mut table = self.0.lock();
        let covers = |entry: &&mut Entry| entry.range.start <= range.start && range.end <= entry.range.end;
        match table.get_mut(descriptor.0.wrapping_sub(1)).filter(covers) {
            Some(Entry { local: Some(local), access: held, .. }) if held.contains(access) => Ok(local.clone()),
            Some(entry) if access.contains(Access::REMOTE_READ) => match &entry.exposed {
                Some((exposed, lease)) if exposed == range => Ok(lease.clone()),
                _ => Ok(entry.exposed.insert((range.clone(), acquire()?)).1.clone()),
            },
            _ => {
                drop(table);
                acquire()
            }
        }
    }
}

impl Description {
    /// Gives the region's registration, or takes away all that it has.
    pub fn set_lease(&self, local: Option<Lease>) {
        let entry = &mut self.0.0.lock()[self.1];
        (entry.local, entry.exposed) = (local, None);
    }

    pub fn descriptor(&self) -> Descriptor {
        Descriptor(self.1 + 1)
    }
}

impl Drop for Description {
    fn drop(&mut self) {
        let _entry = self.0.0.lock().remove(self.1);
    }
}
