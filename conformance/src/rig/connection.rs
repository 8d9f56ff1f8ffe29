//! Making connections, and reading their events.

use fabric_core::{
    Addr, Address, ConnectionRequest, Context, EqAttr, ErrorKind, Event, EventFailure, EventQueue, Info, Listener,
};

use super::{Must, Side};

impl Side {
    /// A passive endpoint that is not listening yet, and its queue.
    pub(crate) fn passive(&self) -> (Listener, EventQueue) {
        let fabric = self.domain.fabric();
        let (listener, events) =
            (fabric.open_listener(&self.info).must(), fabric.open_event_queue(&EqAttr::default()).must());
        listener.bind_event_queue(&events, Context(2)).must();
        (listener, events)
    }

    pub(crate) fn listener(&self) -> (Listener, EventQueue) {
        let (listener, events) = self.passive();
        listener.listen().must();
        (listener, events)
    }

    pub(crate) fn events(&self) -> &EventQueue {
        self.events.as_ref().expect("the case has a connected endpoint")
    }

    /// The next entry of `events`.
    #[track_caller]
    pub(crate) fn event(&self, events: &EventQueue) -> Result<Event, EventFailure> {
        self.until("an event", || match events.read() {
            Err(error) if error.kind() == ErrorKind::Again => None,
            Err(error) if error.kind() == ErrorKind::FailureAvailable => Some(Err(events.read_failure(false).must())),
            event => Some(Ok(event.must())),
        })
    }

    /// The next caller, and its data.
    #[track_caller]
    pub(crate) fn request(&self, events: &EventQueue) -> (ConnectionRequest, Vec<u8>) {
        match self.event(events) {
            Ok(Event::Requested { request, data, .. }) => (request, data),
            other => panic!("{other:?} came in place of FI_CONNREQ"),
        }
    }

    /// Waits for `FI_CONNECTED`, and gives its data.
    #[track_caller]
    pub(crate) fn connected(&mut self) -> Vec<u8> {
        self.peer = Addr(0);
        match self.event(self.events()) {
            Ok(Event::Connected { data, .. }) => data,
            other => panic!("{other:?} came in place of FI_CONNECTED"),
        }
    }

    /// An endpoint in this domain that has yet to accept `request`.
    pub(crate) fn accepting(&self, request: &ConnectionRequest) -> Self {
        let info = Info { domain: self.info.domain.clone(), ..request.info().clone() };
        let endpoint = self.domain.open_from_request(&info, request).must();
        Self::around(endpoint, &self.target, &self.needs, self.info.clone(), self.is_initiator)
    }

    /// The caller and the acceptor of a new connection to `listener`.
    pub(crate) fn connection_to(&self, (listener, events): &(Listener, EventQueue)) -> [Self; 2] {
        let caller = self.sibling();
        caller.endpoint.connect(Some(&listener.address().must()), &[]).must();
        let acceptor = self.accepting(&self.request(events).0);
        acceptor.endpoint.accept(&[]).must();
        [caller, acceptor].map(|mut side| (side.connected(), side).1)
    }

    /// Connects to the other process.
    pub(super) fn into_connected(mut self) -> Self {
        if self.is_initiator {
            self.endpoint.connect(Some(&Address::new(self.info.addr_format, &self.hear())), &[]).must();
            self.connected();
            return self;
        }
        let (listener, events) = self.listener();
        self.tell(listener.address().must().as_bytes());
        let mut acceptor = self.accepting(&self.request(&events).0);
        acceptor.endpoint.accept(&[]).must();
        acceptor.connected();
        acceptor.line = self.line.take();
        acceptor
    }
}
