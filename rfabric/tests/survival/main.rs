//! Dead peers, floods, crowds and a hostile process, with real processes on each provider.

/// Makes a test of `scenario` for each provider, with namespaces of its own. The scenario takes a
/// [`Rig`](rig::Rig), and starts other processes through [`process::program`].
macro_rules! on {
    ($providers:tt: $($scenario:ident),+ $(,)?) => { $(on!(@each $scenario, $providers, cfg(test));)+ };
    (slowly $providers:tt: $($scenario:ident),+ $(,)?) => { $(on!(@each $scenario, $providers, ignore = "slow");)+ };
    (@each $scenario:ident, [$($provider:ident),+], $attribute:meta) => {
        mod $scenario {
            $(
                #[test]
                #[$attribute]
                fn $provider() {
                    let rig = crate::rig::Rig::new(stringify!($provider));
                    test_support::run_isolated(600, || super::$scenario(rig));
                }
            )+
        }
    };
}

mod access;
mod bare;
mod crowds;
mod deaths;
mod departures;
mod floods;
mod holdings;
mod keys;
#[path = "../../../prov-shm/tests/support/process.rs"]
#[allow(dead_code, reason = "each test program uses a part")]
mod process;
mod rig;
mod surroundings;
