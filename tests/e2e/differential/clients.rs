//! The call sequences on which clients have failed. Each works in silence, is logged once if that is asked for, and
//! is refused in strict mode.

use fabric_core::{BindFlags, Caps, OpFlags};
use test_support::{isolated, succeeds};

use super::sequences::{BOTH, DOMAIN, RECV, SEND, SHARED, endpoint, hints};

/// What the interpreter and the library print for `sequence`.
fn run(program: &std::path::Path, provider: &str, setting: &str, sequence: &str) -> (String, String) {
    let script = r#"echo "$1" | env $2 "$0" "$3" 10000"#;
    succeeds(isolated(60).args(["sh", "-c", script]).arg(program).args([sequence, setting, provider]))
}

/// `logged` is in the line of each tolerated call, and `refused` is the first of them.
fn is_tolerated(sequence: &str, refused: &str, logged: &[&str]) {
    let Some(program) = crate::c_programs::build_with("interpreter", "-O0") else { return };
    for provider in ["auto", "tcp", "shm"] {
        assert_eq!(run(&program, provider, "", sequence), ("ok\n".to_owned(), String::new()), "{provider}");
        let (_, log) = run(&program, provider, "FI_LOG_LEVEL=warn", sequence);
        let lines: Vec<_> = log.lines().filter(|line| line.contains("tolerated")).collect();
        assert!(lines.len() == logged.len() && lines.iter().zip(logged).all(|(line, it)| line.contains(it)), "{log}");
        let (said, _) = run(&program, provider, "FI_RFABRIC_STRICT=1", sequence);
        let index = said.split(' ').next().unwrap().parse().expect(&said);
        assert_eq!(sequence.split(' ').nth(index), Some(refused), "{provider}");
    }
}

#[test]
fn charm_reads_and_writes_without_having_asked() {
    let hints = hints(Caps::TAGGED | Caps::RMA | Caps::REMOTE_READ);
    let sequence = format!("{hints} {} do:read do:read do:write do:write", endpoint());
    is_tolerated(&sequence, "do:read", &["FI_READ", "FI_WRITE", "FI_REMOTE_WRITE"]);
}

#[test]
fn openshmem_binds_a_shared_context_and_a_counter_after_enabling() {
    let opening = format!("{} hint:ep_attr->tx_ctx_cnt={SHARED}", hints(Caps::RMA));
    let counter = format!("open:cntr bind:ep:cntr={}", BindFlags::WRITE.bits());
    let late = format!("{} {} open:stx bind:ep:stx {counter} do:write counted:cntr=1", hints(Caps::RMA), endpoint());
    is_tolerated(&late, "bind:ep:stx", &["already enabled"]);
    let unbound = format!("{opening} {} open:stx bind:ep:stx {counter} do:write counted:cntr=1", endpoint());
    is_tolerated(&unbound, "bind:ep:stx", &["already enabled"]);
}

#[test]
fn mpich_closes_the_domain_before_its_contexts() {
    let opening = format!("{} {DOMAIN}", hints(Caps::MSG));
    let shared = format!("{opening} open:stx open:ep bind:ep:av bind:ep:cq={BOTH} close:ep close:cq close:av");
    is_tolerated(&format!("{shared} close:domain close:fabric"), "close:domain", &["fi_close", "fi_close"]);
    let contexts = format!("open:sep bind:sep:av open:tx open:rx bind:tx:cq={SEND} bind:rx:cq={RECV}");
    is_tolerated(&format!("{opening} {contexts} close:av close:tx close:rx close:sep"), "close:av", &["fi_close"]);
}

#[test]
fn a_valid_program_is_told_of_nothing() {
    let Some(program) = crate::c_programs::build_with("interpreter", "-O0") else { return };
    let sequence = format!("{} {} do:plain", hints(Caps::MSG), endpoint());
    for provider in ["auto", "tcp", "shm"] {
        assert_eq!(run(&program, provider, "FI_LOG_LEVEL=warn", &sequence), ("ok\n".to_owned(), String::new()));
    }
}

#[test]
fn a_harmless_bit_is_ignored() {
    let step = format!("do:send={:#x}", OpFlags::MULTI_RECV.bits());
    is_tolerated(&format!("{} {} {step} {step}", hints(Caps::MSG), endpoint()), &step, &["FI_MULTI_RECV"]);
}

#[test]
fn a_regions_rights_and_lifetime_are_never_relaxed() {
    let Some(program) = crate::c_programs::build_with("interpreter", "-O0") else { return };
    let opened = |region: &str| format!("{} {}", hints(Caps::MSG), endpoint().replace("open:mr", region));
    let readable = opened(&format!("open:mr:only={:#x}", BindFlags::REMOTE_READ.bits()));
    let closed = opened("open:mr");
    for provider in ["auto", "tcp", "shm"] {
        for (sequence, error) in [
            (format!("{readable} do:read do:write"), "Permission denied"),
            (format!("{readable} do:read do:atomic"), "Permission denied"),
            (format!("{closed} do:read close:mr do:read"), "Key was rejected by service"),
        ] {
            let last = sequence.split(' ').count() - 1;
            assert_eq!(run(&program, provider, "", &sequence).0, format!("{last} {error}\n"), "{provider}: {sequence}");
        }
    }
}
