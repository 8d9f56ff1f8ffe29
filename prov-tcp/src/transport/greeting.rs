//! Hellos: which session a connection belongs to, and whether to write on it.

use std::fmt::Display;
use std::net::SocketAddr;

use fabric_core::{ErrorKind, Fault};
use fabric_engine::checkpoint::Lineage;
use fabric_engine::transport::{PeerId, Sink};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use super::TcpTransport;
use super::calling::unreachable;
use super::receive::Stop;
use super::session::{Belief, LinkKey, Session};
use crate::network::seen_from;
use crate::socket;
use crate::wire::{Hello, Role, SEALED_HELLO_LEN, Violation};

/// Links that have been replaced are read to their end, unless they pile up.
const MAX_LINKS_PER_SESSION: usize = 8;

impl TcpTransport {
    /// Reads towards the hello on a link. Afterwards the link may be gone.
    #[cold]
    pub(super) fn hear_hello(&mut self, key: LinkKey, sink: &mut impl Sink) {
        let link = &mut self.links[key];
        let Some(heard) = &mut link.heard else { return };
        let hello = loop {
            let mut bytes = [0; SEALED_HELLO_LEN];
            match socket::read(&link.socket, &mut bytes[..Hello::len(heard) - heard.len()]) {
                Err(Errno::AGAIN) => return,
                Ok(len @ 1..) => heard.extend_from_slice(&bytes[..len]),
                end => return self.stop_reading(key, Stop::Closed(end.err()), sink),
            }
            if let Some(hello) = Hello::decode(heard, self.key.as_ref()).transpose() {
                break hello;
            }
        };
        match (hello, link.peer) {
            (Ok(hello), Some(peer)) => self.take_answer(key, peer, &hello, sink),
            (Ok(hello), None) => self.take_call(key, &hello, sink),
            (Err(violation), Some(_)) => self.stop_reading(key, Stop::Violation(violation), sink),
            (Err(violation @ (Violation::Version(_) | Violation::Key)), None) => {
                self.report_stranger(key, violation);
                self.refuse(key, Role::Unwelcome);
            }
            (Err(violation), None) => self.turn_away(key, violation),
        }
    }

    /// `behaviour` is the rest of a sentence about the caller.
    pub(super) fn turn_away(&mut self, key: LinkKey, behaviour: impl Display) {
        self.report_stranger(key, behaviour);
        self.close_link(key);
    }

    fn report_stranger(&self, key: LinkKey, behaviour: impl Display) {
        let from = self.links[key].remote.map_or_else(|| "an unknown address".to_owned(), |from| from.to_string());
        self.announce(format_args!("dropped a connection from {from}, which {behaviour}"));
    }

    fn refuse(&mut self, key: LinkKey, role: Role) {
        let link = &self.links[key];
        // A caller that misses this calls again.
        let refusal = Hello::refusal(role, self.name, link.remote.unwrap_or(self.name));
        let _ = socket::write(&link.socket, &refusal.encode(self.key.as_ref()));
        self.close_link(key);
    }

    fn take_answer(&mut self, key: LinkKey, peer: PeerId, hello: &Hello, sink: &mut impl Sink) {
        let has_ended = self.peers.has_ended(hello.from_nonce);
        let acquaintance = *self.peers.acquaintance(peer);
        let is_outdated = acquaintance.finds_outdated(&hello.lineage);
        let Some(session) = self.peers.get(peer) else { return };
        let is_ours = hello.to_nonce == session.nonce && [0, hello.from_nonce].contains(&session.peer_nonce);
        if hello.role == Role::Answer && is_ours && !has_ended && !is_outdated {
            self.join(key, peer, hello, sink);
            return;
        }
        let (address, was_writer) = (session.address, session.writer == Some(key));
        let era = self.links[key].era;
        self.close_link(key);
        match hello.role {
            // A call from before a suspension may have been overtaken by a later one.
            Role::Outdated if era > 0 && era == self.history.era() => sink.outdated(peer),
            _ if !was_writer => {}
            // TCP can connect a socket to itself when nobody listens on a local port.
            Role::Call => self.doubt(peer, unreachable(address, Errno::CONNREFUSED)),
            // It was said before a suspension, and has been overtaken.
            _ if is_ours && acquaintance.has_seen_beyond(&hello.lineage) => self.replace_writer(peer, true, None),
            _ if is_outdated => self.distrust(peer, Lineage::refusal(address)),
            _ => self.distrust(peer, restarted(address)),
        }
    }

    fn take_call(&mut self, key: LinkKey, hello: &Hello, sink: &mut impl Sink) {
        let is_first = hello.to_nonce == 0;
        if !matches!(hello.role, Role::Call | Role::Pause) || is_first && (hello.start, hello.received) != (0, 0) {
            return self.turn_away(key, Violation::Malformed("a hello that opens no session"));
        }
        // Whoever is called by a holder of the key could otherwise pass that call on, and speak in its name.
        let is_called = |own: SocketAddr| (own.ip(), own.port()) == (hello.to.ip(), hello.to.port());
        if self.key.is_some()
            && !is_called(self.name)
            && !socket::local_address(&self.links[key].socket).is_ok_and(is_called)
        {
            return self.turn_away(key, format_args!("passed on a call that was sealed for {}", hello.to));
        }
        let address = seen_from(self.links[key].remote.unwrap_or(self.name), hello.from);
        if address == self.name {
            self.report_stranger(key, format_args!("has this endpoint's own address and called it as {}", hello.to));
            return self.refuse(key, Role::Refusal);
        }
        let peer = sink.identify(&address.into());
        if self.peers.acquaintance(peer).finds_outdated(&hello.lineage) {
            // A call from before a suspension that has been overtaken looks the same, which its caller knows.
            return self.refuse(key, Role::Outdated);
        }
        if is_first && self.peers.get(peer).is_some_and(|session| session.peer_nonce != hello.from_nonce) {
            // What a predecessor at that address sent comes first.
            self.read_remains(peer, sink);
        }
        if self.peers.has_ended(hello.from_nonce) {
            return self.refuse(key, Role::Refusal);
        }
        match self.peers.get(peer) {
            Some(session) if session.is_beyond_saving() && session.peer_nonce == hello.from_nonce => {
                return self.refuse(key, Role::Refusal);
            }
            Some(session)
                if [0, session.nonce].contains(&hello.to_nonce)
                    && [0, hello.from_nonce].contains(&session.peer_nonce)
                    && !session.is_beyond_saving() => {}
            _ if !is_first => return self.refuse(key, Role::Refusal),
            _ => {
                self.fail(peer, restarted(address), sink);
                self.peers.insert(peer, Session::new(address, hello.to));
            }
        }
        self.newcomers.retain(|&newcomer| newcomer != key);
        let link = &mut self.links[key];
        (link.peer, link.rank) = (Some(peer), (hello.generation, hello.from_nonce));
        self.peers.get(peer).into_iter().for_each(|session| session.links.push(key));
        match (self.join(key, peer, hello, sink), hello.role) {
            (false, _) => {}
            (true, Role::Pause) => self.take_pause(key, peer, hello.lineage.era()),
            (true, _) => self.choose_writer(key, peer),
        }
    }

    /// Lets the link feed the session. Returns `false` if that ended the session instead.
    fn join(&mut self, key: LinkKey, peer: PeerId, hello: &Hello, sink: &mut impl Sink) -> bool {
        let Some(session) = self.peers.get(peer) else { return false };
        let checked = if hello.start > session.inbound.received() {
            Err(Violation::Malformed("a hello that skips part of its stream"))
        } else {
            session.outbound.acknowledge(hello.received, |token| sink.released(token))
        };
        if let Err(violation) = checked {
            // The peer knows the session, and more of it than this side does.
            if self.history.has_resumed() {
                sink.outdated(peer);
            }
            self.stop_reading(key, Stop::Violation(violation), sink);
            return false;
        }
        (session.peer_nonce, session.unanswered_calls) = (hello.from_nonce, 0);
        session.generation = session.generation.max(hello.generation);
        // A hello from before its pause may still be heard after that.
        session.absence.take_if(|absence| !absence.0.is_announced() || hello.lineage.era() > absence.1);
        let link = &mut self.links[key];
        (link.heard, link.position) = (None, hello.start);
        if std::mem::take(&mut session.is_awaited) {
            sink.connected(peer);
        }
        self.peers.acquaintance(peer).note(&hello.lineage);
        true
    }

    /// Answers the call on `key`, unless the session has a better link. The peer ranks them alike.
    fn choose_writer(&mut self, key: LinkKey, peer: PeerId) {
        let lineage = self.peers.acquaintance(peer).present(&self.history);
        let Some(session) = self.peers.get(peer) else { return };
        if self.leaving.is_some() {
            if session.belief == Belief::None {
                session.belief = Belief::Present;
            }
            return;
        }
        let former = session.writer.map(|former| (former, &self.links[former]));
        let mut spent = session.links.iter().copied().find(|&other| other != key && Some(other) != session.writer);
        spent = spent.filter(|_| session.links.len() > MAX_LINKS_PER_SESSION);
        let is_better = former.is_none_or(|(_, link)| !link.is_established || link.rank < self.links[key].rank);
        if is_better {
            match former {
                Some((_, link)) if link.is_established => _ = shutdown(&link.socket, Shutdown::Write),
                Some((unused, _)) => spent = Some(unused),
                None => {}
            }
            session.write_on(key, &mut self.links[key], Role::Answer, lineage, self.key.as_ref());
            self.push(peer);
        }
        spent.into_iter().for_each(|spent| self.close_link(spent));
    }
}

fn restarted(address: SocketAddr) -> Fault {
    Fault::new(
        ErrorKind::ConnectionReset,
        format!("the peer at {address} has restarted, or has given this endpoint up"),
    )
}
