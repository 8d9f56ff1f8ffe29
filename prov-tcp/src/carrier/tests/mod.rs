//! Carriers on loopback, stepped by one thread. They have no progress thread.

mod addresses;
mod delivery;
mod failure;
mod footprint;
mod silence;
mod strangers;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use fabric_core::sync::{Deadline, wait_readable};
use fabric_core::{ErrorKind, Info, IoVec};
use fabric_engine::carrier::{Calls, Cause, ConnectionId, Full, Payload, SMALL_PAYLOAD_LEN, Token};
use fabric_engine::{Carrier, Timer};

use super::connection::{Connection, State};
use super::{COPY_MAX, TcpCarrier};
use crate::recorder::{Frame, Recorder, Remains, Salvaged};
use crate::{TcpNetwork, socket};

/// Only a test that hangs waits this long.
const PATIENCE: Duration = Duration::from_secs(20);

/// The connection of a node that has only one.
const ONLY: ConnectionId = ConnectionId(0);

struct Node {
    carrier: TcpCarrier,
    sink: Recorder,
    sent: Vec<Frame>,
    loans: Vec<Token>,
}

impl Node {
    /// Each has its own address, so that a call to one that has closed reaches no other test.
    fn new() -> Self {
        static HOSTS: AtomicU16 = AtomicU16::new(1);
        let [high, low] = HOSTS.fetch_add(1, Ordering::Relaxed).to_be_bytes();
        Self::at(([127, (std::process::id() % 250 + 1) as u8, high, low], 0).into())
    }

    fn at(address: SocketAddr) -> Self {
        let info = Info { source: Some(address.into()), ..Info::default() };
        let carrier = TcpNetwork::new(&info).unwrap().carrier(&info, Timer::default()).unwrap();
        Self { carrier, sink: Recorder::default(), sent: Vec::new(), loans: Vec::new() }
    }

    fn name(&self) -> SocketAddr {
        self.carrier.name
    }

    fn only(&self) -> &Connection {
        &self.carrier.connections[ONLY.index()]
    }

    /// Returns once the connection has opened.
    fn dial(&mut self, to: SocketAddr) -> ConnectionId {
        self.dial_from(to, None)
    }

    fn dial_from(&mut self, to: SocketAddr, from: Option<&fabric_core::Address>) -> ConnectionId {
        let (connection, count) = (self.carrier.dial(&to.into(), from).unwrap(), self.sink.opened.len());
        self.until(|node| node.sink.opened[count..] == [connection]);
        connection
    }

    /// Sends or lends the next numbered frame, as the engine would, in three segments of which one is null.
    fn try_send(&mut self, connection: ConnectionId, header_len: usize, payload_len: usize) -> Result<(), Full> {
        let (frame, token) = (Frame::numbered(self.sent.len(), header_len, payload_len), Token(self.sent.len() as u64));
        let (front, back) = frame.payload.split_at(payload_len / 3);
        let segments = [front.into(), IoVec { base: std::ptr::null_mut(), len: 0 }, back.into()];
        let payload = Payload { segments: &segments, len: payload_len };
        // SAFETY: the frame is kept for longer than the carrier.
        unsafe {
            if payload_len > COPY_MAX || self.carrier.send(connection, &frame.header, payload).is_err() {
                if payload_len <= SMALL_PAYLOAD_LEN {
                    return Err(Full);
                }
                self.carrier.lend(connection, &frame.header, payload, token)?;
                self.loans.push(token);
            }
        }
        self.sent.push(frame);
        Ok(())
    }

    fn send(&mut self, payload_len: usize) {
        self.try_send(ONLY, 24, payload_len).unwrap();
    }

    fn poll(&mut self) {
        self.carrier.poll(&mut self.sink);
    }

    /// Sleeps on the descriptor between polls, and flushes when the timer would. So a wake-up that is missed
    /// fails the test.
    fn until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = Deadline::after(Some(PATIENCE));
        while !done(self) {
            assert!(!deadline.has_passed(), "never woken, or in vain; ends: {:?}", self.sink.ends);
            let timer = self.carrier.chores.due().map(|at| at.saturating_duration_since(Instant::now()));
            let alarm = timer.map_or(deadline, |delay| Deadline::after(Some(delay)));
            if !self.carrier.arm() || wait_readable(self.carrier.descriptor(), alarm) {
                self.poll();
            } else {
                self.carrier.flush();
            }
        }
    }

    fn is_quiet(&mut self) -> bool {
        self.carrier.arm() && !wait_readable(self.carrier.descriptor(), Deadline::after(Some(Duration::ZERO)))
    }

    fn close(&mut self, connection: ConnectionId) -> Vec<Salvaged> {
        let mut remains = Remains::default();
        self.carrier.close(connection, &mut remains);
        self.sink.abandon(connection);
        remains.0
    }

    /// Resets its connection, as a middlebox might.
    fn reset(&self) {
        rustix::net::connect_unspec(&self.only().socket).unwrap();
    }

    /// Waits for the next connection to end.
    fn end(&mut self) -> (Cause, ErrorKind, String) {
        self.until(|node| !node.sink.ends.is_empty());
        let (_, end, _) = self.sink.ends.remove(0);
        (end.cause, end.fault.kind, end.fault.reason)
    }
}

fn both_until(a: &mut Node, b: &mut Node, mut done: impl FnMut(&mut Node, &mut Node) -> bool) {
    let start = Instant::now();
    while !done(a, b) {
        assert!(start.elapsed() < PATIENCE, "stuck; ends: {:?}, {:?}", a.sink.ends, b.sink.ends);
        a.poll();
        b.poll();
    }
}

/// Each gets exactly what the other has sent, every loan is released, and nothing ends.
fn exchange(a: &mut Node, b: &mut Node) {
    let has_all = |a: &Node, b: &Node| a.sink.frames.len() >= b.sent.len() && a.sink.released.len() >= a.loans.len();
    both_until(a, b, |a, b| has_all(a, b) && has_all(b, a));
    for (a, b) in [(&*a, &*b), (b, a)] {
        let mut released = a.sink.released.clone();
        released.sort_by_key(|token| token.0);
        assert_eq!((&a.sink.frames, &released), (&b.sent, &a.loans));
        assert!(a.sink.ends.is_empty(), "{:?}", a.sink.ends);
    }
}

fn ping_pong(a: &mut Node, b: &mut Node) {
    a.send(8);
    exchange(a, b);
    b.send(8);
    exchange(a, b);
}

/// The first has dialled the second, and each has sent one frame.
fn connected(mut a: Node, mut b: Node) -> (Node, Node) {
    a.dial(b.name());
    ping_pong(&mut a, &mut b);
    (a, b)
}

fn pair() -> (Node, Node) {
    connected(Node::new(), Node::new())
}

fn has_ipv6() -> bool {
    let has_it = std::net::TcpListener::bind("[::1]:0").is_ok();
    if !has_it {
        test_support::skip("this host has no IPv6 loopback");
    }
    has_it
}

/// Runs `test` in a namespace whose send buffers have no more than `len` bytes.
fn with_send_buffers(len: usize, test: impl FnOnce()) {
    test_support::run_isolated(60, || {
        match std::fs::write("/proc/sys/net/ipv4/tcp_wmem", format!("4096 4096 {len}")) {
            Ok(()) => test(),
            Err(error) => test_support::skip(format!("cannot shrink the namespace's socket buffers: {error}")),
        }
    });
}
