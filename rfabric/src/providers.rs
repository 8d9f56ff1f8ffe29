//! The providers of this process.

use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use fabric_core::provider::Provider;
use fabric_core::{Registry, Result, fork};

static REGISTRY: LazyLock<RwLock<Registry>> = LazyLock::new(|| {
    let built_in: [Arc<dyn Provider>; 6] = [
        Arc::new(prov_auto::Auto),
        Arc::new(prov_verbs::Verbs::default()),
        Arc::new(prov_tcp::Tcp),
        Arc::new(prov_shm::Shm),
        Arc::new(prov_gni_sim::GniSim::default()),
        Arc::new(prov_tcp::Udp),
    ];
    RwLock::new(Registry::from_iter(built_in).with_fallback(&prov_ofi::upstream::Upstream))
});

/// The providers as they are now, in order of preference: the built-in ones, then those that were
/// [registered](register). A search that names another provider, or meets a device that none of them
/// drives, also asks the site's libfabric.
pub fn registry() -> Registry {
    let _no_fork = fork::defer();
    REGISTRY.read().unwrap_or_else(PoisonError::into_inner).clone()
}

/// Adds a provider to every later search in this process. Its name must be new.
pub fn register(provider: impl Provider) -> Result<()> {
    let _no_fork = fork::defer();
    REGISTRY.write().unwrap_or_else(PoisonError::into_inner).add(Arc::new(provider))
}
