//! The provider under the engine, where the background thread writes for a sender that makes no call.

use std::sync::Arc;
use std::time::Duration;

use fabric_core::provider::Provider;
use fabric_core::*;
use prov_tcp::Tcp;

/// Only a test that hangs waits this long.
const PATIENCE: Duration = Duration::from_secs(20);

struct Side {
    endpoint: Endpoint,
    queue: CompletionQueue,
    vector: AddressVector,
}

impl Side {
    fn on_loopback() -> Self {
        Self::open(Some("127.0.0.1"), None)
    }

    fn open(node: Option<&str>, service: Option<&str>) -> Self {
        let registry = Registry::from_iter([Arc::new(Tcp) as Arc<dyn Provider>]);
        let query = Query { node, service, flags: InfoFlags::SOURCE, ..Query::default() };
        let info = registry.discover(&query).unwrap().remove(0);
        let domain = registry.open_fabric(&info.fabric).unwrap().open_domain(&info).unwrap();
        let vector = domain.open_address_vector(&AvAttr::default()).unwrap();
        let queue = domain.open_completion_queue(&CqAttr { wait: WaitObject::FD, ..CqAttr::default() }).unwrap();
        let endpoint = domain.open_endpoint(&info).unwrap();
        endpoint.bind_address_vector(&vector, BindFlags::empty()).unwrap();
        endpoint.bind_completion_queue(&queue, BindFlags::TRANSMIT | BindFlags::RECV).unwrap();
        endpoint.enable().unwrap();
        Self { endpoint, queue, vector }
    }

    fn meet(&self, other: &Self) -> Addr {
        self.vector.insert(&other.endpoint.address().unwrap()).unwrap()
    }

    fn inject(&self, peer: Addr, bytes: &[u8]) {
        let (segments, context, flags) = ([bytes.into()], Context(0), OpFlags::empty());
        let message = Message { buffers: Buffers::new(&segments), peer, tag: None, data: 0, context, flags };
        // SAFETY: the bytes are borrowed for the call.
        unsafe { self.endpoint.inject(message) }.unwrap();
    }

    /// Sleeps until the next message has come.
    fn receive(&self) -> Vec<u8> {
        let (mut room, mut done) = (vec![0; 4096], [Completion::default()]);
        let (segments, context, flags) = ([IoVec::from(&mut room[..])], Context(0), OpFlags::empty());
        let buffers = Buffers::new(&segments);
        // SAFETY: the room is left alone until the receive has completed.
        unsafe { self.endpoint.receive(Receive { buffers, peer: Addr::UNSPEC, tag: None, ignore: 0, context, flags }) }
            .unwrap();
        self.queue.read_blocking(&mut Entries::new(&mut done), Some(PATIENCE)).unwrap();
        room.truncate(done[0].len);
        room
    }
}

#[test]
fn bursts_of_any_length_arrive_although_the_sender_makes_no_further_call() {
    let (a, b) = (Side::on_loopback(), Side::on_loopback());
    let (to_b, to_a) = (a.meet(&b), b.meet(&a));
    for len in [1, 64, 64, 64, 1, 64, 64, 63, 65, 2, 5, 5, 5, 4, 200] {
        (0..len).for_each(|number| a.inject(to_b, &[number, len]));
        (0..len).for_each(|number| assert_eq!(b.receive(), [number, len]));
        b.inject(to_a, b"more");
        assert_eq!(a.receive(), b"more");
    }
}

#[test]
fn a_backlog_behind_a_full_socket_arrives_although_the_sender_makes_no_further_call() {
    test_support::run_isolated(25, || {
        if let Err(error) = std::fs::write("/proc/sys/net/ipv4/tcp_wmem", "4096 16384 65536") {
            return test_support::skip(format!("cannot shrink the namespace's socket buffers: {error}"));
        }
        let (a, b) = (Side::on_loopback(), Side::on_loopback());
        let to_b = a.meet(&b);
        (0..=255).for_each(|number| a.inject(to_b, &[number; 4096]));
        (0..=255).for_each(|number| assert_eq!(b.receive(), [number; 4096]));
    });
}

#[test]
fn what_is_held_back_when_the_endpoint_closes_still_arrives() {
    test_support::run_isolated(25, || {
        let (a, b) = (Side::on_loopback(), Side::on_loopback());
        let to_b = a.meet(&b);
        (0..100).for_each(|number| a.inject(to_b, &[number]));
        drop(a);
        (0..100).for_each(|number| assert_eq!(b.receive(), [number]));
    });
}

#[test]
fn an_endpoint_on_the_wildcard_has_a_real_name_and_answers_at_any_address() {
    test_support::run_isolated(25, || {
        let (server, client) = (Side::open(None, Some("7471")), Side::on_loopback());
        assert_eq!(server.endpoint.address().unwrap().to_string(), "fi_sockaddr_in://127.0.0.1:7471");
        client.inject(client.vector.insert(&"fi_sockaddr_in://127.0.0.9:7471".parse().unwrap()).unwrap(), b"ping");
        assert_eq!(server.receive(), b"ping");
        server.inject(server.meet(&client), b"pong");
        assert_eq!(client.receive(), b"pong");
    });
}

#[test]
fn an_address_that_names_no_endpoint_is_refused() {
    let side = Side::on_loopback();
    for text in ["fi_sockaddr_in://127.0.0.1:0", "fi_sockaddr_in://0.0.0.0:7471", "fi_shm://a"] {
        let error = side.vector.insert(&text.parse().unwrap()).unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(text), "{error}");
    }
}
