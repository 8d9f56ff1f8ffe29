//! A restored job's streams. CRIU takes each only in place of one of its own kind, so the job gets new ones.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, OptionalActions, OutputModes, tcgetattr, tcsetattr};

use super::files;
use super::streams::{Kind, Stream};
use crate::Result;

/// The command's input, output and errors.
pub struct Outside {
    pub input: Option<File>,
    pub outputs: [File; 2],
}

impl Outside {
    /// Gives what stands in for `stream` in the job, and the thread that ends when its output has.
    pub fn connect(&mut self, stream: &Stream) -> Result<(OwnedFd, Option<JoinHandle<()>>)> {
        let (theirs, ours): (OwnedFd, OwnedFd) = match stream.kind {
            Kind::Foreign(ref path) => {
                return Ok((files::locate(path).map_err(super::cannot("open", path))?.into(), None));
            }
            Kind::Terminal => terminal()?,
            Kind::Socket => UnixStream::pair().map(|(theirs, ours)| (theirs.into(), ours.into()))?,
            _ if stream.standard == [0] => io::pipe().map(|(theirs, ours)| (theirs.into(), ours.into()))?,
            _ => io::pipe().map(|(ours, theirs)| (theirs.into(), ours.into()))?,
        };
        let ours = File::from(ours);
        if stream.is_input() {
            let (input, to, is_terminal) =
                (self.input.take(), ours.try_clone()?, matches!(stream.kind, Kind::Terminal));
            std::thread::spawn(move || feed(input, to, is_terminal));
        }
        let Some(&number) = stream.standard.iter().find(|&&number| number > 0) else { return Ok((theirs, None)) };
        let own = &self.outputs[number as usize - 1];
        // Unless this command's own is redirected, output goes on in the file that it went to.
        let former =
            stream.path().filter(|_| own.is_terminal()).and_then(|path| File::options().append(true).open(path).ok());
        let to = former.map_or_else(|| own.try_clone(), Ok)?;
        Ok((theirs, Some(std::thread::spawn(move || copy(&ours, &to, || ())))))
    }
}

fn terminal() -> Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    let theirs = unlockpt(&ours).and_then(|()| ioctl_tiocgptpeer(&ours, flags))?;
    Ok((theirs, ours))
}

/// Has a terminal that [`Outside::connect`] gave change nothing that passes, since the command's own does that.
pub fn make_transparent(terminal: &OwnedFd) {
    if let Ok(mut modes) = tcgetattr(terminal) {
        modes.output_modes.remove(OutputModes::OPOST);
        modes.local_modes.remove(LocalModes::ECHO);
        _ = tcsetattr(terminal, OptionalActions::Now, &modes);
    }
}

fn feed(input: Option<File>, mut to: File, is_terminal: bool) {
    if let Some(input) = input {
        copy(&input, &to, || ());
    }
    // Another thread may hold it open for the output.
    if is_terminal {
        _ = to.write_all(b"\x04");
    }
    _ = rustix::net::shutdown(&to, rustix::net::Shutdown::Write);
}

/// Copies until either side ends, and calls `before` ahead of each read. Either may be non-blocking.
pub fn copy(from: impl AsFd, to: impl AsFd, before: impl Fn()) {
    let mut bytes = [0; 1 << 14];
    while let Some(len @ 1..) = patiently(&from, PollFlags::IN, || {
        before();
        rustix::io::read(&from, &mut bytes)
    }) {
        let mut rest = &bytes[..len];
        while !rest.is_empty() {
            let Some(len) = patiently(&to, PollFlags::OUT, || rustix::io::write(&to, rest)) else { return };
            rest = &rest[len..];
        }
    }
}

fn patiently(
    descriptor: impl AsFd,
    wanted: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> Option<usize> {
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&descriptor, wanted)], None),
            outcome => return outcome.ok(),
        }
    }
}
