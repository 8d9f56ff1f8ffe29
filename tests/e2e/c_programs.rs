//! Our own C programs, built against libfabric 2.1's headers. Each checks itself.

use std::path::{Path, PathBuf};
use std::process::Command;

use test_support::{isolated, peer, succeeds, workspace_root};

/// Builds `tests/c/NAME.c`, linked with our library and checked by AddressSanitizer.
pub fn build(name: &str) -> Option<PathBuf> {
    build_with(name, "-fsanitize=address")
}

pub fn build_with(name: &str, option: &str) -> Option<PathBuf> {
    let (headers, directory, root) = (peer("headers")?.join("usr/include"), crate::scratch(), workspace_root());
    std::os::unix::fs::symlink(crate::library(), directory.join("libfabric.so.1")).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-g", "-Wall", "-Wextra", "-Werror", "-Wno-deprecated-declarations", option, "-pthread", "-isystem"]);
    cc.arg(headers).arg("-I").arg(root.join("include")).arg(root.join(format!("tests/c/{name}.c")));
    succeeds(cc.arg(directory.join("libfabric.so.1")).args(["-Wl,-rpath,$ORIGIN", "-o"]).arg(directory.join(name)));
    Some(directory.join(name))
}

fn run(program: &Path, variables: &[&str]) -> (String, String) {
    succeeds(isolated(120).arg("env").args(variables).arg(program))
}

#[test]
fn every_bit_of_every_call_is_accepted_or_named() {
    let Some(program) = build("every_bit") else { return };
    assert_eq!(run(&program, &["FI_RFABRIC_STRICT=1"]).0, "47 calls\n");
    assert_eq!(run(&program, &[]).0, "47 calls\n");
}

#[test]
fn every_symbol_version_keeps_to_its_structs() {
    let Some(program) = build("versions") else { return };
    assert_eq!(run(&program, &[]), ("8 versions\n".to_owned(), String::new()));
    let (_, refusals) = succeeds(isolated(60).arg(program).arg("accelerators"));
    assert!(refusals.contains("fi_ep_export_xpu: this library has no objects for an accelerator"), "{refusals}");
}

#[test]
fn the_nic_describes_the_card_and_survives_every_call() {
    let Some(program) = build("nic") else { return };
    let said = succeeds(isolated(60).arg(workspace_root().join("tests/c/nic-host")).arg(program));
    assert_eq!(said, (include_str!("../c/nic.txt").to_owned(), String::new()));
}

#[test]
fn every_entry_point_moves_the_right_bytes() {
    let Some(program) = build("entry_points") else { return };
    for provider in ["tcp", "shm", "auto"] {
        assert_eq!(
            run(&program, &[&format!("FI_PROVIDER={provider}")]),
            ("done\n".to_owned(), String::new()),
            "{provider}"
        );
    }
}

#[test]
fn connections_contexts_triggers_sets_and_the_log_work_from_c() {
    for name in ["connections", "contexts"] {
        let Some(program) = build(name) else { return };
        for provider in ["tcp", "shm", "auto", "gni-sim"] {
            let said = run(&program, &[&format!("FI_PROVIDER={provider}")]);
            assert_eq!(said, ("done\n".to_owned(), String::new()), "{name} on {provider}");
        }
    }
}

/// A component with two ports and 32 modules is torn down once for each module.
#[test]
fn report_c_suspending_32_times_over_two_ports_is_suspending_once() {
    let Some(program) = build("suspend") else { return };
    for provider in ["tcp", "shm", "auto", "gni-sim"] {
        let said = run(&program, &[&format!("FI_PROVIDER={provider}")]);
        assert!(said.0 == "done\n" && said.1.matches("rfabric:").count() == 1, "{provider}: {said:?}");
        assert!(said.1.contains("this thread has suspended the process"), "{provider}: {said:?}");
    }
}

#[test]
fn what_an_exit_handler_sends_still_arrives() {
    let Some(program) = build("exit") else { return };
    for (provider, suspends) in
        ["tcp", "shm", "auto"].into_iter().flat_map(|name| [(name, "SUSPENDS=0"), (name, "SUSPENDS=1")])
    {
        let said = run(&program, &[&format!("FI_PROVIDER={provider}"), suspends, "ASAN_OPTIONS=detect_leaks=0"]);
        assert_eq!(said, ("100 arrived\n".to_owned(), String::new()), "{provider}");
    }
}

#[test]
fn running_out_of_memory_is_refused_with_the_cause_and_survived() {
    // The sanitizer has its own allocator, and needs all the address space.
    let Some(program) = build_with("no_memory", "-O0") else { return };
    for provider in ["tcp", "shm", "auto", "gni-sim"] {
        assert_eq!(run(&program, &[&format!("FI_PROVIDER={provider}")]).0, "done\n", "{provider}");
    }
}

#[test]
fn only_a_holder_of_the_key_gets_through() {
    let Some(program) = build("keys") else { return };
    for provider in ["tcp", "shm", "auto", "gni-sim"] {
        let (said, log) = run(&program, &[&format!("FI_PROVIDER={provider}"), "FI_RFABRIC_KEY= open sesame "]);
        assert!(said == "done\n" && log.contains("the same key") && !log.contains("sesame"), "{provider}: {log}");
    }
}

#[test]
fn refusals_explain_themselves_and_probes_are_silent_unless_asked() {
    let Some(program) = build("refusals") else { return };
    let (_, plain) = run(&program, &[]);
    let bind = "fi_ep_bind(tcp endpoint, completion queue): flag FI_MULTI_RECV is not valid here [FI_EBADFLAGS]\n  \
                accepted: FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION\n";
    assert!(plain.contains(bind) && !plain.contains("fi_getinfo") && !plain.contains("fi_query_collective"), "{plain}");
    let (_, logged) = run(&program, &["FI_LOG_LEVEL= Warn"]);
    assert!(
        logged.contains(bind) && logged.contains("tcp: caps FI_HMEM") && logged.contains("fi_query_collective"),
        "{logged}"
    );
    let (_, mistyped) = run(&program, &["FI_LOG_LEVEL=loud"]);
    assert!(
        mistyped.contains("FI_LOG_LEVEL \"loud\" cannot be used") && mistyped.contains("warn, trace"),
        "{mistyped}"
    );
}

#[test]
fn fi_tostr_prints_what_upstream_prints() {
    let (Some(program), Some(upstream)) = (build("tostr"), peer("mpich")) else { return };
    let preload = format!("LD_PRELOAD={}", upstream.join("lib/libfabric.so.1").display());
    let theirs = run(&program, &[&preload, "ASAN_OPTIONS=verify_asan_link_order=0:detect_leaks=0"]).0;
    let ours = run(&program, &[]).0;
    let [(their_version, theirs), (our_version, ours)] = [&theirs, &ours].map(|text| text.split_once('\n').unwrap());
    assert!(
        !their_version.contains("rfabric") && our_version.starts_with("2.6.0 (rfabric"),
        "{their_version}, {our_version}"
    );
    assert!(ours.lines().count() > 200);
    ours.lines().zip(theirs.lines()).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
    assert_eq!(ours.len(), theirs.len());
}

#[test]
fn the_readme_shows_what_each_library_says() {
    let (Some(program), Some(upstream)) = (build_with("one_refusal", "-O0"), peer("mpich")) else { return };
    let theirs = run(&program, &[&format!("LD_PRELOAD={}", upstream.join("lib/libfabric.so.1").display())]);
    let ours = run(&program, &[]).1;
    let ours = ours.split_once(": ").unwrap().1.replace("\n ", "\n                ");
    let shown = format!("libfabric 2.6:  {}{}rfabric:        {ours}", theirs.0, theirs.1);
    assert!(include_str!("../../README.md").contains(&shown), "{shown}");
}

#[test]
fn steady_small_messages_allocate_nothing_and_through_shm_make_no_system_call() {
    // The program has an allocator of its own.
    let Some(program) = build_with("steady", "-O2") else { return };
    for (provider, counted) in [("shm", "calls"), ("auto", "calls"), ("tcp", "")] {
        let (said, _) = succeeds(isolated(120).env("FI_PROVIDER", provider).arg(&program).arg(counted));
        assert_eq!(said, "0 allocations, 0 system calls\n", "{provider}");
    }
}

#[test]
fn a_region_is_mapped_only_if_it_keeps_its_pages_and_nothing_counts_its_writes() {
    let Some(program) = build("mapped") else { return };
    for provider in ["shm", "auto"] {
        succeeds(isolated(120).arg(&program).arg(provider));
    }
}

#[test]
fn threads_with_their_own_endpoints_share_no_lock() {
    // The sanitizer would take the fault for a bug.
    let Some(program) = build_with("threads", "-O0") else { return };
    for provider in ["tcp", "shm", "auto"] {
        assert_eq!(run(&program, &[&format!("FI_PROVIDER={provider}")]).0, "done\n", "{provider}");
    }
}

#[test]
fn a_caller_whose_endpoint_was_enabled_can_still_be_turned_away() {
    let Some(program) = build_with("second_thoughts", "-O0") else { return };
    for provider in ["tcp", "shm", "auto"] {
        assert_eq!(succeeds(isolated(60).env("FI_PROVIDER", provider).arg(&program)).0, "done\n");
    }
}

#[test]
fn threads_on_the_contexts_of_one_endpoint_or_the_connections_of_one_listener_share_no_lock() {
    let Some(program) = build_with("siblings", "-O0") else { return };
    for provider in ["tcp", "shm", "auto"] {
        for kind in ["contexts", "connections"] {
            assert_eq!(succeeds(isolated(60).env("FI_PROVIDER", provider).arg(&program).arg(kind)).0, "done\n");
        }
    }
}
