//! Connections, datagrams, contexts and triggers in the safe API, on our providers and on upstream's.

use std::time::Duration;

use futures_lite::future::{block_on, zip};
use rfabric::{BindFlags, Caps, Domain, Endpoint, ErrorKind, Hints, Rights};

const PATIENCE: Duration = Duration::from_secs(30);

fn hints(provider: &str) -> Hints {
    let hints = Hints::new().provider(provider).automatic_progress();
    if provider == "shm" { hints } else { hints.bind("127.0.0.1", None) }
}

fn on_each_provider(test: impl Fn(Hints)) {
    ["tcp", "shm", "auto"].map(hints).into_iter().for_each(test);
}

fn on_upstream(provider: &str, test: impl Fn(Hints)) {
    let Some(prefix) = test_support::peer("mpich") else { return };
    test_support::run_isolated(120, || {
        test(hints(provider).among(prov_ofi::Library::load(prefix.join("lib/libfabric.so.1")).unwrap().providers()));
    });
}

fn received(endpoint: &Endpoint) -> Vec<u8> {
    endpoint.receive(endpoint.buffer(100).unwrap()).wait(PATIENCE).unwrap().buffer.to_vec()
}

fn connections(hints: Hints) {
    let domain = Domain::open(&hints.connected()).unwrap();
    let listener = domain.listen().unwrap();
    let address = listener.address().unwrap();
    assert_eq!(listener.wait_caller(Duration::from_millis(5)).unwrap_err().kind(), ErrorKind::TimedOut);

    let calling = domain.connect(&address, b"first").unwrap();
    listener.wait_caller(PATIENCE).unwrap().reject(b"later").unwrap();
    let refused = calling.wait(PATIENCE).unwrap_err();
    assert_eq!((refused.error.kind(), &refused.data[..]), (ErrorKind::ConnectionRefused, &b"later"[..]));

    let serve = async {
        let caller = listener.next_caller().await.unwrap();
        assert_eq!(caller.data(), b"second");
        let server = caller.accept(b"now").unwrap().await.unwrap();
        let request = server.receive(server.buffer(100).unwrap()).await.unwrap();
        server.send(server.peer(), request.buffer).await.unwrap();
        server.ended().await;
    };
    let call = async {
        let client = domain.connect(&address, b"second").unwrap().await.unwrap();
        assert_eq!((client.greeting(), &client.peer_address().unwrap()), (&b"now"[..], &address));
        client.send(client.peer(), client.buffer_from(*b"echo").unwrap()).await.unwrap();
        assert_eq!(&client.receive(client.buffer(100).unwrap()).await.unwrap().buffer[..], b"echo");
        assert!(!client.ends_within(Duration::from_millis(5)));
        assert_eq!(client.add_peer(&address).unwrap_err().kind(), ErrorKind::NoAddressVector);
    };
    block_on(zip(serve, async {
        // The connection closes with the future that has it.
        Box::pin(call).await;
    }));
}

#[test]
fn connections_are_rejected_accepted_and_ended() {
    on_each_provider(connections);
}

#[test]
fn connections_work_on_upstream() {
    on_upstream("tcp", connections);
}

#[test]
fn a_datagram_is_plain_udp() {
    let endpoint = Endpoint::open(&hints("udp").datagrams().strangers()).unwrap();
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.send_to(b"ping", endpoint.address().as_socket().unwrap()).unwrap();
    let done = endpoint.receive(endpoint.buffer(100).unwrap()).wait(PATIENCE).unwrap();
    assert_eq!((&done.buffer[..], done.stranger.unwrap().as_socket()), (&b"ping"[..], socket.local_addr().ok()));

    let peer = endpoint.add_peer_at("127.0.0.1", socket.local_addr().unwrap().port()).unwrap();
    endpoint.inject(peer, None, b"pong").unwrap();
    let mut room = [0; 100];
    assert_eq!((socket.recv(&mut room).unwrap(), &room[..4]), (4, &b"pong"[..]));
}

fn contexts(hints: Hints) {
    let domain = Domain::open(&hints.contexts()).unwrap();
    let (ours, theirs) = (domain.contexts(3).unwrap(), domain.contexts(3).unwrap());
    let peer = ours[0].add_peer(theirs[2].address()).unwrap();
    for (from, to) in ours.iter().zip([2, 0, 1]) {
        let send = from.send(from.context_of(peer, to).unwrap(), from.buffer_from([to as u8]).unwrap());
        send.wait(PATIENCE).unwrap();
    }
    assert_eq!(theirs.iter().map(received).collect::<Vec<_>>(), [[0], [1], [2]]);
    assert_eq!(ours[0].context_of(peer, 4).unwrap_err().kind(), ErrorKind::Invalid);
}

fn sharing(hints: Hints) {
    let domain = Domain::open(&hints).unwrap();
    let (mut group, other) = (domain.sharing_receives(3).unwrap(), domain.endpoint().unwrap().enable().unwrap());
    for (index, member) in group.iter().enumerate() {
        let receiving = group[0].receive(domain.buffer(8).unwrap()).start().unwrap();
        other.inject(other.add_peer(member.address()).unwrap(), None, &[index as u8]).unwrap();
        assert_eq!(receiving.wait(PATIENCE).unwrap().buffer[..], [index as u8]);
    }
    group.remove(0);
    other.inject(other.add_peer(group[1].address()).unwrap(), None, b"on").unwrap();
    assert_eq!(received(&group[0]), b"on");
}

#[test]
fn contexts_have_one_address_and_their_own_receives() {
    on_each_provider(contexts);
}

#[test]
fn endpoints_share_their_receives() {
    on_each_provider(sharing);
}

#[test]
fn a_peers_write_triggers_a_send() {
    on_each_provider(|hints| {
        let domain = Domain::open(&hints.rma().triggers().caps(Caps::RMA_EVENT)).unwrap();
        let (writes, sends, mut target) =
            (domain.counter().unwrap(), domain.counter().unwrap(), domain.endpoint().unwrap());
        target.count(&sends, BindFlags::TRANSMIT).unwrap();
        let (target, writer) = (target.enable().unwrap(), domain.endpoint().unwrap().enable().unwrap());
        let region = target.expose(8, Rights::Write).unwrap();
        region.count_writes(&writes).unwrap();
        let answer = target.send(target.add_peer(writer.address()).unwrap(), domain.buffer_from(*b"seen").unwrap());
        let mut answer = answer.after(&writes, 2).start().unwrap();

        let peer = writer.add_peer(target.address()).unwrap();
        let write = || writer.write(peer, region.key(), domain.buffer(8).unwrap()).wait(PATIENCE).unwrap();
        write();
        assert!(!answer.finishes_within(Duration::from_millis(10)));
        write();
        assert_eq!(received(&writer), b"seen");
        answer.wait(PATIENCE).unwrap();
        assert_eq!((writes.read(), sends.read()), (2, 1));
    });
}

#[test]
fn peers_are_added_by_ranges_and_shared_by_name() {
    test_support::run_isolated(60, || {
        let open = || Domain::open(&hints("tcp").caps(Caps::SHARED_AV)).unwrap().endpoint().unwrap();
        let [adder, user] = [(); 2].map(|()| open().enable_sharing_peers("ranks").unwrap());
        assert!(adder.add_peers_at(&["127.0.0.1", "no such host"], 7000..=7001).is_err());
        let peers = adder.add_peers_at(&["127.0.0.1", "127.0.0.2"], 7000..=7001).unwrap();
        assert_eq!(peers.iter().map(|peer| peer.number()).collect::<Vec<_>>(), [0, 1, 2, 3]);
        assert_eq!(
            user.address_of(user.peer_numbered(2).unwrap()).unwrap().to_string(),
            "fi_sockaddr_in://127.0.0.2:7000"
        );
        assert!(user.peer_numbered(4).is_err());

        let third = adder.add_peer(adder.address()).unwrap();
        user.inject(user.peer_numbered(third.number()).unwrap(), None, b"found").unwrap();
        assert_eq!(received(&adder), b"found");
    });
}

#[test]
fn a_connection_cannot_have_a_key_that_its_listener_does_not_ask_for() {
    use rfabric::raw::{EndpointType, Info, Query};

    let mut hints = Info::default();
    (hints.fabric.prov_name, hints.endpoint.kind) = (Some("shm".to_owned()), EndpointType::MSG);
    let registry = rfabric::registry();
    let open = registry.discover(&Query::from_hints(&hints)).unwrap().remove(0);
    let keyed = |key: &str| {
        let mut info = open.clone();
        (info.domain.auth_key, info.domain.auth_key_size) = (key.into(), key.len());
        info
    };
    let fabric = registry.open_fabric(&open.fabric).unwrap();
    for (listeners, domains, is_taken) in
        [("", "one", false), ("one", "two", false), ("one", "one", true), ("one", "", true)]
    {
        let (listener, domain) =
            (fabric.open_listener(&keyed(listeners)).unwrap(), fabric.open_domain(&keyed(domains)).unwrap());
        match domain.open_from_listener(&open, &listener) {
            Ok(_) => assert!(is_taken),
            Err(error) => assert!(!is_taken && error.to_string().contains("auth_key is not that of"), "{error}"),
        }
    }
}
