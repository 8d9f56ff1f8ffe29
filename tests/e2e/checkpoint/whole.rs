//! `rfabric checkpoint` and `rfabric restore`, on whole MPI jobs.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use test_support::succeeds;

use super::job::{Job, STATUS, afresh, listing, refuses, rounds, said, sh, with_mpi, write_script};
use super::pair::PROVIDERS;

fn rounds_on_each_provider(count: usize) {
    with_mpi("mpich", || {
        for provider in PROVIDERS {
            afresh(provider);
            let mut job = Job::start(&format!(
                "env MPIR_CVAR_NOLOCAL=1 rfabric run -p {provider} -- mpiexec -n 2 checked_job {STATUS}"
            ));
            for round in 0..count {
                job = job.advancing();
                // In every other round, a message is under way and no rank polls.
                if round % 2 == 1 {
                    fs::write("compute", "").unwrap();
                    std::thread::sleep(std::time::Duration::from_millis(50));
                }
                job.end_in("saved");
                job = Job::restore("saved");
                _ = fs::remove_file("compute");
            }
            job.advancing().finish();
        }
    });
}

#[test]
fn a_checked_job_outlasts_2_rounds_on_each_provider() {
    rounds_on_each_provider(2);
}

#[test]
#[ignore = "takes three minutes; make test-full runs it"]
fn a_checked_job_outlasts_20_rounds_on_each_provider() {
    rounds_on_each_provider(20);
}

fn one_checkpoint_is_restored_twice(mpi: &str) {
    with_mpi(mpi, || {
        let job = Job::of_two("");
        let told = job.checkpoint("saved --leave-running");
        assert!(["suspending 2 ranks", "the job runs on"].iter().all(|part| told.contains(part)), "{told}");
        refuses("rfabric restore saved", &["is running", "end it first"]);
        job.advancing().end_in("saved");
        assert_eq!((listing("saved").len(), listing("/dev/shm").len()), (3, 0));
        assert_eq!(fs::metadata("saved").unwrap().mode() & 0o777, 0o700);
        fs::rename("saved", "moved").unwrap();
        // Other processes take the job's ids.
        fs::write("/proc/sys/kernel/ns_last_pid", "1").unwrap();
        succeeds(&mut sh("sh -c 'for i in $(seq 80); do sleep 900 >/dev/null 2>&1 & done'"));
        let saved = rounds().len();
        Job::restore("moved").advancing().finish();
        let first = fs::read_to_string("rounds").unwrap();
        Job::restore("moved").advancing().finish();
        let cut = listing(".").into_iter().find(|name| name.starts_with("rounds.cut-")).unwrap();
        assert!(fs::read_to_string(cut).unwrap().lines().eq(first.lines().skip(saved)));
    });
}

#[test]
fn one_checkpoint_of_mpich_is_restored_twice() {
    one_checkpoint_is_restored_twice("mpich");
}

#[test]
fn one_checkpoint_of_open_mpi_is_restored_twice() {
    one_checkpoint_is_restored_twice("openmpi");
}

#[test]
#[ignore = "downloads Intel MPI; make test-full runs it"]
fn one_checkpoint_of_intel_mpi_is_restored_twice() {
    one_checkpoint_is_restored_twice("intel-mpi");
}

#[test]
fn a_job_from_a_terminal_is_restored_with_and_without_one() {
    with_mpi("mpich", || {
        let in_terminal = |line: &str| Job::start(&format!("script -qefc 'echo $$ >pid; exec {line}' /dev/null"));
        let checkpoint = || succeeds(&mut sh("rfabric checkpoint $(cat pid) saved"));
        let job = in_terminal(&format!("rfabric run -- mpiexec -n 2 checked_job {STATUS}")).advancing();
        checkpoint();
        job.wait();
        let mut job = in_terminal("rfabric restore saved");
        job.awaits("the restore", || said().contains("the job runs"));
        let job = job.advancing();
        checkpoint();
        job.wait();
        Job::restore("saved").advancing().finish();
        assert!(said().ends_with("\n2 ranks agree\n"), "{:?}", said());

        afresh("redirected");
        let job = in_terminal(&format!("rfabric run -- mpiexec -n 2 checked_job {STATUS} >output")).advancing();
        checkpoint();
        job.wait();
        fs::write("stop", "").unwrap();
        assert_eq!(in_terminal("rfabric restore saved").wait(), Some(STATUS));
        assert_eq!(fs::read_to_string("output").unwrap(), "2 ranks agree\n");
    });
}

#[test]
fn inherited_sockets_and_an_upgrade_of_the_library_do_no_harm() {
    with_mpi("mpich", || {
        fs::copy(fs::read_link("rfabric").unwrap().with_file_name("libfabric.so"), "libfabric.so.1").unwrap();
        let upgrade = || fs::write("new", "another").and_then(|()| fs::rename("new", "libfabric.so.1")).unwrap();
        let (_ours, theirs) = UnixStream::pair().unwrap();
        let line = format!("rfabric run --library libfabric.so.1 -- mpiexec -n 2 checked_job {STATUS} 7<&0");
        let job = Job::spawn(sh(&line).stdin(OwnedFd::from(theirs))).advancing();
        upgrade();
        job.end_in("saved");
        upgrade();
        Job::restore("saved").advancing().finish();
    });
}

#[test]
fn checkpoints_are_taken_by_the_clock_and_on_a_signal() {
    with_mpi("mpich", || {
        let manifest = |directory: &str| fs::read(format!("{directory}/manifest.json")).ok();
        let await_next = |job: &mut Job, directory| {
            let before = manifest(directory);
            job.awaits("a checkpoint", || manifest(directory) != before);
        };
        let mut job = Job::of_two("--checkpoint-every 300ms timed --checkpoint-on sigterm last");
        (0..2).for_each(|_| await_next(&mut job, "timed"));
        job.signal("TERM");
        assert_eq!(job.wait(), Some(137));

        let mut job = Job::restore("last --checkpoint-on USR1").advancing();
        let before = manifest("last");
        job.signal("USR1");
        job.awaits("a checkpoint", || manifest("last") != before);
        job.advancing().finish();
        Job::restore("timed").advancing().finish();

        refuses("rfabric run --checkpoint-every soon timed -- true", &["--checkpoint-every \"soon\"", "30m"]);
        refuses("rfabric run --checkpoint-on KILL timed -- true", &["--checkpoint-on \"KILL\"", "USR1"]);
        refuses("rfabric run --checkpoint-on USR1 -- true", &["needs a directory"]);
        refuses("rfabric run --checkpoint-every 1h . -- true", &["no part of a checkpoint"]);
    });
}

#[test]
fn a_restore_passes_signals_on() {
    with_mpi("mpich", || {
        Job::of_two("--stats").end_in("saved");
        let job = Job::restore("saved").advancing();
        job.signal("TERM");
        assert!(job.wait().is_some_and(|status| status != STATUS) && !said().contains("agree"), "{}", said());
        Job::restore("saved").advancing().finish();
    });
}

#[test]
fn a_script_keeps_its_redirections_its_files_and_its_children() {
    with_mpi("mpich", || {
        // It has the look of an MPI's temporary directory.
        succeeds(&mut sh("mkdir mpich_work"));
        std::env::set_current_dir("mpich_work").unwrap();
        let script = r#"exec 3<>state; printf 1 >&3
            mpiexec -n 2 checked_job >result
            printf 2 >&3; cat state; (sleep 0.3; seq 30000) & exit 3"#;
        write_script("script", script);
        let job = Job::start(r#"env TMPDIR="$TOOLS" rfabric run -- ./script"#).advancing();
        job.checkpoint("saved --leave-running");
        fs::write("saved/notes", "").unwrap();
        job.end_in("saved");
        fs::write("stop", "").unwrap();
        let numbers: String = (1..=30000).map(|number| format!("{number}\n")).collect();
        for _ in 0..2 {
            fs::write("state", "changed").unwrap();
            let (mut ours, theirs) = UnixStream::pair().unwrap();
            theirs.set_nonblocking(true).unwrap();
            let mut restore = sh("rfabric restore -q saved").stdout(OwnedFd::from(theirs)).spawn().unwrap();
            let output = std::io::read_to_string(&mut ours).unwrap();
            assert_eq!(restore.wait().unwrap().code(), Some(STATUS));
            assert!(output.strip_prefix("12") == Some(&numbers), "{output:.100}");
            assert_eq!(fs::read_to_string("result").unwrap(), "2 ranks agree\n");
        }
        let kept = listing(".").into_iter().filter(|name| name.starts_with("state.cut-"));
        assert_eq!(Vec::from_iter(kept.map(|name| fs::read_to_string(name).unwrap())), ["changed"; 2]);
    });
}

#[test]
fn ctrl_c_takes_the_checkpoint_that_it_is_meant_to_and_ends_a_restored_script() {
    with_mpi("mpich", || {
        write_script("job", "mpiexec -n 2 checked_job; :");
        let interrupt = |line: &str, is_ready: &dyn Fn() -> bool| {
            let (keys, mut keyboard) = std::io::pipe().unwrap();
            let line = format!("env --default-signal=INT script -qefc 'exec {line}' /dev/null");
            let mut job = Job::spawn(sh(&line).stdin(keys));
            job.awaits("the job", is_ready);
            let job = job.advancing();
            std::io::Write::write_all(&mut keyboard, b"\x03").unwrap();
            job.wait()
        };
        assert_eq!(interrupt("rfabric run --checkpoint-on INT saved -- ./job", &|| true), Some(137), "{}", said());
        assert_eq!(interrupt("rfabric restore saved", &|| said().contains("the job runs")), Some(130), "{}", said());
    });
}
