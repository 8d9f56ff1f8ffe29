//! `rfabric conform`.

use test_support::peer;

use crate::hosts::{FAR, Hosts, with_two_hosts};
use crate::{Outcome, rfabric};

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

/// What the caller said, and its report, after a check that the listener has the same.
fn between(hosts: &Hosts, variables: [&str; 2], options: &str) -> (Outcome, String) {
    let directory = tempfile::tempdir().unwrap();
    let [near_file, far_file] = ["near", "far"].map(|name| directory.path().join(name).display().to_string());
    let [near, far] = hosts.meet(
        &format!(r#"{} "$0" conform -v --listen --report {far_file}"#, variables[1]),
        &format!(r#"{} "$0" conform -v --peer {FAR} --report {near_file} {options}"#, variables[0]),
    );
    assert_eq!((near.0, &near.1), (far.0, &far.1), "{near:?} {far:?}");
    let [report, theirs] = [near_file, far_file].map(|file| std::fs::read_to_string(file).unwrap());
    assert!(near.0 == 2 || report == theirs, "{report}\n{theirs}");
    (near, report)
}

#[test]
fn two_hosts_run_each_case_over_their_cable_and_write_one_report() {
    with_two_hosts(|hosts| {
        let variables = ["FI_RFABRIC_KEY=swordfish", "FI_RFABRIC_KEY=swordfish FI_RFABRIC_PEER_TIMEOUT=30"];
        let filters = "-f rma.data_large -f connected.msg.empty -f dgram.source -f av.shared -f av.lookup";
        let ((status, said, _), report) = between(hosts, variables, &format!("-p tcp {filters}"));
        let passed = ["hosts.reach", "rma.data_large", "connected.msg.empty", "dgram.source"];
        assert!(status == 0 && passed.iter().all(|name| said.contains(&format!("pass  {name}\n"))), "{said}");
        let bytes = std::fs::read_to_string("/proc/net/dev").unwrap();
        let sent = bytes.lines().find_map(|line| line.trim().strip_prefix("near:")?.split_whitespace().nth(8));
        assert!(sent.unwrap().parse::<u64>().unwrap() > 1 << 20, "the write has crossed the cable: {bytes}");

        let (near, far) = report.split_once(&format!("== Host {FAR}\n")).unwrap();
        assert!(near.contains("  interface  near: Ethernet, MTU 1500, up\n") && !near.contains("TIMEOUT"), "{report}");
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        for part in [
            kernel.trim(),
            env!("CARGO_PKG_VERSION"),
            "FI_RFABRIC_PEER_TIMEOUT=30\n",
            "FI_RFABRIC_KEY=(hidden)\n",
            "== Conformance of tcp from near to far: 4 passed, 0 failed, 2 skipped\n",
            "skip  av.lookup: it has only one process",
            "skip  av.shared: it shares memory",
        ] {
            assert!(far.contains(part), "{part}: {report}");
        }
        assert!(!report.contains("swordfish"), "{report}");
    });
}

#[test]
fn hosts_that_cannot_talk_still_get_a_report() {
    with_two_hosts(|hosts| {
        let ((status, ..), report) =
            between(hosts, ["FI_RFABRIC_KEY=one", "FI_RFABRIC_KEY=two"], "-p tcp -f rma.empty");
        assert!(status == 1 && report.contains("FAIL  hosts.reach\n"), "{report}");
        assert!(report.contains("skip  rma.empty: the hosts do not reach each other"), "{report}");
        for (far, options, says) in [
            ("", "-p shm", "shm reaches only one host"),
            ("FI_TCP_IFACE=absent", "-p tcp", "the other host cannot run the suite"),
        ] {
            let ((status, _, errors), report) = between(hosts, ["", far], options);
            assert!(status == 2 && errors.contains(says) && report.contains(says), "{errors}{report}");
        }
    });
}

#[test]
fn what_a_caller_says_stays_text() {
    with_two_hosts(|hosts| {
        let hostile = r"x\u001b[2J\n== Host y";
        let lines = [
            format!(r#""rfabric {} conform""#, env!("CARGO_PKG_VERSION")),
            format!(r#"{{"name":"{hostile}","neighbourhood":"","facts":[["{hostile}","{hostile}"]]}}"#),
            format!(r#"{{"provider":"--library=/{hostile}","filters":[],"patience":0}}"#),
            r#"{"Ok":["near",true]}"#.to_owned(),
        ];
        let caller = format!(r"exec 3<>/dev/tcp/{FAR}/47593; printf '%s\n' '{}' >&3; cat <&3", lines.join("' '"));
        let [_, (status, report, errors)] = hosts.meet(r#""$0" conform --listen --report /dev/stdout"#, &caller);
        assert!(status == 2 && errors.contains("is no provider"), "{errors}");
        assert_eq!(report.lines().filter(|line| line.starts_with("== Host")).count(), 2, "{report}");
        assert!(report.contains(r"x\u{1b}[2J") && !(report + &errors).contains('\x1b'), "{errors}");
    });
}

#[test]
fn a_run_that_is_killed_or_finds_no_peer_leaves_a_report_on_its_host() {
    let directory = tempfile::tempdir().unwrap();
    let [killed, alone] = ["killed", "alone"].map(|name| directory.path().join(name).display().to_string());
    crate::script(&format!(
        r#""$0" conform -p tcp --report {killed} &
        until grep -qs "last case" {killed}; do sleep 0.1; done
        kill -KILL $!
        "$0" doctor -p tcp --peer 127.0.0.1 --report {alone}"#
    ));
    for (file, says) in [(killed, "The last case that ended was "), (alone, "rfabric doctor --listen")] {
        let report = std::fs::read_to_string(file).unwrap();
        let (before, after) = report.split_once("\n== The run broke off\n").expect(&report);
        assert!(before.contains("\n== Host ") && after.contains(says), "{report}");
    }
}
