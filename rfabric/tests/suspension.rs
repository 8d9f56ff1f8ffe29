//! Suspending a process that uses the safe API. Each test has a process of its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_lite::future::{block_on, zip};
use rfabric::{Domain, Endpoint, ErrorKind, Hints};
use test_support::{run_isolated, run_isolated_with};

const PATIENCE: Duration = Duration::from_secs(30);

fn hints(provider: &str) -> Hints {
    Hints::new().provider(provider).automatic_progress()
}

fn cycle() {
    rfabric::suspend(Some(PATIENCE)).unwrap();
    assert_eq!(rfabric::status()["blockers"], serde_json::json!([]));
    rfabric::resume().unwrap();
}

#[test]
fn futures_on_a_connection_last_through_another_threads_suspensions() {
    run_isolated(120, || {
        for provider in ["tcp", "shm", "auto", "gni-sim"] {
            let domain = Domain::open(&hints(provider).connected()).unwrap();
            let listener = domain.listen().unwrap();
            let calling = domain.connect(&listener.address().unwrap(), b"").unwrap();
            cycle();
            let server = listener.wait_caller(PATIENCE).unwrap().accept(b"").unwrap().wait(PATIENCE).unwrap();
            let (client, is_over) = (calling.wait(PATIENCE).unwrap(), AtomicBool::new(false));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    (0..30).for_each(|_| (cycle(), std::thread::sleep(Duration::from_millis(2))).1);
                    is_over.store(true, Ordering::Relaxed);
                });
                for round in (0..).take_while(|&round| round < 3 || !is_over.load(Ordering::Relaxed)) {
                    let bytes = vec![round as u8; [1, 20_000, 600_000][round % 3]];
                    let send = async { client.send(client.peer(), client.buffer_from(&bytes[..]).unwrap()).await };
                    let (sent, received) =
                        block_on(zip(send, async { server.receive(server.buffer(600_000).unwrap()).await }));
                    assert!(sent.is_ok() && received.unwrap().buffer[..] == bytes, "{provider}");
                }
            });
        }
    });
}

#[test]
fn both_ends_of_a_connection_are_suspended_together_after_the_listener_has_closed() {
    run_isolated(120, || {
        for provider in ["tcp", "shm", "auto", "gni-sim"] {
            let domain = Domain::open(&hints(provider).connected()).unwrap();
            let listener = domain.listen().unwrap();
            let address = listener.address().unwrap();
            let calling = domain.connect(&address, b"").unwrap();
            let server = listener.wait_caller(PATIENCE).unwrap().accept(b"").unwrap().wait(PATIENCE).unwrap();
            let client = calling.wait(PATIENCE).unwrap();
            drop(listener);
            for (from, to) in [(&client, &server), (&server, &client)] {
                let sending = from.send(from.peer(), from.buffer_from(*b"kept").unwrap()).start().unwrap();
                cycle();
                assert_eq!(&to.receive(to.buffer(8).unwrap()).wait(PATIENCE).unwrap().buffer[..], b"kept");
                sending.wait(PATIENCE).unwrap();
            }
            let refused = domain.connect(&address, b"").unwrap().wait(PATIENCE).unwrap_err();
            assert_eq!(refused.error.kind(), ErrorKind::ConnectionRefused, "{provider}: {refused}");
        }
    });
}

#[test]
fn a_datagram_endpoint_keeps_its_address() {
    run_isolated(60, || {
        for provider in ["udp", "shm", "gni-sim"] {
            let [from, to] = [(); 2].map(|()| Endpoint::open(&hints(provider).datagrams()).unwrap());
            let (peer, receiving) =
                (from.add_peer(to.address()).unwrap(), to.receive(to.buffer(8).unwrap()).start().unwrap());
            cycle();
            from.send(peer, from.buffer_from(*b"later").unwrap()).wait(PATIENCE).unwrap();
            assert_eq!(&receiving.wait(PATIENCE).unwrap().buffer[..], b"later");
        }
    });
}

#[test]
fn another_librarys_domain_is_named_and_nothing_is_disturbed() {
    let Some(prefix) = test_support::peer("mpich") else { return };
    run_isolated(60, || {
        let library = prov_ofi::Library::load(prefix.join("lib/libfabric.so.1")).unwrap();
        let (foreign, own) = (
            Domain::open(&Hints::new().provider("shm").among(library.providers())).unwrap(),
            Endpoint::open(&hints("tcp")).unwrap(),
        );
        let error = rfabric::suspend(None).unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("provider shm"), "{error}");
        own.inject(own.add_peer(own.address()).unwrap(), None, b"runs").unwrap();
        drop(foreign);
        cycle();
    });
}

#[test]
fn an_address_that_cannot_be_had_again_is_named_and_resuming_can_be_repeated() {
    use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
    run_isolated(60, || {
        let [from, to] = [(); 2].map(|()| Endpoint::open(&hints("shm")).unwrap());
        from.inject(from.add_peer(to.address()).unwrap(), None, b"kept").unwrap();
        rfabric::suspend(None).unwrap();
        let squatter = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        net::bind(
            &squatter,
            &SocketAddrUnix::new_abstract_name(format!("rfabric/{}", to.address()).as_bytes()).unwrap(),
        )
        .unwrap();
        let error = rfabric::resume().unwrap_err();
        assert!(
            error.kind() == ErrorKind::AddressInUse && error.to_string().contains(&to.address().to_string()),
            "{error}"
        );
        drop(squatter);
        rfabric::resume().unwrap();
        assert_eq!(&to.receive(to.buffer(8).unwrap()).wait(PATIENCE).unwrap().buffer[..], b"kept");
    });
}

/// The close races with the reunion, so each round cuts that off at another point.
#[test]
fn a_peer_that_resumes_and_closes_at_once_is_waited_for_no_more() {
    run_isolated(120, || {
        for provider in ["shm", "tcp", "auto", "gni-sim"] {
            for round in 0..200 {
                let mut pair = [(); 2].map(|()| Endpoint::open(&hints(provider)).unwrap());
                pair.rotate_left(round % 2);
                let [from, to] = pair;
                from.inject(from.add_peer(to.address()).unwrap(), None, b"kept").unwrap();
                rfabric::suspend(Some(PATIENCE)).unwrap();
                rfabric::resume().unwrap();
                if round % 4 < 2 {
                    assert_eq!(&to.receive(to.buffer(8).unwrap()).wait(PATIENCE).unwrap().buffer[..], b"kept");
                }
                drop(to);
                drop(from);
            }
        }
    });
}

#[test]
fn without_the_variable_there_is_no_socket_and_a_bad_value_is_refused_by_name() {
    run_isolated_with(
        60,
        |command| _ = command.env("FI_RFABRIC_SUSPEND_LIMIT", "soon"),
        || {
            let error = Endpoint::open(&hints("tcp")).unwrap_err();
            assert!(error.to_string().contains("FI_RFABRIC_SUSPEND_LIMIT \"soon\""), "{error}");
            let error = rfabric::Controlled(std::process::id()).status().unwrap_err();
            assert!(error.to_string().contains("FI_RFABRIC_CONTROL=1"), "{error}");
        },
    );
}
