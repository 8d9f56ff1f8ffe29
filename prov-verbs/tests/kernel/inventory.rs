//! The `ibverbs` crate as an independent witness of the devices, ports and GIDs.

use test_support::{build_outside, skip, succeeds, target_directory};

use super::*;

fn is_buildable() -> bool {
    let script = "command -v cmake && pkg-config --exists libibverbs libnl-route-3.0";
    Command::new("sh").args(["-c", script]).output().is_ok_and(|output| output.status.success())
}

pub fn build_witness() {
    if is_buildable() {
        build_outside("tests/ibverbs-witness", |_| {});
    }
}

#[test]
fn the_ibverbs_crate_agrees() {
    run_test(|| {
        let witness = target_directory().join("outside/debug/ibverbs-witness");
        if !witness.exists() {
            return skip("the ibverbs crate needs cmake, libibverbs-dev and libnl-route-3-dev");
        }
        let ports = Verbs::default().ports().unwrap();
        let lines =
            ports.iter().flat_map(|port| port.gids.iter().map(move |gid| format!("{:x} {port}: {gid}\n", port.guid)));
        let ours: String = lines.collect();
        assert_says(
            &ours,
            &["rxe0 port 1: 1 (::ffff:192.0.2.1, RoCE v2)", "rxe1 port 1: 1 (::ffff:192.0.2.2, RoCE v2)"],
        );
        assert_eq!(ours, succeeds(&mut Command::new(witness)).0);
    });
}
