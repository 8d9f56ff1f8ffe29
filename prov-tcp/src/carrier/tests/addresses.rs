use std::net::TcpListener;

use fabric_core::Address;

use super::*;

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_reserved_name_takes_one_descriptor_cannot_be_called_and_is_where_calls_come_from() {
    test_support::run_isolated(20, || {
        let (mut a, mut b) = (Node::new(), Node::new());
        let asked: SocketAddr = "127.0.0.77:7471".parse().unwrap();
        let wildcard = SocketAddr::from(([0, 0, 0, 0], 7472));
        for (source, ip) in [(Some(asked), asked.ip()), (Some(wildcard), a.name().ip()), (None, a.name().ip())] {
            let before = descriptors();
            let name = a.carrier.reserve(source.map(Address::from).as_ref()).unwrap().unwrap();
            let from = name.as_socket().unwrap();
            assert!(from.ip() == ip && source.is_none_or(|source| source.port() == from.port()));
            assert_eq!(a.carrier.reserve(Some(&name)).unwrap_err().kind(), ErrorKind::AddressInUse);
            assert!(std::net::TcpStream::connect(from).is_err());
            let mut call = |a: &mut Node| {
                let connection = a.dial_from(b.name(), Some(&name));
                a.carrier.unreserve(&name);
                b.until(|b| !b.sink.accepted.is_empty());
                let (_, sockets) = b.sink.accepted.remove(0);
                assert_eq!((sockets.local, descriptors()), (b.name(), before + 2));
                a.reset();
                b.end();
                a.close(connection);
                b.close(ONLY);
                sockets.remote
            };
            assert_eq!([call(&mut a), call(&mut a)], [from; 2]);
        }
    });
}

#[test]
fn a_name_whose_port_has_been_taken_calls_from_another() {
    let (mut a, mut b) = (Node::new(), Node::new());
    let name = a.carrier.reserve(None).unwrap().unwrap();
    a.carrier.unreserve(&name);
    let from = name.as_socket().unwrap();
    let _usurper = TcpListener::bind(from).unwrap();
    a.dial_from(b.name(), Some(&name));
    b.until(|b| !b.sink.accepted.is_empty());
    let remote = b.sink.accepted[0].1.remote;
    assert!(remote.ip() == from.ip() && remote.port() != from.port(), "{remote}");
}

#[test]
fn refusing_calls_frees_the_port_and_keeps_the_connections() {
    let (mut a, mut b) = pair();
    b.carrier.admit(Calls::Refuse).unwrap();
    let successor = TcpListener::bind(b.name()).unwrap();
    assert_eq!(b.carrier.admit(Calls::Accept).unwrap_err().kind(), ErrorKind::AddressInUse);
    ping_pong(&mut a, &mut b);
    drop(successor);
    b.carrier.admit(Calls::Accept).unwrap();
    a.dial(b.name());
    b.until(|b| b.sink.accepted.len() == 2);
}

fn defer_and_accept_again(mut b: Node) {
    let [mut early, mut late] = [(); 2].map(|()| Node::at(SocketAddr::new(b.name().ip(), 0)));
    early.dial(b.name());
    early.send(8);
    b.carrier.admit(Calls::Defer).unwrap();
    late.carrier.dial(&b.name().into(), None).unwrap();
    assert!(!b.carrier.arm() && TcpListener::bind(b.name()).is_err());
    b.poll();
    assert_eq!(b.sink.accepted.len(), 1);
    ping_pong(&mut early, &mut b);
    std::thread::sleep(Duration::from_millis(50));
    late.poll();
    assert!(late.sink.opened.is_empty() && late.sink.ends.is_empty() && late.is_quiet());
    assert_eq!(late.try_send(ONLY, 24, 8), Err(Full));
    b.carrier.admit(Calls::Accept).unwrap();
    late.until(|late| late.sink.opened == [ONLY]);
    late.send(77);
    b.until(|b| b.sink.frames.last() == late.sent.last());
}

#[test]
fn deferring_takes_those_who_wait_and_leaves_later_callers_unanswered() {
    defer_and_accept_again(Node::new());
    if has_ipv6() {
        defer_and_accept_again(Node::at("[::1]:0".parse().unwrap()));
    }
}

#[test]
fn a_dial_that_is_shut_down_ends_without_an_answer() {
    let (mut a, mut b) = (Node::new(), Node::new());
    b.carrier.admit(Calls::Defer).unwrap();
    a.carrier.dial(&b.name().into(), None).unwrap();
    a.carrier.shutdown(ONLY);
    assert_eq!(a.end().0, Cause::Closed);
    assert!(a.sink.opened.is_empty() && a.is_quiet());
}
