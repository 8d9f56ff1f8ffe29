//! Running CRIU, and holding it at the point where it would let the processes go.

use std::ffi::OsString;
use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};

use clap::Args;
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;

use crate::Result;

/// Names the action at which this program, as CRIU's script, waits for the agent.
const HOOK: &str = "RFABRIC_CRIU_HOOK";
const CAPABILITIES: &str = "cap_checkpoint_restore,cap_sys_ptrace,cap_net_admin,cap_setpcap";
const QUOTED_ERRORS: usize = 4;

#[derive(Args, Clone)]
pub struct Choice {
    /// Use this CRIU, on every host [default: the one in PATH]
    #[arg(long, value_name = "PATH")]
    criu: Option<PathBuf>,
}

impl Choice {
    /// An agent has another working directory.
    pub fn path(&self) -> io::Result<Option<PathBuf>> {
        self.criu.as_ref().map(std::path::absolute).transpose()
    }
}

/// Why there can be no checkpoints.
#[derive(Debug)]
pub struct Lack {
    pub reason: String,
    pub remedy: String,
}

impl fmt::Display for Lack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  remedy: {}", self.reason, self.remedy)
    }
}

impl std::error::Error for Lack {}

pub struct Criu(PathBuf);

impl fmt::Display for Criu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

impl Criu {
    /// One that has passed its own check of the kernel and of its privileges.
    pub fn find(given: Option<&Path>) -> Result<Self, Lack> {
        let missing = |reason| Lack { reason, remedy: "install CRIU 4.0 or later, or name it with --criu".to_owned() };
        let path = std::env::var_os("PATH").unwrap_or_default();
        let mut places = std::env::split_paths(&path).chain(["/usr/local/sbin", "/usr/sbin"].map(PathBuf::from));
        let found =
            given.map(Path::to_owned).or_else(|| places.find_map(|it| Some(it.join("criu")).filter(|it| it.is_file())));
        let criu = Self(found.ok_or_else(|| missing("CRIU is not installed".to_owned()))?);
        let check = criu.command("check").output().map_err(|error| missing(format!("cannot run {criu}: {error}")))?;
        if check.status.success() {
            return Ok(criu);
        }
        let said = String::from_utf8_lossy(&[check.stdout, check.stderr].concat()).into_owned();
        let remedy = match geteuid().is_root() {
            true => "see `criu check`; a container needs CAP_SYS_ADMIN, CAP_SYS_PTRACE and CAP_NET_ADMIN".to_owned(),
            false => format!("run this command with sudo, or have root run `setcap {CAPABILITIES}=eip {criu}`"),
        };
        Err(Lack { reason: format!("{criu} cannot work here:{}", errors(&said)), remedy })
    }

    fn command(&self, action: &str) -> Command {
        let mut command = Command::new(&self.0);
        command.args([action, "--no-default-config"]).args((!geteuid().is_root()).then_some("--unprivileged"));
        command.env_remove("LD_PRELOAD").stdin(Stdio::null());
        command
    }

    /// Runs `action`, which is dump or restore, until it has done its work and the processes are still frozen.
    pub fn freeze(&self, action: &'static str, images: &Path, options: &[OsString]) -> Result<Frozen> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = self.command(action);
        // All ends of the job's connections are frozen, so no packet needs to be dropped. A restored job belongs to
        // the control group of whoever restores it, such as a scheduler's new job.
        command.args([
            "--shell-job",
            "--file-locks",
            "--tcp-established",
            "--network-lock=skip",
            "--manage-cgroups=ignore",
        ]);
        command.arg("--images-dir").arg(images).arg("--action-script").arg(super::program()?).args(options);
        // The log goes to no file, since the disk may be what fails.
        command.env(HOOK, format!("post-{action}")).stdout(Stdio::null()).stderr(OwnedFd::from(theirs));
        if action == "dump" {
            shield(&mut command);
        }
        let process = command.spawn().map_err(super::cannot("run", &self.0))?;
        drop(command);
        let mut frozen = Frozen { action, process, socket: BufReader::new(ours), log: Vec::new() };
        if frozen.socket.read_until(0, &mut frozen.log).is_ok() && frozen.log.pop_if(|byte| *byte == 0).is_some() {
            return Ok(frozen);
        }
        frozen.wait()?;
        Err(format!("CRIU has ended without a {action}").into())
    }
}

/// A CRIU that dies while it runs its own code inside a process takes that process along. So it ignores the signals that
/// ask it to end, which leaves that to the agent, and where it may it tells the OOM killer to choose another.
fn shield(command: &mut Command) {
    let prepare = || {
        for signal in super::supervision::ENDING {
            // SAFETY: ignoring a signal runs no code.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
        let score = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
        _ = score.and_then(|score| rustix::io::write(score, b"-1000"));
        Ok(())
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(prepare) };
}

/// CRIU, as it waits. Dropping this makes it give up: dumped processes run on, and restored ones are killed.
pub struct Frozen {
    action: &'static str,
    process: Child,
    /// It brings the log, and a zero byte from the script. One that goes back lets the script succeed.
    socket: BufReader<UnixStream>,
    log: Vec<u8>,
}

impl Frozen {
    /// Lets CRIU finish.
    pub fn thaw(mut self) -> Result<()> {
        _ = self.socket.get_mut().write_all(&[0]);
        self.wait()
    }

    fn wait(&mut self) -> Result<()> {
        _ = self.socket.get_ref().shutdown(std::net::Shutdown::Write);
        _ = self.socket.read_to_end(&mut self.log);
        let status = self.process.wait()?;
        if let Some(signal) = status.signal() {
            return Err(format!(
                "CRIU was killed by signal {signal} during the {}, which can also end the job",
                self.action
            )
            .into());
        }
        if status.success() {
            return Ok(());
        }
        let log = String::from_utf8_lossy(&self.log);
        Err(format!("CRIU cannot {} the job:{}", self.action, errors(&log)).into())
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        _ = self.wait();
    }
}

/// The first errors of a log, which name the cause, each on a new line.
fn errors(log: &str) -> String {
    let is_error = |line: &&str| line.contains("Error") || !log.contains("Error");
    // CRIU carries on after this one.
    let lines = log.lines().filter(|line| !line.contains("RLIMIT_NOFILE for self"));
    lines.filter(is_error).take(QUOTED_ERRORS).flat_map(|line| ["\n    ", line.trim()]).collect()
}

/// CRIU runs its script with no arguments, and with its log as the standard output.
pub fn play_hook() -> Option<Result<ExitCode>> {
    let wanted = std::env::var_os(HOOK).filter(|_| std::env::args_os().len() == 1)?;
    let swap = || rustix::io::write(io::stdout(), &[0]).and_then(|_| rustix::io::read(io::stdout(), &mut [0]));
    Some(Ok(crate::status(std::env::var_os("CRTOOLS_SCRIPT_ACTION") != Some(wanted) || swap() == Ok(1))))
}
