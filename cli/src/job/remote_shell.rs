//! The remote shell that MPICH's launcher gets from `rfabric run --remote-shell`.
//!
//! A session of ssh cannot be checkpointed. This one starts the launcher's proxy apart from the session, notes it in
//! the roster, and ends.

use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

use super::agents::Agents;
use super::messages::{Report, Task};
use super::roster::{Root, Roster};
use super::tree;
use crate::Result;

/// This program is that shell when it is called so.
const NAME: &str = "rfabric-rsh";
const ROSTER: &str = "RFABRIC_ROSTER";

/// Tells `launcher` of it, for as long as the directory lasts.
pub fn offer(launcher: &mut Command, roster: &Roster) -> Result<TempDir> {
    let directory = tempfile::Builder::new().prefix("rfabric-").tempdir()?;
    let link = directory.path().join(NAME);
    std::os::unix::fs::symlink(super::program()?, &link)?;
    launcher.env(ROSTER, roster.path()).env("HYDRA_LAUNCHER", "rsh").env("HYDRA_LAUNCHER_EXEC", link);
    Ok(directory)
}

pub fn play() -> Option<Result<ExitCode>> {
    let mut arguments = std::env::args_os();
    arguments.next().filter(|program| Path::new(program).file_name() == Some(NAME.as_ref()))?;
    Some(launch(&Vec::from_iter(arguments.map(|word| word.to_string_lossy().into_owned()))))
}

fn launch(arguments: &[String]) -> Result<ExitCode> {
    let (host, words) = arguments.split_first().ok_or("give a host and a command")?;
    let roster = Roster::open(std::env::var_os(ROSTER).ok_or("this is for `rfabric run` to start")?.as_ref())?;
    let mut agents = Agents::new();
    agents.start(Some(host), &roster.read()?.shell.unwrap_or_default(), &Task::Start(words.join(" ")))?;
    let Some(Report::Started(root)) = agents.gather()?.pop() else {
        return Err("the agent has started nothing".into());
    };
    roster.add(Some(host), root).map(|()| ExitCode::SUCCESS)
}

/// As a remote shell would run `line`, but in a session of its own and with none of the shell's streams.
pub fn start_detached(line: &str) -> Result<Root> {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("exec {line}")]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    super::supervision::detach(&mut command);
    // SAFETY: it closes nothing in this process. A shell that is no network's passes on the launcher's descriptors.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    let mut proxy = command.spawn()?;
    let root = Root::of(proxy.id() as i32)?;
    // The launcher takes it for a failure if its shell ends before the proxy has called, and been given ranks to start.
    while tree::of(root.pid)?.len() < 2 {
        match proxy.try_wait()? {
            Some(status) if status.success() => break,
            Some(status) => return Err(format!("the launcher's proxy has failed ({status}): {line}").into()),
            None if has_hung_up(std::io::stdin()) => return Ok(proxy.kill().map(|()| root)?),
            None => std::thread::sleep(std::time::Duration::from_millis(5)),
        }
    }
    Ok(root)
}

fn has_hung_up(input: impl AsFd) -> bool {
    poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
