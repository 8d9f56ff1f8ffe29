//! A checked MPI job under `rfabric run`, and the commands that checkpoint and restore it.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use test_support::{peer, release, run_isolated_with, skip, succeeds, workspace_root};

use super::pair::wait_until;

/// What the job exits with.
pub const STATUS: i32 = 3;

/// Builds `tests/mpi/checked_job.c` in `directory`, and gives the MPI's prefix.
pub fn build(mpi: &str, directory: &Path) -> Option<PathBuf> {
    // Intel's has MPICH's ABI, and no headers.
    let (prefix, headers) = (peer(mpi)?, peer(if mpi == "intel-mpi" { "mpich" } else { mpi })?.join("include"));
    let (mut cc, libraries) = (Command::new("cc"), prefix.join("lib"));
    cc.args(["-O2", "-Wall", "-Werror", "-I"]).arg(headers).arg(workspace_root().join("tests/mpi/checked_job.c"));
    cc.arg("-L").arg(&libraries).args(["-lmpi", &format!("-Wl,-rpath,{}", libraries.display()), "-o"]);
    succeeds(cc.arg(directory.join("checked_job")));
    Some(prefix)
}

/// Runs `body` isolated, in a directory of its own, with the job, `mpi`, CRIU and our command in the `PATH`.
pub fn with_mpi(mpi: &str, body: impl FnOnce()) {
    let mut prepared = None;
    if std::env::var_os("TOOLS").is_none() {
        if succeeds(Command::new("id").arg("-u")).0 != "0\n" {
            return skip("CRIU needs root");
        }
        let directory = crate::scratch();
        let (Some(mpi), Some(criu)) = (build(mpi, &directory), peer("criu")) else { return };
        symlink(release("rfabric"), directory.join("rfabric")).unwrap();
        let path = [&directory, &mpi.join("bin"), &criu].map(|it| it.display().to_string()).join(":");
        prepared = Some((directory, format!("{path}:{}", std::env::var("PATH").unwrap())));
    }
    let prepare = |command: &mut Command| {
        let (directory, path) = prepared.unwrap();
        command.env("TOOLS", &directory).current_dir(directory).env("PATH", path);
        command.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
        command.envs([("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"), ("I_MPI_HYDRA_BOOTSTRAP", "fork")]);
    };
    let _turn = crate::all_cores();
    run_isolated_with(900, prepare, body);
}

/// Moves to a new directory.
pub fn afresh(name: &str) {
    let directory = Path::new(&std::env::var_os("TOOLS").unwrap()).join(format!("in {name}"));
    fs::create_dir(&directory).and_then(|()| std::env::set_current_dir(&directory)).unwrap();
    println!("{name}");
}

/// A line of the shell's, whose command takes the shell's place.
pub fn sh(line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("exec {line}")]).stdin(Stdio::null());
    command
}

/// Checks that the command fails, and says all of `parts`.
#[track_caller]
pub fn refuses(line: &str, parts: &[&str]) {
    let output = sh(line).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{line}: {}\n{said}", output.status);
    assert!(parts.iter().all(|part| said.contains(part)), "{line}: not all of {parts:?} in:\n{said}");
}

/// `rfabric run` or `rfabric restore`. Its output and errors go to the file `said`.
pub struct Job(Child);

impl Job {
    /// `options` are those of `rfabric run`.
    pub fn of_two(options: &str) -> Self {
        Self::start(&format!("rfabric run {options} -- mpiexec -n 2 checked_job {STATUS}")).advancing()
    }

    pub fn start(line: &str) -> Self {
        Self::spawn(&mut sh(line))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let said = File::create("said").unwrap();
        Self(command.stdout(said.try_clone().unwrap()).stderr(said).spawn().unwrap())
    }

    /// `arguments` are those of `rfabric restore`.
    #[track_caller]
    pub fn restore(arguments: &str) -> Self {
        let mut job = Self::start(&format!("rfabric restore {arguments}"));
        job.awaits("the restore", || said().contains("the job runs"));
        job
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    #[track_caller]
    pub fn awaits(&mut self, what: &str, mut has_happened: impl FnMut() -> bool) {
        wait_until(what, || {
            let status = self.0.try_wait().unwrap();
            has_happened() || status.is_some_and(|status| panic!("{status} before {what}:\n{}", said()))
        });
    }

    /// Waits for a round of each size.
    #[track_caller]
    pub fn advancing(mut self) -> Self {
        let before = rounds().len();
        self.awaits("a round", || rounds().len() > before + 4);
        self
    }

    /// Gives what the command has said.
    #[track_caller]
    pub fn checkpoint(&self, arguments: &str) -> String {
        succeeds(&mut sh(&format!("rfabric checkpoint {} {arguments}", self.pid()))).1
    }

    #[track_caller]
    pub fn end_in(mut self, arguments: &str) {
        self.checkpoint(arguments);
        assert!(!self.0.wait().unwrap().success());
    }

    pub fn signal(&self, name: &str) {
        succeeds(&mut sh(&format!("sh -c 'kill -s {name} {}'", self.pid())));
    }

    pub fn wait(mut self) -> Option<i32> {
        self.0.wait().unwrap().code()
    }

    /// Has the job finish, and checks all that it has written.
    #[track_caller]
    pub fn finish(self) {
        fs::write("stop", "").unwrap();
        assert_eq!(self.wait(), Some(STATUS), "{}", said());
        fs::remove_file("stop").unwrap();
        assert!(said().contains(" ranks agree"), "{}", said());
        assert!(rounds().into_iter().eq(0..rounds().len()), "{:?}", rounds());
    }
}

pub fn said() -> String {
    fs::read_to_string("said").unwrap()
}

pub fn rounds() -> Vec<usize> {
    fs::read_to_string("rounds").unwrap_or_default().lines().map(|line| line.parse().unwrap()).collect()
}

/// The names in a directory, in order.
pub fn listing(directory: &str) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(directory).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

pub fn write_script(name: &str, body: &str) {
    fs::write(name, format!("#!/bin/sh\n{body}\n")).unwrap();
    succeeds(Command::new("chmod").args(["+x", name]));
}
