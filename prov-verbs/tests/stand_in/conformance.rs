//! The conformance suite, on a card of each vendor.

use rfabric_conformance::Suite;

use super::*;

/// An address that holds a queue pair's number has no host name, and cannot be chosen.
const NEED_AN_IP_ADDRESS: [&str; 2] = ["av.by_name", "cm.setname"];

fn conforms(personality: personalities::Personality, filters: &str, least: usize) {
    let card = Card::install(Model::new("card", [PortModel::infiniband()]));
    card.change(personality);
    if Suite::is_worker() {
        card.share();
        card.abort_on_complaint();
    }
    // Only the peer timeout tells that nobody has a queue pair's number.
    let suite = Suite::of(provider(Config::default())).with_promises(true).in_threads().patience(2 * PATIENCE);
    let report = filters.split_whitespace().fold(suite, Suite::filter).run_in_test().unwrap();
    let failures = Vec::from_iter(report.failures().filter(|it| !NEED_AN_IP_ADDRESS.contains(&&*it.case.name)));
    assert!(failures.is_empty() && report.passed() >= least, "{}", report);
}

macro_rules! on_each {
    ($($name:ident),*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn a_sample_passes() {
                conforms(personalities::$name, "_large rma. atomic.order atomic.contended dgram.source cm.last_words", 40);
            }

            #[test]
            #[ignore = "slow"]
            fn every_case_passes() {
                conforms(personalities::$name, "", 285);
            }
        }
    )*};
}

on_each!(mlx5, mlx4, bnxt_re, irdma, qedr, hfi1);
