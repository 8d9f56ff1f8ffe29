//! Which transport each peer gets, and that neither holds the other up.

#[path = "../../prov-shm/tests/support/mod.rs"]
mod support;

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fabric_core::provider::Provider;
use fabric_core::{Address, AddressFormat, Caps, ErrorKind, Info, Query};
use fabric_engine::transport::{PeerId, Token};
use fabric_engine::{Alarm, Network, Transport};
use prov_auto::{Auto, AutoNetwork, AutoTransport};
use prov_shm::{ShmNetwork, ShmTransport};
use prov_tcp::{TcpNetwork, TcpTransport};

use support::node::Node;
use support::pattern;
use support::process::{Program, alone, become_user, can_run_under, is_root, listen, program, say};

type AutoNode = Node<AutoTransport<TcpTransport>>;

const PEER: PeerId = PeerId(0);

fn at(socket: &str) -> Info {
    Info { source: Some(Address::from(socket.parse::<std::net::SocketAddr>().unwrap())), ..Info::default() }
}

fn auto_at(socket: &str) -> AutoNode {
    Node::open(&AutoNetwork::new(TcpNetwork::new(&at(socket)).unwrap()), &at(socket))
}

fn auto() -> AutoNode {
    auto_at("127.0.0.1:0")
}

/// An endpoint that shared memory does not reach.
fn tcp() -> Node<TcpTransport> {
    Node::open(&TcpNetwork::new(&at("127.0.0.1:0")).unwrap(), &at("127.0.0.1:0"))
}

const LENGTHS: [usize; 5] = [0, 8, 5000, 1 << 20, 8];

/// Sends one frame of each length to `address`, takes as many, and returns the route's name.
fn converse(node: &mut Node<impl Transport>, address: &Address) -> &'static str {
    let (peer, route) = node.route_to(address);
    for (number, len) in LENGTHS.into_iter().enumerate() {
        node.lend(peer, &[number as u8], pattern(number, len), Token(number as u64));
    }
    node.until(|node| node.log.released.len() == LENGTHS.len());
    node.log.released.clear();
    for (number, len) in LENGTHS.into_iter().enumerate() {
        let frame = node.receive();
        assert!((frame.peer, frame.header, frame.payload) == (peer, vec![number as u8], pattern(number, len)));
    }
    node.transport.flush();
    route.name
}

fn routes_between(first: &mut Node<impl Transport>, second: &mut Node<impl Transport>) -> [&'static str; 2] {
    let (ours, theirs) = (first.address(), second.address());
    let unfinished = AtomicUsize::new(2);
    std::thread::scope(|scope| {
        let other = scope.spawn(|| converse_to_the_end(second, &ours, &unfinished));
        [converse_to_the_end(first, &theirs, &unfinished), other.join().unwrap()]
    })
}

/// The peer may still need an acknowledgement.
fn converse_to_the_end(node: &mut Node<impl Transport>, address: &Address, unfinished: &AtomicUsize) -> &'static str {
    let route = converse(node, address);
    unfinished.fetch_sub(1, Relaxed);
    node.spin_until(|_| unfinished.load(Relaxed) == 0);
    route
}

#[test]
fn it_offers_remote_communication_under_socket_addresses() {
    let offer =
        Auto.offers(&Query { node: Some("127.0.0.1"), service: Some("7471"), ..Query::default() }).unwrap().remove(0);
    assert!(offer.caps.contains(Caps::LOCAL_COMM | Caps::REMOTE_COMM));
    assert_eq!((offer.addr_format, offer.destination), (AddressFormat::SOCKADDR_IN, at("127.0.0.1:7471").source));
}

#[test]
fn one_endpoint_uses_shm_for_one_peer_and_tcp_for_another() {
    let mut node = auto();
    assert_eq!(routes_between(&mut node, &mut auto()), ["shm", "shm"]);
    assert_eq!(routes_between(&mut node, &mut tcp()), ["tcp", "tcp"]);
}

#[test]
fn another_network_namespace_is_reached_by_tcp() {
    let test = program(|role| {
        let ip =
            |words: &str| assert!(Command::new("ip").args(words.split(' ')).status().unwrap().success(), "{words}");
        let plug_in = |device: &str, host: &str| {
            ip(&format!("address add {host}/24 dev {device}"));
            ip(&format!("link set {device} up"));
            ip("link set lo up");
            auto_at(&format!("{host}:7471"))
        };
        if role == "far" {
            say("started");
            let near = listen().parse().unwrap();
            let mut node = plug_in("far", "10.9.0.2");
            say(node.address());
            say(converse(&mut node, &near));
            node.failure();
            return;
        }
        let mut far = Program::current().start_under(&["unshare", "--net"], "far");
        far.expect("started");
        ip(&format!("link add near type veth peer name far netns {}", far.id()));
        let mut node = plug_in("near", "10.9.0.1");
        far.tell(node.address());
        let remote = converse(&mut node, &far.hear().parse().unwrap());
        let [local, _] = routes_between(&mut node, &mut auto_at("10.9.0.1:0"));
        say(format!("{local} {remote} {}", far.hear()));
    });
    let own_network = ["unshare", "--map-root-user", "--net"];
    if can_run_under(&[&own_network[..], &["sh", "-c", "ip link add near type veth peer name far"]].concat()) {
        test.start_under(&own_network, "near").expect("shm tcp tcp");
    }
}

#[test]
fn another_user_is_reached_by_tcp() {
    let stranger = program(|address| {
        become_user(54_321);
        let mut node = auto();
        say(node.address());
        say(converse(&mut node, &address.parse().unwrap()));
        node.failure();
    });
    if is_root() {
        let mut node = auto();
        let mut stranger = stranger.start(node.address());
        assert_eq!(converse(&mut node, &stranger.hear().parse().unwrap()), "tcp");
        stranger.expect("tcp");
    }
}

#[test]
fn an_endpoint_whose_shm_name_is_taken_still_works() {
    alone(|| {
        let address = tcp().address();
        let _holder =
            ShmTransport::open(address.clone(), None, Box::new(|address| Ok(address.clone())), Alarm::default());
        let mut node = auto_at(&address.as_socket().unwrap().to_string());
        assert_eq!(routes_between(&mut node, &mut tcp()), ["tcp", "tcp"]);
    });
}

#[test]
fn the_route_is_kept_until_the_peer_fails_and_then_chosen_again() {
    alone(|| {
        let (mut node, mut first) = (auto(), tcp());
        assert_eq!(routes_between(&mut node, &mut first), ["tcp", "tcp"]);
        let socket = first.address().as_socket().unwrap().to_string();
        drop(first);
        assert_eq!(node.failure().0, PEER);
        let mut second = auto_at(&socket);
        assert_eq!(routes_between(&mut node, &mut second), ["shm", "shm"]);
        drop(second);
        assert_eq!(node.failure().1.kind, ErrorKind::ConnectionReset);
    });
}

#[test]
fn two_that_chose_differently_lose_nothing_and_fail_once() {
    alone(|| {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let (mut node, mut other) = (auto(), auto());
        assert_eq!(node.route_to(&other.address()).1.name, "shm");
        let unlimited = getrlimit(Resource::Fsize);
        setrlimit(Resource::Fsize, Rlimit { current: Some(0), ..unlimited }).unwrap();
        assert_eq!(other.route_to(&node.address()).1.name, "tcp");
        setrlimit(Resource::Fsize, unlimited).unwrap();

        node.send(PEER, b"by shm", b"");
        other.send(PEER, b"by tcp", b"");
        node.spin_until(|node| {
            other.poll();
            node.log.frames.len() == 1 && other.log.frames.len() == 1
        });
        other.send(PEER, b"last", b"");
        drop(other);
        assert_eq!(node.failure().2, 2);
        node.fall_asleep();
        assert!(node.log.failed.is_empty());
    });
}

#[test]
fn a_peer_that_only_one_transport_would_release_goes_on_and_is_released_when_gone() {
    fn check(mut other: Node<impl Transport>, route: &str) {
        let mut node = auto();
        for _ in 0..2 {
            let (ours, theirs) = (node.address(), other.address());
            if node.log.addresses.is_empty() {
                assert_eq!(routes_between(&mut node, &mut other), [route; 2]);
            }
            assert!(!node.transport.release(PEER));
            node.send(PEER, b"", ours.as_bytes());
            other.send(PEER, b"", theirs.as_bytes());
            node.spin_until(|node| {
                other.poll();
                node.log.frames.len() == 1 && other.log.frames.len() == 1
            });
            assert_eq!([node.receive().payload, other.receive().payload], [theirs.as_bytes(), ours.as_bytes()]);
        }
        drop(other);
        node.failure();
        assert!(node.transport.release(PEER));
        node.log.addresses.clear();
        assert_eq!(routes_between(&mut node, &mut auto()), ["shm"; 2]);
    }
    check(auto(), "shm");
    check(tcp(), "tcp");
}

#[test]
fn a_flood_from_a_local_peer_starves_no_remote_one() {
    let (mut node, mut local, mut remote) = (auto(), auto(), tcp());
    local.meet(&node.address());
    remote.meet(&node.address());
    // The first frame comes while the node has no remote peer, and the others after long pauses.
    for _ in 0..3 {
        let mut flood = |node: &mut AutoNode| {
            node.log.frames.clear();
            (0..100).for_each(|_| _ = local.try_send(PEER, b"", b""));
        };
        for _ in 0..1500 {
            flood(&mut node);
            node.poll();
        }
        remote.send(PEER, b"remote", b"");
        node.spin_until(|node| {
            let arrived = node.log.frames.iter().any(|frame| frame.header == b"remote");
            flood(node);
            remote.poll();
            arrived
        });
    }
}

#[test]
fn a_sleeper_is_woken_by_either_transport() {
    let (mut node, mut local, mut remote) = (auto(), auto(), tcp());
    local.meet(&node.address());
    remote.meet(&node.address());
    for _ in 0..3 {
        node.fall_asleep();
        local.send(PEER, b"local", b"");
        assert!(node.is_readable());
        assert_eq!(node.receive().header, b"local");
        node.fall_asleep();
        remote.send(PEER, b"remote", b"");
        remote.spin_until(|_| node.is_readable());
        remote.spin_until(|_| {
            node.poll();
            !node.log.frames.is_empty()
        });
        assert_eq!(node.receive().header, b"remote");
    }
}

/// A remote network that is not tcp, and counts its polls.
mod counted {
    use std::os::fd::BorrowedFd;

    use fabric_core::Result;
    use fabric_core::sync::{Bell, Deadline};
    use fabric_engine::transport::{Full, Payload, Route, Sink};

    use super::*;

    #[derive(Default)]
    pub struct Counted(pub Arc<AtomicUsize>);

    /// It has an address and reaches nobody.
    pub struct Island(Arc<AtomicUsize>, Address, Bell);

    impl Network for Counted {
        type Transport = Island;

        fn open(&self, info: &Info, alarm: Alarm) -> Result<Island> {
            Ok(Island(self.0.clone(), ShmNetwork.open(info, alarm)?.address(), Bell::new()?))
        }

        fn canonical(&self, address: &Address) -> Result<Address> {
            Ok(address.clone())
        }
    }

    // SAFETY: it touches no payload.
    unsafe impl Transport for Island {
        fn address(&self) -> Address {
            self.1.clone()
        }
        fn introduce(&mut self, _: PeerId, _: &Address) -> Result<Route> {
            Err(ErrorKind::HostUnreachable.into())
        }
        unsafe fn send(&mut self, _: PeerId, _: &[u8], _: Payload<'_>) -> Result<(), Full> {
            Err(Full)
        }
        unsafe fn lend(&mut self, _: PeerId, _: &[u8], _: Payload<'_>, _: Token) -> Result<(), Full> {
            Err(Full)
        }
        fn reclaim(&mut self, _: PeerId, _: Token) {}
        fn poll(&mut self, _: &mut impl Sink) {
            self.0.fetch_add(1, Relaxed);
        }
        fn flush(&mut self) {}
        fn disconnect(&mut self, _: PeerId) {}
        fn descriptor(&self) -> BorrowedFd<'_> {
            std::os::fd::AsFd::as_fd(&self.2)
        }
        fn arm(&mut self) -> bool {
            true
        }
        fn drain(&mut self, _: Deadline) {}
    }
}

#[test]
fn with_only_local_peers_any_remote_transport_is_seldom_polled() {
    let remote = counted::Counted::default();
    let polls = remote.0.clone();
    let network = AutoNetwork::new(remote);
    let [mut sender, mut receiver] = [(); 2].map(|()| Node::open(&network, &Info::default()));
    assert_eq!(sender.route_to(&receiver.address()).1.name, "shm");
    for _ in 0..50_000 {
        sender.send(PEER, b"", b"");
        (0..4).for_each(|_| receiver.poll());
    }
    assert_eq!(receiver.log.frames.len(), 50_000);
    assert!((1..2000).contains(&polls.load(Relaxed)), "{polls:?} of 200,000");
}
