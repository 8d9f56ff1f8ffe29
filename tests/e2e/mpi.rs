//! Unmodified MPICH, with mpi4py's tests as the program.

use std::path::Path;
use std::process::Command;

use test_support::{isolated, peer, release, succeeds, workspace_root};

use crate::{PART_OF_MPI4PY, TESTS_IN_PART, all_cores, preloaded, scratch, sent_by};

/// The tests that lose a race inside MPICH now and then, on any library: see `mpichs_own_race`.
const RACY: [&str; 2] = ["TestTopoWorld.testDistgraphcomm", "TestTopoWorldDup.testDistgraphcomm"];

/// Fails on pip's build of MPICH with no fabric in use, and passes on conda-forge's.
const NEEDS_FORTRAN: &str = "TestMPIABI.testGetFortranInfo";

/// Sends every message between ranks through the fabric.
fn over(provider: &str, mpich: &Path, command: &mut Command) {
    let path = format!("PATH={}:{}", mpich.join("bin").display(), std::env::var("PATH").unwrap());
    command.args([&path, &format!("FI_PROVIDER={provider}"), "MPIR_CVAR_CH4_NETMOD=ofi", "MPIR_CVAR_NOLOCAL=1"]);
    command.env("PYTHONDONTWRITEBYTECODE", "1");
}

/// Each build of MPICH, provider and route. pip's build binds `FABRIC_1.9`, and conda-forge's `FABRIC_1.3`.
const WAYS: [[&str; 3]; 4] = [
    ["pip-mpich", "tcp", "tcp"],
    ["pip-mpich", "shm", "shm"],
    ["mpich", "auto", "shm"],
    ["mpich", "gni-sim", "gni-sim"],
];

/// Runs Python with `arguments` in mpi4py's source, and checks the number of tests and of operations.
fn suite([mpich, provider, route]: [&str; 3], arguments: &[&str], tests: usize, least: u64) {
    let (Some(mpich), Some(source)) = (peer(mpich), peer("mpi4py")) else { return };
    let (statistics, mut command, _turn) = (scratch().join("statistics"), preloaded(600), all_cores());
    over(provider, &mpich, command.current_dir(source).env("FI_RFABRIC_STATS", &statistics));
    let (_, report) = succeeds(command.args(["mpiexec", "-n", "2", "python"]).args(arguments));
    assert_eq!(report.matches(&format!("Ran {tests} tests")).count(), 2, "{provider}: {report}");
    assert!(!report.contains("rfabric:"), "a healthy job printed something:\n{report}");
    assert_eq!(sent_by(route, &statistics).iter().filter(|&&operations| operations > least).count(), 2);
}

/// Python's arguments for the whole suite on this build of MPICH, and the number of its tests.
fn all_but_the_faulty(mpich: &str) -> (Vec<String>, usize) {
    let left_out: Vec<_> = RACY.into_iter().chain((mpich == "pip-mpich").then_some(NEEDS_FORTRAN)).collect();
    let script = workspace_root().join("tests/mpi/suite_without.py");
    ([script.to_str().unwrap()].iter().chain(&left_out).map(|&it| it.to_owned()).collect(), 2127 - left_out.len())
}

fn whole_suite(way: [&str; 3]) {
    let (arguments, tests) = all_but_the_faulty(way[0]);
    suite(way, &Vec::from_iter(arguments.iter().map(String::as_str)), tests, 100_000);
}

#[test]
fn part_of_mpi4py_on_each_provider() {
    for way in WAYS {
        suite(way, &[&["test/main.py"], &PART_OF_MPI4PY[..]].concat(), TESTS_IN_PART, 1000);
    }
}

#[test]
#[ignore = "takes eight minutes; make test-full runs it"]
fn all_of_mpi4py_on_each_provider() {
    for way in WAYS {
        whole_suite(way);
    }
}

/// conda-forge's MPICH gets the 2.6 in its RPATH. pip's is built for 2.x, and is given Debian's 1.17.
fn passed_through(build: &str, (arguments, tests): (Vec<String>, usize)) {
    let (Some([conda, debian]), Some(mpich), Some(source)) =
        (crate::upstream::libraries(), peer(build), peer("mpi4py"))
    else {
        return;
    };
    let (named, library) = if build == "mpich" { (Path::new(""), &conda) } else { (&*debian, &debian) };
    let (statistics, mut command, _turn) = (scratch().join("statistics"), preloaded(900), all_cores());
    command.current_dir(source).env("FI_RFABRIC_STATS", &statistics).env("FI_RFABRIC_UPSTREAM", named);
    over("upstream:tcp", &mpich, &mut command);
    let (_, report) = succeeds(command.args(["mpiexec", "-n", "2", "python"]).args(arguments));
    assert_eq!(report.matches(&format!("Ran {tests} tests")).count(), 2, "{build}: {report}");
    assert!(!report.contains("rfabric:"), "a healthy job printed something:\n{report}");
    // Some tests spawn further processes.
    let recorded = crate::upstream::recorded_libraries(&statistics);
    assert!(recorded.len() >= 2 && recorded.iter().all(|used| used == library), "{recorded:?}");
}

#[test]
fn a_little_of_mpi4py_passed_through() {
    for build in ["mpich", "pip-mpich"] {
        passed_through(build, (["test/main.py", "test_msgzero"].map(str::to_owned).into(), 8));
    }
}

#[test]
#[ignore = "takes three minutes; make test-full runs it"]
fn all_of_mpi4py_passed_through_to_the_newest() {
    passed_through("mpich", all_but_the_faulty("mpich"));
}

#[test]
#[ignore = "takes three minutes; make test-full runs it"]
fn all_of_mpi4py_passed_through_to_the_systems() {
    passed_through("pip-mpich", all_but_the_faulty("pip-mpich"));
}

/// Shows, with none of our code in the process, the fault that breaks `MPI_Dist_graph_create`. Once
/// MPICH has mended it this test fails, and the racy tests can come back.
#[test]
fn mpichs_own_race() {
    let Some(mpich) = peer("mpich") else { return };
    let (mut command, _turn) = (isolated(120), all_cores());
    over("tcp", &mpich, command.arg("env"));
    let (said, _) =
        succeeds(command.args(["mpiexec", "-n", "2", "python"]).arg(workspace_root().join("tests/mpi/probe_race.py")));
    assert_eq!(said, "the probe saw rank 1, and the receive took rank 0\n");
}

#[test]
fn a_job_gives_the_right_answer_through_100_suspensions() {
    for ([mpich, provider, route], seed) in WAYS.into_iter().zip(1..) {
        let (Some(mpich), directory, mut command, _turn) = (peer(mpich), scratch(), preloaded(300), all_cores()) else {
            return;
        };
        over(provider, &mpich, command.current_dir(&directory).env("FI_RFABRIC_STATS", "statistics"));
        command.args(["FI_RFABRIC_CONTROL=1", "python"]).arg(workspace_root().join("tests/mpi/suspended.py"));
        let said = succeeds(command.arg(release("rfabric")).args([&seed.to_string(), "100"]));
        assert_eq!(said, ("the answer is right\n".to_owned(), String::new()), "{provider}");
        assert_eq!(
            sent_by(route, &directory.join("statistics")).iter().filter(|&&operations| operations > 0).count(),
            3
        );
    }
}

/// The operations that each of four ranks, two in each network namespace, sent by shm and by tcp.
fn across_namespaces(provider: &str) -> Option<[Vec<u64>; 2]> {
    let (mpich, statistics, mut command, _turn) =
        (peer("pip-mpich")?, scratch().join("statistics"), preloaded(300), all_cores());
    over(provider, &mpich, command.env("FI_RFABRIC_STATS", &statistics));
    let tests = workspace_root().join("tests/mpi");
    let said = succeeds(command.arg(tests.join("two-namespaces")).arg("python").arg(tests.join("four_ranks.py")));
    assert_eq!(said, ("4 ranks in 2 namespaces agree\n".to_owned(), String::new()));
    Some(["shm", "tcp"].map(|route| sent_by(route, &statistics)))
}

#[test]
fn four_ranks_across_two_namespaces_on_tcp() {
    let Some([shm, tcp]) = across_namespaces("tcp") else { return };
    assert!(shm == [0; 4] && tcp.iter().all(|&operations| operations > 0), "{shm:?} {tcp:?}");
}

#[test]
fn four_ranks_across_two_namespaces_use_both_routes_of_auto() {
    let Some(routes) = across_namespaces("auto") else { return };
    assert!(routes.iter().all(|route| route.len() == 4 && !route.contains(&0)), "{routes:?}");
}

/// Drops every packet between two namespaces for longer than the peer timeout.
fn through_outage(provider: &str, peer_timeout: u32, outage: u32) {
    if Command::new("nft").arg("--version").output().is_err() {
        return test_support::skip("needs nftables");
    }
    let (Some(mpich), mut command) = (peer("pip-mpich"), preloaded(outage + 60)) else { return };
    over(provider, &mpich, command.env("FI_RFABRIC_PEER_TIMEOUT", peer_timeout.to_string()));
    let tests = workspace_root().join("tests/mpi");
    command.arg(tests.join("two-namespaces")).args(["python", "-m", "mpi4py"]).arg(tests.join("outage.py"));
    assert_eq!(succeeds(command.arg(outage.to_string())), ("1, 2 and 3 have arrived\n".to_owned(), String::new()));
}

#[test]
fn an_outage_leaves_no_gap() {
    through_outage("auto", 2, 4);
}

#[test]
#[ignore = "takes 70 s; make test-full runs it"]
fn an_outage_of_70_s_leaves_no_gap() {
    through_outage("tcp", 60, 70);
}
