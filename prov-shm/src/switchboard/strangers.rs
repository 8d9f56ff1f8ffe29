//! Callers that are turned away.

use std::time::{Duration, Instant};

use fabric_core::log::{self, Level, Subsystem, Throttle};
use fabric_core::{Error, ErrorKind, Fault};
use rustix::net::{Shutdown, shutdown};

use super::{Connection, Line, Switchboard};

/// How long a caller may take to greet.
const PATIENCE: Duration = Duration::from_secs(5);

/// A caller that had not greeted when it was accepted.
pub(super) struct Silent {
    line: Line,
    serial: u64,
    until: Instant,
}

impl Switchboard {
    pub fn announce_refusal(&self, process: Option<libc::pid_t>, error: Error) {
        static LINES: Throttle = Throttle::new();
        let caller = process.map_or_else(|| "a caller".to_owned(), |process| format!("process {process}"));
        LINES.announce(format_args!("{} turned {caller} away: {error}", self.address()));
    }

    /// This is not announced: it is how `auto` finds out that a peer goes by tcp.
    pub(super) fn log_other_user(&self, error: Error) {
        let message = format_args!("{} turned a caller away: {error}", self.address());
        log::write(crate::NAME, Level::Warn, Subsystem::EndpointControl, message);
    }

    /// Starts the time that a new caller has for its greeting.
    pub(super) fn await_greeting(&mut self, line: Line) {
        if let Some(&Connection { serial, .. }) = self.lines.get(line).filter(|it| is_silent(it)) {
            self.silent.push_back(Silent { line, serial, until: Instant::now() + PATIENCE });
        }
    }

    /// When [`dismiss_the_silent`](Self::dismiss_the_silent) next has something to do.
    pub fn next_dismissal(&mut self) -> Option<Instant> {
        let waits = |it: &Silent| self.lines.get(it.line).is_some_and(|now| now.serial == it.serial && is_silent(now));
        while self.silent.front().is_some_and(|first| !waits(first)) {
            self.silent.pop_front();
        }
        self.silent.front().map(|first| first.until)
    }

    /// Hangs up on the callers whose time is over. Returns whether it read from any.
    pub fn dismiss_the_silent(&mut self) -> bool {
        let mut has_read = false;
        while self.next_dismissal().is_some_and(|until| until <= Instant::now())
            && let Some(Silent { line, .. }) = self.silent.pop_front()
        {
            has_read = true;
            self.read(line);
            let Some(connection) = self.lines.get(line).filter(|it| is_silent(it)) else { continue };
            // One that is parked has greeted, and waits for this side.
            if self.parked.contains(&line) {
                continue;
            }
            // From here on a greeting is refused, so none can be lost unread.
            let (_, process) = (shutdown(&connection.socket, Shutdown::Read), connection.process);
            self.read(line);
            if !self.parked.contains(&line)
                && let Some(connection) = self.lines.get(line).filter(|it| !it.greeted)
            {
                // One that is excused calls again once it can send its lane.
                if !connection.is_excused {
                    let reason = format!("the peer said nothing for {} s", PATIENCE.as_secs());
                    self.announce_refusal(process, Fault::new(ErrorKind::TimedOut, reason).into());
                }
                self.close(line);
            }
        }
        has_read
    }
}

fn is_silent(connection: &Connection) -> bool {
    !connection.greeted && connection.ended.is_none()
}
