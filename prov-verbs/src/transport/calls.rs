//! Setting links up. A pair of endpoints has one, whichever of them calls.

use std::time::Instant;

use fabric_core::log::Throttle;
use fabric_core::{Address, Error, ErrorKind, Fault, Result};

use super::lane::Lane;
use super::link::{Link, LinkId, Stage, Terms};
use super::wire::LaneEnd;
use super::{Report, VerbsTransport};
use crate::connect::{Call, Event, Hello, Path, Refusal};
use crate::device::{QueuePair, Shape};
use crate::{LinkLayer, Mtu, check, name, one_fault, random};

const MAX_REDIALS: u8 = 4;

pub(super) fn random_psn() -> Result<u32> {
    Ok(random()? as u32 & 0xff_ffff)
}

impl VerbsTransport {
    pub(super) fn new_lane(&mut self, shape: Shape) -> Result<Lane> {
        self.lanes_made += 1;
        // One place is kept for the request that ends the lane.
        let depth = shape.cap.max_send_wr - 1;
        let pair = QueuePair::new(shape)?;
        self.shape.cap.max_inline_data = self.shape.cap.max_inline_data.min(pair.inline_max as u32);
        Ok(Lane::new(pair, random_psn()?, depth, self.lanes_made))
    }

    fn new_link(&mut self, address: &Address) -> Result<LinkId> {
        self.outage.clone().map_or(Ok(()), Err)?;
        let deadline = Instant::now() + self.patience.unwrap_or_else(|| self.switchboard.patience());
        let id = self.links.insert(Link::new(address.clone(), random()?, deadline));
        self.by_address.insert(address.clone(), id);
        self.next_review = Some(self.next_review.map_or(deadline, |review| review.min(deadline)));
        Ok(id)
    }

    /// Gives the link a new queue pair in place of its call and any old one, and says what to tell the peer.
    fn renew(&mut self, id: LinkId) -> Result<Hello> {
        // The old pair lasts until the new one has a number, which must be another.
        let lane = self.new_lane(self.shape.clone())?;
        self.hang_up(id);
        let (link, port, config) = (&mut self.links[id], &self.port, &self.site.config);
        let mut name = [0; 32];
        name[..self.address.as_bytes().len()].copy_from_slice(self.address.as_bytes());
        let hello = Hello {
            protocol: protocol(self.patience.is_some()),
            link_layer: port.link_layer.code(),
            mtu: config.mtu(port).code() as u8,
            responder_depth: config.depth(port.limits.responder_depth),
            has_global_atomics: port.limits.has_global_atomics.into(),
            session: link.session.into(),
            qp_num: lane.end().qp_num,
            psn: lane.end().psn,
            name,
        };
        self.by_pair.insert(lane.pair.number, id);
        link.main.replace(lane).and_then(|old| self.by_pair.remove(&old.pair.number));
        Ok(hello)
    }

    pub(super) fn hang_up(&mut self, id: LinkId) {
        if let Some(call) = self.links[id].call.take() {
            self.by_call.remove(&call);
            self.switchboard.hang_up(call);
        }
    }

    fn note_call(&mut self, id: LinkId, call: Call, stage: Stage) {
        (self.links[id].call, self.links[id].stage) = (Some(call), stage);
        self.by_call.insert(call, id);
    }

    pub(super) fn dial(&mut self, address: &Address) -> Result<LinkId> {
        let id = self.new_link(address)?;
        let outcome = self.redial(id);
        if outcome.is_err() {
            self.abandon(id);
        }
        self.set_timer();
        outcome.map(|()| id)
    }

    fn redial(&mut self, id: LinkId) -> Result<()> {
        let hello = self.renew(id)?;
        let call = self.switchboard.dial(&self.links[id].address, hello)?;
        self.note_call(id, call, Stage::Dialing);
        Ok(())
    }

    pub(super) fn take_event(&mut self, call: Call, event: Event) {
        if let Event::Called(from, hello, path) = event {
            return self.take_call(call, &from, hello, path);
        }
        let Some(&id) = self.by_call.get(&call) else { return };
        let link = &mut self.links[id];
        let outcome = match (event, link.stage) {
            (Event::Answered(hello, path), Stage::Dialing) => {
                self.agree(id, hello, path).and_then(|()| self.switchboard.confirm(call)).map(|()| self.establish(id))
            }
            (Event::Confirmed, Stage::Accepting) => return self.establish(id),
            (Event::Crossed, Stage::Dialing) => {
                link.stage = Stage::Yielding;
                return self.hang_up(id);
            }
            (Event::Stale, Stage::Dialing) if link.redials < MAX_REDIALS => {
                link.redials += 1;
                self.redial(id)
            }
            (Event::Stale, _) => {
                let reason = "has refused the connection as a stale one";
                return self.lose(id, Fault::new(ErrorKind::ConnectionRefused, reason));
            }
            (Event::Ended(fault), _) => return self.lose(id, fault),
            _ => Ok(()),
        };
        outcome.unwrap_or_else(|error| self.fail(id, one_fault(error)));
    }

    fn take_call(&mut self, call: Call, from: &Address, hello: Hello, path: Path) {
        // No call of this side will return the error, and a refusal holds only its start.
        let refusal = |error: &Error| {
            static LINES: Throttle = Throttle::new();
            LINES.announce(format_args!("verbs refuses {}: {error}", name::describe(from)));
            Refusal::Because(error.to_string())
        };
        // `auto` tries every peer, and goes another way after this.
        if hello.protocol != protocol(self.patience.is_some()) {
            return self.switchboard.refuse(call, Refusal::Because("it is of another provider".to_owned()));
        }
        if let Err(error) = self.check_hello(from, &hello) {
            return self.switchboard.refuse(call, refusal(&error));
        }
        if let Some(&id) = self.by_address.get(from) {
            let link = &self.links[id];
            let is_repeat = link.terms.is_some_and(|terms| terms.theirs.session == hello.session);
            if is_repeat || link.stage == Stage::Dialing && self.address.as_bytes() < from.as_bytes() {
                return self.switchboard.refuse(call, Refusal::Crossed);
            }
            if !matches!(link.stage, Stage::Dialing | Stage::Yielding) {
                self.lose(id, Fault::new(ErrorKind::ConnectionReset, "has started afresh"));
                self.close_failed();
            }
        }
        let id = match self.by_address.get(from).copied().map_or_else(|| self.new_link(from), Ok) {
            Ok(id) => id,
            Err(error) => return self.switchboard.refuse(call, refusal(&error)),
        };
        let accepted = self.renew(id).and_then(|ours| {
            self.agree(id, hello, path)?;
            self.switchboard.accept(call, ours)
        });
        match accepted {
            Ok(()) => {
                // The caller may start to send at any time, so it is too late to give up early.
                self.links[id].deadline = Some(Instant::now() + self.switchboard.patience());
                self.note_call(id, call, Stage::Accepting);
            }
            Err(error) => {
                self.switchboard.refuse(call, refusal(&error));
                self.fail(id, one_fault(error));
            }
        }
    }

    /// Gives the MTU that both ports have.
    fn check_hello(&self, from: &Address, hello: &Hello) -> Result<Mtu> {
        let is_ours = hello.protocol == protocol(self.patience.is_some()) && *from != self.address;
        let fault =
            || Fault::new(ErrorKind::Protocol, format!("{from} and {} are of different providers", self.address));
        let mtu = Mtu::from_code(hello.mtu.into()).filter(|_| is_ours).ok_or_else(fault)?;
        let shared = check::pairing(&self.port, name::describe(from), LinkLayer::from_code(hello.link_layer), mtu)?;
        Ok(shared.min(self.site.config.mtu(&self.port)))
    }

    fn agree(&mut self, id: LinkId, theirs: Hello, path: Path) -> Result<()> {
        let path = Path { mtu: self.check_hello(&self.links[id].address, &theirs)?.min(path.mtu), ..path };
        let (link, config) = (&mut self.links[id], &self.site.config);
        let initiator_depth = config.depth(self.port.limits.initiator_depth).min(theirs.responder_depth);
        let terms = link.terms.insert(Terms { theirs, path, initiator_depth });
        let lane = link.main.as_mut().ok_or(ErrorKind::NotConnected)?;
        terms.connect(&mut lane.pair, lane.psn, LaneEnd { qp_num: theirs.qp_num, psn: theirs.psn }, &self.port, config)
    }

    pub(super) fn establish(&mut self, id: LinkId) {
        (self.links[id].stage, self.links[id].deadline) = (Stage::Ready, None);
        self.reports.push_back((id, Report::Connected));
        self.advance(id);
    }
}

/// An endpoint under another transport's IP port must not be taken for one that owns that port.
fn protocol(is_beside_another: bool) -> [u8; 4] {
    if is_beside_another { *b"rfa1" } else { *b"rfv1" }
}
