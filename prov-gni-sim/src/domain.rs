//! A domain: its tuning, its way to the registration cache, and what its endpoints have done.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fabric_core::cache::{self, ProtectionDomain};
use fabric_core::log::{self, Level, Subsystem};
use fabric_core::{Access, Descriptor, Error, ErrorKind, Fault, Result};
use rustix_futex_sync::Mutex;

use crate::described::Described;
use crate::memory::{Lease, ProtectionTag};
use crate::ugni::{self, Claim, Refusal, Resource, Return};
use crate::{CachePolicy, Config, Knob, NAME};

macro_rules! statistics {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What the endpoints of a domain have asked of the device.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Statistics {
            $($(#[$doc])* pub $name: u64,)*
        }

        #[derive(Default)]
        pub(crate) struct Counts {
            $(pub $name: Count,)*
        }

        impl Counts {
            fn read(&self) -> Statistics {
                Statistics { $($name: self.$name.0.load(Ordering::Relaxed),)* }
            }
        }
    };
}

statistics! {
    /// Messages put into mailboxes.
    short_messages,
    /// Times that a mailbox had no credit.
    credit_stalls,
    /// Puts and gets by FMA.
    fma_transfers,
    /// Puts and gets by BTE.
    bte_transfers,
    /// Atomic operations that the device did.
    atomics,
    /// Unaligned reads that went through the bounce pool, in whole or in part.
    bounced_reads,
    /// Transactions that were posted again.
    retransmits,
    /// Overruns of a hardware queue.
    overruns,
}

#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    pub fn add_one(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// The operations of `"domain ops 1"`, from [`Domain::extension`](fabric_core::Domain::extension).
/// An endpoint keeps the tuning that it was opened with.
pub struct DomainOps {
    pub(crate) described: Arc<Described>,
    protection: Arc<ProtectionDomain<ProtectionTag>>,
    state: Mutex<State>,
    pub(crate) counts: Counts,
}

struct State {
    config: Config,
    has_registered: bool,
    udreg_entries: Option<Claim>,
}

impl DomainOps {
    pub(crate) fn new(config: Config) -> Result<Self> {
        let state = Mutex::new(State { config, has_registered: false, udreg_entries: None });
        Ok(Self {
            protection: ProtectionTag::shared(&config)?,
            state,
            counts: Counts::default(),
            described: Arc::default(),
        })
    }

    /// The next registration claims its udreg entries again.
    pub(crate) fn give_up_claim(&self) {
        self.state.lock().udreg_entries = None;
    }

    /// `get_val`.
    pub fn get(&self, knob: Knob) -> u32 {
        self.config().tuning.get(knob)
    }

    /// `set_val`.
    pub fn set(&self, knob: Knob, value: u32) -> Result<()> {
        let mut state = self.state.lock();
        if knob == Knob::UdregClaim {
            state.check_unused(knob, value)?;
        }
        state.config.tuning.set(knob, value)
    }

    /// `get_val` of `GNI_MR_CACHE`.
    pub fn cache_policy(&self) -> CachePolicy {
        self.config().cache
    }

    /// `set_val` of `GNI_MR_CACHE`. It is fixed by the first registration, which enabling makes too.
    pub fn set_cache_policy(&self, policy: CachePolicy) -> Result<()> {
        let mut state = self.state.lock();
        if policy != state.config.cache {
            state.check_unused("GNI_MR_CACHE", policy.name().to_string_lossy())?;
        }
        state.config.cache = policy;
        Ok(())
    }

    /// `flush_cache`: gives up every idle registration of the process.
    pub fn flush_cache(&self) {
        cache::flush();
    }

    /// What its endpoints have done so far.
    pub fn statistics(&self) -> Statistics {
        self.counts.read()
    }

    pub(crate) fn config(&self) -> Config {
        self.state.lock().config
    }

    /// A registration of a transfer's buffer: its region's, if `descriptor` names one that has it.
    ///
    /// # Safety
    ///
    /// The memory is mapped while the lease is used.
    pub(crate) unsafe fn lease_buffer(
        &self,
        descriptor: Descriptor,
        range: Range<usize>,
        access: Access,
    ) -> Result<Lease> {
        // SAFETY: the caller's promise is the one that is needed.
        self.described.lease(descriptor, &range, access, || unsafe { self.lease(range.clone(), access, false) })
    }

    /// A registration of `range`. An `exclusive` one ends with the lease.
    ///
    /// # Safety
    ///
    /// The memory is mapped while the lease is used.
    pub(crate) unsafe fn lease(&self, range: Range<usize>, access: Access, exclusive: bool) -> Result<Lease> {
        let Config { cache, tuning, .. } = self.state.lock().open_cache()?;
        let cached = !exclusive && cache != CachePolicy::None && tuning.get(Knob::LazyDeregistration) != 0;
        // SAFETY: the caller's promise is the one that is needed.
        let attempt = || unsafe {
            match cached {
                true => self.protection.acquire(range.clone(), access),
                false => self.protection.acquire_exclusive(range.clone(), access),
            }
        };
        // A spent budget has another kind, and the cache has already done what it can about that.
        let may_pass =
            |outcome: &Result<Lease>| matches!(outcome, Err(error) if error.kind() == Return::ErrorResource.kind());
        (0..tuning.get(Knob::MaxRetransmits))
            .map(|_| attempt())
            .find(|outcome| !may_pass(outcome))
            .unwrap_or_else(attempt)
    }
}

impl Drop for DomainOps {
    fn drop(&mut self) {
        let (statistics, unpinned) = (self.statistics(), ugni::unpinned_registrations());
        let summary = format_args!("{statistics:?}; the host would not pin {unpinned} registrations of this process");
        log::write(NAME, Level::Info, Subsystem::Domain, summary);
    }
}

impl State {
    fn check_unused(&self, field: impl std::fmt::Display, value: impl std::fmt::Display) -> Result<()> {
        if !self.has_registered {
            return Ok(());
        }
        let fault = Fault::value(ErrorKind::Invalid, field, value, "comes after the domain's first registration");
        Err(fault.remedy("set it before fi_mr_reg and fi_enable").into())
    }

    fn open_cache(&mut self) -> Result<Config> {
        if self.udreg_entries.is_none() && self.config.cache == CachePolicy::Udreg {
            let entries = self.config.tuning.get(Knob::UdregClaim);
            let claim = self.config.node.claim(Resource::UdregEntries, entries);
            self.udreg_entries = Some(claim.map_err(|refusal| explain_udreg(refusal, entries))?);
        }
        self.has_registered = true;
        Ok(self.config)
    }
}

fn explain_udreg(refusal: Refusal, entries: u32) -> Error {
    let mut fault = Fault::from(refusal);
    fault.reason = format!("each domain's udreg cache claims {entries} entries at once, and {}", fault.reason);
    fault.remedy("set GNI_MR_CACHE or FI_GNI_SIM_MR_CACHE to internal, which reserves nothing").into()
}
