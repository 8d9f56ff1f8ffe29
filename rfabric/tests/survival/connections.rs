//! Connected endpoints, which behave like sockets.

use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};

use rfabric::{Connection, Domain, ErrorKind, Listener, raw};

use crate::addresses::PRIVATE;
use crate::holdings::{allow_all_descriptors, descriptors};
use crate::hosts::{Host, forward};
use crate::instructions;
use crate::process::{Process, Program, listen, program, say};
use crate::rig::*;

on!([shm, auto, tcp, gni_sim]:
    a_thousand_clients_take_a_descriptor_each_and_no_port_and_slow_no_queue,
    a_listeners_address_is_free_once_it_has_closed,
);
on!([auto, tcp, encrypted]:
    a_client_calls_from_the_address_that_it_asked_for,
    a_reset_is_survived_until_the_listener_has_closed,
    a_client_behind_a_forwarded_port_survives_a_reset_and_is_missed_when_killed,
    two_clients_may_have_one_private_address,
);
on!(hastily [auto, tcp]: only_an_outage_longer_than_the_peer_timeout_ends_a_connection);

pub fn domain(rig: Rig, ip: &str, port: impl Into<Option<u16>>) -> Domain {
    Domain::open(&rig.plain_hints().connected().bind(ip, port)).unwrap()
}

#[track_caller]
pub fn accept(listener: &Listener) -> Connection {
    listener.wait_caller(PATIENCE).unwrap().accept(b"").unwrap().wait(PATIENCE).unwrap()
}

#[track_caller]
pub fn connect(domain: &Domain, address: &str) -> Connection {
    domain.connect(&address.parse().unwrap(), b"").unwrap().wait(PATIENCE).unwrap()
}

/// Connected endpoints of the raw API, which share their queues.
struct Crowd {
    endpoints: Vec<raw::Endpoint>,
    queue: raw::CompletionQueue,
    events: raw::EventQueue,
}

impl Crowd {
    fn new(rig: Rig) -> Self {
        let info = rig.plain_hints().connected().offers().unwrap()[0].info().clone();
        let fabric = rfabric::registry().open_fabric(&info.fabric).unwrap();
        let events = fabric.open_event_queue(&raw::EqAttr { wait: raw::WaitObject::UNSPEC, ..Default::default() });
        let queue = fabric.open_domain(&info).unwrap().open_completion_queue(&raw::CqAttr::default());
        Self { endpoints: Vec::new(), queue: queue.unwrap(), events: events.unwrap() }
    }

    fn event(&self) -> raw::Event {
        self.events.read_blocking(Some(PATIENCE)).unwrap_or_else(|error| {
            let failure = self.events.read_failure(false).map(|failure| failure.error);
            panic!("after {} connections: {error}, {failure:?}", self.endpoints.len())
        })
    }

    fn add(&mut self, endpoint: raw::Result<raw::Endpoint>, greet: impl FnOnce(&raw::Endpoint) -> raw::Result<()>) {
        let endpoint = endpoint.unwrap_or_else(|error| panic!("after {} connections: {error}", self.endpoints.len()));
        endpoint.bind_completion_queue(&self.queue, raw::BindFlags::TRANSMIT | raw::BindFlags::RECV).unwrap();
        endpoint.bind_event_queue(&self.events, raw::BindFlags::empty(), raw::Context::default()).unwrap();
        greet(&endpoint).unwrap();
        self.endpoints.push(endpoint);
    }

    fn connect_up_to(&mut self, count: usize, server: &str) {
        let (domain, server) = (self.queue.domain().clone(), server.parse().unwrap());
        while self.endpoints.len() < count {
            self.add(domain.open_endpoint(domain.info()), |endpoint| endpoint.connect(Some(&server), b""));
            let event = self.event();
            assert!(matches!(event, raw::Event::Connected { .. }), "{event:?}");
        }
    }

    /// Accepts a [`CROWD`], and keeps it until the process is killed.
    fn serve(mut self) {
        allow_all_descriptors();
        let domain = self.queue.domain().clone();
        let listener = domain.fabric().open_listener(domain.info()).unwrap();
        listener.bind_event_queue(&self.events, raw::Context::default()).unwrap();
        listener.listen().unwrap();
        say(listener.address().unwrap());
        // A request and a connection for each.
        for _ in 0..2 * CROWD {
            match self.event() {
                raw::Event::Requested { request, .. } => {
                    self.add(domain.open_from_request(request.info(), &request), |endpoint| endpoint.accept(b""));
                }
                event => assert!(matches!(event, raw::Event::Connected { .. }), "{event:?}"),
            }
        }
        listen();
    }

    fn read_nothing(&self) {
        let mut done = [raw::Completion::default()];
        assert!(self.queue.read(&mut raw::Entries::new(&mut done)).is_err_and(|it| it.kind() == ErrorKind::Again));
    }
}

const CROWD: usize = 1000;

fn a_thousand_clients_take_a_descriptor_each_and_no_port_and_slow_no_queue(rig: Rig) {
    let part = program(|address| {
        become_ordinary_user((!address.is_empty()).then_some(1024));
        let mut crowd = Crowd::new(rig);
        if address.is_empty() {
            return crowd.serve();
        }
        loop {
            crowd.connect_up_to(listen().parse().unwrap(), address);
            say(descriptors());
            // Connections count as busy for a while.
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(100) {
                crowd.read_nothing();
            }
            instructions::counted(|| crowd.read_nothing());
        }
    });
    let mut server = part.start("");
    let mut clients = part.start(server.hear());
    let mut measure = |count: usize, limit| {
        clients.tell(count);
        (clients.hear().parse::<usize>().unwrap(), instructions::count(&mut clients, limit))
    };
    let (descriptors_of_one, alone) = measure(1, 100_000);
    // Any look at each connection takes more than five instructions.
    let limit = alone + 5 * CROWD;
    // The newest connections may not count as idle yet.
    let cheap = (0..20).map(|_| measure(CROWD, limit)).find(|&(_, crowded)| crowded < limit);
    let (descriptors, crowded) = cheap.expect("each read takes longer in a crowd");
    println!("a read takes {alone} instructions with one connection, and {crowded} with {CROWD}");
    assert!(descriptors < descriptors_of_one + CROWD, "{descriptors_of_one} became {descriptors}");
    let listening = test_support::succeeds(Command::new("ss").arg("-Hlnptx")).0;
    // Any endpoint on shm has a socket for interrupts, which takes no calls.
    let for_calls = || listening.lines().filter(|line| !line.contains("@rfabric/interrupt/"));
    let listens = |process: &Process| for_calls().any(|line| line.contains(&format!("pid={},", process.id())));
    assert!(listens(&server) && !listens(&clients), "{listening}");
}

/// Connects from the IP address and port in `argument`, and then does what it is told.
fn client(rig: Rig, argument: &str) {
    let [ip, port, address] = argument.split(' ').collect::<Vec<_>>()[..] else { panic!("{argument}") };
    let connection = connect(&domain(rig, ip, port.parse().ok()), address);
    say(connection.address());
    loop {
        match &*listen() {
            "echo" => echo(&connection, connection.peer()),
            _ => assert!(connection.ends_within(SLACK)),
        }
        say("done");
    }
}

/// The server's end of a connection to a [`client`].
struct Pair {
    connection: Connection,
    client: Process,
    /// What the client takes for its own address.
    name: String,
}

impl Pair {
    fn new(listener: &Listener, mut client: Process) -> Self {
        Self { connection: accept(listener), name: client.hear(), client }
    }

    fn across(host: &Host, client: &Program, listener: &Listener) -> Self {
        Self::new(listener, host.start(client, format!("{} any {}", host.far, listener.address().unwrap())))
    }

    #[track_caller]
    fn converse(&mut self) {
        self.client.tell("echo");
        converse(&self.connection, self.connection.peer());
        idle_during(&self.connection, || self.client.expect("done"));
        assert!(!self.connection.ends_within(Duration::ZERO));
    }

    #[track_caller]
    fn expect_shutdown(&mut self) {
        self.client.tell("end");
        assert!(self.connection.ends_within(SLACK));
        self.client.expect("done");
    }
}

fn a_listeners_address_is_free_once_it_has_closed(rig: Rig) {
    let client = program(|argument| client(rig, argument));
    let domain = domain(rig, "127.0.0.1", PORT);
    let mut pairs = Vec::new();
    for _ in 0..2 {
        let listener = domain.listen().unwrap();
        let address = listener.address().unwrap();
        pairs.push(Pair::new(&listener, client.start(format!("127.0.0.1 any {address}"))));
        drop(listener);
        drop(TcpListener::bind(("127.0.0.1", PORT)).unwrap());
        let late = self::domain(rig, "127.0.0.1", None).connect(&address, b"").unwrap().wait(PATIENCE);
        assert_eq!(late.unwrap_err().error.kind(), ErrorKind::ConnectionRefused);
        pairs.iter_mut().for_each(Pair::converse);
    }
}

fn a_client_calls_from_the_address_that_it_asked_for(rig: Rig) {
    const SOURCE: &str = "10.78.1.3";
    let client = program(|argument| client(rig, argument));
    let Some(host) = Host::new(1) else { return };
    host.add_address(&format!("{SOURCE}/24"));
    let listener = domain(rig, &host.near, None).listen().unwrap();
    for port in ["any", "7000"] {
        let process = host.start(&client, format!("{SOURCE} {port} {}", listener.address().unwrap()));
        let mut pair = Pair::new(&listener, process);
        let name = pair.connection.peer_address().unwrap();
        let source = name.as_socket().unwrap();
        assert_eq!(name.to_string(), pair.name);
        assert!(source.ip().to_string() == SOURCE && (port == "any" || source.port().to_string() == port));
        for _ in 0..2 {
            assert_eq!(host.sources(), [source]);
            host.reset();
            pair.converse();
        }
        pair.connection.shutdown().unwrap();
        pair.expect_shutdown();
    }
}

fn a_reset_is_survived_until_the_listener_has_closed(rig: Rig) {
    let client = program(|argument| client(rig, argument));
    let Some(host) = Host::new(1) else { return };
    let listener = domain(rig, &host.near, None).listen().unwrap();
    let mut pair = Pair::across(&host, &client, &listener);
    host.reset();
    pair.converse();
    assert!(listener.wait_caller(Duration::ZERO).is_err(), "calling again is no new request");
    drop(listener);
    pair.converse();
    host.reset();
    pair.expect_shutdown();
}

fn a_client_behind_a_forwarded_port_survives_a_reset_and_is_missed_when_killed(rig: Rig) {
    let client = program(|argument| client(rig, argument));
    let Some(host) = Host::new(1) else { return };
    host.refuse_connections("drop");
    let listener = domain(rig, "127.0.0.1", None).listen().unwrap();
    let address = forward(&host.near, &listener.address().unwrap());
    let mut pair = Pair::new(&listener, host.start(&client, format!("{} any {address}", host.far)));
    pair.converse();
    host.reset();
    pair.converse();
    pair.client.kill();
    assert!(pair.connection.ends_within(SLACK));
}

fn two_clients_may_have_one_private_address(rig: Rig) {
    let client = program(|argument| client(rig, argument));
    let (Some(first), Some(second)) = (Host::new(1), Host::new(2)) else { return };
    let listener = domain(rig, "0.0.0.0", PORT).listen().unwrap();
    let mut pairs = [&first, &second].map(|host| {
        host.translate(PRIVATE);
        let argument = format!("{PRIVATE} {PORT} fi_sockaddr_in://{}:{PORT}", host.near);
        Pair::new(&listener, host.start(&client, argument))
    });
    for (index, host) in [first, second].iter().enumerate() {
        pairs.iter_mut().for_each(Pair::converse);
        let caller = pairs[index].connection.peer_address().unwrap();
        assert_eq!(caller.as_socket().unwrap().ip().to_string(), host.far);
        host.reset();
        pairs.iter_mut().for_each(Pair::converse);
    }
}

fn only_an_outage_longer_than_the_peer_timeout_ends_a_connection(rig: Rig) {
    let client = program(|argument| client(rig, argument));
    let Some(host) = Host::new(1) else { return };
    let listener = domain(rig, &host.near, None).listen().unwrap();
    let mut pair = Pair::across(&host, &client, &listener);
    host.cut();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(peer_timeout() / 10);
            host.heal();
        });
        pair.converse();
    });
    host.cut();
    assert!(pair.connection.ends_within(peer_timeout() + SLACK));
    pair.expect_shutdown();
}
