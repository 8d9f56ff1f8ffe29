//! A worker and its address, which last as long as any endpoint or listener that uses them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use fabric_core::suspension::Admission;
use fabric_core::sync::rank::{self, Mutex};
use fabric_core::{
    Address, EndpointType, ErrorKind, Fault, Info, Progress, Reserve, Result, fork, settings, suspension,
};

use super::queue::Queue;
use super::region::RegionTable;
use super::worker::Worker;
use crate::host;
use crate::key::{Keys, Policy};
use crate::peer::Canonical;
use crate::progress::{self, Timer};
use crate::protocol::{Engine, Medium};

/// A listener waits for referred callers for one part in so many of its time, and may be this far ahead of that.
const REFERRAL_SHARE: u32 = 20;
const REFERRAL_ALLOWANCE: Duration = Duration::from_secs(1);

type Opener = dyn Fn(&Info, Timer) -> Result<Medium> + Send + Sync;

pub(super) struct LocalEndpoint {
    pub(super) worker: Arc<Worker>,
    pub(super) policy: Policy,
    /// What it was opened with. The source is its address.
    info: Mutex<rank::LocalInfo, Info>,
    open_medium: Arc<Opener>,
    timer: Timer,
    /// How many connected endpoints [have chosen](Self::choose_worker) it.
    connections: AtomicUsize,
    /// The further workers that those have got.
    siblings: Mutex<rank::Siblings, Vec<Weak<Self>>>,
    /// When the waits for referred callers will have been made up for.
    referrals_paid_at: rustix_futex_sync::Mutex<Option<Instant>>,
    /// The one that takes the calls for this worker, and so must close after it.
    first: Option<Arc<Self>>,
}

impl LocalEndpoint {
    pub(super) fn open(
        info: &Info,
        (policy, canonical): (Policy, Canonical),
        regions: Arc<RegionTable>,
        open_medium: impl Fn(&Info, Timer) -> Result<Medium> + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        Reserve::check()?;
        let (admission, timer, open_medium) = (suspension::admit()?, Timer::default(), Arc::new(open_medium));
        let _no_fork = fork::defer();
        let medium = open_medium(info, timer.sibling())?;
        let address = medium.address();
        let mut keys = Keys::new(policy.clone(), matches!(medium, Medium::Routes(_)).then_some(&address));
        // A server at a port of its choice expects callers by name, and may drop its rights before the first.
        if info.source.as_ref().and_then(Address::as_socket).is_some_and(|source| source.port() != 0) {
            keys.shared(host::now());
        }
        let described = Mutex::new(Info { source: Some(address.with_secret(keys.shown_secret())), ..info.clone() });
        // Connections come and go while the application reads no completion queue.
        let is_automatic = info.domain.data_progress == Progress::AUTO || info.endpoint.kind == EndpointType::MSG;
        let worker =
            Arc::new(Worker::new(timer.watcher(), is_automatic, info.fabric.prov_name.clone().unwrap_or_default()));
        let weak: Weak<Worker> = Arc::downgrade(&worker);
        worker.install(Engine::new(medium, info, (keys, canonical), regions.source(weak), timer.watcher())?);
        Self::enrol(&worker, &timer, &admission);
        let (connections, siblings, referrals_paid_at, first) = Default::default();
        Ok(Arc::new(Self {
            worker,
            policy,
            info: described,
            open_medium,
            timer,
            connections,
            siblings,
            referrals_paid_at,
            first,
        }))
    }

    fn enrol(worker: &Arc<Worker>, timer: &Timer, admission: &Admission) {
        timer.assign(Arc::<Worker>::downgrade(worker));
        super::worker::enrol(worker, admission);
        progress::drain_at_exit(Arc::<Worker>::downgrade(worker));
        fork::enrol(Arc::<Worker>::downgrade(worker));
    }

    /// The next worker at this one's address, unless it has no room for one.
    pub(super) fn open_sibling(self: &Arc<Self>, regions: Arc<RegionTable>) -> Result<Option<Arc<Self>>> {
        Reserve::check()?;
        let (admission, timer, info) = (suspension::admit()?, Timer::default(), self.info());
        let _no_fork = fork::defer();
        // A program that polls one context expects the others to move too.
        let worker = Arc::new(Worker::new(timer.watcher(), true, info.fabric.prov_name.clone().unwrap_or_default()));
        let regions = regions.source(Arc::downgrade(&worker));
        let Some(engine) = self.worker.manage(|engine| engine.open_sibling(&info, regions, &timer))?? else {
            return Ok(None);
        };
        worker.install(engine);
        Self::enrol(&worker, &timer, &admission);
        Ok(Some(Arc::new(Self {
            worker,
            policy: self.policy.clone(),
            info: Mutex::new(info),
            open_medium: self.open_medium.clone(),
            timer,
            connections: 0.into(),
            siblings: Mutex::default(),
            referrals_paid_at: Default::default(),
            first: Some(self.clone()),
        })))
    }

    /// The worker for a connected endpoint with these queues, until it [leaves](Self::leave). Endpoints with a queue in
    /// common share that queue's lock anyway, and one worker is cheaper for it to poll than several.
    pub(super) fn choose_worker(
        self: &Arc<Self>,
        queues: &[Arc<Queue>],
        regions: Arc<RegionTable>,
    ) -> Result<Arc<Self>> {
        // It may come to hold the last of a worker, which must not close under the lock.
        let mut all = vec![self.clone()];
        let mut siblings = self.siblings.lock();
        siblings.retain(|sibling| sibling.strong_count() > 0);
        all.extend(siblings.iter().filter_map(Weak::upgrade));
        let idlest = all.iter().min_by_key(|it| it.connections.load(Relaxed)).unwrap_or(self);
        let chosen = match all.iter().find(|it| queues.iter().any(|queue| queue.collects(&it.worker))) {
            Some(known) => known.clone(),
            None if idlest.connections.load(Relaxed) == 0 || queues.is_empty() => idlest.clone(),
            None => {
                let workers = settings::workers()?;
                self.worker.manage(|engine| engine.expect_siblings(workers))?;
                // Short of file descriptors or memory, it shares one.
                let new = self.open_sibling(regions).ok().flatten();
                siblings.extend(new.as_ref().map(Arc::downgrade));
                new.unwrap_or_else(|| idlest.clone())
            }
        };
        Ok(chosen.join())
    }

    pub(super) fn join(self: &Arc<Self>) -> Arc<Self> {
        self.connections.fetch_add(1, Relaxed);
        self.clone()
    }

    /// Whether callers that are far away or stalled have not used up the time for referrals.
    pub(super) fn may_refer(&self) -> bool {
        self.referrals_paid_at.lock().is_none_or(|at| at < host::now() + REFERRAL_ALLOWANCE * REFERRAL_SHARE)
    }

    pub(super) fn charge_referral(&self, start: Instant) {
        let mut paid_at = self.referrals_paid_at.lock();
        *paid_at = Some(paid_at.map_or(start, |at| at.max(start)) + (host::now() - start) * REFERRAL_SHARE);
    }

    pub(super) fn leave(&self) {
        self.connections.fetch_sub(1, Relaxed);
    }

    /// Whether nothing else uses it, or can start to.
    pub(super) fn is_alone(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && self.first.is_none()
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
            Fault::value(ErrorKind::NoSpace, "progress", Progress::AUTO, reason).remedy("raise ulimit -n or ulimit -u")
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
