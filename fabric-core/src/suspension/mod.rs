//! Suspending the whole process for a checkpoint, and resuming it. `docs/suspension.md` has the procedure.
//!
//! Whatever holds something that a checkpointer cannot save is a [`Member`] of its process.

mod admission;
pub mod control;
#[doc(hidden)]
pub mod job;
mod process;

use std::sync::Weak;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::{Map, Value, json};

#[doc(hidden)]
pub use admission::{Admission, admit, admit_closing};
use process::Process;

use crate::settings::{Kind, Setting};
use crate::sync::Deadline;
use crate::{ErrorKind, Fault, Faults, Result, cache};

static LIMIT: Setting = Setting::new(
    "FI_RFABRIC_SUSPEND_LIMIT",
    Kind::Text,
    "For how long a suspended peer is waited for, before it counts as dead (default: 1h).",
);
pub(crate) static SETTINGS: [&Setting; 2] = [&LIMIT, &control::ENABLED];

/// How long a suspension rests between two looks at what is in its way.
const PAUSE: Duration = Duration::from_micros(200);

/// Members are suspended in this order, and resumed in the opposite one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[doc(hidden)]
pub enum Stage {
    /// What cannot be suspended, and says so before anything is disturbed.
    Obstacle,
    /// What talks to peers.
    Endpoint,
    /// Devices and pinned pages, which no peer uses any more.
    Domain,
}

const STAGES: [Stage; 3] = [Stage::Obstacle, Stage::Endpoint, Stage::Domain];

/// A part of the process that takes part in a suspension.
#[doc(hidden)]
pub trait Member: Send + Sync {
    /// Takes a step that does not block, and names what it still waits for, if anything. It is
    /// called until every member of its stage has finished.
    fn suspend(&self) -> Result<Option<String>>;

    /// Undoes as much of a suspension as there was, which may be none. It can be tried again.
    fn resume(&self) -> Result<()>;

    /// Adds itself to the [`status`] of the process.
    fn describe(&self, status: &mut Status);
}

/// What members say of themselves.
#[derive(Debug, Default)]
#[doc(hidden)]
pub struct Status {
    /// One for each address that the process has.
    pub endpoints: Vec<Value>,
    /// What a checkpointer would refuse, in words.
    pub blockers: Vec<String>,
}

/// Makes `member` part of this process's suspensions for as long as it lives.
#[doc(hidden)]
pub fn enrol(_admission: &Admission, stage: Stage, member: Weak<dyn Member>) {
    Process::current().enrol(stage, member);
}

/// How long a suspended peer is waited for.
#[doc(hidden)]
pub fn absence_limit() -> Result<Duration> {
    Ok(LIMIT.seconds(1..=u32::MAX.into())?.unwrap_or(Duration::from_secs(3600)))
}

/// Settles the traffic with every peer, and gives up all that a checkpointer cannot save.
///
/// Until [`resume`], transfers are refused with [`ErrorKind::Again`], and nothing completes. It does
/// nothing in a process that is suspended already. If it fails, everything keeps running, and the
/// error names what was in the way. `None` waits without limit.
pub fn suspend(timeout: Option<Duration>) -> Result<()> {
    suspend_for(Some(std::thread::current().id()), timeout).map(drop).map_err(|error| error.in_call("rfabric_suspend"))
}

/// Returns whether the process was running. `caller` is the application's thread, if it is one.
fn suspend_for(caller: Option<std::thread::ThreadId>, timeout: Option<Duration>) -> Result<bool> {
    let (process, deadline) = (Process::current(), Deadline::after(timeout));
    let _alone =
        process.begin_transition(deadline).ok_or_else(|| timed_out(timeout, &["another thread's suspension"]))?;
    let was_running = process
        .close_doors(caller, deadline)
        .ok_or_else(|| timed_out(timeout, &["another thread's call that opens or closes an object"]))?;
    let Err(error) = STAGES.iter().try_for_each(|&stage| finish(stage, timeout, deadline)) else {
        cache::suspend();
        return Ok(was_running);
    };
    let mut faults = Faults::new();
    faults.absorb(Err::<(), _>(error));
    faults.absorb(revive(process));
    faults.into_result().map(|()| was_running)
}

fn finish(stage: Stage, timeout: Option<Duration>, deadline: Deadline) -> Result<()> {
    let members = Process::current().members(stage);
    loop {
        if Process::current().is_exiting.load(Ordering::SeqCst) {
            return Err(Fault::new(ErrorKind::Canceled, "the process is exiting").into());
        }
        let waits = members.iter().filter_map(|member| member.suspend().transpose()).collect::<Result<Vec<_>>>()?;
        if waits.is_empty() {
            return Ok(());
        }
        if deadline.has_passed() {
            return Err(timed_out(timeout, &waits).into());
        }
        std::thread::sleep(PAUSE);
    }
}

fn timed_out(timeout: Option<Duration>, waits: &[impl AsRef<str>]) -> Fault {
    const NAMED: usize = 4;
    let named: Vec<_> = waits.iter().take(NAMED).map(AsRef::as_ref).collect();
    let more = if waits.len() > NAMED { format!(", and for {} more", waits.len() - NAMED) } else { String::new() };
    let (waited, named) = (timeout.unwrap_or_default().as_millis(), named.join(", and for "));
    Fault::new(ErrorKind::TimedOut, format!("waited {waited} ms for {named}{more}"))
        .remedy("try again, or allow more time; the process has carried on")
}

/// Rebuilds what [`suspend`] gave up. It does nothing in a process that is running.
///
/// If something cannot be rebuilt, such as an address that another process has taken, the error
/// names it. The rest runs, and the call can be repeated.
pub fn resume() -> Result<()> {
    let process = Process::current();
    let _alone = process.begin_transition(Deadline::after(None));
    if process.is_suspended() { revive(process).map_err(|error| error.in_call("rfabric_resume")) } else { Ok(()) }
}

/// The process is exiting: calls a suspension off, and allows no other. It leaves each endpoint to
/// resume as it drains, because the exiting thread may be inside one.
#[doc(hidden)]
pub fn end_for_exit(deadline: Deadline) {
    let process = Process::current();
    process.is_exiting.store(true, Ordering::SeqCst);
    if let Some(_alone) = process.begin_transition(deadline).filter(|_| process.is_suspended()) {
        process.members(Stage::Domain).iter().for_each(|member| _ = member.resume());
        process.open_doors();
    }
}

fn revive(process: &Process) -> Result<()> {
    let mut faults = Faults::new();
    for member in STAGES.iter().rev().flat_map(|&stage| process.members(stage)) {
        faults.absorb(member.resume());
    }
    faults.into_result().inspect(|()| process.open_doors())
}

/// The process's endpoints, peers, queues and cache, and whatever of the library's would block a dump.
pub fn status() -> Value {
    let (process, mut status) = (Process::current(), Status::default());
    STAGES.iter().flat_map(|&stage| process.members(stage)).for_each(|member| member.describe(&mut status));
    let counts = cache::statistics();
    status.blockers.extend(cache::is_monitored().then(|| "the registration cache's userfaultfd".to_owned()));
    status.blockers.extend((counts.pinned_bytes > 0).then(|| format!("{} pinned bytes", counts.pinned_bytes)));
    let cache: Map<_, _> = [
        ("hits", counts.hits),
        ("misses", counts.misses),
        ("evictions", counts.evictions),
        ("invalidations", counts.invalidations),
        ("registrations", counts.registrations),
        ("pinned_bytes", counts.pinned_bytes),
    ]
    .into_iter()
    .map(|(name, count)| (name.to_owned(), count.into()))
    .collect();
    json!({
        "pid": std::process::id(),
        "suspended": process.is_suspended(),
        "endpoints": status.endpoints,
        "cache": cache,
        "blockers": status.blockers,
    })
}

/// The domain of a provider that cannot give up its device.
pub(crate) struct Obstacle(pub(crate) String);

impl Member for Obstacle {
    fn suspend(&self) -> Result<Option<String>> {
        let fault = Fault::value(ErrorKind::Unsupported, "provider", &self.0, "cannot be suspended");
        Err(fault.remedy("close its domains first").into())
    }

    fn resume(&self) -> Result<()> {
        Ok(())
    }

    fn describe(&self, status: &mut Status) {
        status.blockers.push(format!("a domain of {}, which cannot be suspended", self.0));
    }
}
