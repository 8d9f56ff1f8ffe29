//! A checked MPI job on two network namespaces, with two rails between them.

use std::fs;
use std::process::Command;

use test_support::{isolated, release, skip, succeeds, workspace_root};

use crate::checkpoint::job::build;
use crate::{all_cores, scratch};

/// Runs a script of the shell's beside the second namespace, with our command and the job in the `PATH`.
fn on_two_hosts(seconds: u32, script: &str) -> Option<(String, String)> {
    if Command::new("nft").arg("--version").output().is_err() {
        skip("needs nftables");
        return None;
    }
    let (directory, rfabric, root) = (scratch(), release("rfabric"), workspace_root());
    let places = [&directory, rfabric.parent()?, &root.join("tests/mpi"), &build("pip-mpich", &directory)?.join("bin")];
    let path = format!("{}:{}", places.map(|it| it.display().to_string()).join(":"), std::env::var("PATH").unwrap());
    let (mut command, _turn) = (isolated(seconds), all_cores());
    command.arg(root.join("scripts/two-hosts")).args(["sh", "-ec", script]).current_dir(&directory).env("PATH", path);
    let said = succeeds(&mut command);
    fs::remove_dir_all(directory).unwrap();
    Some(said)
}

fn outlasts(cuts: usize) {
    let script = format!(
        "FI_RFABRIC_RAILS=rail0,rail1 rfabric run --stats -p tcp -- \
            mpiexec -genv MPIR_CVAR_NOLOCAL 1 -n 1 checked_job : -n 1 nsenter -n -t $OTHER_HOST checked_job &
        LINK_EVENTS=1 cut-rails {cuts} rfabric $! rail0=rail0 rail1=rail1
        : >stop
        wait $!"
    );
    let Some((said, errors)) = on_two_hosts(60 + 6 * cuts as u32, &script) else { return };
    let (longest, rest) = said.split_once('\n').unwrap();
    println!("the job stood still for at most {longest} ms");
    assert_eq!(rest, "2 ranks agree\n");
    for rail in ["rail0", "rail1"] {
        let of_rank_0 = |news| {
            let lines =
                errors.lines().filter(|it| it.contains("10.80.0.1:") && it.contains(&format!("the rail {rail} to")));
            lines.filter(|it| it.contains(news) && it.find("10.80.0.1:") < it.find("the rail")).count()
        };
        assert!(of_rank_0("is down") >= cuts / 2 && of_rank_0("is back") == of_rank_0("is down"), "{errors}");
        let row = errors
            .lines()
            .map(|line| Vec::from_iter(line.split_whitespace()))
            .find(|row| row.starts_with(&[rail, "tcp"]));
        assert!(row.is_some_and(|row| row[2] == "up" && row[5].ends_with("iB")), "{errors}");
    }
}

#[test]
fn a_job_outlasts_4_cuts() {
    outlasts(4);
}

#[test]
#[ignore = "takes three minutes; make test-full runs it"]
fn a_job_outlasts_100_cuts() {
    outlasts(100);
}

#[test]
fn doctor_tries_every_pair() {
    let script = "export FI_RFABRIC_RAILS=rail0,rail1
        nft 'table ip cut { chain in { type filter hook input priority 0; ip daddr 10.81.0.1 drop; }; }'
        nsenter -n -t $OTHER_HOST rfabric doctor --listen >/dev/null 2>&1 &
        until nsenter -n -t $OTHER_HOST ss -Hlnt | grep -q 47593; do sleep 0.02; done
        ! rfabric doctor --peer 10.80.0.2 -p tcp --json";
    let Some((said, _)) = on_two_hosts(60, script) else { return };
    let findings = Vec::from_iter(
        said.split('"').filter(|text| text.starts_with("tcp from rail") || text.contains("reaches no rail")),
    );
    let has = |parts: &[&str]| findings.iter().any(|it| parts.iter().all(|part| it.contains(part)));
    assert!(findings.len() == 5 && has(&["from rail0", "to rail0", ": connects"]), "{said}");
    assert!(
        has(&["from rail1", "to rail1", "does not connect"]) && has(&["rail1 (10.81.0.1)", "reaches no rail"]),
        "{said}"
    );
}
