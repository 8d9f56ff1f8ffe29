//! Carrying out what the sessions' machine asks for, and giving it its time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fabric_core::log::{self, Level, Subsystem, Throttle};

use super::peers::Path;
use super::siblings::Siblings;
use super::{Engine, State};
use crate::carrier::{Calls, Dispatcher, Mail, Payload, Salvage, Token};
use crate::host;
use crate::peer::{Action, Connection, Control, Dial, Established, Hello, Outlet, PeerId, Sessions};
use crate::progress::Watcher;

/// How soon the progress thread takes over a handshake from an application that does not poll.
const SOON: Duration = Duration::from_micros(200);
/// How often a carrier is asked whether the other host has a last word.
const DELIVERY_CHECK: Duration = Duration::from_millis(1);
/// Where the engine acknowledges, it does so after this much, or this long after the first that it owes.
const ACK_UNITS: u64 = 256 << 10;
const ACK_DELAY: Duration = Duration::from_millis(10);
/// How often a rail that could not be resumed is tried again.
const REVIVAL_PERIOD: Duration = Duration::from_secs(1);
const WARM_PEERS: usize = 8;
/// Most programs poll by then, and are disturbed by each look that the progress thread takes.
const HELP_DELAY: Duration = Duration::from_millis(1);

/// What no call can return, such as a stranger's visit, is announced at this pace.
static LINES: Throttle = Throttle::new();

pub(super) struct Driver {
    pub(super) watcher: Watcher,
    /// Whether the progress thread polls for as long as that is needed.
    pub(super) thread_polls: bool,
    /// Whether there is no progress thread, so that each poll must look at the time.
    is_on_its_own: bool,
    /// The connections whose delivery the machine waits for, and those to shut down when no access is under way.
    delivering: Vec<Connection>,
    draining: Vec<(PeerId, Connection)>,
    /// Whether calls are wanted for their own sake, and whether the carriers take them.
    pub(super) listens: bool,
    pub(super) takes_calls: bool,
    pub(super) revive_at: Option<Instant>,
    pub(super) siblings: Option<Siblings>,
}

/// The peers that are owed an acknowledgement.
#[derive(Default)]
pub(super) struct Acknowledgements {
    owed: Vec<PeerId>,
    due: Option<Instant>,
    /// The peers that have lately sent one. Their streams keep their buffers.
    warm: VecDeque<PeerId>,
}

/// The salvage of a connection that carried no stream.
struct Nothing;

impl Salvage for Nothing {
    fn begin(&mut self, _header: &[u8], _len: usize) {}
    fn absorb(&mut self, _bytes: &[u8]) {}
    fn lent(&mut self, _token: Token) {}
}

/// Sends hellos while there is room, and says whether that was all.
fn send_all(outlet: Outlet<'_>, hellos: &mut VecDeque<Vec<u8>>) -> bool {
    while let Some(hello) = hellos.front() {
        let payload = Payload { segments: &[hello[..].into()], len: hello.len() };
        // SAFETY: the hello is borrowed for the call.
        if unsafe { outlet.carrier.send(outlet.id, &Control::HELLO, payload) }.is_err() {
            return false;
        }
        outlet.carrier.flush();
        hellos.pop_front();
    }
    true
}

impl Driver {
    pub(super) fn new(watcher: Watcher) -> Self {
        let (delivering, draining) = Default::default();
        Self {
            watcher,
            thread_polls: false,
            is_on_its_own: false,
            delivering,
            draining,
            listens: true,
            takes_calls: true,
            revive_at: None,
            siblings: None,
        }
    }

    pub(super) fn calls(&self) -> Calls {
        if self.takes_calls { Calls::Accept } else { Calls::Refuse }
    }
}

impl State {
    /// The machine, for an event. What it asks for is done before the call ends.
    pub(super) fn sessions(&mut self) -> &mut Sessions {
        self.needs_driving = true;
        &mut self.peers.sessions
    }

    #[inline(never)]
    pub(super) fn owe_acknowledgement(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        if !std::mem::replace(&mut peer.is_owed_ack, true) {
            self.acknowledgements.owed.push(id);
            self.needs_driving |= self.acknowledgements.due.is_none();
        }
        self.needs_driving |= peer.stream.received - peer.stream.told >= ACK_UNITS;
    }

    pub(super) fn take_acknowledgement(&mut self, id: PeerId, position: u64) {
        let mut released = Vec::new();
        if !self.peers[id].stream.acknowledge(position, |token| released.push(token)) {
            self.violation(id, "acknowledged what was never sent");
        }
        self.release_all(released);
        let warm = &mut self.acknowledgements.warm;
        if !warm.contains(&id) {
            warm.push_back(id);
        }
        if warm.len() > WARM_PEERS
            && let Some(peer) = warm.pop_front().and_then(|cold| self.peers.get_mut(cold))
        {
            peer.stream.shrink();
        }
    }

    pub(super) fn release_all(&mut self, tokens: Vec<Token>) {
        for token in tokens {
            self.released(token);
        }
    }
}

impl Engine {
    /// Does what has become due, and looks into what a watcher has told of. Returns whether it polled.
    pub(crate) fn tend(&mut self) -> bool {
        let now = host::now();
        let is_due = self.state.peers.sessions.poll_timeout().is_some_and(|at| at <= now);
        // A peer is judged only once all that it has said has been heard.
        let looks = self.driver.watcher.take_event() | is_due;
        if looks {
            self.take_mail();
            self.transport.routes.rouse();
            self.transport.poll(&mut self.state);
            self.carry_out_actions();
        }
        self.state.sessions().handle_timeout(now);
        looks
    }

    /// Whether polls are needed that the application may never make.
    pub(crate) fn needs_polls(&self) -> bool {
        let is_behind = |&peer: &PeerId| {
            let peer = &self.state.peers[peer];
            peer.stream.has_unsent() || peer.first_injects.is_some() || peer.waits_for_device()
        };
        let needs_driving = !(self.transport.unsent.is_empty() && self.driver.draining.is_empty());
        // A payload in the stream would leave with no further call.
        let has_offers = |&peer: &PeerId| self.state.peers[peer].stripes.as_ref().is_some_and(|it| it.has_offers());
        needs_driving
            || self.state.is_interrupted
            || self.state.striping.iter().any(has_offers)
            || self.state.peers.sessions.awaits_input()
            || self.state.ready.iter().any(is_behind)
    }

    /// Has the progress thread see whether it [is needed](Self::needs_polls).
    pub(super) fn call_thread(&self) {
        if !self.driver.thread_polls {
            self.driver.watcher.set(HELP_DELAY);
        }
    }

    /// The application polls, so the peers that interrupted need the progress thread no longer.
    pub(crate) fn end_interrupt(&mut self) {
        self.state.is_interrupted = false;
    }

    /// Says whether the progress thread goes on polling.
    pub(crate) fn set_thread_polls(&mut self, thread_polls: bool) {
        self.driver.thread_polls = thread_polls;
    }

    /// As [`Carrier::arm`](crate::Carrier::arm).
    pub(crate) fn arm(&mut self) -> bool {
        let must_watch_clock = self.driver.is_on_its_own && self.state.peers.sessions.poll_timeout().is_some();
        !must_watch_clock && self.transport.arm()
    }

    /// From now on only the peers that it has are let in again, and those only after a suspension or on their rails.
    pub(crate) fn stop_listening(&mut self) {
        (self.driver.listens, self.state.needs_driving) = (false, true);
        self.answer();
    }

    #[cold]
    pub(super) fn drive(&mut self) {
        if self.driver.is_on_its_own && !self.state.is_suspended {
            self.tend();
        } else if self.state.peers.sessions.is_about_to_dial() && !self.state.is_suspended {
            // The peer's own call may be waiting.
            self.transport.routes.rouse();
            self.transport.poll(&mut self.state);
        }
        self.state.peers.sessions.thin_out_newcomers();
        loop {
            self.carry_out_actions();
            self.send_hellos();
            self.check_deliveries();
            if !self.state.peers.sessions.has_actions() {
                break;
            }
        }
        if self.state.is_suspended {
            return;
        }
        self.adjust_listener();
        let now = host::now();
        if self.driver.revive_at.take_if(|at| *at <= now).is_some() && self.transport.routes.revive(self.driver.calls())
        {
            self.driver.revive_at = Some(now + REVIVAL_PERIOD);
        }
        self.state.displace_slow_senders(now);
        let is_late = self.send_acknowledgements(now);
        let driver = &self.driver;
        self.state.needs_driving = is_late || !(self.transport.unsent.is_empty() && driver.draining.is_empty());
        self.set_timer(now);
    }

    fn set_timer(&mut self, now: Instant) {
        let moments = [
            self.state.peers.sessions.poll_timeout(),
            self.state.acknowledgements.due,
            self.driver.revive_at,
            self.state.displacement_due,
        ];
        let delays = moments.map(|at| at.map(|at| at.saturating_duration_since(now).max(DELIVERY_CHECK / 4)));
        let soon = (!self.driver.thread_polls && self.needs_polls()).then_some(SOON);
        let check = (!self.driver.delivering.is_empty()).then_some(DELIVERY_CHECK);
        let delay = delays.into_iter().chain([soon, check]).flatten().min();
        self.driver.is_on_its_own = delay.is_some_and(|delay| !self.driver.watcher.set(delay));
        self.state.needs_driving |= self.driver.is_on_its_own;
    }

    fn carry_out_actions(&mut self) {
        loop {
            self.state.peers.catch_up();
            let Some(action) = self.state.peers.sessions.poll_action() else { return };
            log::write(
                "core",
                Level::Debug,
                Subsystem::EndpointControl,
                format_args!("{}: {action:?}", self.address()),
            );
            match action {
                Action::Dial(dial) => self.dial(*dial),
                Action::Send(connection, hello, peer) => self.send_hello(connection, *hello, peer),
                Action::SendEarly(peer, connection, nonce) => self.state.start_early(peer, connection, nonce),
                Action::DeliverEarly(peer, header, payload) => self.state.deliver_early(peer, &header, &payload),
                Action::AwaitDelivery(connection) => self.driver.delivering.push(connection),
                Action::Mute(peer, connection) => self.state.peers[peer].set_path(Path::Draining(connection)),
                Action::Drain(peer, connection) => {
                    self.state.peers[peer].set_path(Path::Draining(connection));
                    self.driver.draining.push((peer, connection));
                }
                Action::Shutdown(connection) => self.shut_down(connection),
                Action::Close(connection, peer) => self.close_connection(connection, peer),
                Action::Trust(connection) => self.trust(connection, false),
                Action::Establish(established) => self.establish(established),
                Action::Join(peer, connection) => self.join(peer, connection),
                Action::CloseSide(peer, connection) => self.close_side(peer, connection),
                Action::Rerank(peer) => {
                    self.state.peers[peer].stripes().reranks = true;
                    self.state.list(peer);
                }
                Action::Tell(line) => log::announce(format_args!("{}: {line}", self.address())),
                Action::Merge(from, into) => self.state.merge(from, into),
                Action::CallBack(worker, name) => {
                    if let Some(dispatcher) = self.dispatcher() {
                        dispatcher.post(worker, Mail::CallBack(name.address, name.worker));
                    }
                }
                Action::Enquire(name) => {
                    if let Some(dispatcher) = self.dispatcher() {
                        dispatcher
                            .post_to_others(|| Mail::Enquiry(name.address.clone(), name.worker, dispatcher.worker()));
                    }
                }
                Action::Nudge(peer) => _ = self.acknowledge(peer),
                Action::Stall(peer, fault) => self.stall(peer, *fault),
                Action::End(peer, fault, goodbye) => self.state.fail_peer(peer, *fault, goodbye),
                Action::Outdated(peer) => self.state.outdate(peer),
                Action::Announce(line) => LINES.announce(format_args!("{}: {line}", self.address())),
            }
        }
    }

    fn dial(&mut self, dial: Dial) {
        if self.state.peers.sessions.is_due(&dial) && !self.state.peers.sessions.postpone(&dial, host::now()) {
            let table = self.state.peers.table();
            if let Some(address) = table.find(&dial.to).and_then(|addr| table.get(addr).ok()) {
                self.state.peers.sessions.directory.give_secret(dial.peer, address.secret());
            }
            let from = dial.from.as_ref().filter(|_| self.transport.routes.is_named(dial.route));
            let route = &mut self.transport.routes.list[dial.route];
            let outcome = route.carrier.dial_worker(&dial.to, from, dial.worker).inspect(|_| route.connections += 1);
            let outcome = outcome.map(|id| Connection::new(dial.route, id)).map_err(|end| *end);
            self.state.peers.sessions.dialled(dial, outcome, host::now());
        }
    }

    pub(super) fn send_hello(&mut self, connection: Connection, mut hello: Hello, peer: Option<PeerId>) {
        if let Some(id) = peer {
            let abandoned = self
                .state
                .rndvs
                .iter()
                .filter(|(_, it)| it.label.peer == id && it.is_abandoned && it.kept.is_none())
                .count();
            let peer = &mut self.state.peers[id];
            let discarded = if hello.is_goodbye() { peer.discarded } else { abandoned as u64 };
            hello.set_progress(peer.stream.received, discarded, peer.writes_taken);
            peer.stream.told = peer.stream.received;
            // A peer that takes a new connection drops what it has not read of the old one.
            if peer.path.connection().is_none() && !hello.is_goodbye() {
                peer.stream.delivered = 0;
                self.state.peers.awaited_anew.extend(self.state.is_closing.then_some(id));
            }
        }
        let mut hellos = self.transport.unsent.remove(&connection).unwrap_or_default();
        hellos.push_back(hello.encode());
        if !send_all(self.transport.routes.outlet(connection), &mut hellos) {
            self.transport.unsent.insert(connection, hellos);
        }
    }

    fn send_hellos(&mut self) {
        let routes = &mut self.transport.routes;
        self.transport.unsent.retain(|&connection, hellos| !send_all(routes.outlet(connection), hellos));
    }

    fn check_deliveries(&mut self) {
        let Self { transport, state, driver, .. } = self;
        let is_delivered = |connection: &mut Connection| {
            !transport.has_unsent(*connection)
                && transport.routes.list[connection.route()].carrier.undelivered(connection.id()) == 0
        };
        for connection in driver.delivering.extract_if(.., is_delivered) {
            state.peers.sessions.delivered(connection);
        }
        let drained: Vec<_> =
            driver.draining.extract_if(.., |(peer, _)| !state.peers[*peer].has_device_work()).collect();
        for (_, connection) in drained {
            self.shut_down(connection);
        }
    }

    pub(super) fn shut_down(&mut self, connection: Connection) {
        if let Some(peer) = self.state.peers.get_mut(self.state.peers.sessions.peer_on(connection)) {
            peer.set_path(Path::Draining(connection));
        }
        self.transport.routes.list[connection.route()].carrier.shutdown(connection.id());
        self.transport.routes.rouse();
        self.driver.watcher.wake();
    }

    pub(super) fn close_connection(&mut self, connection: Connection, peer: Option<PeerId>) {
        self.transport.unsent.remove(&connection);
        self.driver.delivering.retain(|&other| other != connection);
        self.driver.draining.retain(|&(_, other)| other != connection);
        self.transport.routes.list[connection.route()].connections -= 1;
        // The peer may have read more than it has got round to acknowledging.
        if let Some(id) = peer.filter(|&id| self.state.peers[id].path.connection() == Some(connection))
            && !self.transport.routes.list[connection.route()].properties.retains
            && let Some(unread) = self.transport.unread(&self.state.peers[id])
            && let Some(position) = self.state.peers[id].stream.before_last(unread)
        {
            self.state.take_acknowledgement(id, position);
        }
        let outlet = self.transport.routes.outlet(connection);
        let Some(id) = peer else { return outlet.carrier.close(outlet.id, &mut Nothing) };
        // A peer that is being suspended reads all that its host has taken.
        let is_read = self.state.peers.sessions.is_suspended(id) && outlet.carrier.undelivered(outlet.id) == 0;
        let (peer, mut released) = (&mut self.state.peers[id], Vec::new());
        if is_read && !peer.stream.has_unsent() && !peer.stream.has_loans() {
            peer.stream.delivered = peer.stream.sent;
        }
        if peer.path.connection() == Some(connection) {
            self.state.route_bytes[connection.route()].add_stream(&peer.stream);
        }
        peer.set_path(Path::None);
        for (len, data) in peer.stream.close(outlet, |token| released.push(token)) {
            self.state.written_by_device(id, len, data);
        }
        self.state.release_all(released);
        self.state.lose_stripes(id, None);
        self.state.end_device_work(id);
    }

    pub(super) fn trust(&mut self, connection: Connection, is_mutual: bool) {
        if let Some((memory, id)) = self.transport.remote_memory(Path::Open(connection)) {
            memory.trust(id, is_mutual);
        }
    }

    fn establish(&mut self, established: Established) {
        let Established { peer: id, connection, received, early, term, has_abandoned, written } = established;
        let (peer, mut released) = (&mut self.state.peers[id], Vec::new());
        let rewound = peer.stream.rewind(received, |token| released.push(token));
        self.state.release_all(released);
        if let Err(why) = rewound {
            return self.state.peers.sessions.cannot_continue(id, connection, why);
        }
        self.trust(connection, true);
        if has_abandoned {
            self.abandon_large_sends(id);
        }
        self.hurry(id, connection);
        self.state.settle_lost_writes(id, written);
        let peer = &mut self.state.peers[id];
        self.state.route_bytes[connection.route()].subtract_stream(&peer.stream);
        peer.set_path(Path::Open(connection));
        (peer.term, peer.taken_early, peer.has_refused_inject) = (term, early, false);
        let properties = &self.transport.routes.list[connection.route()].properties;
        (peer.traffic.route, peer.credit.is_on_request) = (properties.name, properties.resets_on_input);
        peer.refusal.take_if(|refusal| !refusal.is_loss);
        self.state.list(id);
        self.state.consider_sweep();
        self.state.note_meeting(id);
        self.state.note_reached(id);
        if let Some(name) = self.state.peers.sessions.own_name(id).cloned() {
            self.unreserve(&name);
        }
    }

    /// Returns whether some that are due found no room.
    fn send_acknowledgements(&mut self, now: Instant) -> bool {
        let mut owed = std::mem::take(&mut self.state.acknowledgements.owed);
        let (is_due, mut is_late) = (self.state.acknowledgements.due.take_if(|at| *at <= now).is_some(), false);
        owed.retain(|&id| {
            let stream = &self.state.peers[id].stream;
            let is_urgent = stream.received - stream.told >= ACK_UNITS;
            let stays = !(is_due || is_urgent) || !self.acknowledge(id);
            (self.state.peers[id].is_owed_ack, is_late) = (stays, is_late || stays && is_urgent);
            stays
        });
        if !owed.is_empty() {
            self.state.acknowledgements.due.get_or_insert(now + ACK_DELAY);
        }
        self.state.acknowledgements.owed = owed;
        is_late
    }

    /// Tells the peer how much has come from it. Returns `false` if that found no room.
    fn acknowledge(&mut self, id: PeerId) -> bool {
        let peer = &mut self.state.peers[id];
        // A resume will tell it.
        let Path::Open(connection) = peer.path else { return true };
        let (is_next, outlet) = (!self.transport.has_unsent(connection), self.transport.routes.outlet(connection));
        // SAFETY: there is no payload.
        let is_sent = is_next
            && unsafe { outlet.carrier.send(outlet.id, &Control::ack(peer.stream.received), Payload::default()) }
                .is_ok();
        if is_sent {
            peer.stream.note_ack();
        }
        is_sent
    }

    /// A listener that has closed is open while a connection that it accepted is suspended, or has rails.
    pub(super) fn adjust_listener(&mut self) {
        let expects_callers = || self.state.peers.sessions.expects_callers();
        if let Some(dispatcher) = self.dispatcher().filter(|it| it.worker() > 0) {
            return dispatcher.set_expects_callers(self.is_for_connections() && expects_callers());
        }
        let takes_calls =
            self.driver.listens || expects_callers() || self.dispatcher().is_some_and(Dispatcher::are_callers_expected);
        if takes_calls != self.driver.takes_calls {
            self.driver.takes_calls = takes_calls;
            for route in &mut self.transport.routes.list {
                // If the port has been taken meanwhile, the caller finds that out.
                _ = route.carrier.admit(self.driver.calls());
            }
        }
    }
}
