//! The provider under the engine, where the progress thread acts for an endpoint that makes no call.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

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

    fn name(&self) -> SocketAddr {
        self.endpoint.address().unwrap().as_socket().unwrap()
    }

    /// Tries again for as long as there is no room.
    fn inject(&self, peer: Addr, bytes: &[u8]) {
        let (segments, context, flags) = ([bytes.into()], Context(0), OpFlags::empty());
        let message = || Message { buffers: Buffers::new(&segments), peer, tag: None, data: 0, context, flags };
        // SAFETY: the bytes are borrowed for the call.
        until(|| match unsafe { self.endpoint.inject(message()) } {
            Err(error) if error.kind() == ErrorKind::Again => {
                let _ = self.queue.read(&mut Entries::new(&mut []));
                false
            }
            outcome => outcome.map(|()| true).unwrap(),
        });
    }

    fn send(&self, peer: Addr, bytes: &'static [u8]) {
        let (segments, context, flags) = ([bytes.into()], Context(0), OpFlags::empty());
        let message = Message { buffers: Buffers::new(&segments), peer, tag: None, data: 0, context, flags };
        // SAFETY: the bytes last for ever.
        unsafe { self.endpoint.send(message) }.unwrap();
    }

    fn failure(&self) -> Error {
        let read = self.queue.read_blocking(&mut Entries::new(&mut [Completion::default()]), Some(PATIENCE));
        assert!(read.is_err(), "it has succeeded");
        self.queue.read_failure().unwrap().error
    }

    /// Sleeps until the next message has come.
    fn receive(&self) -> Vec<u8> {
        let (mut room, mut done) = (vec![0; 128 << 10], [Completion::default()]);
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

fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE);
        std::thread::yield_now();
    }
}

/// Two that have exchanged a message each way, and their names for each other.
fn acquainted() -> ((Side, Addr), (Side, Addr)) {
    let (a, b) = (Side::on_loopback(), Side::on_loopback());
    let (to_b, to_a) = (a.meet(&b), b.meet(&a));
    a.inject(to_b, b"ping");
    assert_eq!(b.receive(), b"ping");
    b.inject(to_a, b"pong");
    assert_eq!(a.receive(), b"pong");
    ((a, to_b), (b, to_a))
}

/// The connected TCP sockets of a process that runs one test.
fn sockets() -> Vec<TcpStream> {
    let numbers = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    let numbers: Vec<i32> = numbers.map(|name| name.to_str().unwrap().parse().unwrap()).collect();
    // SAFETY: the number is only duplicated, which fails if it has been closed meanwhile.
    let duplicate = |number| unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok().map(TcpStream::from);
    let mut sockets: Vec<_> = numbers.into_iter().filter_map(duplicate).collect();
    let mut seen = std::collections::HashSet::new();
    sockets.retain(|socket| socket.peer_addr().is_ok_and(|peer| seen.insert((socket.local_addr().ok(), peer))));
    sockets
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
        let ((a, to_b), (b, _)) = acquainted();
        (0..=255).for_each(|number| a.inject(to_b, &[number; 4096]));
        // All of this is within the credit that a sender starts with.
        (0..3).for_each(|number| a.send(to_b, vec![number; 100_000].leak()));
        (0..=255).for_each(|number| assert_eq!(b.receive(), [number; 4096]));
        (0..3).for_each(|number| assert!(b.receive() == [number; 100_000]));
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

#[test]
fn simultaneous_calls_settle_on_one_connection() {
    test_support::run_isolated(25, || {
        for _ in 0..40 {
            let (a, b) = (Side::on_loopback(), Side::on_loopback());
            std::thread::scope(|scope| {
                for (ours, theirs) in [(&a, &b), (&b, &a)] {
                    scope.spawn(move || {
                        let peer = ours.meet(theirs);
                        (0..3).for_each(|number| ours.inject(peer, &[number]));
                        (0..3).for_each(|number| assert_eq!(ours.receive(), [number]));
                    });
                }
            });
            until(|| sockets().len() == 2);
        }
    });
}

#[test]
fn resets_lose_repeat_and_reorder_nothing_with_a_key_too_and_need_no_call_by_the_sender() {
    let keyed = |command: &mut std::process::Command| _ = command.env("FI_RFABRIC_KEY", "a secret that is long enough");
    test_support::run_isolated_with(60, keyed, || {
        let ((a, to_b), (b, to_a)) = acquainted();
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..60 {
            let (sender, peer, receiver) = if random.bool() { (&a, to_b, &b) } else { (&b, to_a, &a) };
            let lens: Vec<_> = (0..random.usize(1..40)).map(|_| random.usize(..=4096)).collect();
            let reset_at = random.usize(..lens.len());
            for (index, &len) in lens.iter().enumerate() {
                sender.inject(peer, &vec![round; len]);
                if index == reset_at
                    && let Some(socket) = random.choice(sockets())
                {
                    rustix::net::connect_unspec(socket).unwrap();
                }
            }
            lens.into_iter().for_each(|len| assert!(receiver.receive() == vec![round; len]));
        }
    });
}

#[test]
fn a_stranger_gets_one_line_and_a_flood_of_them_few_although_the_endpoint_makes_no_call() {
    test_support::run_isolated(25, || {
        let (mut lines, writer) = std::io::pipe().unwrap();
        let stderr = rustix::io::dup(std::io::stderr()).unwrap();
        rustix::stdio::dup2_stderr(writer).unwrap();
        let side = Side::on_loopback();
        for bytes in [&[3, 0, 0, 4][..]].into_iter().chain([&b"GET /"[..]; 200]) {
            let mut stream = TcpStream::connect(side.name()).unwrap();
            stream.write_all(bytes).unwrap();
            stream.read_to_end(&mut Vec::new()).unwrap();
        }
        rustix::stdio::dup2_stderr(stderr).unwrap();
        let mut text = String::new();
        lines.read_to_string(&mut text).unwrap();
        assert_eq!(text.matches("which speaks libfabric's tcp protocol").count(), 1, "{text}");
        assert!((9..40).contains(&text.matches("which does not speak rfabric's tcp protocol").count()), "{text}");
    });
}

#[test]
fn a_silent_caller_is_dropped_although_the_endpoint_makes_no_call() {
    let side = Side::on_loopback();
    let mut stream = TcpStream::connect(side.name()).unwrap();
    stream.write_all(b"rfab").unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_crowd_of_silent_callers_leaves_descriptors_for_peers() {
    test_support::run_isolated(25, || {
        // SAFETY: the limit is a whole structure, and this process runs no other test.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 240, rlim_max: 240 }) }, 0);
        let (a, b, start) = (Side::on_loopback(), Side::on_loopback(), Instant::now());
        let name = b.name();
        // The callers hold 120 of the descriptors, so the endpoint could not keep them all.
        let _crowd = [(); 120].map(|()| {
            std::thread::sleep(Duration::from_millis(1));
            TcpStream::connect(name).unwrap()
        });
        a.inject(a.meet(&b), b"ping");
        assert_eq!(b.receive(), b"ping");
        assert!(start.elapsed() < Duration::from_secs(5), "it waited for the crowd to time out");
    });
}

#[test]
fn a_server_that_keeps_hanging_up_is_given_up() {
    let hasty = |command: &mut std::process::Command| _ = command.env("FI_RFABRIC_PEER_TIMEOUT", "3");
    test_support::run_isolated_with(25, hasty, || {
        let (side, server) = (Side::on_loopback(), TcpListener::bind("127.0.0.1:0").unwrap());
        let address = server.local_addr().unwrap();
        std::thread::spawn(move || server.incoming().for_each(drop));
        side.send(side.vector.insert(&address.into()).unwrap(), vec![0; 1 << 20].leak());
        let error = side.failure().to_string();
        assert!(error.contains(&address.to_string()), "{error}");
    });
}

#[test]
fn a_silent_host_is_given_up_although_the_endpoint_makes_no_call() {
    let hasty = |command: &mut std::process::Command| _ = command.env("FI_RFABRIC_PEER_TIMEOUT", "2");
    test_support::run_isolated_with(25, hasty, || {
        let ((a, to_b), _b) = acquainted();
        let set_loopback =
            |state| std::process::Command::new("ip").args(["link", "set", "lo", state]).status().unwrap();
        assert!(set_loopback("down").success());
        a.inject(to_b, b"on its way");
        a.send(to_b, vec![0; 1 << 20].leak());
        until(|| sockets().is_empty());
        assert_eq!(a.failure().kind(), ErrorKind::TimedOut);
        assert!(set_loopback("up").success());
    });
}
