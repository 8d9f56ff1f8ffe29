//! Setting links up. A pair of endpoints has one, whichever of them calls.

use std::fmt::Display;
use std::time::Instant;

use fabric_core::system::random;
use fabric_core::{Address, ErrorKind, Fault, Result};
use fabric_engine::Key;
use zerocopy::FromZeros;

use super::lane::Lane;
use super::link::{Link, LinkId, Stage, Terms};
use super::wire::LaneEnd;
use super::{Report, VerbsTransport};
use crate::connect::{Call, Event, Hello, Objection, Occasion, Path, Refusal};
use crate::device::{QueuePair, Shape};
use crate::{LinkLayer, Mtu, announce, check, name};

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
        let deadline = Instant::now() + self.patience.unwrap_or(self.longest_call);
        let id = self.links.insert(Link::new(address.clone(), random()?, deadline));
        self.by_address.insert(address.clone(), id);
        self.next_review = Some(self.next_review.map_or(deadline, |review| review.min(deadline)));
        Ok(id)
    }

    /// Gives the link a new queue pair in place of its call and any old one, and says what to tell the peer,
    /// whose request it `answers`, if any.
    fn renew(&mut self, id: LinkId, answers: Option<u64>) -> Result<Hello> {
        // The old pair lasts until the new one has a number, which must be another.
        let lane = self.new_lane(self.shape.clone())?;
        self.hang_up(id);
        let (link, port, config) = (&mut self.links[id], &self.port, &self.site.config);
        let hello = Hello {
            link_layer: port.link_layer.code(),
            mtu: config.mtu(port).code() as u8,
            responder_depth: config.depth(port.limits.responder_depth),
            has_global_atomics: port.limits.has_global_atomics.into(),
            session: link.session.into(),
            qp_num: lane.end().qp_num,
            psn: lane.end().psn,
            ..FromZeros::new_zeroed()
        };
        self.by_pair.insert(lane.pair.number, id);
        link.main.replace(lane).and_then(|old| self.by_pair.remove(&old.pair.number));
        Ok(self.membership.sign(hello, Occasion { from: &self.address, to: &link.address, answers }))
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
        let hello = self.renew(id, None)?;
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
            (Event::Answered(hello, path), Stage::Dialing) => self.take_answer(id, call, hello, path),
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
            (Event::WrongKey, _) => return self.lose_to_key(id),
            (Event::Ended(fault), _) => return self.lose(id, fault),
            _ => Ok(()),
        };
        outcome.unwrap_or_else(|error| self.fail(id, error.into_fault()));
    }

    fn take_answer(&mut self, id: LinkId, call: Call, hello: Hello, path: Path) -> Result<()> {
        let link = &self.links[id];
        let occasion = Occasion { from: &link.address, to: &self.address, answers: Some(link.session) };
        match self.membership.vet(&hello, occasion) {
            Err(Objection::WrongKey) => self.lose_to_key(id),
            Err(objection) => self.lose(id, Fault::new(ErrorKind::Protocol, objection.words())),
            Ok(()) => self
                .agree(id, hello, path)
                .and_then(|()| self.switchboard.confirm(call))
                .map(|()| self.establish(id))?,
        }
        Ok(())
    }

    fn lose_to_key(&mut self, id: LinkId) {
        self.fail(id, Key::mismatch(name::place(&self.links[id].address)));
    }

    fn take_call(&mut self, call: Call, from: &Address, hello: Hello, path: Path) {
        // No call of this side will return the error, and a refusal holds only its start.
        let refusal = |reason: &dyn Display| {
            announce(format_args!("refuses {}: {reason}", name::describe(from)));
            Refusal::Because(reason.to_string())
        };
        // Before all else, so that a stranger gets no queue pair and cannot end a peer's link.
        if let Err(objection) = self.membership.vet(&hello, Occasion { from, to: &self.address, answers: None }) {
            let reason = format!("it {}", objection.words());
            // `auto` tries every peer, and goes another way after this.
            let told = if objection == Objection::OtherProvider { Refusal::Because(reason) } else { refusal(&reason) };
            return self
                .switchboard
                .refuse(call, if objection == Objection::WrongKey { Refusal::WrongKey } else { told });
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
        let accepted = self.renew(id, Some(hello.session.get())).and_then(|ours| {
            self.agree(id, hello, path)?;
            self.switchboard.accept(call, ours)
        });
        match accepted {
            Ok(()) => {
                // The caller may start to send at any time, so it is too late to give up early.
                self.links[id].deadline = Some(Instant::now() + self.longest_call);
                self.note_call(id, call, Stage::Accepting);
            }
            Err(error) => {
                self.switchboard.refuse(call, refusal(&error));
                self.fail(id, error.into_fault());
            }
        }
    }

    /// Gives the MTU that both ports have.
    fn check_hello(&self, from: &Address, hello: &Hello) -> Result<Mtu> {
        let fault = || Fault::new(ErrorKind::Protocol, format!("{} names no MTU", name::describe(from)));
        let mtu = Mtu::from_code(hello.mtu.into()).ok_or_else(fault)?;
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
        self.links[id].backlog.shrink_to_fit();
    }
}
