//! What the command says of them, and MPI jobs under it.

use std::path::Path;

use test_support::{peer, succeeds, workspace_root};

use super::{libraries, naming, plug_in};
use crate::run::{build_two_ranks, shell};
use crate::{all_cores, scratch};

/// A device's driver, and its provider.
type Device = [&'static str; 2];
const SLINGSHOT: Device = ["cxi", "cxi"];
const OMNI_PATH: Device = ["hfi1", "psm2"];

/// Runs `script` on a host with stand-ins for both, and with `mpi` in its `PATH`.
fn on_host([driver, provider]: Device, directory: &Path, mpi: &Path, script: &str) -> (String, String) {
    let (script, host) =
        (format!("\"$0\" {driver} true; export \"$1\"; {script}"), workspace_root().join("tests/c/device-host"));
    succeeds(shell(directory, mpi, &script).arg(host).arg(plug_in(directory, provider)))
}

#[test]
fn info_and_doctor_say_whose_each_provider_is() {
    let (Some([conda, _]), directory) = (libraries(), scratch()) else { return };
    let library = format!("libfabric 2.6 at {}", conda.display());
    let said = |script: &str| {
        on_host(SLINGSHOT, &directory, Path::new("/usr"), &format!("export '{}'; {script}", naming(&conda))).0
    };

    let table = said("rfabric info");
    assert!(table.lines().nth(1).unwrap().starts_with("upstream:cxi ") && table.contains("\ntcp "), "{table}");
    assert!(table.contains(&format!("upstream: marks the providers of {library}.")), "{table}");
    let verdicts: serde_json::Value = serde_json::from_str(&said("rfabric info --json -p upstream:tcp,tcp")).unwrap();
    assert_eq!([&verdicts[0]["library"], &verdicts[1]["library"]], [&*library, "rfabric"]);
    assert!(said("rfabric info -l").starts_with("upstream:cxi\nauto\n"));
    let verdict = said("rfabric info -p cxi -H inject_size=1m || true");
    assert!(verdict.contains("smallest change: lower tx_attr.inject_size to "), "{verdict}");

    let report = said("FI_CXI_STAND_IN=1 rfabric doctor || true");
    for part in [
        format!("cxi from {library}; the other providers are rfabric's"),
        "those have none of rfabric's protection".to_owned(),
        format!("FI_CXI_STAND_IN is read by {library}"),
    ] {
        assert!(report.contains(&part), "{part}: {report}");
    }
    assert!(
        report.lines().any(|it| it.starts_with("ok") && it.contains("upstream:cxi") && it.contains("reach each other")),
        "{report}"
    );
    let report = said("FI_PROVIDER_PATH= rfabric doctor -p tcp || true");
    assert!(report.contains("jobs run on tcp, and not on the Slingshot device cxi0"), "{report}");
    let report = said("FI_RFABRIC_UPSTREAM=/absent FI_PROVIDER=tcp rfabric doctor -p tcp || echo status $?");
    assert!(report.contains("\"/absent\" cannot be found") && report.ends_with("status 1\n"), "{report}");
}

/// Its endpoints close while the reactor polls their queues, which 1.17's rxm does not bear.
#[test]
fn doctor_tries_the_systems_library() {
    let Some(_) = libraries() else { return };
    let (report, _) = succeeds(&mut shell(&scratch(), Path::new("/usr"), "FI_PROVIDER=upstream:tcp rfabric doctor"));
    assert!(report.lines().any(|it| it.contains("upstream:tcp") && it.contains("reach each other")), "{report}");
}

#[test]
fn mpi_takes_the_device_unasked() {
    let (Some(mpich), Some(open_mpi), Some(_)) = (peer("mpich"), peer("openmpi"), libraries()) else { return };
    let (directory, _turn) = (scratch(), all_cores());
    build_two_ranks(&mpich, &directory);
    // MPICH spares cxi when a job has one host.
    let as_on_many_hosts = "MPIR_CVAR_SINGLE_HOST_ENABLED=0";
    let program = "python3 -c 'from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2'";
    for (mpi, device, job) in [
        (&mpich, SLINGSHOT, "mpiexec -n 2 ./two_ranks".to_owned()),
        (&open_mpi, OMNI_PATH, format!("mpirun --oversubscribe -n 2 {program}")),
    ] {
        let (_, errors) = on_host(device, &directory, mpi, &format!("{as_on_many_hosts} rfabric run --stats -- {job}"));
        let library = format!(" of libfabric 2.6 at {}/lib/libfabric.so.1,", mpi.display());
        let is_said =
            errors.starts_with(&format!("rfabric: 2 processes used {}", device[1])) && errors.contains(&library);
        assert!(is_said && errors.lines().count() == 1, "{job}: {errors}");
    }
}

#[test]
fn run_keeps_a_preloaded_library_for_passing_through() {
    let Some([conda, _]) = libraries() else { return };
    let script = r#"LD_PRELOAD=$0 rfabric run -p efa -- rfabric run -- printenv FI_RFABRIC_UPSTREAM FI_PROVIDER"#;
    assert_eq!(
        succeeds(shell(&scratch(), Path::new("/usr"), script).arg(&conda)).0,
        format!("{}\nefa\n", conda.display())
    );
}

#[test]
fn suspend_refuses_by_name_and_the_job_goes_on() {
    let (Some(mpich), directory, _turn) = (peer("mpich"), scratch(), all_cores()) else { return };
    let rank = "import os
from mpi4py import MPI
world = MPI.COMM_WORLD
open(f'ready-{os.getpid()}', 'w').close()
while not world.allreduce(os.path.exists('refused')):
    pass
print(world.allreduce(21), end='')";
    let script = r#"rfabric run -p upstream:tcp -- mpiexec -n 2 python -c "$0" & job=$!
        until [ "$(ls | wc -l)" = 2 ]; do sleep 0.02; done
        rfabric suspend $(ls | cut -d- -f2) >&2 || : >refused
        wait $job"#;
    let (said, errors) = succeeds(shell(&directory, &mpich, script).arg(rank));
    assert!(said == "4242" && errors.contains("is passed through to libfabric 2.6 at "), "{said}{errors}");
}

#[test]
#[ignore = "downloads Intel MPI; make test-full runs it"]
fn intel_mpi_runs_through_its_own_plug_ins() {
    let (Some(intel), _turn) = (peer("intel-mpi"), all_cores()) else { return };
    for (provider, benchmarks) in
        [("upstream:tcp", "IMB-MPI1"), ("upstream:tcp", "IMB-RMA"), ("upstream:shm", "IMB-MPI1")]
    {
        let script =
            format!("rfabric run --stats --json -p {provider} -- mpiexec -n 2 {benchmarks} -msglog 18 -iter 20");
        let mut job = shell(&scratch(), &intel, &script);
        job.envs(["LD_LIBRARY_PATH", "FI_PROVIDER_PATH"].map(|name| (name, intel.join("lib"))));
        let (said, errors) = succeeds(job.env("I_MPI_HYDRA_BOOTSTRAP", "fork"));
        assert!(said.contains("All processes entering MPI_Finalize"), "{script}: {said}");
        let summary: serde_json::Value = serde_json::from_str(&errors).expect(&errors);
        let (passed, library) = (&summary["passed_through"][0], intel.join("lib/libfabric.so.1"));
        let is_intels = passed["library"].as_str().is_some_and(|text| text.ends_with(library.to_str().unwrap()));
        assert!(is_intels && passed["processes"] == 2 && summary["endpoints"] == 0, "{errors}");
    }
}
