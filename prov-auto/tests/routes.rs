//! Which route each peer gets, and that neither holds the other up.

#[path = "../../prov-shm/tests/support/mod.rs"]
mod support;

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use fabric_core::provider::Provider;
use fabric_core::sync::Deadline;
use fabric_core::*;
use fabric_engine::Timer;
use prov_auto::Auto;
use prov_shm::ShmCarrier;
use prov_tcp::Tcp;

use support::node::PATIENCE;
use support::pattern;
use support::process::{Program, alone, become_user, can_run_under, is_root, listen, program, say};
use support::side::Side;

fn open(provider: impl Provider + 'static, host: &str, port: u16) -> Side {
    let service = port.to_string();
    Side::on(
        provider,
        &Query { node: Some(host), service: Some(&service), flags: InfoFlags::SOURCE, ..Query::default() },
    )
}

fn auto() -> Side {
    open(Auto, "127.0.0.1", 0)
}

/// An endpoint that shared memory does not reach.
fn tcp() -> Side {
    open(Tcp, "127.0.0.1", 0)
}

fn port(side: &Side) -> u16 {
    side.address().as_socket().unwrap().port()
}

/// What the status of this process says of the peer at `address`.
fn standing(side: &Side, address: &Address, field: &str) -> Option<String> {
    let status = suspension::status();
    let endpoint = status["endpoints"].as_array()?.iter().find(|it| it["address"] == side.address().to_string())?;
    let peer = endpoint["peers"].as_array()?.iter().find(|peer| peer["address"] == address.to_string())?;
    peer[field].as_str().map(str::to_owned)
}

const LENGTHS: [usize; 5] = [0, 8, 5000, 1 << 20, 8];

/// Exchanges a message of each length with `address`, and returns the route's name.
fn converse(side: &Side, address: &Address, speaks_first: bool) -> String {
    let (peer, mut route) = (side.meet(address.to_string_with_secret()), None);
    for (number, len) in LENGTHS.into_iter().enumerate() {
        for speaks in [speaks_first, !speaks_first] {
            if speaks {
                side.start_sending(peer, pattern(number, len).leak());
                side.complete().unwrap();
            } else {
                assert!(side.receive(len) == pattern(number, len));
            }
        }
        // The peer may have gone by the end.
        route = route.or_else(|| standing(side, address, "route"));
    }
    route.unwrap()
}

fn routes_between(first: &Side, second: &Side) -> [String; 2] {
    std::thread::scope(|scope| {
        let other = scope.spawn(|| converse(second, &first.address(), false));
        [converse(first, &second.address(), true), other.join().unwrap()]
    })
}

fn poll(side: &Side) {
    assert!(side.queue.read(&mut Entries::new(&mut [Completion::default()])).is_err());
}

#[test]
fn it_offers_remote_communication_under_socket_addresses() {
    let offer =
        Auto.offers(&Query { node: Some("127.0.0.1"), service: Some("7471"), ..Query::default() }).unwrap().remove(0);
    assert!(offer.caps.contains(Caps::LOCAL_COMM | Caps::REMOTE_COMM));
    let destination = offer.destination.and_then(|address| address.as_socket());
    assert_eq!((offer.addr_format, destination), (AddressFormat::SOCKADDR_IN, "127.0.0.1:7471".parse().ok()));
}

#[test]
fn one_endpoint_uses_shm_for_one_peer_and_tcp_for_another() {
    let side = auto();
    assert_eq!(routes_between(&side, &auto()), ["shm", "shm"]);
    assert_eq!(routes_between(&side, &tcp()), ["tcp", "tcp"]);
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
            open(Auto, host, 7471)
        };
        if role == "far" {
            say("started");
            let near = listen().parse().unwrap();
            let side = plug_in("far", "10.9.0.2");
            say(side.address());
            say(converse(&side, &near, false));
            listen();
            return;
        }
        let mut far = Program::current().start_under(&["unshare", "--net"], "far");
        far.expect("started");
        ip(&format!("link add near type veth peer name far netns {}", far.id()));
        let side = plug_in("near", "10.9.0.1");
        far.tell(side.address());
        let remote = converse(&side, &far.hear().parse().unwrap(), true);
        let [local, _] = routes_between(&side, &open(Auto, "10.9.0.1", 0));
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
        let side = auto();
        say(side.address().to_string_with_secret());
        say(converse(&side, &address.parse().unwrap(), false));
        listen();
    });
    if is_root() {
        let side = auto();
        let mut stranger = stranger.start(side.address().to_string_with_secret());
        assert_eq!(converse(&side, &stranger.hear().parse().unwrap(), true), "tcp");
        stranger.expect("tcp");
    }
}

#[test]
fn an_endpoint_whose_shm_name_is_taken_still_works() {
    alone(|| {
        let address = tcp().address();
        let _holder = ShmCarrier::open(address.clone(), Timer::default()).unwrap();
        let side = open(Auto, "127.0.0.1", address.as_socket().unwrap().port());
        assert_eq!(routes_between(&side, &tcp()), ["tcp", "tcp"]);
    });
}

#[test]
fn the_route_is_chosen_again_for_a_successor() {
    alone(|| {
        let (side, first) = (auto(), tcp());
        assert_eq!(routes_between(&side, &first), ["tcp", "tcp"]);
        let (address, port) = (first.address(), port(&first));
        drop(first);
        let deadline = Deadline::after(Some(PATIENCE));
        while standing(&side, &address, "state").as_deref() == Some("connected") {
            poll(&side);
            assert!(!deadline.has_passed());
        }
        assert_eq!(routes_between(&side, &open(Auto, "127.0.0.1", port)), ["shm", "shm"]);
    });
}

#[test]
fn two_that_call_each_other_by_different_routes_lose_nothing() {
    alone(|| {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let (side, other) = (auto(), auto());
        let unlimited = getrlimit(Resource::Fsize);
        setrlimit(Resource::Fsize, Rlimit { current: Some(0), ..unlimited }).unwrap();
        other.start_sending(other.meet(side.address()), b"by tcp");
        setrlimit(Resource::Fsize, unlimited).unwrap();
        side.start_sending(side.meet(other.address()), b"by shm");
        side.complete().and(other.complete()).unwrap();
        assert_eq!([side.receive(6), other.receive(6)], [b"by tcp", b"by shm"]);
        let [ours, theirs] = routes_between(&side, &other);
        assert_eq!(ours, theirs);
    });
}

#[test]
fn a_peer_goes_by_tcp_when_no_shared_memory_can_be_made() {
    alone(|| {
        use rustix::process::{Resource, Rlimit, setrlimit};
        setrlimit(Resource::Fsize, Rlimit { current: Some(4096), maximum: Some(4096) }).unwrap();
        assert_eq!(routes_between(&auto(), &auto()), ["tcp", "tcp"]);
    });
}

#[test]
fn a_flood_from_a_local_peer_starves_no_remote_one() {
    let (side, local, remote) = (auto(), auto(), tcp());
    let [near, far] = [&local, &remote].map(|sender| sender.meet(side.address()));
    let receive = || {
        // The local peer is always ahead, so every poll finds something of its.
        for _ in 0..2 {
            local.start_sending(near, b"flood!");
            local.complete().unwrap();
        }
        [side.receive(6), side.receive(6)]
    };
    // The first message comes while there is no remote peer, and the others after long pauses.
    for _ in 0..3 {
        (0..1500).for_each(|_| assert_eq!(receive(), [b"flood!"; 2]));
        remote.start_sending(far, b"remote");
        remote.complete().unwrap();
        let deadline = Deadline::after(Some(PATIENCE));
        while !receive().contains(&b"remote".to_vec()) {
            assert!(!deadline.has_passed());
        }
    }
}

#[test]
fn a_sleeper_is_woken_by_either_route() {
    let (side, senders) = (auto(), [auto(), tcp()]);
    for sender in senders.iter().cycle().take(6) {
        std::thread::scope(|scope| {
            let sleeper = scope.spawn(|| side.receive(7));
            std::thread::sleep(Duration::from_millis(50));
            sender.start_sending(sender.meet(side.address()), b"wake up");
            sender.complete().unwrap();
            assert_eq!(sleeper.join().unwrap(), b"wake up");
        });
    }
}

/// A provider whose remote network is not tcp, and counts its polls.
mod counted {
    use std::os::fd::{AsFd, BorrowedFd};

    use fabric_core::sync::Bell;
    use fabric_engine::carrier::{Cause, ConnectionId, End, Full, Payload, Properties, Salvage, Sink};
    use fabric_engine::{Carrier, Network, Routes};
    use prov_auto::AutoNetwork;
    use prov_shm::{Shm, ShmNetwork};

    use super::*;

    #[derive(Clone, Default)]
    pub struct Counted(pub Arc<AtomicUsize>);

    /// It has an address and reaches nobody.
    struct Island(Counted, Address, Bell);

    impl Provider for Counted {
        fn name(&self) -> &str {
            "counted"
        }

        fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
            Shm.offers(query)
        }

        unsafe fn open_fabric(&self, _: &FabricAttr) -> Result<Box<dyn provider::Fabric>> {
            let remote = self.clone();
            Ok(fabric_engine::fabric(move |_| Ok(AutoNetwork::new(remote.clone()))))
        }
    }

    impl Network for Counted {
        fn open(&self, info: &Info, timer: Timer) -> Result<Routes> {
            let address = ShmNetwork.open(info, timer)?.address();
            Ok(Routes::new(Island(self.clone(), address, Bell::new()?)))
        }

        fn canonical(&self, address: &Address) -> Result<Address> {
            ShmNetwork.canonical(address)
        }
    }

    // SAFETY: it touches no payload.
    unsafe impl Carrier for Island {
        fn address(&self) -> Address {
            self.1.clone()
        }
        fn properties(&self) -> Properties {
            Properties::new("island")
        }
        fn dial(&mut self, _: &Address, _: Option<&Address>) -> Result<ConnectionId, Box<End>> {
            Err(End::new(Cause::Refused, Fault::new(ErrorKind::HostUnreachable, "it is an island")))
        }
        unsafe fn send(&mut self, _: ConnectionId, _: &[u8], _: Payload<'_>) -> Result<(), Full> {
            Err(Full)
        }
        fn poll(&mut self, _: &mut impl Sink) {
            self.0.0.fetch_add(1, Relaxed);
        }
        fn shutdown(&mut self, _: ConnectionId) {}
        fn close(&mut self, _: ConnectionId, _: &mut dyn Salvage) {}
        fn descriptor(&self) -> BorrowedFd<'_> {
            self.2.as_fd()
        }
        fn arm(&mut self) -> bool {
            true
        }
    }
}

#[test]
fn with_only_local_peers_any_remote_route_is_seldom_polled() {
    let provider = counted::Counted::default();
    let [sender, receiver] = [(); 2].map(|()| Side::on(provider.clone(), &Query::default()));
    assert_eq!(routes_between(&sender, &receiver), ["shm", "shm"]);
    let (peer, before) = (sender.meet(receiver.address()), provider.0.load(Relaxed));
    for _ in 0..50_000 {
        sender.start_sending(peer, b"");
        sender.complete().unwrap();
        receiver.receive(0);
        (0..3).for_each(|_| poll(&receiver));
    }
    let polls = provider.0.load(Relaxed) - before;
    assert!(polls < 2000, "{polls} of 200,000");
}
