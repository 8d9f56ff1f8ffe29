//! Each case checks one rule of libfabric's manual, between two processes.

#[test]
fn conforms() {
    rfabric_conformance::Suite::of(outside_provider::Letterbox).check();
}
