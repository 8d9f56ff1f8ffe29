//! A checkpoint that fails leaves a job that runs on and the previous checkpoint whole. A damaged one is refused.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use test_support::{peer, succeeds, workspace_root};

use super::job::{Job, afresh, listing, refuses, rounds, said, sh, with_mpi, write_script};
use super::pair::wait_until;

/// Open MPI's launcher has TCP connections, which CRIU changes while it works.
fn after_a_failure(fail: impl FnOnce(&str)) {
    with_mpi("openmpi", || {
        fs::create_dir("disk").unwrap();
        succeeds(&mut sh("mount -t tmpfs tmpfs disk"));
        let job = Job::of_two("");
        job.checkpoint("disk/saved --leave-running");
        let before = listing("disk/saved");
        fail(&format!("rfabric checkpoint {} disk/saved", job.pid()));
        job.advancing().finish();
        wait_until("the new images to go", || listing("disk/saved") == before);
        Job::restore("disk/saved").advancing().finish();
    });
}

#[test]
fn the_disk_is_full_or_unwritable_or_criu_is_missing() {
    after_a_failure(|checkpoint| {
        let used: u64 = succeeds(&mut sh("du -sm disk | cut -f1")).0.trim().parse().unwrap();
        // Room for the library's copy, and not for the images.
        let library = fs::metadata(fs::read_link("rfabric").unwrap().with_file_name("libfabric.so")).unwrap().len();
        succeeds(&mut sh(&format!("mount -o remount,size={}m disk", used + (library >> 20) + 4)));
        refuses(checkpoint, &["writing the images", "No space left on device"]);
        succeeds(&mut sh("mount -o remount,ro disk"));
        refuses(checkpoint, &["disk/saved", "Read-only file system"]);
        succeeds(&mut sh("mount -o remount,rw disk"));
        refuses(&format!("{checkpoint} --criu none"), &["cannot run", "none", "install CRIU"]);
        refuses(&format!("{checkpoint}/.."), &["holds \"saved\", which is no part of a checkpoint"]);
        refuses("rfabric checkpoint 999999 other", &["process 999999 does not exist"]);
        refuses("sh -c 'setsid sleep 9 & rfabric checkpoint $! other; s=$?; kill $!; exit $s'", &["rfabric run"]);
    });
}

/// A CRIU that runs `command` once the real one has written its images, or has failed to.
fn criu_that_then(command: &str) {
    write_script("then", &format!(r#"[ "$CRTOOLS_SCRIPT_ACTION" != post-dump ] || {{ {command}; }}"#));
    write_script("meddler", r#"CRIU=$$ exec criu "$@" --action-script "$PWD/then""#);
}

#[test]
fn criu_or_the_command_is_killed_half_way() {
    after_a_failure(|checkpoint| {
        criu_that_then("kill -KILL $CRIU");
        refuses(&format!("{checkpoint} --criu meddler"), &["CRIU was killed by signal 9"]);
        let recorded = format!("sh -c 'echo $$ >pid; exec {checkpoint} --criu meddler'");
        criu_that_then("kill -TERM $(cat $TOOLS/pid); sleep 0.2");
        refuses(&recorded, &["interrupted by SIGTERM"]);
        criu_that_then("kill -KILL $(cat $TOOLS/pid)");
        assert_eq!(sh(&recorded).output().unwrap().status.code(), None);
    });
}

#[test]
fn a_signal_that_asks_criu_to_end_does_not_cut_its_work_short() {
    with_mpi("mpich", || {
        let job = Job::of_two("");
        criu_that_then("kill -TERM $CRIU; kill -HUP $CRIU; kill -INT $CRIU");
        job.checkpoint("saved --leave-running --criu meddler");
        job.advancing().finish();
    });
}

#[test]
fn a_rank_does_not_answer() {
    after_a_failure(|checkpoint| {
        let is_rank = |name: &String| fs::read(format!("/proc/{name}/comm")).is_ok_and(|it| it == b"checked_job\n");
        let rank = listing("/proc").into_iter().find(is_rank).unwrap();
        succeeds(&mut sh(&format!("sh -c 'kill -STOP {rank}'")));
        refuses(&format!("{checkpoint} --timeout 1"), &[&format!("process {rank} (checked_job)"), "stopped"]);
        succeeds(&mut sh(&format!("sh -c 'kill -CONT {rank}'")));
    });
}

#[test]
fn a_checkpoint_that_is_damaged_or_newer_is_refused_by_name() {
    with_mpi("mpich", || {
        Job::of_two("").end_in("saved");
        let images = Path::new("saved").join(&listing("saved")[0]).join("0");
        let refused_after = |path: &Path, change: &dyn Fn(Vec<u8>) -> Vec<u8>, parts: &[&str]| {
            let whole = fs::read(path).unwrap();
            fs::write(path, change(whole.clone())).unwrap();
            refuses("rfabric restore saved", parts);
            fs::write(path, whole).unwrap();
        };
        let replace = |old, new| move |text| String::from_utf8(text).unwrap().replace(old, new).into_bytes();
        let (manifest, pages) = (Path::new("saved/manifest.json"), images.join("pages-1.img"));
        refused_after(manifest, &replace("\"version\": 1", "\"version\": 2"), &["version 2", "upgrade rfabric"]);
        refused_after(manifest, &replace("\"root\": ", "\"root\": 1"), &["manifest.json is damaged", "checksum"]);
        refused_after(manifest, &|text| text[..100].to_vec(), &["manifest.json is damaged"]);
        refused_after(&pages, &|bytes| bytes[1..].to_vec(), &["pages-1.img is damaged", "bytes"]);
        refused_after(&pages, &|bytes| [&[!bytes[0]], &bytes[1..]].concat(), &["pages-1.img is damaged", "checksum"]);
        refused_after(Path::new("rounds"), &|_| Vec::new(), &["the job had written", "rounds"]);
        refuses("rfabric restore .", &["holds no checkpoint"]);
        succeeds(&mut sh("chmod 777 saved"));
        refuses("rfabric restore saved", &["other users can write"]);
        succeeds(&mut sh("chmod 500 saved"));
        Job::restore("saved").advancing().finish();
    });
}

#[test]
fn an_ordinary_users_job_needs_root_or_capabilities() {
    with_mpi("mpich", || {
        let mut opening = Command::new(workspace_root().join("tests/mpi/open-to-all"));
        succeeds(opening.arg(std::env::current_dir().unwrap()).arg(peer("criu").unwrap()));
        afresh("home");
        std::os::unix::fs::chown(".", Some(1234), Some(1234)).unwrap();
        let user = "setpriv --reuid 1234 --regid 1234 --clear-groups";
        let job = Job::start(&format!("{user} rfabric run -- mpiexec -n 2 checked_job 3")).advancing();
        refuses(&format!("{user} rfabric checkpoint {} own", job.pid()), &["sudo", "setcap cap_checkpoint_restore"]);
        let findings = sh("rfabric doctor -p shm").uid(1234).output().unwrap().stdout;
        assert!(String::from_utf8(findings).unwrap().contains("setcap cap_checkpoint_restore"));
        // Root can suspend and resume it. The dump is tested in the guest, since a container's root lacks a capability.
        write_script("failing", r#"[ "$1" = check ]"#);
        refuses(&format!("rfabric checkpoint {} saved --criu failing", job.pid()), &["CRIU cannot dump the job"]);
        refuses(&format!("{user} rfabric restore saved"), &["belongs to user 0"]);

        let capabilities = "+checkpoint_restore,+sys_ptrace,+net_admin,+setpcap";
        let granted = format!("{user} --inh-caps {capabilities} --ambient-caps {capabilities}");
        let job = job.advancing();
        succeeds(&mut sh(&format!("{granted} rfabric checkpoint {} own", job.pid())));
        job.wait();
        let mut job = Job::start(&format!("{granted} rfabric restore own"));
        job.awaits("the restore", || said().contains("the job runs"));
        job.advancing().finish();
    });
}

#[test]
fn a_restore_that_fails_or_is_interrupted_changes_nothing() {
    with_mpi("mpich", || {
        fs::create_dir("disk").unwrap();
        succeeds(&mut sh("mount -t tmpfs -o noexec tmpfs disk"));
        let job = Job::of_two("");
        job.checkpoint("disk/saved --leave-running");
        job.advancing().finish();
        let before = (listing("."), listing("/dev/shm"), rounds());
        write_script("then", r#"[ "$CRTOOLS_SCRIPT_ACTION" != post-restore ] || { : >"$TOOLS/there"; sleep 900; }"#);
        write_script("meddler", r#"exec criu "$@" --action-script "$TOOLS/then""#);
        let mut job = Job::start("rfabric restore disk/saved --criu meddler");
        job.awaits("the restore's middle", || Path::new("there").exists());
        refuses("rfabric restore disk/saved", &["another checkpoint or restore"]);
        job.signal("TERM");
        assert_eq!(job.wait(), Some(2));
        succeeds(&mut sh("rm then meddler there"));
        assert_eq!((listing("."), listing("/dev/shm"), rounds()), before);
        let job = Job::restore("disk/saved").advancing();
        refuses("rfabric restore disk/saved", &["is running"]);
        job.finish();
    });
}

#[test]
fn what_a_restore_could_not_carry_on_with_is_refused() {
    with_mpi("mpich", || {
        let job = Job::start("mpiexec -n 2 rfabric run -- checked_job 3").advancing();
        refuses("rfabric checkpoint $(pgrep -xo checked_job) saved", &["one rank of 2", "mpiexec"]);
        refuses(&format!(r#"rfabric checkpoint {} "$(printf '\377')""#, job.pid()), &["invalid UTF-8"]);
        job.finish();

        afresh("piped");
        let (input, mut feed) = std::io::pipe().unwrap();
        std::io::Write::write_all(&mut feed, b"unread").unwrap();
        let job = Job::spawn(sh("rfabric run -- sh -c 'mpiexec -n 2 checked_job 3 </dev/null; exit'").stdin(input))
            .advancing();
        refuses(&format!("rfabric checkpoint {} saved", job.pid()), &["input is a pipe", "from a file"]);
        job.advancing().finish();
    });
}
