//! Calls through rdma_cm, between IP addresses.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use fabric_core::{Address, ErrorKind, Fault, Result};
use hashbrown::HashMap;
use zerocopy::FromBytes;

use super::cm::{Cm, CmEvent, Id};
use super::{Call, Event, Hello, Objection, Path, Refusal, Switchboard, closed};
use crate::name::{self, HOP_LIMIT};
use crate::sys::*;
use crate::{GidKind, LinkLayer, Mtu, Port, announce};

/// Reasons for a rejection, from the InfiniBand specification.
const NO_LISTENER: i32 = 8;
const STALE_CONNECTION: i32 = 10;

/// The milliseconds that each try at an address is given. The kernel notices a very quick answer
/// from a neighbour only when the time is up, so the first is short.
const RESOLVE_WAITS: [u32; 5] = [100, 400, 1000, 2000, 4000];

/// A request that waits for its route.
struct Unsent {
    hello: Hello,
    to: SocketAddr,
    tries: usize,
}

pub(crate) struct CmSwitchboard {
    calls: HashMap<Call, (Id, Option<Unsent>)>,
    last_call: u64,
    _listener: Id,
    cm: Arc<Cm>,
    own: SocketAddr,
}

impl CmSwitchboard {
    pub fn listen(address: SocketAddr) -> Result<Self> {
        let cm = Cm::new()?;
        let listener = cm.create(Call(0)).and_then(|id| {
            id.bind(address)?;
            id.listen()?;
            Ok((id.ends()?[0].unwrap_or(address).port(), id))
        });
        let (port, listener) =
            listener.map_err(|error| Fault::system(format!("rdma_cm cannot listen on {address}"), error))?;
        let own = SocketAddr::new(address.ip(), port);
        Ok(Self { calls: HashMap::new(), last_call: 0, _listener: listener, cm, own })
    }

    fn with_id(&self, call: Call, what: &str, step: impl FnOnce(&Id) -> io::Result<()>) -> Result<()> {
        let outcome = self.calls.get(&call).map_or_else(|| Err(io::ErrorKind::NotConnected.into()), |(id, _)| step(id));
        Ok(outcome.map_err(|error| Fault::system(format!("rdma_cm cannot {what} the connection"), error))?)
    }

    fn take_request(&mut self, call: Call, id: Id, private_data: &[u8], port: &Port) -> Option<Event> {
        let ip = id.ends().ok()?[1]?.ip();
        let request = Hello::read_request(private_data, ip).ok_or_else(|| format!("it {}", Objection::Foreign.words()));
        let path = path(&id, port);
        // The kernel has no path for a request that its caller has withdrawn, as one does when two calls cross.
        let is_withdrawn = request.is_ok() && path.as_ref().is_err_and(|it| it.raw_os_error() == Some(libc::EINVAL));
        let path = path.map_err(|error| format!("rdma_cm gives no path to it: {error}"));
        match request.and_then(|(from, hello)| Ok(Event::Called(from, hello, path?))) {
            Ok(request) => {
                self.calls.insert(call, (id, None));
                Some(request)
            }
            Err(reason) => {
                if !is_withdrawn {
                    announce(format_args!("refuses a caller from {ip}: {reason}"));
                }
                id.reject(&Refusal::Because(reason).to_bytes());
                None
            }
        }
    }

    fn step(&mut self, CmEvent { call, kind, status, private_data }: CmEvent, port: &Port) -> Option<Event> {
        let (id, unsent) = self.calls.get_mut(&call)?;
        let unreachable = |step: &str, error: io::Error| {
            let reason = format!("cannot be reached from {port}: {step}");
            Event::Ended(Fault::new(ErrorKind::HostUnreachable, reason).cause(error))
        };
        let cause = || io::Error::from_raw_os_error(status.saturating_abs());
        match kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => id.resolve_route().err().map(|error| unreachable("it has no route", error)),
            RDMA_CM_EVENT_ROUTE_RESOLVED => {
                id.connect(&unsent.take()?.hello).err().map(|error| unreachable("the request cannot be sent", error))
            }
            RDMA_CM_EVENT_CONNECT_RESPONSE => Some(match (Hello::read_from_prefix(&private_data), path(id, port)) {
                (Ok((hello, _)), Ok(path)) => Event::Answered(hello, path),
                (_, Err(error)) => unreachable("rdma_cm gives no path", error),
                _ => Event::Ended(Fault::new(ErrorKind::Protocol, Objection::Foreign.words())),
            }),
            RDMA_CM_EVENT_ESTABLISHED => Some(Event::Confirmed),
            RDMA_CM_EVENT_ADDR_ERROR => {
                let Unsent { to, tries, .. } = unsent.as_mut()?;
                let wait = RESOLVE_WAITS.get(*tries).filter(|_| status == -libc::ETIMEDOUT);
                *tries += 1;
                let is_retried = wait.is_some_and(|&wait| id.resolve_address(self.own.ip(), *to, wait).is_ok());
                (!is_retried).then(|| unreachable("its address does not resolve", cause()))
            }
            RDMA_CM_EVENT_ROUTE_ERROR => Some(unreachable("it has no route", cause())),
            RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR => Some(unreachable("it does not answer", cause())),
            RDMA_CM_EVENT_REJECTED => Some(rejection(status, &private_data)),
            RDMA_CM_EVENT_DISCONNECTED => Some(closed()),
            RDMA_CM_EVENT_DEVICE_REMOVAL => {
                Some(Event::Ended(Fault::new(ErrorKind::NoDevice, format!("is lost: {} was removed", port.device))))
            }
            _ => None,
        }
    }
}

pub(crate) fn rejection(status: i32, private_data: &[u8]) -> Event {
    match status {
        STALE_CONNECTION => Event::Stale,
        NO_LISTENER => Event::Ended(Fault::new(ErrorKind::ConnectionRefused, "has no endpoint listening")),
        _ => Refusal::event(private_data),
    }
}

fn path(id: &Id, port: &Port) -> io::Result<Path> {
    let (mut ah_attr, path_mtu) = id.route()?;
    if port.link_layer == LinkLayer::Ethernet {
        // A host may be set up to have rdma_cm choose RoCE v1, which no router passes.
        let chosen = port.gid(ah_attr.grh.sgid_index.into()).filter(|gid| gid.kind != GidKind::RoceV2);
        let twin =
            chosen.and_then(|v1| port.gids.iter().find(|gid| gid.value == v1.value && gid.kind == GidKind::RoceV2));
        if let Some(index) = twin.and_then(|gid| u8::try_from(gid.index).ok()) {
            (ah_attr.grh.sgid_index, ah_attr.grh.hop_limit) = (index, HOP_LIMIT);
        }
    }
    let mtu = Mtu::from_code(path_mtu).unwrap_or(Mtu::MAX);
    Ok(Path { ah_attr, mtu, pkey_index: id.pkey_index()? })
}

impl Switchboard for CmSwitchboard {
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

    fn dial(&mut self, to: &Address, hello: Hello) -> Result<Call> {
        let to = name::socket(ErrorKind::Invalid, "address", to)?;
        self.last_call += 1;
        let call = Call(self.last_call);
        let id =
            self.cm.create(call).and_then(|id| id.resolve_address(self.own.ip(), to, RESOLVE_WAITS[0]).map(|()| id));
        let id =
            id.map_err(|error| Fault::system(format!("rdma_cm cannot call {to} from {}", self.own.ip()), error))?;
        self.calls.insert(call, (id, Some(Unsent { hello, to, tries: 1 })));
        Ok(call)
    }

    fn accept(&mut self, call: Call, hello: Hello) -> Result<()> {
        self.with_id(call, "accept", |id| id.accept(&hello))
    }

    fn confirm(&mut self, call: Call) -> Result<()> {
        self.with_id(call, "establish", Id::establish)
    }

    fn refuse(&mut self, call: Call, refusal: Refusal) {
        self.calls.remove(&call).into_iter().for_each(|(id, _)| id.reject(&refusal.to_bytes()));
    }

    fn hang_up(&mut self, call: Call) {
        self.calls.remove(&call);
    }

    fn next(&mut self, port: &Port) -> Option<(Call, Event)> {
        loop {
            self.last_call += 1;
            let (event, newcomer) = self.cm.next(Call(self.last_call))?;
            let call = event.call;
            let news = match newcomer {
                Some(id) => self.take_request(call, id, &event.private_data, port),
                None => self.step(event, port),
            };
            if let Some(news) = news {
                return Some((call, news));
            }
        }
    }
}
