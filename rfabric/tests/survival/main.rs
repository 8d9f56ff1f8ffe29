//! Dead peers, outages, floods, crowds and a hostile process, with real processes on each provider.

/// Makes a test of `scenario` for each provider, with namespaces of its own. The scenario takes a
/// [`Rig`](rig::Rig), and starts other processes through [`process::program`]. `hastily` makes the
/// peer timeout 2 s, and `slowly` leaves the test to `make test-full`.
macro_rules! on {
    ($providers:tt: $($scenario:ident),+ $(,)?) => { $(on!(@each $scenario, $providers, cfg(test), 60);)+ };
    (hastily $providers:tt: $($scenario:ident),+ $(,)?) => { $(on!(@each $scenario, $providers, cfg(test), 2);)+ };
    (slowly $providers:tt: $($scenario:ident),+ $(,)?) => { $(on!(@each $scenario, $providers, ignore = "slow", 60);)+ };
    (@each $scenario:ident, [$($provider:ident),+], $attribute:meta, $timeout:literal) => {
        mod $scenario {
            $(
                #[test]
                #[$attribute]
                fn $provider() {
                    let rig = crate::rig::Rig::new(stringify!($provider));
                    test_support::run_isolated_with(
                        600,
                        |command| _ = command.env("FI_RFABRIC_PEER_TIMEOUT", stringify!($timeout)),
                        || super::$scenario(rig),
                    );
                }
            )+
        }
    };
}

mod access;
mod addresses;
mod bare;
mod connections;
mod crowds;
mod deaths;
mod departures;
mod encryption;
mod floods;
mod holdings;
mod hosts;
mod instructions;
mod keys;
mod mapped;
mod outages;
#[path = "../../../prov-shm/tests/support/process.rs"]
#[allow(dead_code, reason = "each test program uses a part")]
mod process;
mod rails;
mod rig;
mod services;
mod strangers;
mod surroundings;
mod suspensions;
mod workers;
