//! An endpoint is opened, bound to its queues, enabled, and only then used.

mod bind;
mod options;
mod rules;
mod transfers;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::lifecycle::{Hold, Node, Object, object};
use crate::{Address, Context, Domain, Error, ErrorKind, Fault, Info, OpFlags, Result, provider};

/// Sends, receives and reaches into peers' memory.
#[derive(Clone)]
pub struct Endpoint(Arc<Shared>);

/// The provider's endpoint comes first, so that it closes before what it is bound to.
struct Shared {
    inner: Box<dyn provider::Endpoint>,
    /// Set by enabling.
    rules: OnceLock<rules::Rules>,
    transmit_flags: AtomicU64,
    receive_flags: AtomicU64,
    setup: Mutex<Setup>,
    info: Info,
    node: Node,
    domain: Hold<Domain>,
}

/// What can change until the endpoint is enabled.
struct Setup {
    bound: bind::Bound,
    sizes: options::Sizes,
}

object!(Endpoint);

impl Endpoint {
    pub(super) fn open(domain: &Domain, info: &Info) -> Result<Self> {
        let mut wanted = info.clone();
        // The endpoint lives in the domain that is open, whichever one `info` came with.
        wanted.domain = domain.info().domain.clone();
        wanted.fabric.name.clone_from(&domain.info().fabric.name);
        let info = domain.fabric().confirm(&wanted)?;
        let inner = domain.inner().open_endpoint(&info)?;
        let node = domain.node().child("endpoint");
        Ok(Self(Arc::new(Shared {
            inner,
            rules: OnceLock::new(),
            transmit_flags: info.tx.op_flags.bits().into(),
            receive_flags: info.rx.op_flags.bits().into(),
            setup: Mutex::new(Setup { bound: bind::Bound::default(), sizes: options::Sizes::new(&info) }),
            info,
            domain: Hold::new(domain, &node),
            node,
        })))
    }

    /// What it was opened with, with nothing left unspecified.
    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// The domain that it was opened from.
    pub fn domain(&self) -> &Domain {
        &self.0.domain
    }

    /// The name that peers reach it by.
    pub fn address(&self) -> Result<Address> {
        self.0.inner.address().map_err(self.0.node.in_call("fi_getname"))
    }

    /// Makes it ready for transfers. A refusal lists everything that is missing, and the call can
    /// be repeated once that is mended. Enabling twice does nothing.
    pub fn enable(&self) -> Result<()> {
        let setup = self.0.setup.lock();
        if self.0.rules.get().is_none() {
            let bindings = setup.bound.complete(&self.0.info).map_err(self.0.node.in_call("fi_enable"))?;
            self.0.inner.enable(&bindings).map_err(self.0.node.in_call("fi_enable"))?;
            self.0.rules.get_or_init(|| rules::Rules::new(&self.0.info, &bindings, &setup.sizes));
        }
        Ok(())
    }

    /// Fails one operation that has this context with [`ErrorKind::Canceled`], if it is not too late.
    pub fn cancel(&self, context: Context) -> Result<()> {
        let canceled = self.rules().and_then(|_| self.0.inner.cancel(context));
        canceled.map_err(self.0.node.in_call("fi_cancel"))
    }

    /// The flags of outbound calls that take none.
    #[inline]
    pub fn transmit_flags(&self) -> OpFlags {
        OpFlags::from_bits_retain(self.0.transmit_flags.load(Ordering::Relaxed))
    }

    /// The flags of receive calls that take none.
    #[inline]
    pub fn receive_flags(&self) -> OpFlags {
        OpFlags::from_bits_retain(self.0.receive_flags.load(Ordering::Relaxed))
    }

    /// Replaces the [`transmit_flags`](Self::transmit_flags).
    pub fn set_transmit_flags(&self, flags: OpFlags) -> Result<()> {
        self.set_flags(&self.0.transmit_flags, flags, OpFlags::TRANSMIT_DEFAULTS)
    }

    /// Replaces the [`receive_flags`](Self::receive_flags).
    pub fn set_receive_flags(&self, flags: OpFlags) -> Result<()> {
        self.set_flags(&self.0.receive_flags, flags, OpFlags::RECEIVE_DEFAULTS)
    }

    fn set_flags(&self, defaults: &AtomicU64, flags: OpFlags, accepted: OpFlags) -> Result<()> {
        if let Some(fault) = Fault::stray_flags("flag", flags, accepted) {
            return Err(Error::from(fault).during("fi_control", self));
        }
        defaults.store(flags.bits(), Ordering::Relaxed);
        Ok(())
    }

    pub(super) fn inner(&self) -> &dyn provider::Endpoint {
        &*self.0.inner
    }

    #[inline(always)]
    fn rules(&self) -> Result<&rules::Rules> {
        #[cold]
        fn not_enabled() -> Error {
            Fault::new(ErrorKind::BadState, "the endpoint is not enabled").remedy("call fi_enable first").into()
        }
        self.0.rules.get().ok_or_else(not_enabled)
    }

    fn too_late(&self, what: &str) -> Option<Fault> {
        let fault = || Fault::new(ErrorKind::BadState, "the endpoint is already enabled");
        self.0.rules.get().map(|_| fault().remedy(format!("{what} before fi_enable")))
    }
}
