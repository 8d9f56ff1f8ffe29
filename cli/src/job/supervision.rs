//! What the commands share that stand between a job and its user.

use std::fmt::Arguments;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;

use super::schedule::Schedule;
use crate::system::is_ignored;

pub type Signals = SignalsInfo<WithOrigin>;

pub const ENDING: [i32; 4] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM];

/// The signals to pass on to a job, and `more`. A handler would undo for the job what `nohup` has asked for.
pub fn signals(schedule: Option<&Schedule>, more: impl IntoIterator<Item = i32>) -> io::Result<Signals> {
    let is_passed = |&signal: &i32| !is_ignored(signal) && schedule.is_none_or(|it| it.signal != Some(signal));
    Signals::new(ENDING.into_iter().chain([SIGUSR1, SIGUSR2]).filter(is_passed).chain(more))
}

pub fn interrupts() -> io::Result<Signals> {
    Signals::new(ENDING.into_iter().filter(|&signal| !is_ignored(signal)))
}

/// Has `command` start a session of its own.
pub fn detach(command: &mut Command) {
    // SAFETY: the closure makes one system call. That fails only for the leader of a group, which stays as it is.
    unsafe { command.pre_exec(|| rustix::process::setsid().map(drop).or(Ok(()))) };
}

/// CRIU refuses a job whose session began outside its PID namespace. One that has no terminal can leave it unharmed.
pub fn should_detach() -> bool {
    procfs::process::Process::myself().and_then(|it| it.stat()).is_ok_and(|stat| stat.session == 0 && stat.tty_nr == 0)
}

/// Whether standard input is this process's terminal, and is another group's for now.
pub fn is_in_background() -> bool {
    rustix::termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group != rustix::process::getpgrp())
}

pub fn exit_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else { return ExitCode::from(status.code().unwrap_or(1) as u8) };
    // A shell stops a script only if its command has itself died of the interrupt.
    if signal == SIGINT {
        _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    ExitCode::from(128 + signal as u8)
}

pub struct Progress {
    pub is_quiet: bool,
}

impl Progress {
    pub fn say(&self, line: Arguments<'_>) {
        if !self.is_quiet {
            crate::output::remark(format_args!("rfabric: {}", crate::output::lines(&line.to_string(), 0)));
        }
    }
}

/// Such as "4 ranks in 2 parts".
pub fn extent(ranks: usize, parts: usize) -> String {
    let parts = if parts > 1 { format!(" in {parts} parts") } else { String::new() };
    format!("{ranks} rank{}{parts}", if ranks == 1 { "" } else { "s" })
}
