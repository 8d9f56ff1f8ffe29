//! `rfabric bench`. The figures themselves are not judged here.

use test_support::peer;

use crate::hosts::{FAR, with_two_hosts};
use crate::{json, rfabric};

/// The provider, library and size of each row, whose figures must agree with each other.
fn rows(report: &str) -> Vec<String> {
    let row = |row: &serde_json::Value| {
        let latencies = ["min", "p50", "p90", "p99", "max"].map(|key| row["latency_us"][key].as_f64().unwrap());
        let [size, rate, bandwidth] =
            ["bytes", "messages_per_second", "bytes_per_second"].map(|key| row[key].as_f64().unwrap());
        assert!(latencies[0] > 0.0 && latencies.is_sorted() && (rate * size / bandwidth - 1.0).abs() < 1e-9, "{row}");
        format!("{} {} {size}", row["provider"].as_str().unwrap(), row["library"].as_str().unwrap())
    };
    json(report).as_array().unwrap().iter().map(row).collect()
}

#[test]
fn there_is_a_row_and_a_curve_for_each_provider_and_size() {
    let plot = tempfile::NamedTempFile::new().unwrap();
    let (status, table, errors) =
        rfabric(&["bench", "-t", "0.01", "-s", "1, 300K", "--plot", plot.path().to_str().unwrap()]);
    assert_eq!((status, &*errors), (0, ""));
    let rows = table.lines().skip(1).map(|line| Vec::from_iter(line.split_whitespace().take(3)).join(" "));
    assert_eq!(Vec::from_iter(rows), ["tcp 1 B", "tcp 300 KiB", "shm 1 B", "shm 300 KiB"]);
    let plot = std::fs::read_to_string(plot).unwrap();
    assert!(plot.starts_with("<svg") && ["tcp", "shm", "<polyline"].iter().all(|part| plot.contains(part)), "{plot}");
}

#[test]
fn another_library_is_timed_beside_ours() {
    let Some(prefix) = peer("mpich") else { return };
    let library = prefix.join("lib/libfabric.so.1");
    let (status, report, errors) =
        rfabric(&["bench", "-t", "0.01", "-s", "8", "--json", "--library", library.to_str().unwrap()]);
    assert_eq!(status, 0, "{errors}");
    assert_eq!(rows(&report), ["tcp rfabric 8", "tcp libfabric 2.6 8", "shm rfabric 8", "shm libfabric 2.6 8"]);
}

#[test]
fn two_hosts_are_timed_although_a_stranger_calls_first() {
    with_two_hosts(|hosts| {
        let caller = format!(r#"echo GET / >/dev/tcp/{FAR}/7000; "$0" bench --peer {FAR}:7000 -t 0.01 -s 8,1m --json"#);
        let [near, far] = hosts.meet(r#""$0" bench --listen 7000"#, &caller);
        assert_eq!((near.0, far.0), (0, 0), "{near:?} {far:?}");
        assert_eq!(rows(&near.1), ["tcp rfabric 8", "tcp rfabric 1048576"]);
        assert!(far.2.starts_with("rfabric: dropped a call from 10.77.0.1"), "{far:?}");
    });
}

#[test]
fn what_was_measured_before_a_failure_is_given() {
    let (status, table, errors) = rfabric(&["bench", "-p", "shm,verbs", "-s", "8", "-t", "0.01"]);
    assert!(status == 2 && table.contains("\nshm ") && errors.contains("cannot be timed on verbs"), "{table}{errors}");
}
