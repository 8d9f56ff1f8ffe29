//! The engine's carrier over reliable queue pairs, one for each connection.

mod access;
mod connection;
mod credit;
mod ending;
mod exposure;
mod immediate;
mod inbox;
mod jobs;
mod lane;
mod opening;
mod receive;
mod remote_memory;
mod transmit;
mod upkeep;
mod waking;
pub(crate) mod wire;
mod worker;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use fabric_core::{Address, ErrorKind, Result};
use fabric_engine::carrier::{
    Blockers, Calls, ConnectionId, End, Full, Payload, Properties, RemoteMemory, SMALL_PAYLOAD_LEN, Salvage, Sink,
    Token,
};
use fabric_engine::{Carrier, Timer};
use worker::Worker;

use crate::NAME;
use crate::class::Class;
use crate::connect::{ByAddress, ByNumber, ConnectionManager};
use crate::name::{self, PairName};
use crate::obstacle::Obstacle;
use crate::open_port::Tenancy;

/// Above this, two copies cost more than a registration from the cache and a round trip.
const EAGER_MAX: usize = 16 << 10;

/// What an endpoint wants of its carrier.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    /// How long a peer has to answer, if it is beside another route.
    pub patience: Option<Duration>,
    /// Whether the domain's regions are on this port's device, so that peers' devices can reach them.
    pub has_regions: bool,
    pub class: Class,
}

/// One endpoint on one port.
pub struct VerbsCarrier {
    /// `None` while it is suspended.
    worker: Option<Worker>,
    tenancy: Arc<Tenancy>,
    address: Address,
    role: Role,
    /// Whether it has given its IP port up, which a resumption then does not need.
    is_refusing: bool,
    timer: Timer,
    _obstacle: Option<Arc<Obstacle>>,
}

impl VerbsCarrier {
    /// With no `source` it connects by queue-pair numbers.
    pub(crate) fn open(tenancy: Arc<Tenancy>, source: Option<SocketAddr>, role: Role, timer: Timer) -> Result<Self> {
        let open_port = tenancy.open_port()?;
        let worker = Worker::open(open_port.clone(), role, &timer, |port| -> Result<Box<dyn ConnectionManager>> {
            let Some(source) = source else { return Ok(Box::new(ByNumber::open(&open_port, port, role.class, None)?)) };
            Ok(Box::new(ByAddress::open(source, true, role.class.traffic_class)?))
        })?;
        let address = worker.manager.address();
        let number = PairName::read(ErrorKind::Invalid, "address", &address).ok();
        let _obstacle = number.map(|name| Obstacle::raise(name, true)).transpose()?;
        Ok(Self { worker: Some(worker), tenancy, address, role, is_refusing: false, timer, _obstacle })
    }

    #[inline(always)]
    fn worker(&mut self) -> &mut Worker {
        self.worker.as_mut().expect(SUSPENDED)
    }
}

const SUSPENDED: &str = "the engine does not use a carrier that is suspended";

// SAFETY: payloads are copied or held as each method says, and only a sink's or a job's memory is
// written. A connection's queue pairs are destroyed before its end is reported or `close` returns.
unsafe impl Carrier for VerbsCarrier {
    fn address(&self) -> Address {
        self.address.clone()
    }

    fn properties(&self) -> Properties {
        Properties {
            copy_max: SMALL_PAYLOAD_LEN,
            eager_max: EAGER_MAX,
            needs_confirmation: true,
            has_accesses: true,
            ..Properties::new(NAME)
        }
    }

    fn enable(&mut self) -> Result<()> {
        self.worker().start_timer();
        Ok(())
    }

    fn dial(&mut self, to: &Address, _from: Option<&Address>) -> Result<ConnectionId, Box<End>> {
        self.worker().dial(to)
    }

    #[inline]
    unsafe fn send(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>) -> Result<(), Full> {
        // SAFETY: the caller vouches for the payload during the call.
        unsafe { self.worker().send_small(id, header, payload, None) }
    }

    fn posts_inline(&self) -> bool {
        true
    }

    #[inline(always)]
    fn post_inline(&mut self, id: ConnectionId, frame: &[u8], token: Option<Token>) -> bool {
        self.worker.as_mut().is_some_and(|worker| worker.post_joined(id, frame, token))
    }

    #[inline]
    unsafe fn lend(&mut self, id: ConnectionId, header: &[u8], payload: Payload<'_>, token: Token) -> Result<(), Full> {
        // SAFETY: the caller vouches for the payload until it is released, reclaimed or closed.
        unsafe {
            if payload.len <= SMALL_PAYLOAD_LEN {
                self.worker().send_small(id, header, payload, Some(token))
            } else {
                self.worker().lend_large(id, header, payload, token)
            }
        }
    }

    fn reclaim(&mut self, id: ConnectionId, token: Token, copy: Payload<'_>) {
        // What has been posted was copied.
        if let Some(loan) = self.worker().connections[id].loan.as_mut().filter(|loan| loan.token == token) {
            loan.segments = copy.segments.into();
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) {
        self.worker().poll(sink);
    }

    fn rouse(&mut self) {
        self.worker().is_roused = true;
    }

    #[inline]
    fn flush(&mut self) {
        self.worker().flush();
    }

    fn undelivered(&mut self, id: ConnectionId) -> usize {
        self.worker().undelivered(id)
    }

    fn expect_goodbye(&mut self, id: ConnectionId) {
        self.worker().connections[id].credit.overdraw();
    }

    fn shutdown(&mut self, id: ConnectionId) {
        self.worker().shutdown(id);
    }

    fn close(&mut self, id: ConnectionId, salvage: &mut dyn Salvage) {
        self.worker().close(id, salvage);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.worker.as_ref().expect(SUSPENDED).descriptor()
    }

    fn arm(&mut self) -> bool {
        self.worker().arm()
    }

    fn admit(&mut self, calls: Calls) -> Result<()> {
        // A request that has not been accepted has had no frame, so none is lost.
        self.worker().manager.set_listening(calls == Calls::Accept)?;
        if calls != Calls::Defer {
            self.is_refusing = calls == Calls::Refuse;
        }
        Ok(())
    }

    fn reserve(&mut self, source: Option<&Address>) -> Result<Option<Address>> {
        let is_own_ip = |ip: IpAddr| ip.is_unspecified() || self.address.as_socket().is_some_and(|own| own.ip() == ip);
        let leaves_the_choice = |source: &Address| match (source.as_socket(), self.address.as_socket()) {
            (Some(source), Some(_)) => source.port() == 0 && is_own_ip(source.ip()),
            (None, None) => PairName::read_port(source).is_some_and(|name| name.is_on(&self.tenancy.port)),
            _ => false,
        };
        Ok(source.is_none_or(leaves_the_choice).then(|| self.address.clone()))
    }

    /// One that connects by number has raised an [`Obstacle`], which refuses earlier if it must.
    fn check_suspension(&self) -> Result<()> {
        Ok(())
    }

    fn suspend(&mut self) -> Result<()> {
        self.worker = None;
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        if self.worker.is_none() {
            let open_port = self.tenancy.open_port()?;
            let worker = Worker::open(
                open_port.clone(),
                self.role,
                &self.timer,
                |port| -> Result<Box<dyn ConnectionManager>> {
                    if let Ok(name) = PairName::read(ErrorKind::Invalid, "address", &self.address) {
                        return Ok(Box::new(ByNumber::open(&open_port, port, self.role.class, Some(name))?));
                    }
                    let own = name::socket(ErrorKind::Invalid, "address", &self.address)?;
                    Ok(Box::new(ByAddress::open(own, !self.is_refusing, self.role.class.traffic_class)?))
                },
            )?;
            self.worker.insert(worker).start_timer();
        }
        Ok(())
    }

    fn describe(&self, blockers: &mut Blockers) {
        if let Some(worker) = &self.worker {
            blockers.0.push(format!("the queues and buffers on {}", worker.port));
            blockers.holds(worker.by_cm_id.len(), "RDMA connection");
        }
    }

    #[inline]
    fn remote_memory(&mut self) -> Option<&mut dyn RemoteMemory> {
        Some(self.worker.as_mut()?)
    }
}
