//! `rfabric doctor`, on hosts that the tests have broken.

use serde_json::Value;

use crate::hosts::{FAR, Hosts, up, with_two_hosts};
use crate::{Outcome, json, script};

/// The exit status, and each finding as "level check: text -> remedy".
struct Report(i32, Vec<String>);

impl Report {
    fn of((status, report, errors): &Outcome) -> Self {
        assert!(!report.is_empty(), "{errors}");
        let line = |finding: &Value| {
            let [level, check, text, remedy] =
                ["level", "check", "text", "remedy"].map(|key| finding[key].as_str().unwrap_or_default());
            format!("{level} {check}: {text} -> {remedy}")
        };
        Self(*status, json(report)["findings"].as_array().unwrap().iter().map(line).collect())
    }

    /// After `preparation`, which ends in a line break or in a command's variables.
    fn after(preparation: &str) -> Self {
        Self::of(&script(&format!(r#"{preparation} "$0" doctor --json"#)))
    }

    /// Wants a finding that starts with the first of `parts`, and has the others.
    #[track_caller]
    fn has(&self, parts: &[&str]) -> &Self {
        let fits = |line: &String| line.starts_with(parts[0]) && parts.iter().all(|part| line.contains(part));
        assert!(self.1.iter().any(fits), "{parts:?} is not among\n{}", self.1.join("\n"));
        self
    }

    #[track_caller]
    fn has_problems(&self, count: usize) -> &Self {
        let found = self.1.iter().filter(|line| line.starts_with("problem")).count();
        assert_eq!((found, self.0), (count, i32::from(count > 0)), "{}", self.1.join("\n"));
        self
    }
}

#[test]
fn a_sound_host_has_no_problem() {
    let report = Report::after("");
    for provider in ["auto", "tcp", "shm"] {
        report.has(&[&format!("ok {provider}: two endpoints")]).has_problems(0);
    }
    report.has(&["warning interfaces: tcp uses lo", "reaches no other host"]);
}

#[test]
fn a_low_limit_on_descriptors_gets_its_remedy() {
    Report::after("ulimit -n 256\n").has(&["warning descriptors: only 256", "limits.conf"]).has_problems(0);
}

#[test]
fn mistyped_variables_are_named() {
    Report::after(
        "FI_PROVIDR=tcp fi_tcp_iface=lo FI_CXI_RX_MATCH_MODE=x FI_MR_CACHE_MAX_SIZE=lots FI_PROVIDER=tcp,smh",
    )
    .has(&["problem variables: FI_PROVIDR", "did you mean FI_PROVIDER?"])
    .has(&["problem variables: fi_tcp_iface", "did you mean FI_TCP_IFACE?"])
    .has(&["problem variables: FI_MR_CACHE_MAX_SIZE \"lots\""])
    .has(&["warning variables: FI_PROVIDER names \"smh\"", "did you mean shm?"])
    .has(&["note variables: FI_CXI_RX_MATCH_MODE is not read"])
    .has_problems(3);
    Report::after("FI_TCP_IFACE=eth7").has(&["problem variables: FI_TCP_IFACE \"eth7\""]);
}

#[test]
fn doubtful_interfaces_are_named() {
    let add = |name: &str, address: &str| {
        format!(
            "ip link add {name} type veth peer name {name}p; ip link set {name}p up; ip link set {name} up
            ip address add {address}/24 dev {name}; {}\n",
            up(name)
        )
    };
    Report::after(&add("docker0", "172.17.0.1")).has(&["warning interfaces: tcp uses docker0", "FI_TCP_IFACE"]);
    Report::after(&(add("one", "10.9.0.1") + &add("two", "10.9.0.2"))).has(&["warning interfaces", "same network"]);
}

/// Runs the rest of a script's line under a filter that answers one system call with `action`.
fn forbidding(call: libc::c_long, action: u32) -> String {
    forbidding_word(0, call, action)
}

/// The same for the calls that have `value` at this offset of `struct seccomp_data`.
fn forbidding_word(offset: u32, value: libc::c_long, action: u32) -> String {
    let filter = format!("0x20,0,0,{offset}, 0x15,0,1,{value}, 6,0,0,{action}, 6,0,0,{}", libc::SECCOMP_RET_ALLOW);
    format!(
        r#"python3 -c 'import ctypes as c, os, struct, sys
code = c.create_string_buffer(struct.pack("HBBI" * 4, {filter}))
program, prctl = struct.pack("HP", 4, c.addressof(code)), c.CDLL(None).prctl
assert prctl({}, *map(c.c_ulong, (1, 0, 0, 0))) == 0 and prctl({}, c.c_ulong({}), program) == 0
os.execv(sys.argv[1], sys.argv[1:])'"#,
        libc::PR_SET_NO_NEW_PRIVS,
        libc::PR_SET_SECCOMP,
        libc::SECCOMP_MODE_FILTER
    )
}

#[test]
fn calls_that_a_sandbox_forbids_are_named() {
    let refusal = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
    Report::after(&forbidding(libc::SYS_process_vm_readv, refusal))
        .has(&["warning ptrace: processes may not read"])
        .has(&["ok shm"]);
    let fatal = forbidding(libc::SYS_process_vm_readv, libc::SECCOMP_RET_KILL_PROCESS);
    Report::after(&format!("ulimit -c 0; {fatal}")).has(&["problem ptrace", "FI_SHM_DISABLE_CMA=yes"]).has_problems(1);
    Report::after(&format!("FI_SHM_DISABLE_CMA=yes {fatal}")).has(&["ok shm"]).has_problems(0);
    let without_device = "[ ! -e /dev/userfaultfd ] || mount --bind /dev/null /dev/userfaultfd";
    Report::after(&format!("{without_device}; {}", forbidding(libc::SYS_userfaultfd, refusal)))
        .has(&["note userfaultfd", "Operation not permitted"]);
}

#[test]
fn the_cache_is_really_tried() {
    const SECOND_ARGUMENT: u32 = 24;
    const UFFDIO_REGISTER: libc::c_long = 0xc020_aa00;
    Report::after("").has(&["ok userfaultfd: a buffer was cached"]);
    let answering = |errno| forbidding_word(SECOND_ARGUMENT, UFFDIO_REGISTER, libc::SECCOMP_RET_ERRNO | errno as u32);
    // As on arm64 with Linux 6.1, and then as in a sandbox that only pretends.
    for (errno, text) in [(libc::EINVAL, "no write protection"), (0, "does not work")] {
        let report = Report::after(&answering(errno));
        report.has(&["note userfaultfd", text]);
        assert!(!report.1.iter().any(|line| line.starts_with("ok userfaultfd")), "{:?}", report.1);
    }
}

fn between(hosts: &Hosts, variables: [&str; 2], options: &str) -> Report {
    let [near, far] = hosts.meet(
        &format!(r#"{} "$0" doctor --listen --json"#, variables[1]),
        &format!(r#"{} "$0" doctor --peer {FAR} --json {options}"#, variables[0]),
    );
    assert_eq!((near.0, &near.1), (far.0, &far.1), "both sides give the same report");
    Report::of(&near)
}

#[test]
fn two_hosts_connect_on_every_provider() {
    with_two_hosts(|hosts| {
        let report = between(hosts, ["", "FI_RFABRIC_PEER_TIMEOUT=30"], "");
        for provider in ["auto", "tcp", "udp"] {
            report.has(&[&format!("ok {provider}: from 10.77.0.1 (near) to {FAR} (far)")]);
            report.has(&[&format!("ok {provider}: from {FAR} (far) to 10.77.0.1 (near)")]);
        }
        report.has(&["note shm: not tried"]).has(&["warning variables: the peer timeout is 60s"]).has_problems(0);
    });
}

fn firewall(rule: &str) -> String {
    format!(
        "nft 'add table inet wall; add chain inet wall in {{ type filter hook input priority 0; }}; add rule inet wall in {rule}'"
    )
}

#[test]
fn a_firewall_on_one_host_is_found() {
    with_two_hosts(|hosts| {
        hosts.there(&firewall("iifname far tcp dport != 47593 tcp flags == syn drop"));
        between(hosts, ["", ""], "-p tcp --timeout 2")
            .has(&["problem tcp: from 10.77.0.1", "no answer", &format!("let TCP through the firewall to {FAR}")])
            .has(&[&format!("ok tcp: from {FAR}")])
            .has_problems(1);
    });
}

#[test]
fn lost_jumbo_packets_are_found() {
    with_two_hosts(|hosts| {
        hosts.here("ip link set near mtu 9000");
        hosts.there(&format!(
            "ip link set far mtu 8000; {}",
            firewall("iifname far tcp dport != 47593 meta length > 1500 drop")
        ));
        between(hosts, ["", ""], "-p tcp --timeout 2")
            .has(&["warning interfaces: near on 10.77.0.1 has an MTU of 9000", "8000"])
            .has(&["problem tcp", "small messages pass, but one of 1 MiB does not", "the same MTU"]);
    });
}

#[test]
fn a_missing_or_different_key_is_found() {
    with_two_hosts(|hosts| {
        between(hosts, ["FI_RFABRIC_KEY=one", ""], "-p tcp")
            .has(&["problem tcp", &format!("on {FAR}, which has none")]);
        between(hosts, ["FI_RFABRIC_KEY=one", "FI_RFABRIC_KEY=two"], "-p tcp").has(&["problem tcp", "differ"]);
        between(hosts, ["FI_RFABRIC_KEY=one"; 2], "-p tcp").has_problems(0);
    });
}

#[test]
fn a_wrong_interface_is_found_with_the_right_one() {
    with_two_hosts(|hosts| {
        // Its lower index ranks it first.
        hosts.there(&format!(
            "ip link add blind index 5 type veth peer name end; ip link set end up; ip link set blind up
            ip address add 10.9.0.1/24 dev blind; {}",
            up("blind")
        ));
        between(hosts, ["", ""], "-p tcp --timeout 2").has(&[
            "problem tcp",
            "(blind)",
            &format!("it works with FI_TCP_IFACE=far on {FAR}"),
        ]);
    });
}

#[test]
fn differing_key_files_and_encryption_on_one_side_are_named() {
    with_two_hosts(|hosts| {
        between(hosts, ["FI_RFABRIC_KEY_FILE=/dev/shm/other", ""], "-p tcp")
            .has(&["warning key", "different keys", "rfabric key --install"])
            .has_problems(0);
        between(hosts, ["FI_RFABRIC_ENCRYPT=1", ""], "-p tcp").has(&["problem tcp", "set FI_RFABRIC_ENCRYPT on"]);
    });
}

#[test]
fn the_suite_follows_only_where_the_hosts_connect() {
    with_two_hosts(|hosts| {
        let report = between(hosts, ["FI_RFABRIC_KEY=one", ""], "-p tcp,udp,shm --conform");
        assert!(report.1.iter().all(|finding| !finding.contains("conformance")), "{:?}", report.1);
        report.has(&["problem tcp"]).has(&["ok udp"]);
    });
}

#[test]
#[ignore = "runs the whole suite once more; make test-full runs it"]
fn one_command_examines_two_hosts_and_judges_their_provider() {
    with_two_hosts(|hosts| {
        let file = tempfile::NamedTempFile::new().unwrap();
        between(hosts, ["", ""], &format!("-p tcp --conform --report {}", file.path().display()))
            .has(&["ok tcp: conformance: ", " 0 failed"])
            .has_problems(0);
        let report = std::fs::read_to_string(file).unwrap();
        for heading in ["Host 10.77.0.1", "Findings on 10.77.0.2", "Conformance of tcp", "Findings between the hosts"] {
            assert!(report.contains(&format!("\n== {heading}")), "{report}");
        }
    });
}
