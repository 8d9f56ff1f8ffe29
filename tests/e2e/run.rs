//! `rfabric run`, and what `rfabric doctor` says of a program.

use std::path::{Path, PathBuf};
use std::process::Command;

use test_support::{isolated, peer, release, succeeds, workspace_root};

use crate::clients::has_debians_tools;
use crate::{all_cores, library, scratch};

/// A shell script in `directory`, with the command and an MPI in its `PATH`.
pub fn shell(directory: &Path, mpi: &Path, script: &str) -> Command {
    let (mut command, ours) = (isolated(120), release("rfabric"));
    let path = format!(
        "{}:{}:{}",
        ours.parent().unwrap().display(),
        mpi.join("bin").display(),
        std::env::var("PATH").unwrap()
    );
    command.args(["sh", "-ec", script]).current_dir(directory).env("PATH", path).env("MPIR_CVAR_NOLOCAL", "1");
    command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    command
}

fn plain_shell(script: &str) -> Command {
    shell(&scratch(), Path::new("/usr"), script)
}

/// Builds an MPI program in `directory` that prints "2 ranks agree".
pub fn build_two_ranks(mpich: &Path, directory: &Path) -> PathBuf {
    let (source, program) = (workspace_root().join("tests/verbs/two_ranks.c"), directory.join("two_ranks"));
    let mut cc = Command::new(mpich.join("bin/mpicc"));
    cc.env("MPICH_CC", "cc").arg(format!("-Wl,-rpath,{}", mpich.join("lib").display()));
    succeeds(cc.arg(source).arg("-o").arg(&program));
    program
}

/// The processes, and the routes that were used, in each summary.
pub fn summaries(errors: &str) -> Vec<(u64, String)> {
    let summary = |line| {
        let summary: serde_json::Value = serde_json::from_str(line).expect(errors);
        assert!(summary["received"].as_u64() > Some(0), "{errors}");
        let routes = summary["sent"].as_object().unwrap().keys().cloned();
        (summary["processes"].as_u64().unwrap(), Vec::from_iter(routes).join(" "))
    };
    errors.lines().map(summary).collect()
}

#[test]
fn an_rpath_is_beaten_and_doctor_says_so() {
    let Some(mpich) = peer("mpich") else { return };
    let directory = scratch();
    build_two_ranks(&mpich, &directory);
    let finding = |before| {
        succeeds(&mut shell(&directory, &mpich, &format!("{before} rfabric doctor ./two_ranks | grep program"))).0
    };
    let said = finding("");
    assert!(said.contains("loads another libfabric") && said.contains("PATH of "), "{said}");
    let said = finding("rfabric run --");
    assert!(said.contains(&format!("loads rfabric, {}, by LD_PRELOAD", library().display())), "{said}");
}

#[test]
fn mpich_runs_inside_it_and_around_it() {
    let Some(mpich) = peer("mpich") else { return };
    let (directory, _turn) = (scratch(), all_cores());
    build_two_ranks(&mpich, &directory);
    let job = |script| {
        let (said, errors) = succeeds(&mut shell(&directory, &mpich, script));
        assert_eq!(said, "2 ranks agree\n");
        errors
    };
    assert_eq!(summaries(&job("rfabric run --stats --json -- mpiexec -n 2 ./two_ranks")), [(2, "shm".to_owned())]);
    let each = summaries(&job("mpiexec -n 2 rfabric run -p tcp --stats --json -- ./two_ranks"));
    assert_eq!(each, [(1, "tcp".to_owned()), (1, "tcp".to_owned())]);
    assert_eq!(
        summaries(&job("rfabric run --stats --json -p udp -- mpiexec -n 2 ./two_ranks")),
        [(2, "tcp".to_owned())]
    );
    let unshared = job("FI_PROVIDER=^shm rfabric run --stats --json -- mpiexec -n 2 ./two_ranks");
    assert_eq!(summaries(&unshared), [(2, "tcp".to_owned())]);
    let text = job("rfabric run --stats -p gni-sim -- mpiexec -n 2 ./two_ranks");
    for part in ["2 endpoints in 2 processes", "\n  gni-sim ", "unexpected: ", "registration cache hits: "] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn open_mpi_needs_no_options() {
    let Some(version_5) = peer("openmpi") else { return };
    let (program, _turn) = (workspace_root().join("tests/mpi/every_path.py"), all_cores());
    for (mpi, mpirun) in [(&*version_5, "mpirun"), (Path::new("/usr"), "mpirun.openmpi")] {
        for (options, route) in [("", "shm"), ("-p tcp", "tcp"), ("-p shm", "shm")] {
            let script =
                format!(r#"rfabric run --stats --json {options} -- {mpirun} --oversubscribe -n 2 python3 "$0""#);
            let (said, errors) = succeeds(shell(&scratch(), mpi, &script).arg(&program));
            assert!(
                said.ends_with(" agrees\n") && summaries(&errors) == [(2, route.to_owned())],
                "{script}: {said}{errors}"
            );
        }
    }
}

#[test]
#[ignore = "downloads Intel MPI; make test-full runs it"]
fn intel_mpi_needs_no_options() {
    let Some(intel) = peer("intel-mpi") else { return };
    let _turn = all_cores();
    for (options, route) in [("", "shm"), ("-p tcp", "tcp")] {
        for benchmarks in ["IMB-MPI1", "IMB-RMA", "IMB-NBC"] {
            let script =
                format!("rfabric run --stats --json {options} -- mpiexec -n 2 {benchmarks} -msglog 18 -iter 20");
            let mut job = shell(&scratch(), &intel, &script);
            job.env("LD_LIBRARY_PATH", intel.join("lib")).env("I_MPI_HYDRA_BOOTSTRAP", "fork");
            let (said, errors) = succeeds(&mut job);
            assert!(said.contains("All processes entering MPI_Finalize"), "{script}: {said}");
            // Some benchmarks have a rank send to itself.
            assert!(
                matches!(&summaries(&errors)[..], [(2, used)] if used.trim_start_matches("self ") == route),
                "{errors}"
            );
        }
    }
}

#[test]
#[ignore = "downloads NIXL; make test-full runs it"]
fn nixl_reads_and_writes_pages() {
    let Some(nixl) = peer("nixl") else { return };
    let _turn = all_cores();
    for (options, route) in [("", "shm"), ("-p tcp", "tcp")] {
        let script = format!(
            r#"for name in libcuda.so.1 libcudart.so.12; do
                cc -shared -fPIC -Wl,-soname,$name,--default-symver -o $name "$0/no_cuda.c"
            done
            LD_LIBRARY_PATH=$PWD rfabric run --stats --json {options} -- python "$0/nixl_pages.py""#
        );
        let (said, errors) = succeeds(shell(&scratch(), &nixl, &script).arg(workspace_root().join("tests/clients")));
        assert!(said.ends_with("read and written\n"), "{said}");
        assert_eq!(summaries(&errors), [(2, route.to_owned())]);
    }
}

#[test]
fn it_ends_as_its_program_does() {
    for options in ["", "--stats"] {
        for (program, status) in
            [("sh -c 'exit 7'", 7), ("sh -c 'kill -USR1 $$'", 138), ("no-such-program", 127), ("/", 126)]
        {
            let (said, _) = succeeds(&mut plain_shell(&format!("rfabric run {options} -- {program} || echo $?")));
            assert_eq!(said, format!("{status}\n"), "{options} {program}");
        }
        let script = format!(
            r#"rfabric run {options} -- sh -c 'trap "echo told; exit 3" TERM; : >ready; while :; do sleep 0.01; done' &
            until [ -e ready ]; do sleep 0.01; done; kill $!; wait $! || echo $?"#
        );
        assert_eq!(succeeds(&mut plain_shell(&script)).0, "told\n3\n", "{options}");
    }
    let (_, errors) = succeeds(&mut plain_shell("rfabric run --stats -- true"));
    assert!(errors.starts_with("rfabric: no endpoint has reported"), "{errors}");
}

#[test]
fn the_users_own_choices_stay() {
    let script = "LD_PRELOAD=libm.so.6 OMPI_MCA_pml=ob1 MPIR_CVAR_CH4_NETMOD=ucx I_MPI_FABRICS=shm \
        rfabric run -- env | grep -E '^(I_MPI|LD_PRE|OMPI_MCA|MPIR_CVAR_CH4)' | sort";
    let expected = format!(
        "I_MPI_FABRICS=shm\nI_MPI_OFI_LIBRARY_INTERNAL=0\nLD_PRELOAD=libm.so.6:{}\nMPIR_CVAR_CH4_NETMOD=ucx\nOMPI_MCA_pml=ob1\n",
        library().display()
    );
    assert_eq!(succeeds(&mut plain_shell(script)).0, expected);
}

#[test]
fn a_library_whose_path_has_a_space_is_loaded() {
    if has_debians_tools() {
        let script = r#"mkdir 'a b'; cp "$0" 'a b'; XDG_CACHE_HOME=$PWD/cache rfabric run --library 'a b/libfabric.so' -- fi_info -l"#;
        let (said, errors) = succeeds(plain_shell(script).arg(library()));
        assert!(said.starts_with("auto:") && errors.is_empty(), "{said}{errors}");
    }
}
