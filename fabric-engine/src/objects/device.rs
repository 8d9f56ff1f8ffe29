//! A network and the regions that it has pinned, as a member of its process's suspensions.

use std::ops::Deref;
use std::sync::{Arc, Weak};

use fabric_core::Result;
use fabric_core::log::{self, Level, Subsystem};
use fabric_core::suspension::{self, Admission, Member, Stage, Status};
use rustix_futex_sync::Mutex;

use crate::Network;
use crate::carrier::Blockers;
use crate::protocol::RegionEntry;

pub(super) struct Device<N> {
    network: N,
    pinned: Mutex<Vec<Weak<RegionEntry>>>,
}

impl<N: Network> Device<N> {
    pub(super) fn open(open_network: impl FnOnce() -> Result<N>) -> Result<Arc<Self>> {
        let admission = suspension::admit()?;
        let device = Arc::new(Self { network: open_network()?, pinned: Mutex::default() });
        suspension::enrol(&admission, Stage::Domain, Arc::<Self>::downgrade(&device));
        Ok(device)
    }

    pub(super) fn note_pinned(&self, _admission: &Admission, region: &Arc<RegionEntry>) {
        let mut pinned = self.pinned.lock();
        if pinned.len() == pinned.capacity() {
            pinned.retain(|region| region.strong_count() > 0);
            // Otherwise a list that stays nearly full would be searched for each new region.
            let len = pinned.len();
            pinned.reserve(len);
        }
        pinned.push(Arc::downgrade(region));
    }

    fn regions(&self) -> Vec<Arc<RegionEntry>> {
        self.pinned.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl<N> Deref for Device<N> {
    type Target = N;

    fn deref(&self) -> &N {
        &self.network
    }
}

impl<N: Network> Member for Device<N> {
    fn suspend(&self) -> Result<Option<String>> {
        self.regions().iter().for_each(|region| region.unpin());
        self.network.suspend().map(|()| None)
    }

    fn resume(&self) -> Result<()> {
        self.network.resume()?;
        for error in self.regions().iter().filter_map(|region| region.pin_again().err()) {
            let message = format_args!("a region goes without its device from now on: {error}");
            log::write("core", Level::Warn, Subsystem::Domain, message);
        }
        Ok(())
    }

    fn describe(&self, status: &mut Status) {
        let mut blockers = Blockers::default();
        self.network.describe(&mut blockers);
        blockers.0.retain(|blocker| !status.blockers.contains(blocker));
        status.blockers.append(&mut blockers.0);
    }
}
