//! An endpoint is opened, bound to its queues, enabled, and only then used.

mod bind;
mod connection;
mod contexts;
mod habits;
mod options;
mod rules;
mod transfers;
mod triggered;

use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix_futex_sync::Mutex;

pub(super) use bind::already_bound;
pub use contexts::{Direction, Role};

use rules::Kind;

use crate::lifecycle::{Hold, Node, Object, object};
use crate::{Address, Context, Domain, ErrorKind, Fault, Info, Result, provider, tolerance};

/// Sends, receives and reaches into peers' memory. Its [`Role`] may leave it only a part of that.
#[derive(Clone)]
pub struct Endpoint(Arc<Shared>);

/// The provider's endpoint comes first, so that it closes before what it is bound to.
struct Shared {
    inner: Box<dyn provider::Endpoint>,
    /// Null until it is enabled, and then the last of the setup's.
    rules: AtomicPtr<rules::Rules>,
    setup: Mutex<Setup>,
    info: Info,
    role: Role,
    /// The scalable endpoint of a context.
    parent: Option<Hold<Endpoint>>,
    node: Node,
    domain: Hold<Domain>,
}

/// What the rules follow from.
struct Setup {
    bound: bind::Bound,
    sizes: options::Sizes,
    habits: habits::Habits,
    is_service: bool,
    /// All that the endpoint has had, since another thread may still be using any.
    rules: Vec<Arc<rules::Rules>>,
}

object!(Endpoint);

impl Endpoint {
    pub(super) fn open(domain: &Domain, info: &Info) -> Result<Self> {
        let info = confirm(domain, info)?;
        Ok(Self::new(domain, domain.inner().open_endpoint(&info)?, info, Role::Plain, None))
    }

    fn new(domain: &Domain, inner: Box<dyn provider::Endpoint>, info: Info, role: Role, parent: Option<&Self>) -> Self {
        let node = domain.node().child(role.name());
        Self(Arc::new(Shared {
            inner,
            rules: AtomicPtr::default(),
            setup: Mutex::new(Setup {
                bound: bind::Bound::default(),
                sizes: options::Sizes::new(&info),
                habits: habits::Habits::default(),
                is_service: false,
                rules: Vec::new(),
            }),
            info,
            role,
            parent: parent.map(|parent| Hold::new(parent, &node)),
            domain: Hold::new(domain, &node),
            node,
        }))
    }

    /// Whether it is an endpoint or a context, and which kind.
    pub fn role(&self) -> Role {
        self.0.role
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
        let addressed = [Role::Plain, Role::Scalable, Role::Transmit, Role::Receive];
        self.check_role("has no address", &addressed)
            .and_then(|()| self.0.inner.address())
            .map_err(self.0.node.in_call("fi_getname"))
    }

    /// Makes it ready for transfers. A refusal lists everything that is missing, and the call can
    /// be repeated once that is mended. Enabling twice does nothing.
    pub fn enable(&self) -> Result<()> {
        self.enable_if_bound(false)
    }

    fn enable_if_bound(&self, connects: bool) -> Result<()> {
        let mut setup = self.0.setup.lock();
        let bindings = self.bindings(&setup.bound);
        let is_shared = matches!(self.0.role, Role::SharedTransmit | Role::SharedReceive);
        let checked = if is_shared { Ok(()) } else { self.check_bound(&bindings, connects) };
        checked.and_then(|()| self.start(&mut setup, &bindings)).map_err(self.0.node.in_call("fi_enable"))
    }

    fn start(&self, setup: &mut Setup, bindings: &provider::Bindings) -> Result<()> {
        if !self.is_enabled() {
            self.0.inner.enable(bindings)?;
            self.set_rules(setup, bindings);
        }
        Ok(())
    }

    /// Fails one operation that has this context with [`ErrorKind::Canceled`], if it is not too late.
    pub fn cancel(&self, context: Context) -> Result<()> {
        let canceled = self.rules(Kind::Send).and_then(|_| self.0.inner.cancel(context));
        canceled.map_err(self.0.node.in_call("fi_cancel"))
    }

    /// Gives it another address, before it is enabled.
    pub fn rename(&self, address: &Address) -> Result<()> {
        let _setup = self.0.setup.lock();
        let rename = || {
            self.check_role("has no address of its own", &[Role::Plain, Role::Scalable])?;
            self.too_late("name it").map_or_else(|| self.0.inner.rename(address), |fault| Err(fault.into()))
        };
        rename().map_err(self.0.node.in_call("fi_setname"))
    }

    /// Another way into the endpoint, which counts among its holders.
    pub fn alias(&self) -> Alias {
        Alias(Hold::new(self, &self.0.node.child("alias")))
    }

    /// Starts the provider's extensions on an enabled endpoint, and says whether it has any.
    #[doc(hidden)]
    pub fn start_service(&self) -> Result<bool> {
        let mut setup = self.0.setup.lock();
        let Some(service) = self.service().filter(|_| self.is_enabled()) else { return Ok(false) };
        if !setup.is_service {
            service.start()?;
            setup.is_service = true;
            let bindings = self.bindings(&setup.bound);
            self.set_rules(&mut setup, &bindings);
        }
        Ok(true)
    }

    /// The provider's extensions.
    #[doc(hidden)]
    pub fn service(&self) -> Option<&dyn provider::Service> {
        self.0.inner.service()
    }

    pub(crate) fn inner(&self) -> &dyn provider::Endpoint {
        &*self.0.inner
    }

    fn is_enabled(&self) -> bool {
        !self.0.rules.load(Acquire).is_null()
    }

    #[inline(always)]
    fn rules(&self, kind: Kind) -> Result<&rules::Rules> {
        self.rules_if_enabled().map_or_else(|| self.enable_for(kind), Ok)
    }

    #[inline(always)]
    fn rules_if_enabled(&self) -> Option<&rules::Rules> {
        // SAFETY: it is null, or points to rules that the setup keeps unchanged for as long as the endpoint lasts.
        unsafe { self.0.rules.load(Acquire).as_ref() }
    }

    #[cold]
    fn enable_for(&self, kind: Kind) -> Result<&rules::Rules> {
        let fault = Fault::new(ErrorKind::BadState, "the endpoint is not enabled").remedy("call fi_enable first");
        let mut setup = self.0.setup.lock();
        let bindings = self.bindings(&setup.bound);
        // A receive only waits, and what is missing can follow it.
        if !tolerance::is_granted() || !kind.is_receive() && self.check_bound(&bindings, false).is_err() {
            return Err(fault.into());
        }
        tolerance::excuse(kind.call(), fault, "it is enabled now");
        tolerance::with_room(|| self.start(&mut setup, &bindings)).and_then(|()| self.rules(kind))
    }

    fn set_rules(&self, setup: &mut Setup, bindings: &provider::Bindings) {
        let rules = Arc::new(rules::Rules::new(self, bindings, setup));
        self.0.rules.store(Arc::as_ptr(&rules).cast_mut(), Release);
        setup.rules.push(rules);
    }

    fn too_late(&self, what: &str) -> Option<Fault> {
        let fault = || Fault::new(ErrorKind::BadState, "the endpoint is already enabled");
        self.is_enabled().then(|| fault().remedy(format!("{what} before fi_enable")))
    }
}

/// Keeps an endpoint open, and is named when closing it is refused: `fi_ep_alias`.
pub struct Alias(Hold<Endpoint>);

impl std::ops::Deref for Alias {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.0
    }
}

/// The full description of an endpoint in the domain that is open, whichever one `info` came with.
fn confirm(domain: &Domain, info: &Info) -> Result<Info> {
    let mut wanted = info.clone();
    wanted.domain = domain.info().domain.clone();
    wanted.fabric.name.clone_from(&domain.info().fabric.name);
    // The limits in a domain's attributes are those of the kind of endpoint that it was found with.
    if wanted.endpoint.kind != domain.info().endpoint.kind {
        let attr = &mut wanted.domain;
        (attr.max_ep_tx_ctx, attr.max_ep_rx_ctx, attr.cq_data_size) = (0, 0, 0);
    }
    domain.fabric().confirm(&wanted)
}
