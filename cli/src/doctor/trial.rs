//! One attempt to connect on one provider, and to pass a small and a large message there and back.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use rfabric::{Address, Endpoint, ErrorKind, Hints, Peer};
use serde::{Deserialize, Serialize};

use crate::meeting::Channel;
use crate::output::sentence;
use crate::{Result, endpoints};

const SMALL: usize = 8;
/// Fills packets of any MTU, and goes by rendezvous.
const LARGE: usize = 1 << 20;
const GLANCE: Duration = Duration::from_millis(5);

#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    pub provider: String,
    /// Whether the side that orders the trial is the one that calls.
    pub leader_calls: bool,
    /// Whether to use the interfaces on which the two sides talk, and not those that a job would get.
    pub on_known_route: bool,
    /// The leader's address and the other side's, if the trial is of one pair of rails.
    pub sources: Option<[IpAddr; 2]>,
    /// Whether the caller knows only the host and the port, as a client does of its server.
    pub needs_key: bool,
    pub patience: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Opening {
    Open {
        address: Address,
        domain: String,
    },
    /// The provider offers nothing.
    Absent(String),
    Failed(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stop {
    /// The size of the message that did not come back.
    pub size: usize,
    pub errno: i32,
    pub reason: String,
}

impl Stop {
    pub fn is_at_the_first_message(&self) -> bool {
        self.size == SMALL
    }
}

pub struct Outcome {
    /// The leader's, and the other side's.
    pub openings: [Opening; 2],
    /// The time of a small round trip; nothing if an endpoint did not open.
    pub traffic: Option<std::result::Result<Duration, Stop>>,
}

fn words(error: rfabric::Error) -> String {
    let mut faults = error.into_faults();
    faults.iter_mut().for_each(|fault| fault.scope = None);
    Vec::from_iter(faults.iter().map(sentence)).join("\n")
}

impl Trial {
    /// Both sides run this at once.
    pub fn run(&self, channel: &mut Channel, leads: bool) -> Result<Outcome> {
        let hints = Hints::new().provider(&self.provider);
        let hints = if self.provider == "udp" { hints.datagrams() } else { hints };
        let endpoint = if matches!(&*self.provider, "shm" | "auto") && super::kernel::is_shm_fatal() {
            Err(rfabric::Fault::new(ErrorKind::NoData, "the sandbox would kill this process for using it").into())
        } else {
            let source = self.sources.map(|sources| sources[usize::from(!leads)]);
            let domain =
                source.and_then(|source| endpoints::offer(&hints, Some(source)).ok()?.info().domain.name.clone());
            // With only one rail, nothing fails over.
            let hints = domain.into_iter().fold(hints, |hints, domain| hints.rails([domain]));
            endpoints::open(&hints, source.or(channel.local.filter(|_| self.on_known_route)))
        };
        let ours = match &endpoint {
            Ok(it) => Opening::Open {
                address: it.address().clone(),
                domain: it.info().domain.name.clone().unwrap_or_default(),
            },
            Err(error) if error.kind() == ErrorKind::NoData => Opening::Absent(words(error.clone())),
            Err(error) => Opening::Failed(words(error.clone())),
        };
        let theirs = channel.swap(&ours)?;
        let traffic = match (&endpoint, &theirs) {
            (Ok(endpoint), Opening::Open { address, .. }) if leads == self.leader_calls => {
                channel.hear::<()>()?;
                let traffic =
                    self.call(endpoint, &if self.needs_key { address.without_secret() } else { address.clone() });
                channel.tell(&traffic)?;
                Some(traffic)
            }
            (Ok(endpoint), Opening::Open { address, .. }) => Some(self.answer(endpoint, address, channel)?),
            _ => None,
        };
        Ok(Outcome { openings: if leads { [ours, theirs] } else { [theirs, ours] }, traffic })
    }

    fn call(&self, endpoint: &Endpoint, address: &Address) -> std::result::Result<Duration, Stop> {
        let stop = |size, error: rfabric::Error| Stop { size, errno: error.errno(), reason: words(error) };
        let peer = endpoint.add_peer(address).map_err(|error| stop(SMALL, error))?;
        let pass = |size| self.round_trip(endpoint, peer, size).map_err(|error| stop(size, error));
        // The first one connects.
        let time = pass(SMALL).and_then(|_| pass(SMALL))?;
        pass(LARGE.min(endpoint.info().endpoint.max_msg_size)).map(|_| time)
    }

    fn round_trip(&self, endpoint: &Endpoint, peer: Peer, size: usize) -> rfabric::Result<Duration> {
        let bytes: Vec<_> = (0..size).map(|index| (index % 251) as u8).collect();
        let (began, echo) = (Instant::now(), endpoint.receive(endpoint.buffer(size)?).start()?);
        let sending = endpoint.send(peer, endpoint.buffer_from(bytes.clone())?);
        // A send that waits for its receiver is the one that learns why it cannot get there.
        let sending = if self.provider == "udp" { sending } else { sending.delivered() };
        sending.wait(self.patience)?;
        if echo.wait(self.patience)?.buffer[..] != bytes {
            return Err(rfabric::Fault::new(ErrorKind::Io, "the message has come back changed").into());
        }
        Ok(began.elapsed())
    }

    /// Sends back whatever comes, until the caller says how it went.
    fn answer(
        &self,
        endpoint: &Endpoint,
        address: &Address,
        channel: &mut Channel,
    ) -> Result<std::result::Result<Duration, Stop>> {
        let expect = || Ok::<_, rfabric::Error>(endpoint.receive(endpoint.buffer(LARGE)?).start()?);
        let (peer, mut receiving, mut echoes) = (endpoint.add_peer(address), expect()?, Vec::new());
        channel.tell(&())?;
        let deadline = Instant::now() + 8 * self.patience;
        while !channel.has_news() && Instant::now() < deadline {
            if receiving.finishes_within(GLANCE)
                && let (Ok(done), Ok(peer)) = (std::mem::replace(&mut receiving, expect()?).wait(GLANCE), &peer)
            {
                echoes.extend(endpoint.send(*peer, done.buffer).start());
            }
        }
        channel.hear()
    }
}
