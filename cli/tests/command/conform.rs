//! `rfabric conform`.

use test_support::peer;

use crate::rfabric;

#[test]
fn conform_filters_counts_and_writes_junit() {
    let junit = format!("{}/conform.xml", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&junit, "x".repeat(100_000)).unwrap();
    let (status, report, _) =
        rfabric(&["conform", "-p", "TCP", "-f", "tagged.peek_", "-f", "av.lookup", "--junit", &junit]);
    assert_eq!((status, &*report), (0, "5 passed, 0 failed, 0 skipped\n"));
    let xml = std::fs::read_to_string(junit).unwrap();
    assert!(xml.matches("<testcase ").count() == 5 && xml.trim_end().ends_with("</testsuites>"), "{xml}");
}

/// Judging upstream finds faults there, and each must be one that the manual of the suite explains.
fn judge_upstream(provider: &str) {
    let Some(prefix) = peer("mpich") else { return };
    let library = prefix.join("lib/libfabric.so.1");
    let (status, report, _) =
        rfabric(&["conform", "-p", provider, "--patience", "4", "--library", library.to_str().unwrap()]);
    let passed: u32 = report.lines().last().unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!(status == 1 && passed >= 150, "{report}");
    let listed = include_str!("../../../docs/conformance.md");
    for case in report.lines().filter_map(|line| line.strip_prefix("FAIL  ")) {
        assert!(listed.contains(&format!("`{case}`")), "{case} is not explained:\n{report}");
    }
}

#[test]
#[ignore = "judges upstream, whose own races make it vary; make test-full runs it"]
fn upstreams_faults_are_those_in_the_manual() {
    ["tcp", "shm"].into_iter().for_each(judge_upstream);
}

#[test]
fn a_fault_of_upstream_gives_a_failing_status() {
    let Some(prefix) = peer("mpich") else { return };
    let library = prefix.join("lib/libfabric.so.1");
    let (status, report, _) = rfabric(&[
        "conform",
        "-p",
        "tcp",
        "-f",
        "msg.truncated_lengths",
        "-f",
        "tagged.peek",
        "--library",
        library.to_str().unwrap(),
    ]);
    assert!(
        status == 1 && report.contains("fi_cq(3)") && report.ends_with("4 passed, 1 failed, 0 skipped\n"),
        "{report}"
    );
}
