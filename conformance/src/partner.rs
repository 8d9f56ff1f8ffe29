//! Judging a case with the suite on another host. Each runs one role, and relays its worker's line to the other.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use fabric_core::sync::{Deadline, wait_readable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::process::{GLANCE, MAX_OUTPUT, Process};
use crate::{Case, Verdict};

/// Output that is not UTF-8 grows threefold as text.
const MAX_NOTE: usize = 4 * MAX_OUTPUT;

/// How much longer than a case the other host may take to say how it ended.
const GRACE: Duration = Duration::from_secs(30);

/// The part that a host plays in every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It sends, reads and writes first.
    Initiator,
    /// It receives, and offers its memory.
    Target,
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Initiator => "initiator",
            Self::Target => "target",
        }
    }
}

/// What the two suites tell each other. A case's name is only compared, and never chooses what runs.
enum Note {
    Begin(String),
    /// One message between the workers.
    Line(Vec<u8>),
    End(Verdict),
}

pub(crate) struct Partner {
    socket: File,
    role: Role,
    /// The most time for a case.
    limit: Duration,
}

fn breach(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

impl Partner {
    pub(crate) fn new(socket: BorrowedFd<'_>, role: Role, limit: Duration) -> io::Result<Self> {
        Ok(Self { socket: socket.try_clone_to_owned()?.into(), role, limit })
    }

    /// The verdict of both hosts, which is the same on each. With an `excuse`, this one does not run its half.
    pub(crate) fn judge(&self, case: &Case, arguments: &[OsString], excuse: Option<&str>) -> io::Result<Verdict> {
        let deadline = Deadline::after(Some(self.limit.saturating_add(GRACE)));
        self.begin(case, deadline)?;
        let (ours, mut theirs) = match excuse {
            Some(reason) => (Verdict::Skipped(reason.to_owned()), None),
            None => {
                let (line, workers) = UnixStream::pair()?;
                let process = Process::start(case, arguments, self.limit, Some((self.role, workers)))?;
                let theirs = self.relay(&process, &line, deadline);
                let ours = process.finish(matches!(theirs, Ok(Some(Verdict::Failed(_) | Verdict::Skipped(_)))))?;
                (ours, theirs?)
            }
        };
        self.tell(&Note::End(ours.clone()))?;
        let theirs = loop {
            match theirs {
                Some(verdict) => break verdict,
                None => theirs = self.hear_in_case(None, deadline)?,
            }
        };
        Ok(if self.role == Role::Initiator { combine(ours, theirs) } else { combine(theirs, ours) })
    }

    fn begin(&self, case: &Case, deadline: Deadline) -> io::Result<()> {
        // The target only answers, so that a caller which reads ahead cannot have taken its first note.
        let early = (self.role == Role::Target).then(|| self.hear(deadline)).transpose()?;
        self.tell(&Note::Begin(case.name.clone()))?;
        match early.map_or_else(|| self.hear(deadline), Ok)? {
            Note::Begin(name) if name == case.name => Ok(()),
            _ => Err(breach("it has other cases; install the same build on both hosts")),
        }
    }

    /// Passes messages on until this host's half has ended, or the other's has not passed. Gives the other's verdict
    /// if that has come.
    fn relay(&self, process: &Process, mut line: &UnixStream, deadline: Deadline) -> io::Result<Option<Verdict>> {
        // A worker that reads nothing must not hold the suite up.
        line.set_write_timeout(Some(GLANCE))?;
        let glance = Timespec { tv_sec: 0, tv_nsec: GLANCE.subsec_nanos().into() };
        let (mut theirs, mut is_line_open) = (None, true);
        while matches!(theirs, None | Some(Verdict::Passed)) {
            // Asked first, so that the last words of a worker that has ended are passed on.
            let is_running = process.is_running()?;
            let sources = [(line.as_fd(), is_line_open), (self.socket.as_fd(), theirs.is_none())];
            let mut watched: Vec<_> =
                sources.iter().filter(|(_, is_open)| *is_open).map(|(fd, _)| PollFd::new(fd, PollFlags::IN)).collect();
            if is_running {
                rustix::io::retry_on_intr(|| poll(&mut watched, Some(&glance)))?;
            }
            let [has_ours, has_theirs] =
                sources.map(|(fd, is_open)| is_open && wait_readable(fd, Deadline::after(Some(Duration::ZERO))));
            if has_ours && !deadline.has_passed() {
                let mut len = [0; 2];
                is_line_open = line.read_exact(&mut len).is_ok();
                let mut message = vec![0; u16::from_ne_bytes(len).into()];
                if is_line_open && line.read_exact(&mut message).is_ok() {
                    self.tell(&Note::Line(message))?;
                }
            } else if !is_running {
                break;
            }
            if has_theirs {
                theirs = self.hear_in_case(Some(line), deadline)?;
            }
        }
        Ok(theirs)
    }

    /// The other host's verdict, or nothing after a message, which goes to `line`.
    fn hear_in_case(&self, line: Option<&UnixStream>, deadline: Deadline) -> io::Result<Option<Verdict>> {
        match self.hear(deadline)? {
            Note::End(verdict) => return Ok(Some(verdict)),
            Note::Begin(_) => return Err(breach("it has begun a case before the last one ended")),
            Note::Line(message) => {
                let len = u16::try_from(message.len()).map_err(|_| breach("it has sent too long a message"))?;
                if let Some(mut line) = line {
                    // A worker that has gone has given its own verdict.
                    _ = line.write_all(&[&len.to_ne_bytes()[..], &message].concat());
                }
            }
        }
        Ok(None)
    }

    fn tell(&self, note: &Note) -> io::Result<()> {
        let (kind, body) = match note {
            Note::Begin(name) => (b'B', name.as_bytes()),
            Note::Line(message) => (b'L', &message[..]),
            Note::End(Verdict::Passed) => (b'P', &[][..]),
            Note::End(Verdict::Failed(reason)) => (b'F', reason.as_bytes()),
            Note::End(Verdict::Skipped(reason)) => (b'S', reason.as_bytes()),
        };
        (&self.socket).write_all(&[&[kind][..], &(body.len() as u32).to_be_bytes(), body].concat())
    }

    /// Reads no further than the note, since the socket is the caller's again after the last.
    fn hear(&self, deadline: Deadline) -> io::Result<Note> {
        let mut head = [0; 5];
        self.fill(&mut head, deadline)?;
        let [kind, len @ ..] = head;
        let len = u32::from_be_bytes(len) as usize;
        let garbled = || breach("it does not speak the suite's protocol");
        let mut body = vec![0; Some(len).filter(|&len| len <= MAX_NOTE).ok_or_else(garbled)?];
        self.fill(&mut body, deadline)?;
        let text = || String::from_utf8_lossy(&body).into_owned();
        Ok(match kind {
            b'B' => Note::Begin(text()),
            b'L' => Note::Line(body),
            b'P' => Note::End(Verdict::Passed),
            b'F' => Note::End(Verdict::Failed(text())),
            b'S' => Note::End(Verdict::Skipped(text())),
            _ => return Err(garbled()),
        })
    }

    fn fill(&self, mut room: &mut [u8], deadline: Deadline) -> io::Result<()> {
        while !room.is_empty() {
            if deadline.has_passed() {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "it does not answer"));
            }
            if wait_readable(self.socket.as_fd(), deadline) {
                match (&self.socket).read(room)? {
                    0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it has ended early")),
                    count => room = &mut room[count..],
                }
            }
        }
        Ok(())
    }
}

/// A host that skips leaves the other without a peer, so a failure beside a skip says nothing.
fn combine(initiator: Verdict, target: Verdict) -> Verdict {
    match (initiator, target) {
        (skipped @ Verdict::Skipped(_), _) | (_, skipped @ Verdict::Skipped(_)) => skipped,
        (Verdict::Failed(first), Verdict::Failed(second)) => Verdict::Failed(format!("{first}\n{second}")),
        (Verdict::Passed, other) | (other, Verdict::Passed) => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The target's verdict on a case that it does not run, when the initiator says `notes` and leaves.
    fn after(notes: &[u8]) -> Result<Verdict, String> {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(notes).and_then(|()| theirs.shutdown(std::net::Shutdown::Write)).unwrap();
        let partner = Partner::new(ours.as_fd(), Role::Target, GRACE).unwrap();
        partner.judge(&crate::cases::reach(), &[], Some("ours")).map_err(|error| error.to_string())
    }

    #[test]
    fn a_partner_that_breaks_the_protocol_ends_the_run() {
        let in_case = |rest: &[u8]| after(&[b"B\0\0\0\x0bhosts.reach", rest].concat());
        assert_eq!(in_case(b"L\0\0\0\x01xS\0\0\0\x06theirs"), Ok(Verdict::Skipped("theirs".to_owned())));
        for (outcome, says) in [
            (after(b"B\0\0\0\x09av.shared"), "other cases"),
            (in_case(b""), "ended early"),
            (in_case(b"F\xff\xff\xff\xff"), "does not speak"),
            (in_case(b"?\0\0\0\0"), "does not speak"),
            (in_case(b"B\0\0\0\0"), "before the last one ended"),
            (in_case(&[&b"L\0\x01\0\0"[..], &[0; 1 << 16]].concat()), "too long"),
        ] {
            assert!(outcome.as_ref().is_err_and(|error| error.contains(says)), "{outcome:?}");
        }
    }
}
