//! The command, as a user runs it.

use test_support::{isolated, peer};

/// The exit status, the standard output and the standard error.
fn rfabric(arguments: &[&str]) -> (i32, String, String) {
    let output = isolated(600).arg(env!("CARGO_BIN_EXE_rfabric")).args(arguments).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn bench_gives_a_row_for_each_provider_and_size() {
    let (status, table, errors) = rfabric(&["bench", "--sizes", "1, 300K"]);
    assert_eq!((status, &*errors), (0, ""));
    let rows: Vec<Vec<_>> = table.lines().skip(1).map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(
        rows.iter().map(|row| row[..2].join(" ")).collect::<Vec<_>>(),
        ["tcp 1", "tcp 307200", "shm 1", "shm 307200"]
    );
    assert!(rows.iter().all(|row| row[2..4].iter().all(|figure| figure.parse::<f64>().unwrap() > 0.0)), "{table}");
}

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

#[test]
fn mistakes_are_refused_by_name() {
    for (arguments, says) in [
        (&["conform", "-p", "tpc"][..], "\"tpc\" is no provider"),
        (&["conform", "-p", "tcp", "-f", "nothing-like-it"], "chooses no case"),
        (&["conform", "-p", "tcp", "--library", "/no/such/library.so"], "/no/such/library.so"),
        (&["conform", "-p", "tcp", "--junit", "/no/such/report.xml"], "--junit /no/such/report.xml"),
        (&["bench", "-p", "tpc"], "\"tpc\" is no provider"),
        (&["bench", "-s", "2g"], "from 1 to 1g"),
    ] {
        let (status, _, errors) = rfabric(arguments);
        assert!(status == 2 && errors.contains(says), "{arguments:?}: {errors}");
    }
}

/// Judging upstream finds faults there, and each must be one that the manual of the suite explains.
fn judge_upstream(provider: &str) {
    let Some(prefix) = peer("mpich") else { return };
    let library = prefix.join("lib/libfabric.so.1");
    let (status, report, _) =
        rfabric(&["conform", "-p", provider, "--patience", "4", "--library", library.to_str().unwrap()]);
    let passed: u32 = report.lines().last().unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!(status == 1 && passed >= 150, "{report}");
    let listed = include_str!("../../docs/conformance.md");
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
