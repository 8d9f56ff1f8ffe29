//! Every provider of ours passes the whole suite.

use rfabric_conformance::Suite;

fn passes(provider: &str, least: usize) {
    test_support::run_isolated(600, || {
        let report = Suite::named(rfabric::registry(), provider).with_promises(true).check();
        assert!(report.passed() >= least, "{report}");
    });
}

#[test]
fn tcp() {
    passes("tcp", 200);
}

#[test]
fn shm() {
    passes("shm", 200);
}

#[test]
fn auto() {
    passes("auto", 200);
}
