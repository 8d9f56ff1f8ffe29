//! The conformance suite, on a faultless device and on one whose faults can be recovered from.

use prov_gni_sim::ugni::FaultPlan;
use prov_gni_sim::{Config, GniSim};
use rfabric_conformance::Suite;

#[test]
fn it_conforms() {
    Suite::of(GniSim::new(Config::default())).with_promises(true).check();
}

#[test]
fn it_conforms_under_injected_faults() {
    let faults = FaultPlan {
        seed: 1,
        transaction_errors: 0.05,
        exhausted_credits: 0.05,
        queue_overruns: 0.05,
        refused_registrations: 0.05,
    };
    Suite::of(GniSim::new(Config { faults, ..Config::default() })).with_promises(true).check();
}
