//! A carrier's NIC, and its connections from their start to their end.

use std::collections::VecDeque;
use std::sync::Arc;

use fabric_core::{Address, AddressFormat, ErrorKind, Fault, Result};
use fabric_engine::Watcher;
use fabric_engine::carrier::{Cause, End, Sink, Token};
use hashbrown::HashMap;
use rustix::io::Errno;

use super::bounce::BouncePool;
use super::frames::{FRAMING_LEN, Loan};
use super::jobs::Job;
use crate::address::GniAddress;
use crate::memory::Lease;
use crate::ugni::{Connection, MailboxShape, Name, News, Nic, NicAttr, Objection, Return};
use crate::{Config, DomainOps, Knob, Tuning};

/// The NIC comes first, so that it has stopped before any memory is given back.
pub(super) struct Attached {
    pub nic: Nic,
    /// By the connection's number.
    pub states: Vec<State>,
    pub exposures: HashMap<(Connection, Token), Lease>,
    /// The connections whose loans wait for credits.
    pub lending: Vec<Connection>,
    /// What the next poll reports or does.
    opened: Vec<Connection>,
    pub released: Vec<(Connection, Token)>,
    pub unposted: Vec<Connection>,
    /// Registered by enabling.
    pub bounce: Option<BouncePool>,
    format: AddressFormat,
    pub tuning: Tuning,
    pub domain: Arc<DomainOps>,
}

/// All that is under way on one connection.
#[derive(Default)]
pub(super) struct State {
    /// The engine knows of it, and not of its end.
    pub is_open: bool,
    /// Whom this side has dialled.
    dialled: Option<Name>,
    /// Why this side has shut it down.
    pub end: Option<Box<End>>,
    pub loan: Option<Loan>,
    /// What is still to come of a frame that has begun to arrive.
    pub due: usize,
    pub jobs: VecDeque<Job>,
}

impl Attached {
    pub fn new(
        domain: Arc<DomainOps>,
        cdm_id: Option<u32>,
        tuning: Tuning,
        format: AddressFormat,
        watcher: Watcher,
    ) -> Result<Self> {
        let Config { node, credentials, faults, timing, .. } = domain.config();
        let (tx_queue_len, rx_queue_len) = (tuning.get(Knob::TxQueueSize), tuning.get(Knob::RxQueueSize));
        let message_len = tuning.get(Knob::MailboxMessageSize) + FRAMING_LEN as u32;
        let mailbox = MailboxShape { credits: tuning.get(Knob::MailboxCredits), message_len };
        let attr = NicAttr { node, cdm_id, credentials, mailbox, tx_queue_len, rx_queue_len, faults, timing };
        let nic = Nic::attach(attr, move || watcher.wake())?;
        let (states, exposures, lending, opened, released, unposted, bounce) = Default::default();
        Ok(Self { nic, states, exposures, lending, opened, released, unposted, bounce, format, tuning, domain })
    }

    pub fn enable(&mut self) -> Result<()> {
        if self.bounce.is_none() {
            self.bounce = Some(BouncePool::register(&self.domain)?);
        }
        Ok(())
    }

    pub fn state(&mut self, connection: Connection) -> &mut State {
        if self.states.len() <= connection.index() {
            self.states.resize_with(connection.index() + 1, State::default);
        }
        &mut self.states[connection.index()]
    }

    pub fn connections(&self) -> usize {
        self.states.iter().filter(|state| state.is_open).count()
    }

    pub fn knob(&self, knob: Knob) -> usize {
        self.tuning.get(knob) as usize
    }

    /// Who is at the other end, as the subject of a sentence.
    pub fn describe(&self, connection: Connection) -> String {
        let cookie = self.domain.config().credentials.cookie;
        match self.states[connection.index()].dialled.or_else(|| self.nic.peer(connection)) {
            Some(name) => format!("the peer at {}", GniAddress { name, cookie }.spell(self.format)),
            None => format!("a caller of {}", self.nic.name()),
        }
    }

    /// A fault, with what it takes to meet it again if it was injected.
    pub fn replayable(&self, fault: Fault) -> Fault {
        let faults = self.domain.config().faults;
        let replay = format!("to replay the injected faults, run with FI_GNI_SIM_SEED={}", faults.seed);
        if faults.transaction_errors > 0.0 { fault.remedy(replay) } else { fault }
    }

    pub fn dial(&mut self, to: &Address) -> Result<Connection, Box<End>> {
        let GniAddress { name, cookie } =
            GniAddress::read("address", to).map_err(|error| End::new(Cause::Fatal, error.into_fault()))?;
        let own_cookie = self.domain.config().credentials.cookie;
        if cookie != own_cookie {
            let fault =
                Fault::value(ErrorKind::AccessDenied, "the peer's cookie", format!("{cookie:#x}"), "is another job's");
            return Err(End::new(Cause::Fatal, fault.accepted(format!("{own_cookie:#x}"))));
        }
        let connection = self.nic.connect(name).map_err(|error| {
            let cause = match Errno::from_io_error(&error) {
                Some(Errno::CONNREFUSED | Errno::ACCESS) => Cause::Refused,
                Some(
                    Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC | Errno::TOOMANYREFS,
                ) => Cause::Shortage,
                _ => Cause::Unreachable,
            };
            End::new(cause, Fault::system(format_args!("{to} is out of reach: cannot reach {name}"), error))
        })?;
        *self.state(connection) = State { is_open: true, dialled: Some(name), ..State::default() };
        self.opened.push(connection);
        Ok(connection)
    }

    pub fn poll(&mut self, sink: &mut impl Sink) {
        for connection in self.opened.drain(..) {
            sink.opened(connection.into());
        }
        self.nic.progress();
        for connection in self.take_events(Nic::tx_event).into_iter().chain(std::mem::take(&mut self.unposted)) {
            self.step_jobs(connection, sink);
        }
        while let Some(news) = self.nic.news() {
            match news {
                News::Accepted(connection) => {
                    self.state(connection).is_open = true;
                    sink.accepted(connection.into(), None);
                }
                News::Ended(connection, objection) => {
                    self.nic.smsg_flush(connection);
                    self.receive(connection, sink);
                    if self.state(connection).is_open {
                        let end = self.explain_end(connection, objection);
                        self.report_end(connection, end, sink);
                    }
                }
            }
        }
        for connection in self.take_events(Nic::rx_event) {
            self.receive(connection, sink);
        }
        for connection in std::mem::take(&mut self.lending) {
            self.continue_loan(connection);
        }
        for (connection, token) in self.released.drain(..) {
            sink.released(connection.into(), token);
        }
    }

    pub fn arm(&self) -> bool {
        self.opened.is_empty() && self.released.is_empty() && self.unposted.is_empty() && self.nic.arm()
    }

    /// The connections that a hardware queue has events for. After an overrun that is all of them.
    fn take_events(&mut self, next: fn(&mut Nic) -> Result<Connection, Return>) -> Vec<Connection> {
        let mut connections = Vec::new();
        loop {
            match next(&mut self.nic) {
                Ok(connection) => connections.push(connection),
                Err(Return::NotDone) => break,
                Err(_) => {
                    self.domain.counts.overruns.add_one();
                    connections.extend((0..self.states.len() as u32).map(Connection));
                }
            }
        }
        connections.dedup();
        connections
    }

    fn explain_end(&mut self, connection: Connection, objection: Option<Objection>) -> Box<End> {
        if let Some(end) = self.state(connection).end.take() {
            return end;
        }
        let peer = self.describe(connection);
        let Some(objection) = objection else {
            return End::new(
                Cause::Closed,
                Fault::new(ErrorKind::ConnectionReset, format!("{peer} has closed or died")),
            );
        };
        let (cause, kind) = match objection {
            Objection::Foreign | Objection::OtherVersion | Objection::OtherJob
                if self.state(connection).dialled.is_some() =>
            {
                (Cause::Refused, ErrorKind::ConnectionRefused)
            }
            _ => (Cause::Fatal, ErrorKind::Protocol),
        };
        End::new(cause, Fault::new(kind, format!("{peer} {objection}")))
    }

    /// The last that the engine hears of a connection.
    pub fn report_end(&mut self, connection: Connection, end: Box<End>, sink: &mut impl Sink) {
        for (_, token) in self.released.extract_if(.., |(on, _)| *on == connection) {
            sink.released(connection.into(), token);
        }
        let state = self.state(connection);
        (state.is_open, state.loan) = (false, None);
        sink.ended(connection.into(), end);
    }

    pub fn close(&mut self, connection: Connection) {
        self.nic.disconnect(connection);
        self.opened.retain(|&it| it != connection);
        self.released.retain(|&(on, _)| on != connection);
        self.exposures.retain(|&(on, _), _| on != connection);
        self.lending.retain(|&it| it != connection);
        for job in std::mem::take(self.state(connection)).jobs {
            self.retire(job);
        }
    }
}
