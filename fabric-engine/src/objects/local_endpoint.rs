//! A worker and its address, which last as long as any endpoint or listener that uses them.

use std::sync::{Arc, Weak};

use fabric_core::sync::rank::{self, Mutex};
use fabric_core::{Address, EndpointType, ErrorKind, Fault, Info, Progress, Reserve, Result, fork, suspension};

use super::region::RegionTable;
use super::worker::Worker;
use crate::key::{Keys, Policy};
use crate::peer::Canonical;
use crate::progress::{self, Timer};
use crate::protocol::{Engine, Medium};

type Opener = dyn Fn(&Info, Timer) -> Result<Medium> + Send + Sync;

pub(super) struct LocalEndpoint {
    pub(super) worker: Arc<Worker>,
    pub(super) policy: Policy,
    /// What it was opened with. The source is its address.
    info: Mutex<rank::LocalInfo, Info>,
    open_medium: Box<Opener>,
    timer: Timer,
}

impl LocalEndpoint {
    pub(super) fn open(
        info: &Info,
        (policy, canonical): (Policy, Canonical),
        regions: Arc<RegionTable>,
        open_medium: impl Fn(&Info, Timer) -> Result<Medium> + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        Reserve::check()?;
        let (admission, timer, open_medium) = (suspension::admit()?, Timer::default(), Box::new(open_medium));
        let _no_fork = fork::defer();
        let medium = open_medium(info, timer.sibling())?;
        let address = medium.address();
        let mut keys = Keys::new(policy.clone(), matches!(medium, Medium::Routes(_)).then_some(&address));
        // A server at a port of its choice expects callers by name, and may drop its rights before the first.
        if info.source.as_ref().and_then(Address::as_socket).is_some_and(|source| source.port() != 0) {
            keys.shared(crate::host::now());
        }
        let described = Mutex::new(Info { source: Some(address.with_secret(keys.shown_secret())), ..info.clone() });
        // Connections come and go while the application reads no completion queue.
        let is_automatic = info.domain.data_progress == Progress::AUTO || info.endpoint.kind == EndpointType::MSG;
        let worker =
            Arc::new(Worker::new(timer.watcher(), is_automatic, info.fabric.prov_name.clone().unwrap_or_default()));
        let weak: Weak<Worker> = Arc::downgrade(&worker);
        worker.install(Engine::new(medium, info, (keys, canonical), regions.source(weak.clone()), timer.watcher())?);
        timer.assign(weak);
        super::worker::enrol(&worker, &admission);
        progress::drain_at_exit(Arc::<Worker>::downgrade(&worker));
        fork::enrol(Arc::<Worker>::downgrade(&worker));
        Ok(Arc::new(Self { worker, policy, info: described, open_medium, timer }))
    }

    pub(super) fn info(&self) -> Info {
        self.info.lock().clone()
    }

    pub(super) fn address(&self) -> Result<Address> {
        self.info.lock().source.clone().ok_or(ErrorKind::AddressUnavailable.into())
    }

    /// Moves a local endpoint that has not been enabled, and that has one user.
    pub(super) fn rename(self: &Arc<Self>, address: &Address) -> Result<()> {
        let _admission = suspension::admit()?;
        let mut info = self.info.lock();
        if info.source.as_ref() == Some(address) {
            return Ok(());
        }
        if Arc::strong_count(self) > 1 || self.worker.is_enabled() {
            let fault = Fault::value(ErrorKind::BadState, "addr", address, "cannot replace an address that is in use");
            return Err(fault.remedy("name an endpoint before anything is opened from it").into());
        }
        let medium = (self.open_medium)(&Info { source: Some(address.clone()), ..info.clone() }, self.timer.sibling())?;
        // Programs compare a whole name that they have set with the one that they get.
        let secret = info.source.as_ref().and_then(Address::secret).filter(|_| medium.address() != *address);
        info.source = Some(medium.address().with_secret(secret));
        self.worker.manage(|engine| engine.replace_medium(medium))?
    }

    /// Gets the carriers ready. It can be called again, whether or not it succeeded.
    pub(super) fn prepare(&self) -> Result<()> {
        let _admission = suspension::admit()?;
        if self.worker.is_enabled() { Ok(()) } else { self.worker.manage(|engine| engine.enable())? }
    }

    pub(super) fn enable(&self) -> Result<()> {
        let fault = || {
            let reason = "needs a thread and a timer, and the system has none left";
            Fault::value(ErrorKind::NoSpace, "progress", Progress::AUTO, reason)
        };
        if self.worker.enable() { Ok(()) } else { Err(fault().into()) }
    }

    /// A forked child has the local endpoint's memory, but its connections are the parent's.
    pub(super) fn is_inherited(&self) -> bool {
        self.worker.is_inherited()
    }
}

impl Drop for LocalEndpoint {
    fn drop(&mut self) {
        if self.is_inherited() {
            self.worker.forfeit();
            // Saying goodbye would end the parent's connections.
            return std::mem::forget(self.worker.clone());
        }
        let _admission = suspension::admit_closing();
        self.worker.close();
    }
}
