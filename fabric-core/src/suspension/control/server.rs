//! The thread that takes orders.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::system::{Credentials, nonce};
use serde_json::{Value, json};

use super::{ENABLED, NAME_PREFIX};
use crate::suspension::process::{Process, lock};
use crate::suspension::{job, resume, status, suspend_for};
use crate::sync::{Deadline, detach_quietly};
use crate::{ErrorKind, Fault, Rejected, Result};

/// Enough for the new numbers of 250,000 endpoints.
const MAX_ORDER_LEN: u64 = 64 << 20;
/// How long a caller may take to give its order, or to take the answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long an exit waits for an answer to be given.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
/// How long the listener rests when there is no descriptor to accept with.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The process in which a resumption has been ordered and not yet answered, or 0.
static RESUMING: AtomicU32 = AtomicU32::new(0);

/// A program may exit as soon as it runs again, and whoever has resumed it must still hear that it worked.
extern "C" fn await_answer() {
    let deadline = Deadline::after(Some(EXIT_PATIENCE));
    while RESUMING.load(SeqCst) == std::process::id() && !deadline.has_passed() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Starts to take orders, if the environment says so.
pub fn start_if_asked() -> Result<()> {
    if ENABLED.boolean()? != Some(true) {
        return Ok(());
    }
    let mut is_controlled = lock(&Process::current().is_controlled);
    if !*is_controlled {
        let name = format!("{NAME_PREFIX}{:016x}", nonce());
        SocketAddr::from_abstract_name(name)
            .and_then(|address| UnixListener::bind_addr(&address))
            .map(|listener| UnixListener::from(crate::system::above_stdio(listener.into())))
            .and_then(|listener| detach_quietly(c"rfabric-control", move || serve(&listener)))
            .map_err(|error| Fault::system(format!("cannot listen for orders, as {} asks", ENABLED.name), error))?;
        // SAFETY: the handler is a function of the library, which is never unloaded.
        unsafe { libc::atexit(await_answer) };
        *is_controlled = true;
    }
    Ok(())
}

fn serve(listener: &UnixListener) {
    loop {
        match listener.accept() {
            // A panic has been printed, and a caller that has gone needs no answer.
            Ok((caller, _)) => {
                _ = std::panic::catch_unwind(|| answer(&caller));
                RESUMING.store(0, SeqCst);
            }
            // The application has closed the descriptor.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBADF | libc::ENOTSOCK | libc::EINVAL)) => return,
            Err(_) => std::thread::sleep(ACCEPT_PAUSE),
        }
    }
}

fn answer(caller: &UnixStream) -> io::Result<()> {
    caller.set_read_timeout(Some(PATIENCE))?;
    caller.set_write_timeout(Some(PATIENCE))?;
    let answer = match check_user(caller).and_then(|()| obey(&read_order(caller)?)) {
        Ok(result) => json!({"result": result}),
        Err(error) => json!({"errno": error.errno(), "faults": error.faults().iter().map(portable).collect::<Value>()}),
    };
    super::send_all(caller, answer.to_string().as_bytes())
}

fn portable(fault: &Fault) -> Value {
    let value = fault.rejected.as_ref().map(|rejected| match rejected {
        Rejected::Flags { names: text, .. } | Rejected::Value(text) => text,
    });
    let Fault { field, reason, accepted, remedy, cause, .. } = fault;
    json!({"field": field, "value": value, "reason": reason, "accepted": accepted, "remedy": remedy, "cause": cause})
}

fn check_user(caller: &UnixStream) -> Result<()> {
    Credentials::of(caller.as_fd())?.foreign_user("user").map_or(Ok(()), |fault| Err(fault.into()))
}

fn read_order(caller: &UnixStream) -> Result<String> {
    let mut order = String::new();
    let read = BufReader::new(caller.take(MAX_ORDER_LEN)).read_line(&mut order);
    read.map_err(|error| Fault::system("cannot read the order", error))?;
    Ok(order)
}

fn obey(order: &str) -> Result<Value> {
    let resume = || {
        RESUMING.store(std::process::id(), SeqCst);
        resume()
    };
    let (verb, argument) = order.trim().split_once(' ').unwrap_or((order.trim(), ""));
    match (verb, argument) {
        ("status", "") => return Ok(status()),
        ("pause", "") => {
            job::pause();
            return Ok(Value::Null);
        }
        ("suspend", _) => {
            if let Ok(milliseconds) = argument.parse() {
                return suspend_for(None, Some(Duration::from_millis(milliseconds))).map(Value::from);
            }
        }
        ("rejoin", _) => {
            if let Ok(moves) = serde_json::from_str::<Vec<_>>(argument) {
                job::note_moves(&moves);
                return resume().map(|()| json!(job::own_numbers()));
            }
        }
        ("resume", _) => {
            if let Ok(numbers) = serde_json::from_str(if argument.is_empty() { "[]" } else { argument }) {
                return resume().map(|()| job::settle(numbers)).map(|()| Value::Null);
            }
        }
        _ => {}
    }
    let fault =
        Fault::value(ErrorKind::Invalid, "order", format!("{:?}", format!("{:.64}", order.trim())), "is unknown");
    Err(fault.one_of(["suspend MILLISECONDS", "resume [NUMBERS]", "status", "pause", "rejoin MOVES"]).into())
}
