//! Checkpoints that `rfabric run` and `rfabric restore` take by the clock, or on a signal.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use signal_hook::consts::{SIGALRM, SIGURG, SIGUSR1, SIGUSR2, SIGXCPU};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use super::criu::{Choice, Criu};
use super::directory::Directory;
use super::supervision::ENDING;
use crate::Result;

pub fn period(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let time = crate::values::seconds(&text).ok().or_else(|| humantime::parse_duration(&text).ok());
    time.filter(|time| !time.is_zero()).ok_or("give a time, such as 90s, 30m or 2h")
}

pub fn signal(text: &str) -> Result<i32, String> {
    let text = text.trim().to_ascii_uppercase();
    let name = |signal| signal_name(signal).unwrap_or_default().trim_start_matches("SIG");
    let usable = [SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM, SIGURG].into_iter().chain(ENDING);
    let found = usable.clone().find(|&it| name(it) == text.trim_start_matches("SIG") || text.parse() == Ok(it));
    found.ok_or_else(|| format!("give one of {}", Vec::from_iter(usable.map(name)).join(", ")))
}

pub struct Schedule {
    period: Option<(Duration, PathBuf)>,
    pub signal: Option<i32>,
    on_signal: PathBuf,
    criu: Option<PathBuf>,
    program: PathBuf,
}

/// Dropping it waits for a checkpoint that is under way.
pub struct Running {
    /// `false` stops it.
    wake: Sender<bool>,
    thread: Option<JoinHandle<()>>,
}

impl Schedule {
    /// From the values of the two options. What would fail in half an hour fails now.
    pub fn of_run(every: &[OsString], on: &[OsString], criu: &Choice) -> Result<Option<Self>> {
        let refusal = |option: &str, value: &OsString, why: &str| format!("--checkpoint-{option} {value:?}: {why}");
        let time = every.first().map(|it| period(&it.to_string_lossy()).map_err(|why| refusal("every", it, why)));
        let signal = on.first().map(|it| signal(&it.to_string_lossy()).map_err(|why| refusal("on", it, &why)));
        let (time, signal) = (time.transpose()?, signal.transpose()?);
        if time.is_none() && signal.is_none() {
            return Ok(None);
        }
        let claim = |name: &OsString| Directory::for_writing(name.as_ref()).map(|directory| directory.path);
        let on_signal = on.get(1).or(every.get(1)).ok_or("--checkpoint-on needs a directory after the signal")?;
        super::roster::check_whole(|name| std::env::var_os(name))?;
        let criu = criu.path()?;
        Criu::find(criu.as_deref())?;
        let period = time.zip(every.get(1).map(claim).transpose()?);
        Ok(Some(Self { period, signal, on_signal: claim(on_signal)?, criu, program: super::program()? }))
    }

    pub fn of_restore(
        time: Option<Duration>,
        signal: Option<i32>,
        directory: &Path,
        criu: &Choice,
    ) -> Result<Option<Self>> {
        let period = time.map(|time| (time, directory.to_owned()));
        let schedule =
            Self { period, signal, on_signal: directory.to_owned(), criu: criu.path()?, program: super::program()? };
        Ok((time.is_some() || signal.is_some()).then_some(schedule))
    }

    pub fn start(self) -> Result<Running> {
        let ((wake, woken), mut signals) = (channel(), Signals::new(self.signal)?);
        let on_signal = wake.clone();
        std::thread::spawn(move || signals.forever().try_for_each(|_| on_signal.send(true)));
        let thread = std::thread::spawn(move || {
            loop {
                match (woken.recv_timeout(self.period.as_ref().map_or(Duration::MAX, |(time, _)| *time)), &self.period)
                {
                    (Ok(true), _) => self.take(&self.on_signal, self.signal.is_some_and(|it| ENDING.contains(&it))),
                    (Err(RecvTimeoutError::Timeout), Some((_, directory))) => self.take(directory, false),
                    _ => return,
                }
            }
        });
        Ok(Running { wake, thread: Some(thread) })
    }

    /// A failure has been printed, and the job runs on.
    fn take(&self, directory: &Path, ends: bool) {
        let mut command = Command::new(&self.program);
        command.args(["checkpoint", "--quiet"]).args((!ends).then_some("--leave-running"));
        command.args(self.criu.iter().flat_map(|criu| ["--criu".as_ref(), criu.as_os_str()]));
        if let Err(error) = command.arg(std::process::id().to_string()).arg(directory).stdin(Stdio::null()).status() {
            crate::output::remark(format_args!("rfabric: cannot start a checkpoint: {error}"));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.wake.send(false);
        _ = self.thread.take().map(JoinHandle::join);
    }
}
