//! Unmodified Open MPI, through both of its ways into libfabric.

use std::path::Path;
use std::process::Command;

use test_support::{isolated, peer, skip, succeeds, workspace_root};

use crate::{PART_OF_MPI4PY, TESTS_IN_PART, all_cores, preloaded, scratch, sent_by};

#[derive(Clone, Copy, Debug)]
enum Layer {
    /// Tagged messages.
    Mtl,
    /// Plain messages, RMA and atomics.
    Btl,
}

/// A layer, a provider and a route.
type Way = (Layer, &'static str, &'static str);

/// These fail on the mtl with any library: see `open_mpis_own_mtl_revokes_nothing`.
const REVOKES: [&str; 3] = ["TestULFMSelf.testRevoke", "TestULFMWorld.testRevoke", "TestULFMInter.testRevoke"];

const WAYS: [Way; 4] =
    [(Layer::Mtl, "tcp", "tcp"), (Layer::Btl, "tcp", "tcp"), (Layer::Mtl, "auto", "shm"), (Layer::Btl, "shm", "shm")];

/// Adds what starts two ranks of Python to a command that ends in `env`.
fn launch(command: &mut Command, prefix: &Path, layer: Layer, provider: &str) {
    let is_debians = prefix == Path::new("/usr");
    let parameters = match layer {
        Layer::Mtl if is_debians => "pml=cm mtl=ofi btl=self,vader osc=pt2pt",
        Layer::Mtl => "pml=cm mtl=ofi btl=self,sm osc=^ucx",
        Layer::Btl => "pml=ob1 btl=self,ofi btl_ofi_mode=2 osc=rdma",
    };
    command.args(parameters.split(' ').map(|parameter| format!("OMPI_MCA_{parameter}")));
    command.args(["mtl", "btl"].map(|layer| format!("OMPI_MCA_{layer}_ofi_provider_include={provider}")));
    command.args(["OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "PYTHONDONTWRITEBYTECODE=1"]);
    // PMIx's store in shared memory now and then crashes its own thread, on a pointer into a segment that is not mapped.
    command.arg("PMIX_MCA_gds=hash");
    command.arg(format!("PATH={}:{}", prefix.join("bin").display(), std::env::var("PATH").unwrap()));
    command.arg(if is_debians { "mpirun.openmpi" } else { "mpirun" }).args(["--oversubscribe", "-n", "2", "python3"]);
}

/// Runs two ranks of Python, and checks that each sent at least `least` operations by `route`.
fn run(
    prefix: &Path,
    (layer, provider, route): Way,
    least: u64,
    program: impl FnOnce(&mut Command),
) -> (String, String) {
    let (statistics, mut command, _turn) = (scratch().join("statistics"), preloaded(900), all_cores());
    launch(&mut command, prefix, layer, provider);
    program(command.env("FI_RFABRIC_STATS", &statistics));
    let (said, report) = succeeds(&mut command);
    assert!(!report.contains("rfabric:"), "a healthy job printed something:\n{report}");
    assert!(
        sent_by(route, &statistics).iter().filter(|&&operations| operations >= least).count() >= 2,
        "{layer:?} on {provider}"
    );
    (said, report)
}

/// Runs Python with `arguments` in mpi4py's source.
fn suite(way: Way, arguments: &[&str], tests: usize, least: u64) {
    let (Some(prefix), Some(source)) = (peer("openmpi"), peer("mpi4py")) else { return };
    let (_, report) = run(&prefix, way, least, |command| _ = command.current_dir(&source).args(arguments));
    assert_eq!(report.matches(&format!("Ran {tests} tests")).count(), 2, "{way:?}: {report}");
}

#[test]
fn part_of_mpi4py_on_version_5() {
    [WAYS[0], WAYS[3]]
        .into_iter()
        .for_each(|way| suite(way, &[&["test/main.py"], &PART_OF_MPI4PY[..]].concat(), TESTS_IN_PART, 1000));
}

#[test]
#[ignore = "takes ten minutes; make test-full runs it"]
fn all_of_mpi4py_on_version_5() {
    let script = workspace_root().join("tests/mpi/suite_without.py");
    for way in WAYS {
        let left_out = if matches!(way.0, Layer::Mtl) { &REVOKES[..] } else { &[] };
        suite(way, &[&[script.to_str().unwrap()], left_out].concat(), 2127 - left_out.len(), 100_000);
    }
}

/// Shows the failures with none of our code in the process. Once Open MPI has mended them this test
/// fails, and they can come back.
#[test]
fn open_mpis_own_mtl_revokes_nothing() {
    let (Some(prefix), Some(source)) = (peer("openmpi"), peer("mpi4py")) else { return };
    let (mut command, _turn) = (isolated(120), all_cores());
    launch(command.arg("env").current_dir(source), &prefix, Layer::Mtl, "tcp;ofi_rxm");
    let report = String::from_utf8(command.args(["test/main.py", "test_ulfm"]).output().unwrap().stderr).unwrap();
    assert!(REVOKES.iter().all(|test| report.contains(&format!("FAIL: testRevoke (test_ulfm.{test})"))), "{report}");
}

#[test]
fn debians_version_4() {
    if !Path::new("/usr/bin/mpirun.openmpi").exists() {
        return skip("Debian's openmpi-bin is not installed");
    }
    for way in WAYS {
        let (said, _) = run(Path::new("/usr"), way, 20, |command| {
            _ = command.arg(workspace_root().join("tests/mpi/every_path.py"))
        });
        assert!(said.starts_with("Open MPI ") && said.ends_with(" agrees\n"), "{way:?}: {said}");
    }
}
