//! rfabric's provider traits over any other `libfabric.so.1`, loaded at run time.
//!
//! It brings Rust programs the networks that only upstream drives, and lets a conformance suite
//! judge any library. So it passes calls and answers through, faults included.
//!
//! ```no_run
//! use fabric_core::{Query, Registry};
//!
//! let library = prov_ofi::Library::load("/opt/amazon/efa/lib/libfabric.so.1")?;
//! let registry: Registry = library.providers().into_iter().collect();
//! let best = registry.discover(&Query::default())?.remove(0);
//! let domain = registry.open_fabric(&best.fabric)?.open_domain(&best)?;
//! # Ok::<(), fabric_core::Error>(())
//! ```

#[macro_use]
mod object;

mod address_room;
mod address_vector;
mod api;
mod binding;
mod connection;
mod counter;
mod deferred;
mod domain;
mod endpoint;
mod events;
mod image;
mod lists;
mod loader;
mod loans;
mod modes;
mod provider;
mod queue;
mod region;
mod transfer;
#[doc(hidden)]
pub mod upstream;
mod wait;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use fabric_core::fork::Mutex;
use fabric_core::provider::Provider;
use fabric_core::{Result, Version};

/// A `libfabric.so.1` of version 1.17 or later. Once loaded, it stays until the process ends.
#[derive(Clone)]
pub struct Library {
    api: &'static api::Api,
    providers: Vec<Arc<dyn Provider>>,
}

impl Library {
    /// Loads the library at `path`; a name without a slash is searched for as `dlopen` does.
    ///
    /// This runs the library's code, and trusts it as linking would. Another libfabric may already
    /// be in the process: each keeps to its own functions.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::start(api::Api::open(path.as_ref())?)
    }

    fn start(api: api::Api) -> Result<Self> {
        static LOADED: Mutex<Vec<Library>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock();
        if let Some(known) = loaded.iter().find(|known| known.api.is(&api)) {
            return Ok(known.clone());
        }
        let api = &*Box::leak(Box::new(api));
        // SAFETY: the lock keeps other threads out.
        let listed = unsafe { binding::bind(api, || provider::list(api)) }?;
        let library = Self { providers: provider::wrap(api, &listed), api };
        loaded.push(library.clone());
        Ok(library)
    }

    /// The file that it was loaded from.
    pub fn path(&self) -> &Path {
        &self.api.module.path
    }

    /// Its `fi_version`.
    pub fn version(&self) -> Version {
        self.api.version
    }

    /// Whether it is rfabric's own `libfabric.so.1`, which explains its refusals.
    pub fn is_rfabric(&self) -> bool {
        self.api.is_rfabric()
    }

    /// One provider for each that the library lists, in its order and under its own name.
    ///
    /// A stack such as `tcp;ofi_rxm` is another name of its lowest layer.
    pub fn providers(&self) -> Vec<Arc<dyn Provider>> {
        self.providers.clone()
    }

    /// Its exported functions.
    #[doc(hidden)]
    pub fn api(&self) -> &'static api::Api {
        self.api
    }

    /// Whether it has each layer of a name such as `tcp;ofi_rxm`.
    #[doc(hidden)]
    pub fn knows(&self, name: &str) -> bool {
        let mut layers = name.split(';').map(str::trim).filter(|layer| !layer.is_empty() && !layer.starts_with('^'));
        layers.all(|layer| self.provider_names().any(|known| known.eq_ignore_ascii_case(layer)))
    }

    /// Whether an answer with this provider and version is one of its own.
    #[doc(hidden)]
    pub fn lists(&self, name: &str, version: Version) -> bool {
        let top = name.rsplit(';').next().unwrap_or(name);
        version.0 != 0 && self.providers.iter().any(|it| it.version() == version && it.name().eq_ignore_ascii_case(top))
    }

    /// The names of those that reach a network themselves.
    #[doc(hidden)]
    pub fn core_providers(&self) -> impl Iterator<Item = &str> {
        self.provider_names().filter(|name| !provider::is_utility(name))
    }

    fn provider_names(&self) -> impl Iterator<Item = &str> {
        self.providers.iter().map(|provider| provider.name())
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.api)
    }
}
