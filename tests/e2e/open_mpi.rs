//! Unmodified Open MPI, through both of its ways into libfabric.

use std::path::Path;
use std::process::Command;

use test_support::{peer, skip, succeeds, workspace_root};

use crate::{PART_OF_MPI4PY, TESTS_IN_PART, all_cores, preloaded, scratch, sent_by};

#[derive(Clone, Copy, Debug)]
enum Layer {
    /// Tagged messages.
    Mtl,
    /// Plain messages, RMA and atomics.
    Btl,
}

/// The layers, providers and routes that must work.
const WAYS: [(Layer, &str, &str); 4] =
    [(Layer::Mtl, "tcp", "tcp"), (Layer::Btl, "tcp", "tcp"), (Layer::Mtl, "auto", "shm"), (Layer::Btl, "shm", "shm")];

/// Runs two ranks of Python, and checks that each sent at least `least` operations by `route`.
fn run(
    prefix: &Path,
    (layer, provider, route): (Layer, &str, &str),
    least: u64,
    program: impl FnOnce(&mut Command),
) -> (String, String) {
    let (statistics, mut command, _turn) = (scratch().join("statistics"), preloaded(900), all_cores());
    let is_debians = prefix == Path::new("/usr");
    let parameters = match layer {
        Layer::Mtl if is_debians => "pml=cm mtl=ofi btl=self,vader osc=pt2pt",
        Layer::Mtl => "pml=cm mtl=ofi btl=self,sm osc=^ucx",
        Layer::Btl => "pml=ob1 btl=self,ofi btl_ofi_mode=2 osc=rdma",
    };
    command.args(parameters.split(' ').map(|parameter| format!("OMPI_MCA_{parameter}")));
    command.args(["mtl", "btl"].map(|layer| format!("OMPI_MCA_{layer}_ofi_provider_include={provider}")));
    command.args(["OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "PYTHONDONTWRITEBYTECODE=1"]);
    command.arg(format!("PATH={}:{}", prefix.join("bin").display(), std::env::var("PATH").unwrap()));
    command.arg(if is_debians { "mpirun.openmpi" } else { "mpirun" }).args(["--oversubscribe", "-n", "2", "python3"]);
    program(command.env("FI_RFABRIC_STATS", &statistics));
    let (said, report) = succeeds(&mut command);
    assert!(!report.contains("rfabric:"), "a healthy job printed something:\n{report}");
    assert!(
        sent_by(route, &statistics).iter().filter(|&&operations| operations >= least).count() >= 2,
        "{layer:?} on {provider}"
    );
    (said, report)
}

fn suite(modules: &[&str], tests: usize, least: u64) {
    let (Some(prefix), Some(source)) = (peer("openmpi"), peer("mpi4py")) else { return };
    for way in WAYS {
        let (_, report) =
            run(&prefix, way, least, |command| _ = command.current_dir(&source).arg("test/main.py").args(modules));
        assert_eq!(report.matches(&format!("Ran {tests} tests")).count(), 2, "{way:?}: {report}");
    }
}

#[test]
fn part_of_mpi4py_on_version_5() {
    suite(&PART_OF_MPI4PY, TESTS_IN_PART, 1000);
}

#[test]
#[ignore = "takes ten minutes; make test-full runs it"]
fn all_of_mpi4py_on_version_5() {
    suite(&[], 2127, 100_000);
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
