//! The library's providers.

use fabric_core::{Registry, Result, fork, tolerance};

/// rfabric's own, and those of the crate that a build from outside names: see `docs/providers.md`.
pub(crate) fn registry() -> Result<Registry> {
    let _no_fork = fork::defer();
    tolerance::grant()?;
    #[cfg(feature = "own-providers")]
    {
        static REGISTERED: std::sync::Once = std::sync::Once::new();
        REGISTERED.call_once(|| {
            if let Err(error) = own_providers::register() {
                fabric_core::log::announce(error);
            }
        });
    }
    Ok(rfabric::registry())
}
