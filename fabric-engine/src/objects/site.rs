//! A hub and its address, which last as long as any endpoint or listener that is there.

use std::sync::{Arc, Weak};

use fabric_core::sync::Deadline;
use fabric_core::{Address, EndpointType, ErrorKind, Fault, Info, Progress, Reserve, Result, suspension};
use parking_lot::Mutex;

use super::hub::Hub;
use super::region::{RegionSource, RegionTable};
use crate::protocol::Engine;
use crate::{Alarm, Key, LINGER, Transport, attendant};

type Opener<T> = dyn Fn(&Info, Alarm) -> Result<T> + Send + Sync;

pub(super) struct Site<T: Transport> {
    pub(super) hub: Arc<Hub<T>>,
    pub(super) key: Option<Key>,
    /// What it was opened with. The source is its address.
    info: Mutex<Info>,
    open_transport: Box<Opener<T>>,
    alarm: Alarm,
    process: u32,
}

impl<T: Transport> Site<T> {
    pub(super) fn open(
        info: &Info,
        key: Option<Key>,
        regions: Arc<RegionTable>,
        open_transport: impl Fn(&Info, Alarm) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        Reserve::check()?;
        let (admission, alarm, open_transport) = (suspension::admit()?, Alarm::default(), Box::new(open_transport));
        let transport = open_transport(info, alarm.sibling())?;
        let described = Mutex::new(Info { source: Some(transport.address()), ..info.clone() });
        // Connections come and go while the application reads no completion queue.
        let is_automatic = info.domain.data_progress == Progress::AUTO || info.endpoint.kind == EndpointType::MSG;
        let hub = Arc::new_cyclic(|hub: &Weak<Hub<T>>| {
            alarm.assign(hub.clone());
            let engine = Engine::new(transport, info, key.clone(), RegionSource { table: regions, user: hub.clone() });
            Hub::new(engine, is_automatic.then(|| alarm.sibling()), info.fabric.prov_name.clone().unwrap_or_default())
        });
        super::hub::enrol(&hub, &admission);
        attendant::drain_at_exit(Arc::<Hub<T>>::downgrade(&hub));
        Ok(Arc::new(Self { hub, key, info: described, open_transport, alarm, process: std::process::id() }))
    }

    pub(super) fn info(&self) -> Info {
        self.info.lock().clone()
    }

    pub(super) fn address(&self) -> Result<Address> {
        self.info.lock().source.clone().ok_or(ErrorKind::AddressUnavailable.into())
    }

    /// Moves a site that has not been enabled, and that has one user.
    pub(super) fn rename(self: &Arc<Self>, address: &Address) -> Result<()> {
        let _admission = suspension::admit()?;
        let mut info = self.info.lock();
        if info.source.as_ref() == Some(address) {
            return Ok(());
        }
        if Arc::strong_count(self) > 1 || self.hub.is_enabled() {
            let fault = Fault::value(ErrorKind::BadState, "addr", address, "cannot replace an address that is in use");
            return Err(fault.remedy("name an endpoint before anything is opened from it").into());
        }
        let transport =
            (self.open_transport)(&Info { source: Some(address.clone()), ..info.clone() }, self.alarm.sibling())?;
        info.source = Some(transport.address());
        self.hub.manage(|engine| engine.replace_transport(transport))
    }

    /// Gets the transport ready. It can be called again, whether or not it succeeded.
    pub(super) fn prepare(&self) -> Result<()> {
        let _admission = suspension::admit()?;
        if self.hub.is_enabled() { Ok(()) } else { self.hub.manage(|engine| engine.transport().enable())? }
    }

    pub(super) fn enable(&self) -> Result<()> {
        let fault = || {
            let reason = "needs a thread and a timer, and the system has none left";
            Fault::value(ErrorKind::NoSpace, "progress", Progress::AUTO, reason)
        };
        if self.hub.enable() { Ok(()) } else { Err(fault().into()) }
    }

    /// A forked child has the site's memory, but its connections are the parent's.
    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl<T: Transport> Drop for Site<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Saying goodbye would end the parent's connections.
            return std::mem::forget(self.hub.clone());
        }
        let _admission = suspension::admit_closing();
        self.hub.close(Deadline::after(Some(LINGER)));
    }
}
