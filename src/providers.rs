//! The library's providers.

use fabric_core::{Registry, Result, fork, tolerance};

/// rfabric's own, and those of the crate that a build from outside names: see `docs/providers.md`.
pub(crate) fn registry() -> Result<Registry> {
    let _no_fork = fork::defer();
    // SAFETY: what `tolerance` runs so catches its own panic, and has no cancellation point.
    tolerance::grant(|work| unsafe { crate::stack::with_room(work) })?;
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
