//! Transports on loopback, stepped by one thread.

mod delivery;
mod failure;
mod footprint;
mod keys;
mod silence;
mod strangers;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use fabric_core::sync::{Deadline, wait_readable};
use fabric_core::{Address, ErrorKind, Info, IoVec};
use fabric_engine::transport::{Full, Payload, PeerId, Route, Sink, Token};
use fabric_engine::{Alarm, Network, Transport};

use super::TcpTransport;
use crate::TcpNetwork;
use crate::recorder::{Frame, Recorder};

/// Only a test that hangs waits this long.
const PATIENCE: Duration = Duration::from_secs(20);

struct Node {
    transport: TcpTransport,
    sink: Recorder,
    /// Everything that was accepted, which keeps the lent payloads alive. A token is an index.
    sent: Vec<Frame>,
}

impl Node {
    /// On an address of its own, so that a call after it has closed reaches no other test.
    fn new() -> Self {
        Self::with_key(&[])
    }

    fn with_key(key: &[u8]) -> Self {
        static HOSTS: AtomicU16 = AtomicU16::new(1);
        let [high, low] = HOSTS.fetch_add(1, Ordering::Relaxed).to_be_bytes();
        Self::open(([127, (std::process::id() % 250 + 1) as u8, high, low], 0).into(), key)
    }

    fn at(address: SocketAddr) -> Self {
        Self::open(address, &[])
    }

    fn open(address: SocketAddr, key: &[u8]) -> Self {
        let mut info = Info { source: Some(address.into()), ..Info::default() };
        info.endpoint.auth_key = key.into();
        let transport = TcpNetwork::new(&info).unwrap().open(&info, Alarm::default()).unwrap();
        Self { transport, sink: Recorder::default(), sent: Vec::new() }
    }

    fn name(&self) -> SocketAddr {
        self.transport.name
    }

    fn introduce(&mut self, to: SocketAddr) -> (PeerId, Route) {
        let address = Address::from(to);
        let peer = self.sink.identify(&address);
        (peer, self.transport.introduce(peer, &address).unwrap())
    }

    /// Sends or lends the next numbered frame, as the engine would, in three segments of which one is null.
    fn try_send(&mut self, to: SocketAddr, header_len: usize, payload_len: usize) -> Result<(), Full> {
        let (peer, route) = self.introduce(to);
        let frame = Frame::numbered(self.sent.len(), header_len, payload_len);
        let (front, back) = frame.payload.split_at(payload_len / 3);
        let segments = [front.into(), IoVec { base: std::ptr::null_mut(), len: 0 }, back.into()];
        let payload = Payload { segments: &segments, len: payload_len };
        // SAFETY: the frame is kept for longer than the transport.
        unsafe {
            if payload_len <= route.copy_max {
                self.transport.send(peer, &frame.header, payload)?;
            } else {
                self.transport.lend(peer, &frame.header, payload, Token(self.sent.len() as u64))?;
            }
        }
        self.sent.push(frame);
        Ok(())
    }

    fn send(&mut self, to: SocketAddr, payload_len: usize) {
        self.try_send(to, 24, payload_len).unwrap();
    }

    /// The tokens of everything that was lent.
    fn loans(&self) -> Vec<Token> {
        let lent = (0..).zip(&self.sent).filter(|(_, frame)| frame.payload.len() > super::COPY_MAX);
        lent.map(|(number, _)| Token(number)).collect()
    }

    fn poll(&mut self) {
        self.transport.poll(&mut self.sink);
    }

    /// Sleeps on the descriptor between polls, so a wake-up that is missed fails the test.
    fn until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = Deadline::after(Some(PATIENCE));
        while !done(self) {
            assert!(!self.transport.arm() || wait_readable(self.transport.descriptor(), deadline), "never woken");
            assert!(!deadline.has_passed(), "woken in vain");
            self.poll();
        }
    }

    fn is_quiet(&mut self) -> bool {
        self.transport.arm() && !wait_readable(self.transport.descriptor(), Deadline::after(Some(Duration::ZERO)))
    }

    fn close(mut self) -> Vec<Frame> {
        let deadline = Deadline::after(Some(PATIENCE));
        self.transport.drain(deadline);
        assert!(!deadline.has_passed(), "closing hangs");
        self.sent
    }

    /// Resets every connection, as a middlebox might.
    fn reset(&mut self) {
        for (_, link) in self.transport.links.iter().filter(|(_, link)| link.is_established) {
            rustix::net::connect_unspec(&link.socket).unwrap();
        }
    }

    fn failure(&mut self) -> (ErrorKind, String) {
        self.until(|node| !node.sink.failures.is_empty());
        let (_, fault, _) = self.sink.failures.remove(0);
        (fault.kind, fault.reason)
    }
}

fn both_until(a: &mut Node, b: &mut Node, mut done: impl FnMut(&mut Node, &mut Node) -> bool) {
    let start = Instant::now();
    while !done(a, b) {
        assert!(start.elapsed() < PATIENCE, "stuck; failures: {:?}, {:?}", a.sink.failures, b.sink.failures);
        a.poll();
        b.poll();
    }
}

/// Each gets exactly what the other has sent, every loan is released, and nobody fails.
fn exchange(a: &mut Node, b: &mut Node) {
    let has_all = |a: &Node, b: &Node| a.sink.frames.len() >= b.sent.len() && a.sink.released.len() >= a.loans().len();
    both_until(a, b, |a, b| has_all(a, b) && has_all(b, a));
    for (a, b) in [(&*a, &*b), (b, a)] {
        assert_eq!(a.sink.frames, b.sent);
        assert_eq!(a.sink.released, a.loans());
        assert_eq!(a.sink.failures, []);
    }
}

fn connected(mut a: Node, mut b: Node) -> (Node, Node) {
    a.send(b.name(), 8);
    exchange(&mut a, &mut b);
    b.send(a.name(), 8);
    exchange(&mut a, &mut b);
    (a, b)
}
