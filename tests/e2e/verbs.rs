//! The verbs provider on the kernel's stack, in the guest of `scripts/rdma-vm`.

use std::path::{Path, PathBuf};
use std::process::Command;

use test_support::{guest, isolated, peer, release, succeeds, workspace_root};

use crate::clients::has_debians_tools;
use crate::{all_cores, library, scratch, sent_by};

fn source(name: &str) -> PathBuf {
    workspace_root().join("tests/verbs").join(name)
}

/// The standard output and error of a script, which gets `paths` as its arguments.
fn in_guest(directory: &Path, script: &str, paths: &[&Path]) -> Option<(String, String)> {
    let mut command = vec!["sh", "-ec", script, "sh"];
    command.extend(paths.iter().map(|path| path.to_str().unwrap()));
    let _turn = all_cores();
    let output = guest::run(3600, directory, &command)?;
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{}\n{stdout}\n{stderr}", output.status);
    Some((stdout, stderr))
}

/// The variables of a run, and the cases that cannot pass in it.
type Setup = (&'static str, &'static [&'static str]);

const WITHIN_ONE_DEVICE: Setup = ("", &[]);
/// A named address vector belongs to one domain.
const BETWEEN_TWO: Setup = ("LD_PRELOAD=./other_device.so", &["av.shared"]);
/// A queue pair's number cannot be chosen, and has no host name.
const BY_NUMBER: Setup =
    ("LD_PRELOAD=./other_device.so FI_VERBS_USE_CM=no", &["av.by_name", "av.shared", "cm.setname"]);

/// Runs the cases that `filters` choose once in each of `setups`, and wants `least` of them passed.
fn conforms(setups: &[Setup], filters: &str, least: usize) {
    let (directory, mut cc) = (scratch(), Command::new("cc"));
    succeeds(
        cc.args(["-shared", "-fPIC", "-o", "other_device.so"]).arg(source("other_device.c")).current_dir(&directory),
    );
    let filters: String = filters.split_whitespace().map(|name| format!(" --filter {name}")).collect();
    let conform = format!("\"$1\" conform --provider verbs --verbose --patience 120{filters}");
    let runs = setups
        .iter()
        .enumerate()
        .map(|(index, (variables, _))| format!("FI_VERBS_DEVICE_NAME=rxe0 {variables} {conform} >{index} || :\n"));
    if in_guest(&directory, &runs.collect::<String>(), &[&release("rfabric")]).is_none() {
        return;
    }
    for (index, (_, excused)) in setups.iter().enumerate() {
        let report = std::fs::read_to_string(directory.join(index.to_string())).unwrap();
        let mut unpassed =
            report.lines().filter_map(|line| line.strip_prefix("FAIL  ").or(line.strip_prefix("skip  ")));
        assert!(unpassed.all(|line| excused.contains(&line.split(':').next().unwrap())), "{report}");
        assert!(report.matches("pass  ").count() >= least && report.contains(" passed, "), "{report}");
    }
}

/// The guest needs a second or two for each case, so this takes some from each topic.
#[test]
fn a_sample_of_the_conformance_suite_passes() {
    let sample = "info.answer_as_hints lifecycle.reopen av.unknown_sender mr.key_reuse msg.gather msg.truncated_large \
        tagged.claim_large multi_recv.packs_large rma.closed_key rma.write_after_read rma.data_large atomic.signedness \
        counter.remote_writes cq.woken_large threads.wakes_reader promise.close_after_send promise.closed_peer \
        cm.last_words dgram.source";
    conforms(&[WITHIN_ONE_DEVICE, BETWEEN_TWO], sample, sample.split_whitespace().count());
}

#[test]
#[ignore = "takes ten minutes or so in the guest"]
fn the_whole_conformance_suite_passes() {
    conforms(&[WITHIN_ONE_DEVICE, BETWEEN_TWO, BY_NUMBER], "", 285);
}

#[test]
fn fi_pingpong_checks_its_data_on_every_kind_of_endpoint() {
    if !has_debians_tools() {
        return;
    }
    let Some((sizes, errors)) = in_guest(&scratch(), r#""$1" "$2" pingpong"#, &[&source("clients"), &library()]) else {
        return;
    };
    let expected = [
        "-p verbs -e msg: 64 256 1k 4k 64k 1m",
        "-p verbs -e rdm: 64 256 1k 4k 64k 1m",
        "-p verbs -e dgram: 64 256 1k 4k",
        "-p verbs;ofi_rxm -e rdm -m tagged -S 65536: 64k",
    ];
    assert_eq!((sizes.lines().collect::<Vec<_>>(), &*errors), (expected.into(), ""));
}

#[test]
fn two_ranks_of_mpich() {
    let (Some(mpich), directory) = (peer("pip-mpich"), scratch()) else { return };
    crate::run::build_two_ranks(&mpich, &directory);
    let script = r#"FI_RFABRIC_STATS=/dev/shm/statistics "$1" "$2" mpi "$3"; cp /dev/shm/statistics ."#;
    let Some(said) = in_guest(&directory, script, &[&source("clients"), &library(), &mpich]) else { return };
    assert_eq!(said, ("2 ranks agree\n".to_owned(), String::new()));
    assert_eq!(
        sent_by("verbs", &directory.join("statistics")).iter().filter(|&&operations| operations > 10).count(),
        2
    );
}

/// With two active ports and a window open, by IP address and by queue-pair number.
#[test]
#[ignore = "takes ten minutes; make test-full runs it"]
fn a_job_of_mpich_is_checkpointed_and_restored() {
    let directory = scratch();
    let (Some(mpich), Some(criu)) = (crate::checkpoint::job::build("pip-mpich", &directory), peer("criu")) else {
        return;
    };
    let paths = [&*source("checkpoints"), &release("rfabric"), &mpich, &criu];
    let Some((said, _)) = in_guest(&directory, r#""$@""#, &paths) else { return };
    assert_eq!(said, "2 ranks agree\n".repeat(3));
}

#[test]
#[ignore = "takes ten minutes; make test-full runs it"]
fn a_job_of_mpich_outlasts_100_cuts_of_its_rails_and_the_loss_of_rdma() {
    let directory = scratch();
    let Some(mpich) = crate::checkpoint::job::build("pip-mpich", &directory) else { return };
    let paths = [&*source("rails"), "100".as_ref(), &release("rfabric"), &mpich];
    let Some((said, _)) = in_guest(&directory, r#""$@""#, &paths) else { return };
    assert_eq!(said, "2 ranks agree\n".repeat(2));
}

#[test]
fn traders_that_sleep_on_their_descriptors_are_suspended_from_outside() {
    let Some(trader) = crate::c_programs::build_with("trader", "-O2") else { return };
    let paths = [&*source("traders"), &release("rfabric")];
    let Some((results, _)) = in_guest(trader.parent().unwrap(), r#""$@""#, &paths) else { return };
    assert_eq!(results, "ok\nok\n");
}

#[test]
fn bad_settings_are_refused_by_name() {
    let script =
        r#"for it in "RETRY_CNT= 20" MTU=1500 GID_IDX=9 IFACE=lo; do ! env "FI_VERBS_$it" "$1" conform -p verbs; done"#;
    let Some((_, refusals)) = in_guest(&scratch(), script, &[&release("rfabric")]) else { return };
    for refusal in [
        "retry_cnt 20 does not fit its 3 bits [FI_EINVAL]\n  accepted: 0 to 7\n  remedy: change FI_VERBS_RETRY_CNT",
        "FI_VERBS_MTU \"1500\" cannot be used",
        "sgid_index 9 is no entry in use in the GID table of rxe0 port 1",
        "FI_VERBS_IFACE \"lo\" leaves no address of an active port",
    ] {
        assert!(refusals.contains(refusal), "{refusals}");
    }
}

#[test]
fn the_command_shows_ports_and_what_is_wrong_with_them() {
    let script = r#""$1" info -p verbs; "$1" doctor -p verbs --timeout 15; "$1" bench -p verbs -s 8 -t 0.01
        refuses() { status=0; "$@" || status=$?; test $status = 1; }
        (ulimit -l 64; refuses setpriv --bounding-set -ipc_lock "$1" doctor -p verbs)
        # The two ports share a cable, and the far one notices a little later.
        ip link set "$(cat /sys/class/infiniband/rxe1/parent)" down
        while grep -qv DOWN /sys/class/infiniband/rxe?/ports/1/state; do sleep 0.1; done
        refuses "$1" info -p verbs; refuses "$1" doctor -p verbs"#;
    let Some((said, _)) = in_guest(&scratch(), script, &[&release("rfabric")]) else { return };
    let said = Vec::from_iter(said.split_whitespace()).join(" ");
    for part in [
        "rdm msg dgram active, Ethernet, MTU 4096",
        "ok rdma rxe0 port 1: active, Ethernet, MTU 4096, GID ",
        "ok verbs two endpoints on rxe0 reach each other",
        "verbs 8 B ",
        "verbs rxe1 - - - down, Ethernet",
        "problem memlock 64 KiB may be pinned",
        "rdma rxe1 port 1 is down",
    ] {
        assert!(said.contains(part), "{part}: {said}");
    }
}

#[test]
fn a_host_without_a_device_says_so_and_loads_no_verbs_library() {
    let script = r#"mount -t tmpfs none /sys/class; LD_DEBUG=files "$0" conform -p verbs"#;
    let output = isolated(60).args(["sh", "-ec", script]).arg(release("rfabric")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.contains("verbs: there is no RDMA device") && said.contains("libc.so"), "{said}");
    let (needed, _) = succeeds(Command::new("readelf").arg("--dynamic").arg(library()));
    assert!(
        ["libibverbs", "librdmacm"].iter().all(|name| !said.contains(name) && !needed.contains(name)),
        "{said}{needed}"
    );
}

/// The counts include the Soft-RoCE driver's part in user space, about 260 for both.
#[test]
#[ignore = "runs valgrind in the guest, which takes minutes"]
fn a_small_send_or_write_takes_fewer_instructions_than_upstreams() {
    let (Some(upstream), directory) = (peer("mpich"), scratch()) else { return };
    let mut cc = Command::new("cc");
    succeeds(
        cc.args(["-O2", "-o", "small_sends"]).arg(source("small_sends.c")).arg("-lfabric").current_dir(&directory),
    );
    std::fs::create_dir(directory.join("ours")).unwrap();
    std::os::unix::fs::symlink(library(), directory.join("ours/libfabric.so.1")).unwrap();
    // Upstream asks for a larger completion queue than the device has, unless it is told of a small job.
    // Valgrind's usual lock can starve the progress thread for good.
    let script = r#"for lib in ours "$1"; do
        LD_LIBRARY_PATH=$lib FI_UNIVERSE_SIZE=16 FI_MR_CACHE_MONITOR=disabled \
            valgrind -q --fair-sched=yes --tool=callgrind --toggle-collect='measured_*' --callgrind-out-file="${lib##*/}.out" ./small_sends
        done"#;
    let Some((rounds, _)) = in_guest(&directory, script, &[&upstream.join("lib")]) else { return };
    let rounds: u64 = rounds.lines().next().unwrap().parse().unwrap();
    for call in ["measured_send", "measured_inject", "measured_write"] {
        let [ours, theirs] = ["ours.out", "lib.out"].map(|file| {
            let (table, _) = succeeds(
                Command::new("callgrind_annotate")
                    .args(["--inclusive=yes", "--auto=no", "--threshold=100"])
                    .arg(directory.join(file)),
            );
            let line = table.lines().find(|line| line.contains(call)).expect(&table);
            line.split_whitespace().next().unwrap().replace(',', "").parse::<u64>().unwrap() / rounds
        });
        println!("{call}: {ours} instructions, and libfabric 2.6 {theirs}");
        assert!(ours < theirs);
    }
}
