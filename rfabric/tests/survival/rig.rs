//! Endpoints of the provider under test, and the exchanges that the scenarios share.

use std::time::{Duration, Instant};

use rfabric::{Address, Done, Endpoint, ErrorKind, Event, Failed, Hints, Peer, RemoteKey};
use rustix::process::{Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, WaitOptions};

use crate::process::Process;

/// Only a broken test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// What is added to a deadline, for a machine that is busy.
pub const SLACK: Duration = Duration::from_secs(4);

pub const PORT: u16 = 7471;

pub fn peer_timeout() -> Duration {
    Duration::from_secs(std::env::var("FI_RFABRIC_PEER_TIMEOUT").unwrap().parse().unwrap())
}

pub const CALL: u64 = u64::MAX >> 16;
pub const ANSWER: u64 = CALL - 1;

/// The provider under test. `encrypted` is tcp with that hint.
#[derive(Clone, Copy)]
pub struct Rig(&'static str);

impl std::fmt::Display for Rig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

impl Rig {
    pub fn new(provider: &'static str) -> Self {
        Self(if provider == "gni_sim" { "gni-sim" } else { provider })
    }

    /// For endpoints with messages alone.
    pub fn plain_hints(self) -> Hints {
        let hints = Hints::new().bind("127.0.0.1", None);
        if self.0 == "encrypted" { hints.provider("tcp").encrypted() } else { hints.provider(self.0) }
    }

    pub fn hints(self) -> Hints {
        self.plain_hints().rma().atomics().senders()
    }

    pub fn open(self) -> Endpoint {
        Endpoint::open(&self.hints()).unwrap()
    }

    /// An endpoint whose address depends only on `port`.
    pub fn open_at(self, port: u16) -> Endpoint {
        Endpoint::open(&self.hints().bind("127.0.0.1", port)).unwrap()
    }

    /// An endpoint at an IP address, which reports senders that it does not know.
    pub fn open_on(self, ip: &str, port: impl Into<Option<u16>>) -> Endpoint {
        Endpoint::open(&self.hints().strangers().bind(ip, port)).unwrap()
    }
}

pub fn meet(endpoint: &Endpoint, address: &str) -> Peer {
    endpoint.add_peer(&address.parse().unwrap()).unwrap()
}

/// Sends the endpoint's address to a peer that is in [`answer`], and waits to hear back.
#[track_caller]
pub fn call(endpoint: &Endpoint, peer: Peer) {
    let own = endpoint.buffer_from(endpoint.address().to_string()).unwrap();
    endpoint.send(peer, own).tag(CALL).wait(PATIENCE).unwrap();
    endpoint.receive(endpoint.buffer(0).unwrap()).tag(ANSWER).wait(PATIENCE).unwrap();
}

/// Answers one [`call`], and returns the caller.
#[track_caller]
pub fn answer(endpoint: &Endpoint) -> Peer {
    let heard = endpoint.receive(endpoint.buffer(Address::MAX_LEN).unwrap()).tag(CALL).wait(PATIENCE).unwrap();
    let caller = meet(endpoint, str::from_utf8(&heard.buffer).unwrap());
    endpoint.send(caller, endpoint.buffer(0).unwrap()).tag(ANSWER).wait(PATIENCE).unwrap();
    caller
}

/// An endpoint that has called the one at `address`.
pub fn caller(rig: Rig, address: &str) -> (Endpoint, Peer) {
    let endpoint = rig.open();
    let peer = meet(&endpoint, address);
    call(&endpoint, peer);
    (endpoint, peer)
}

pub fn send_key(endpoint: &Endpoint, peer: Peer, key: RemoteKey) {
    endpoint.send(peer, endpoint.buffer_from(key.to_bytes()).unwrap()).wait(PATIENCE).unwrap();
}

pub fn receive_key(endpoint: &Endpoint) -> RemoteKey {
    let done = endpoint.receive(endpoint.buffer(24).unwrap()).wait(PATIENCE).unwrap();
    RemoteKey::from_bytes(done.buffer[..].try_into().unwrap())
}

/// The message with this `number`, of at least 8 bytes. Each word of it has the number.
pub fn numbered(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = (number as u64).to_le_bytes().repeat(len.div_ceil(8));
    bytes.truncate(len);
    bytes
}

pub fn number_of(message: &[u8]) -> usize {
    u64::from_le_bytes(*message.first_chunk().unwrap()) as usize
}

#[track_caller]
pub fn send_numbered(endpoint: &Endpoint, peer: Peer, number: usize, len: usize) {
    endpoint.send(peer, endpoint.buffer_from(numbered(number, len)).unwrap()).wait(PATIENCE).unwrap();
}

#[track_caller]
pub fn expect_numbered(endpoint: &Endpoint, number: usize, len: usize) {
    let done = endpoint.receive(endpoint.buffer(len).unwrap()).wait(PATIENCE);
    let done = done.unwrap_or_else(|failed| panic!("message {number}: {failed}"));
    assert!(done.buffer[..] == numbered(number, len), "message {number} starts with {:?}", done.buffer.get(..8));
}

/// The sizes that take each path of a provider.
pub const SIZES: [usize; 4] = [8, 5000, 100_000, 1 << 20];

/// Sends a message of each size to a peer that is in [`echo`], and checks what comes back.
#[track_caller]
pub fn converse(endpoint: &Endpoint, peer: Peer) {
    for (number, len) in SIZES.into_iter().enumerate() {
        send_numbered(endpoint, peer, number, len);
        expect_numbered(endpoint, number, len);
    }
}

#[track_caller]
pub fn echo(endpoint: &Endpoint, peer: Peer) {
    for (number, len) in SIZES.into_iter().enumerate() {
        expect_numbered(endpoint, number, len);
        send_numbered(endpoint, peer, number, len);
    }
}

/// How the next posted operation ended.
#[track_caller]
pub fn outcome(endpoint: &Endpoint) -> Result<Done, Failed> {
    match endpoint.wait_event(PATIENCE).unwrap() {
        Event::Done(done) => Ok(done),
        Event::Failed(failed) => Err(failed),
        other => panic!("{other:?}"),
    }
}

/// Moves along an endpoint that has no posted operation to report.
#[track_caller]
pub fn idle(endpoint: &Endpoint, time: Duration) {
    match endpoint.wait_event(time) {
        Ok(event) => panic!("{event:?}"),
        Err(error) => assert!(matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Again), "{error}"),
    }
}

/// Keeps the endpoint [`idle`] until `holds`. Returns `false` if that never comes.
#[track_caller]
#[must_use]
pub fn idle_until(endpoint: &Endpoint, mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        idle(endpoint, Duration::from_millis(5));
    }
    true
}

/// Keeps the endpoint [`idle`] while another thread does what blocks.
#[track_caller]
pub fn idle_during<T: Send>(endpoint: &Endpoint, blocks: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let thread = scope.spawn(blocks);
        while !thread.is_finished() {
            idle(endpoint, Duration::from_millis(5));
        }
        thread.join().unwrap()
    })
}

/// Returns once no thread of the process runs.
pub fn freeze(process: &Process) {
    let id = Pid::from_raw(process.id() as i32).unwrap();
    rustix::process::kill_process(id, Signal::STOP).unwrap();
    rustix::process::waitpid(Some(id), WaitOptions::UNTRACED).unwrap();
}

pub fn thaw(process: &Process) {
    rustix::process::kill_process(Pid::from_raw(process.id() as i32).unwrap(), Signal::CONT).unwrap();
}

/// Whether [`Process::wait`] would return at once.
pub fn has_ended(process: &Process) -> bool {
    let id = WaitId::Pid(Pid::from_raw(process.id() as i32).unwrap());
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    rustix::process::waitid(id, options).unwrap().is_some()
}

/// Gives up root, which the kernel exempts from limits, and does as `ulimit -n` with `descriptors`.
pub fn become_ordinary_user(descriptors: Option<u64>) {
    if descriptors.is_some() {
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors }).unwrap();
    }
    // SAFETY: neither takes a pointer.
    unsafe {
        // Root in a user namespace has no other user to become, and is an ordinary one already.
        assert!(libc::setuid(60_001) == 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL));
        // As after the `exec` that usually follows.
        libc::prctl(libc::PR_SET_DUMPABLE, 1usize);
    }
}

/// Forks a child that does nothing until the test's namespace ends.
pub fn fork_sleeper() {
    // SAFETY: the child makes only a system call.
    if unsafe { libc::fork() } == 0 {
        loop {
            // SAFETY: it takes no pointer.
            unsafe { libc::pause() };
        }
    }
}

/// Another address of the same kind and length for each `number`. Nothing is ever sent to one.
pub fn like(model: &Address, number: u32) -> Address {
    let mut bytes = model.as_bytes().to_vec();
    match model.as_text() {
        Some(text) => bytes[text.len() - 8..text.len()].copy_from_slice(format!("{number:08x}").as_bytes()),
        // The cookie: the other fields depend on each other.
        None if model.as_socket().is_none() => bytes[12..16].copy_from_slice(&(number + 1).to_ne_bytes()),
        // An IP address on loopback.
        None => bytes[4..8].copy_from_slice(&(127 << 24 | (number + 2)).to_be_bytes()),
    }
    Address::new(model.format(), &bytes)
}
