//! Connecting through rdma_cm, between IP addresses.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use fabric_core::suspension::job;
use fabric_core::{Address, ErrorKind, Fault, Result};
use fabric_engine::carrier::{Cause, SocketPair};
use hashbrown::HashMap;
use zerocopy::FromBytes;

use super::cm::{Cm, CmEvent, Id};
use super::setup::FOREIGN;
use super::{CmId, ConnectionManager, Event, Path, Rejection, Request, Setup};
use crate::name;
use crate::sys::*;
use crate::{Mtu, Port, announce};

/// Reasons for a rejection, from the InfiniBand specification.
const TIMED_OUT: i32 = 4;
const NO_LISTENER: i32 = 8;
const STALE_CONNECTION: i32 = 10;

/// The milliseconds that each try at an address is given. The kernel notices a very quick answer
/// from a neighbour only when the time is up, so the first is short.
const RESOLVE_WAITS: [u32; 5] = [100, 400, 1000, 2000, 4000];

/// A request that waits for its route.
struct Unsent {
    setup: Setup,
    to: SocketAddr,
    tries: usize,
}

pub(crate) struct ByAddress {
    ids: HashMap<CmId, (Id, Option<Unsent>)>,
    last_id: u64,
    listener: Option<Id>,
    cm: Arc<Cm>,
    own: SocketAddr,
    traffic_class: Option<u8>,
}

impl ByAddress {
    pub fn open(own: SocketAddr, listens: bool, traffic_class: Option<u8>) -> Result<Self> {
        let mut manager = Self { ids: HashMap::new(), last_id: 0, listener: None, cm: Cm::new()?, own, traffic_class };
        manager.set_listening(listens).map(|()| manager)
    }

    /// Where it is, which a restore may have changed.
    fn present(&self) -> SocketAddr {
        job::present_address(self.own)
    }

    /// Also learns the port, if that was left to the kernel.
    fn listen(&mut self) -> io::Result<Id> {
        let id = self.cm.create(CmId(0))?;
        id.bind(self.present())?;
        id.listen()?;
        self.own.set_port(id.ends()?[0].unwrap_or(self.own).port());
        Ok(id)
    }

    fn with_id(&self, cm_id: CmId, what: &str, step: impl FnOnce(&Id) -> io::Result<()>) -> Result<()> {
        let outcome = self.ids.get(&cm_id).map_or_else(|| Err(io::ErrorKind::NotConnected.into()), |(id, _)| step(id));
        Ok(outcome.map_err(|error| Fault::system(format!("rdma_cm cannot {what} the connection"), error))?)
    }

    fn take_request(&mut self, cm_id: CmId, id: Id, private_data: &[u8]) -> Option<Event> {
        let remote = job::named_address(id.ends().ok()?[1]?);
        let (cause, reason) = match (Setup::read_from_prefix(private_data), path(&id)) {
            (Ok((setup, _)), Ok(path)) => {
                self.ids.insert(cm_id, (id, None));
                // The port that a request comes from is not its endpoint's.
                let from = SocketAddr::new(remote.ip(), 0).into();
                let sockets = Some(SocketPair { local: self.own, remote });
                return Some(Event::Requested(Request { from, sockets, setup, path }));
            }
            // The kernel has no path for a request that has been withdrawn.
            (Ok(_), Err(error)) if error.raw_os_error() == Some(libc::EINVAL) => return None,
            (Ok(_), Err(error)) => (Cause::Unreachable, format!("rdma_cm gives no path to it: {error}")),
            (Err(_), _) => (Cause::Fatal, format!("it {FOREIGN}")),
        };
        announce(format_args!("refuses the peer at {}: {reason}", remote.ip()));
        id.reject(&Rejection { cause, reason }.to_bytes());
        None
    }

    fn step(&mut self, CmEvent { cm_id, kind, status, private_data }: CmEvent, port: &Port) -> Option<Event> {
        let own = self.present().ip();
        let (id, unsent) = self.ids.get_mut(&cm_id)?;
        let unreachable = |step: &str, error: io::Error| {
            let reason = format!("cannot be reached from {port}: {step}");
            Event::Ended(Cause::Unreachable, Fault::new(ErrorKind::HostUnreachable, reason).cause(error))
        };
        let cause = || io::Error::from_raw_os_error(status.saturating_abs());
        match kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => {
                let classed = self.traffic_class.map_or(Ok(()), |class| id.set_traffic_class(class));
                classed.and_then(|()| id.resolve_route()).err().map(|error| unreachable("it has no route", error))
            }
            RDMA_CM_EVENT_ROUTE_RESOLVED => {
                id.connect(&unsent.take()?.setup).err().map(|error| unreachable("the request cannot be sent", error))
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE => Some(match (Setup::read_from_prefix(&private_data), path(id)) {
                (Ok((setup, _)), Ok(path)) => Event::Accepted(setup, path),
                (_, Err(error)) => unreachable("rdma_cm gives no path", error),
                _ => Event::Ended(Cause::Fatal, Fault::new(ErrorKind::Protocol, FOREIGN)),
            }),
            RDMA_CM_EVENT_ESTABLISHED => Some(Event::Established),
            RDMA_CM_EVENT_ADDR_ERROR => {
                let Unsent { to, tries, .. } = unsent.as_mut()?;
                let wait = RESOLVE_WAITS.get(*tries).filter(|_| status == -libc::ETIMEDOUT);
                *tries += 1;
                let is_retried = wait.is_some_and(|&wait| id.resolve_address(own, *to, wait).is_ok());
                (!is_retried).then(|| unreachable("its address does not resolve", cause()))
            }
            RDMA_CM_EVENT_ROUTE_ERROR => Some(failed_look_up(port, cause())),
            RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR => Some(unreachable("it does not answer", cause())),
            RDMA_CM_EVENT_REJECTED => Some(rejection(status, &private_data)),
            RDMA_CM_EVENT_DISCONNECTED => Some(Event::closed()),
            RDMA_CM_EVENT_DEVICE_REMOVAL => Some(Event::Ended(
                Cause::Fatal,
                Fault::new(ErrorKind::NoDevice, format!("is lost: {} was removed", port.device)),
            )),
            _ => None,
        }
    }
}

/// A subnet administrator that is busy, as at a large job's start, drops or refuses queries. As a timeout,
/// that has the engine call again until the peer timeout.
fn failed_look_up(port: impl Display, cause: io::Error) -> Event {
    let reason = format!("cannot be reached from {port}: the look-up of its route has failed");
    Event::Ended(Cause::Unreachable, Fault::new(ErrorKind::TimedOut, reason).cause(cause))
}

pub(crate) fn rejection(status: i32, private_data: &[u8]) -> Event {
    match status {
        TIMED_OUT => Event::closed(),
        STALE_CONNECTION => Event::Stale,
        NO_LISTENER => Event::no_listener(),
        _ => Rejection::read(private_data),
    }
}

/// The kernel gives the side that accepts the RoCE version of the request, so its choice stands on both.
fn path(id: &Id) -> io::Result<Path> {
    let (ah_attr, path_mtu) = id.route()?;
    let mtu = Mtu::from_code(path_mtu).unwrap_or(Mtu::MAX);
    Ok(Path { ah_attr, mtu, pkey_index: id.pkey_index()? })
}

impl ConnectionManager for ByAddress {
    fn address(&self) -> Address {
        self.own.into()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.cm.as_fd()
    }

    /// The kernel repeats a request for about this long, and a large job's start may need that.
    fn patience(&self) -> Duration {
        Duration::from_secs(60)
    }

    fn set_listening(&mut self, listens: bool) -> Result<()> {
        if !listens {
            self.listener = None;
        } else if self.listener.is_none() {
            let listener = self.listen();
            let explain = |error| Fault::system(format!("rdma_cm cannot listen on {}", self.own), error);
            self.listener = Some(listener.map_err(explain)?);
        }
        Ok(())
    }

    fn connect(&mut self, to: &Address, setup: Setup) -> Result<CmId> {
        let to = job::present_address(name::socket(ErrorKind::Invalid, "address", to)?);
        self.last_id += 1;
        let cm_id = CmId(self.last_id);
        let id = self
            .cm
            .create(cm_id)
            .and_then(|id| id.resolve_address(self.present().ip(), to, RESOLVE_WAITS[0]).map(|()| id));
        let id = id.map_err(|error| {
            Fault::system(format!("rdma_cm cannot connect to {to} from {}", self.present().ip()), error)
        })?;
        self.ids.insert(cm_id, (id, Some(Unsent { setup, to, tries: 1 })));
        Ok(cm_id)
    }

    fn accept(&mut self, cm_id: CmId, setup: Setup) -> Result<()> {
        self.with_id(cm_id, "accept", |id| id.accept(&setup))
    }

    fn establish(&mut self, cm_id: CmId) -> Result<()> {
        self.with_id(cm_id, "establish", Id::establish)
    }

    fn reject(&mut self, cm_id: CmId, rejection: Rejection) {
        if let Some((id, _)) = self.ids.remove(&cm_id) {
            id.reject(&rejection.to_bytes());
        }
    }

    fn disconnect(&mut self, cm_id: CmId) {
        self.ids.remove(&cm_id);
    }

    fn next(&mut self, port: &Port) -> Option<(CmId, Event)> {
        loop {
            self.last_id += 1;
            let (event, newcomer) = self.cm.next(CmId(self.last_id))?;
            let cm_id = event.cm_id;
            let news = match newcomer {
                Some(id) => self.take_request(cm_id, id, &event.private_data),
                None => self.step(event, port),
            };
            if let Some(news) = news {
                return Some((cm_id, news));
            }
        }
    }
}
