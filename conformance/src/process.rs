//! A worker, as the suite sees it: started, timed, ended, and judged by what it said.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use crate::{Case, Role, Verdict, worker};

/// How much of a case's output is kept.
pub(crate) const MAX_OUTPUT: usize = 64 << 10;

/// How often a worker is looked at.
pub(crate) const GLANCE: Duration = Duration::from_millis(2);

pub(crate) struct Process {
    child: Child,
    output: JoinHandle<String>,
    began: Instant,
    limit: Duration,
}

impl Process {
    /// With `half`, it plays only that role, and has that line to the other.
    pub(crate) fn start(
        case: &Case,
        arguments: &[OsString],
        limit: Duration,
        half: Option<(Role, UnixStream)>,
    ) -> io::Result<Self> {
        let (mut output, writer) = io::pipe()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments).env(worker::VARIABLE, &case.name).process_group(0);
        match half {
            Some((role, line)) => command.env(worker::ROLE, role.name()).stdin(OwnedFd::from(line)),
            None => command.env_remove(worker::ROLE).stdin(Stdio::null()),
        };
        let child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
        let output = std::thread::spawn(move || {
            // The verdict comes last, so it is the end that is kept.
            let mut bytes = Vec::new();
            while (&mut output).take(MAX_OUTPUT as u64).read_to_end(&mut bytes).is_ok_and(|len| len > 0) {
                bytes.drain(..bytes.len().saturating_sub(MAX_OUTPUT));
            }
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Ok(Self { child, output, began: Instant::now(), limit })
    }

    /// Whether it has neither ended nor used up its time.
    pub(crate) fn is_running(&self) -> io::Result<bool> {
        // The child is not reaped until its group has been ended, so that its number stays ours.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = rustix::process::waitid(WaitId::Pid(Pid::from_child(&self.child)), options)?;
        Ok(status.is_none() && self.began.elapsed() < self.limit)
    }

    /// Ends it with all that it has started. If it is `called_off`, having no verdict yet is no failure.
    pub(crate) fn finish(mut self, called_off: bool) -> io::Result<Verdict> {
        let (limit, hung) = (self.limit, self.began.elapsed() >= self.limit);
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let status = self.child.wait()?;
        let output = self.output.join().unwrap_or_default();
        Ok(match (worker::verdict_in(&output), status.signal()) {
            (Some(verdict), _) => verdict,
            _ if hung => Verdict::Failed(format!("it hung, and was ended after {limit:?}\n{output}")),
            (_, Some(libc::SIGKILL)) if called_off => Verdict::Passed,
            (_, Some(signal)) => Verdict::Failed(format!("it crashed with signal {signal}\n{output}")),
            (_, None) => Verdict::Failed(format!("it ended with {status} and no verdict\n{output}")),
        })
    }
}
