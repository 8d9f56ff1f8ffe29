//! The library's providers.

use fabric_core::Registry;

/// rfabric's own, and those of the crate that a build from outside names: see `docs/providers.md`.
pub(crate) fn registry() -> Registry {
    #[cfg(feature = "own-providers")]
    {
        static REGISTERED: std::sync::Once = std::sync::Once::new();
        REGISTERED.call_once(|| {
            if let Err(error) = own_providers::register() {
                fabric_core::log::announce(error);
            }
        });
    }
    rfabric::registry()
}
