//! The same calls on upstream libfabric and on this library. Whatever works there must work here, but for
//! the table of exceptions in `docs/c-programs.md`.
//!
//! `RFABRIC_SEED` chooses the sample that runs in the quick profile, and the orders of closing.

mod clients;
mod sequences;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use test_support::{isolated, peer, succeeds};

/// Upstream's providers whose programs must run here.
const PROVIDERS: [&str; 4] = ["tcp", "tcp;ofi_rxm", "shm", "sockets"];
/// How many of each kind of sequence the quick profile runs on each provider.
const SAMPLE: usize = 400;
/// How many milliseconds a transfer gets. Too few for upstream can only excuse this library.
const OUR_PATIENCE: &str = "10000";
const THEIR_PATIENCE: &str = "300";

/// The first cell of each row of the table, and the steps that it covers. A `*` stands for any text.
const EXCEPTIONS: [(&str, &[&str]); 6] = [
    (
        "Device and persistent memory, `FI_XPU`, multicast, collectives, tagged atomics and peer providers",
        &[
            "*caps=0x20",
            "*caps=0x40",
            "*caps=0x80000000000",
            "*caps=0x100000000000",
            "open:cq=0x100000000000",
            "open:cntr=0x100000000000",
            "open:ep=0x100000000000",
            "*caps=0x800000000000",
            "*caps=0x2000000000000",
            "open:*=0x80000000000",
            "open:mr=0x10000000000",
            "open:mr=0x2000000000000",
            "query=0x8",
        ],
    ),
    (
        "`FI_AUTH_KEY` and `FI_MR_SINGLE_USE`",
        &[
            "do:*recv=0x200000000000000",
            "*=0x200000000000400",
            "*rx_attr->op_flags=0x200000000000000",
            "open:mr=0x200000000000000",
            "open:av=0x200000000000000",
            "insert:ep=0x200000000000000",
            "remove=0x200000000000000",
            "open:mr=0x20000000000",
        ],
    ),
    ("Hints above rfabric's limits", &["*max_order_war_size=*", "*rma_iov_limit=*"]),
    (
        "Calls that have no one meaning",
        &[
            "do:*=0x100000",
            "defaults:ep=0x100*",
            "do:*recv=0x400000000000000",
            "do:recv=0x80000",
            "do:recv=0x800000000000000",
            "*control_progress=*",
            "open:cntr:events=*",
            "bind:mr:cntr=0x1000",
            "*:wait=2",
        ],
    ),
    ("What libfabric 2 has dropped", &["room=*", "*etopt:ep=2", "*etopt:ep=3"]),
    ("Closing a shared receive context before its endpoints", &["close:srx"]),
];

/// For each sequence, the index of the step that failed and why.
fn run(program: &Path, upstream: Option<&Path>, provider: &str, sequences: &[String]) -> Vec<Option<(usize, String)>> {
    let input = program.with_file_name("sequences");
    std::fs::write(&input, sequences.iter().map(|it| format!("{it}\n")).collect::<String>()).unwrap();
    let mut command = isolated(1800);
    command.args(["sh", "-c", r#"exec "$@" <"$0""#]).arg(input).arg("env");
    if let Some(upstream) = upstream {
        command.arg(format!("LD_PRELOAD={}", upstream.join("lib/libfabric.so.1").display()));
        // Its buffers take longer to make than any sequence.
        command.args(["FI_OFI_RXM_MSG_RX_SIZE=16", "FI_OFI_RXM_BUFFER_SIZE=1024", "FI_SOCKETS_PE_WAITTIME=0"]);
    }
    let patience = if upstream.is_some() { THEIR_PATIENCE } else { OUR_PATIENCE };
    let (said, _) = succeeds(command.arg(program).args([provider, patience]));
    let failure = |line: &str| line.split_once(' ').map(|(index, why)| (index.parse().unwrap(), why.to_owned()));
    assert_eq!(said.lines().count(), sequences.len());
    said.lines().map(failure).collect()
}

fn is_exception(step: &str) -> bool {
    let covers = |pattern: &&str| {
        let (mut parts, mut rest) = (pattern.split('*'), step);
        let (first, last) = (parts.next().unwrap(), parts.next_back());
        let ends_fit = rest.starts_with(first) && last.map_or(rest == first, |last| rest.ends_with(last));
        ends_fit && parts.all(|part| rest.split_once(part).map(|(_, after)| rest = after).is_some())
    };
    EXCEPTIONS.iter().flat_map(|(_, patterns)| *patterns).any(covers)
}

fn compare(generate: impl FnOnce(&mut dyn FnMut(usize) -> usize) -> Vec<String>) {
    let (Some(program), Some(upstream)) = (crate::c_programs::build_with("interpreter", "-O0"), peer("mpich")) else {
        return;
    };
    let seed = std::env::var("RFABRIC_SEED").map_or(0, |seed| seed.parse().expect("RFABRIC_SEED is a number"));
    let mut random = fastrand::Rng::with_seed(seed);
    let all = generate(&mut |below| random.usize(..below));
    let is_quick = std::env::var_os("RFABRIC_TEST_PROFILE").is_some();
    let (mut differences, mut working, mut tried) = (BTreeMap::<_, BTreeSet<_>>::new(), 0, 0);
    for provider in PROVIDERS {
        let chosen = random.choose_multiple(all.iter().cloned(), if is_quick { SAMPLE } else { all.len() });
        tried += chosen.len();
        let (mut suspects, mut reasons) = (Vec::new(), Vec::new());
        for (sequence, failure) in chosen.iter().zip(run(&program, None, provider, &chosen)) {
            let Some((index, why)) = failure else {
                working += 1;
                continue;
            };
            let steps: Vec<_> = sequence.split(' ').collect();
            // Closing needs no later proof that it has worked.
            let suspect = if steps[index].starts_with("close") { steps[..=index].join(" ") } else { sequence.clone() };
            // A hint is refused by the next step.
            let blamed =
                if steps[index].starts_with("getinfo") && !steps[index].contains('=') { index - 1 } else { index };
            if !is_exception(steps[blamed]) && !suspects.contains(&suspect) {
                suspects.push(suspect);
                reasons.push(format!("{} ({why})", steps[index]));
            }
        }
        let theirs = run(&program, Some(&upstream), provider, &suspects);
        for (difference, _) in reasons.into_iter().zip(suspects).zip(theirs).filter(|(_, failure)| failure.is_none()) {
            differences.entry(difference).or_default().insert(provider);
        }
    }
    let lines: Vec<_> =
        differences.iter().map(|((step, sequence), on)| format!("{step} on {on:?} in: {sequence}")).collect();
    assert!(lines.is_empty(), "with seed {seed}, only upstream takes these:\n{}", lines.join("\n"));
    // A fault in the sequences themselves would fail on both libraries.
    assert!(working > tried / 10, "only {working} of {tried} sequences work at all");
}

#[test]
fn each_bit_of_each_call() {
    compare(|_| sequences::flag_bits());
}

#[test]
fn each_attribute() {
    compare(|_| sequences::attributes());
}

#[test]
fn each_transfer_without_its_capability() {
    compare(|_| sequences::capabilities());
}

#[test]
fn each_version() {
    compare(|_| sequences::versions());
}

#[test]
fn each_order_of_binding_and_enabling() {
    compare(|_| sequences::orders());
}

#[test]
fn orders_of_closing() {
    compare(|mut random| sequences::closings(&mut random));
}

#[test]
fn the_manual_has_each_exception() {
    let manual = include_str!("../../../docs/c-programs.md");
    for (row, _) in EXCEPTIONS {
        assert!(manual.contains(&format!("| {row} |")), "{row}");
    }
}
