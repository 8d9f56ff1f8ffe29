//! Debian's tools, the official Rust bindings, and the conformance suite through the C API.

use std::process::Command;

use test_support::{build_outside, isolated, peer, release, skip, succeeds};

use crate::{all_cores, library, preloaded, scratch, sent_by};

pub fn has_debians_tools() -> bool {
    let present = Command::new("fi_info").arg("--version").output().is_ok();
    if !present {
        skip("needs fi_info and fi_pingpong, from libfabric-bin");
    }
    present
}

#[test]
fn fi_info_lists_filters_and_shows_settings() {
    if !has_debians_tools() {
        return;
    }
    let providers = |variable: &str| {
        let (listing, _) = succeeds(preloaded(30).args([variable, "fi_info"]));
        let mut names: Vec<_> = listing.lines().filter_map(|line| line.strip_prefix("provider: ")).collect();
        names.dedup();
        names.join(" ")
    };
    assert_eq!(
        ["FI_PROVIDER=", "FI_PROVIDER= SHM, tcp", "FI_PROVIDER=^auto"].map(providers),
        [
            "auto tcp shm udp tcp;ofi_rxm sockets udp;ofi_rxd",
            "tcp shm tcp;ofi_rxm",
            "tcp shm udp tcp;ofi_rxm sockets udp;ofi_rxd"
        ]
    );
    let (verbose, _) = succeeds(preloaded(30).args(["fi_info", "-p", "tcp", "-v"]));
    assert!(
        verbose.contains("src_addr: fi_sockaddr_in://127.0.0.1:0") && verbose.contains("prov_version: 2.6"),
        "{verbose}"
    );
    let (settings, _) = succeeds(preloaded(30).args(["FI_TCP_IFACE=lo", "fi_info", "-e"]));
    // fi_info prints a NUL where a value needs no quotes.
    let settings = settings.replace('\0', "");
    assert!(settings.contains("# FI_PROVIDER: String") && settings.contains("FI_TCP_IFACE=lo"), "{settings}");

    let mistyped = preloaded(30).args(["FI_PROVIDER=tpc", "fi_info"]).output().unwrap();
    let said = String::from_utf8_lossy(&mistyped.stderr);
    assert!(!mistyped.status.success() && said.contains("FI_PROVIDER \"tpc\" leaves no provider"), "{said}");
}

#[test]
fn fi_pingpong_checks_its_data() {
    if !has_debians_tools() {
        return;
    }
    let (statistics, _turn) = (scratch().join("statistics"), all_cores());
    let script = r#"ping="fi_pingpong -p tcp -e $1 -c -I 50 -m $2"
        $ping >/dev/null & server=$!
        until ss -Hltn sport = :47592 | grep -q .; do sleep 0.05; done
        $ping 127.0.0.1 && wait $server"#;
    for (kind, mode) in [("rdm", "msg"), ("rdm", "tagged"), ("msg", "msg")] {
        let mut command = preloaded(120);
        let (table, errors) =
            succeeds(command.env("FI_RFABRIC_STATS", &statistics).args(["sh", "-c", script, "sh", kind, mode]));
        assert_eq!((table.matches("=50").count(), &*errors), (6, ""), "{table}");
    }
    assert_eq!(sent_by("tcp", &statistics).iter().filter(|&&operations| operations >= 300).count(), 6);
}

#[test]
fn datagrams_cross_to_upstreams_udp_provider_and_back() {
    if !has_debians_tools() {
        return;
    }
    let (statistics, _turn) = (scratch().join("statistics"), all_cores());
    let script = r#"ping="fi_pingpong -e dgram -c -I 50 -S 1024"
        env $1 $ping -p $2 >/dev/null & server=$!
        until ss -Hltn sport = :47592 | grep -q .; do sleep 0.05; done
        env $3 $ping -p $4 127.0.0.1 && wait $server"#;
    let ours = format!("LD_PRELOAD={}", library().display());
    for ends in [[&ours, "udp", "", "udp"], ["", "udp", &ours, "tcp"]] {
        let (table, errors) =
            succeeds(isolated(60).env("FI_RFABRIC_STATS", &statistics).args(["sh", "-c", script, "sh"]).args(ends));
        assert_eq!((table.matches("=50").count(), &*errors), (1, ""), "{table}");
    }
    assert_eq!(sent_by("udp", &statistics).iter().filter(|&&operations| operations >= 50).count(), 2);
}

#[test]
fn the_conformance_suite_passes_through_the_shim() {
    let (command, library, _turn) = (release("rfabric"), library(), all_cores());
    for provider in ["tcp", "shm", "auto"] {
        let (report, _) =
            succeeds(isolated(600).arg(&command).args(["conform", "--provider", provider, "--library"]).arg(&library));
        let (passed, rest) = report.lines().last().unwrap().split_once(" passed, ").unwrap();
        assert!(passed.parse::<u32>().unwrap() >= 200 && rest.starts_with("0 failed"), "{report}");
    }
}

#[test]
fn beside_another_library_bench_times_our_own_through_the_same_adapter_or_says_that_it_cannot() {
    let Some(prefix) = peer("mpich") else { return };
    let (beside, library, alone, _turn) = (release("rfabric"), library(), scratch().join("rfabric"), all_cores());
    succeeds(Command::new("cp").args([&beside, &alone]));
    for (command, is_even) in [(beside, true), (alone, false)] {
        let mut bench = isolated(60);
        bench.args(["env", "LD_DEBUG=files"]).arg(command).args([
            "bench",
            "-p",
            "shm",
            "-s",
            "8",
            "-t",
            "0.01",
            "--library",
        ]);
        let (table, errors) = succeeds(bench.arg(prefix.join("lib/libfabric.so.1")));
        assert!(table.contains(" rfabric ") && table.contains(" libfabric 2.6 "), "{table}");
        assert_eq!(errors.contains(library.canonicalize().unwrap().to_str().unwrap()), is_even);
        assert_eq!(errors.contains("only the other libraries pay for an adapter"), !is_even);
    }
}

#[test]
#[ignore = "builds a bindgen of its own, which takes minutes; make test-full runs it"]
fn the_official_bindings_are_a_client() {
    let Some(headers) = peer("headers") else { return };
    let (directory, _turn) = (scratch(), all_cores());
    for name in ["libfabric.so", "libfabric.so.1"] {
        std::os::unix::fs::symlink(library(), directory.join(name)).unwrap();
    }
    let (include, lib) = (headers.join("usr/include"), directory.display());
    let description = format!(
        "Name: libfabric\nDescription: rfabric\nVersion: 2.6.0\nCflags: -I{}\nLibs: -L{lib} -lfabric\n",
        include.display()
    );
    std::fs::write(directory.join("libfabric.pc"), description).unwrap();
    let program = build_outside("tests/sys-client", |cargo| _ = cargo.env("PKG_CONFIG_PATH", &directory));
    let statistics = directory.join("statistics");
    let (said, _) =
        succeeds(isolated(60).arg(program).env("LD_LIBRARY_PATH", &directory).env("FI_RFABRIC_STATS", &statistics));
    assert_eq!((&*said, sent_by("tcp", &statistics).iter().sum()), ("through libfabric 2.6: hello\n", 1));
}

#[test]
fn a_provider_from_outside_the_workspace_can_be_registered() {
    let _turn = all_cores();
    let (said, _) = succeeds(isolated(60).arg(build_outside("examples/outside-provider", |_| {})));
    assert_eq!(said, "over letterbox: a message of 1000000 bytes, and 40 + 2 = 42\n");
}
