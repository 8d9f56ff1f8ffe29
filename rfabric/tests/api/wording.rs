//! Addresses as people write them, and errors and logs as Rust programs read them.

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::mpsc;
use std::time::Duration;

use rfabric::{Address, Caps, Domain, Endpoint, ErrorKind, Hints, RemoteKey};

use crate::{PATIENCE, connected, hints, manual, on_tokio, pair, received};

#[test]
fn addresses_parse_as_people_write_them() {
    test_support::run_isolated(60, || {
        let (v4, v6) = (Address::from((Ipv4Addr::LOCALHOST, 7471)), SocketAddrV6::new(Ipv6Addr::LOCALHOST, 7471, 0, 0));
        for (text, address) in [("127.0.0.1:7471", &v4), (" localhost:7471\n", &v4), ("[::1]:7471", &v6.into())] {
            assert_eq!((text.parse().as_ref(), on_tokio(rfabric::resolve(text)).as_ref()), (Ok(address), Ok(address)));
        }
        let server =
            Endpoint::open(&Hints::new().bind_address("127.0.0.1:7471".parse::<SocketAddr>().unwrap())).unwrap();
        let (client, whole) = (Endpoint::open(&hints("auto")).unwrap(), server.address().to_string_with_secret());
        assert_eq!(server.address(), &v4);
        let typed = whole.strip_prefix("fi_sockaddr_in://").unwrap().parse().unwrap();
        client.inject(client.add_peer(&typed).unwrap(), None, b"found").unwrap();
        assert_eq!(received(&server, 8), b"found");
        let secret = "01000000000000a4";
        let [named, numbered] =
            ["localhost", "127.0.0.1"].map(|host| format!("{host}:7471#{secret}").parse::<Address>());
        assert_eq!(named.unwrap().to_string_with_secret(), numbered.unwrap().to_string_with_secret());
        assert!(serde_json::from_str::<Address>("\"localhost:7471\"").is_err(), "a peer's text is never looked up");
    });
}

#[test]
fn a_host_or_an_address_that_cannot_be_used_is_named() {
    test_support::run_isolated(60, || {
        let endpoint = Endpoint::open(&hints("tcp")).unwrap();
        for host in ["no-such-host", "127.0.0.256"] {
            let errors = [
                Endpoint::open(&Hints::new().bind(host, 7471)).unwrap_err(),
                Endpoint::open(&Hints::new().bind(host, None)).unwrap_err(),
                Endpoint::open(&Hints::new().toward(host, 7471)).unwrap_err(),
                endpoint.add_peer_at(host, 7471).unwrap_err(),
                format!("{host}:7471").parse::<Address>().unwrap_err(),
                on_tokio(rfabric::resolve(&format!("{host}:7471"))).unwrap_err(),
            ];
            assert!(errors.iter().all(|error| error.to_string().contains(host)), "{errors:#?}");
        }
        let not_ours = Endpoint::open(&Hints::new().bind("192.0.2.9", 7471)).unwrap_err();
        let foreign = endpoint.add_peer(&"fi_shm://elsewhere".parse().unwrap()).unwrap_err();
        assert!(not_ours.to_string().contains("192.0.2.9"), "{not_ours}");
        assert!(foreign.to_string().contains("fi_shm://elsewhere"), "{foreign}");
        for text in ["localhost", "localhost:", "localhost:65536", "::1:7471", "127.1:7471", ":7471"] {
            assert!(text.parse::<Address>().unwrap_err().to_string().contains(text), "{text}");
        }
    });
}

#[test]
fn errors_name_methods_and_types() {
    let [(a, to_b), _b] = pair(&Hints::new().provider("shm"));
    let (key, buffer, counter) = (RemoteKey::new(1, 0, 8), || a.buffer(8).unwrap(), a.domain().counter().unwrap());
    let cases = [
        (a.write(to_b, key, buffer()).post(0).unwrap_err().error, "remedy: add .rma() to the hints"),
        (a.fetch(to_b, key, rfabric::AtomicOp::SUM, &[1u8]).unwrap().post(0).unwrap_err().error, "add .atomics() to"),
        (a.receive(buffer()).from(to_b).post(0).unwrap_err().error, "add .senders() to"),
        (a.send(to_b, buffer()).after(&counter, 1).post(0).unwrap_err().error, "add .triggers() to"),
        (a.inject(to_b, None, &[0; 9000]).unwrap_err(), "inject(shm endpoint): len 9000 is too large [MessageSize]"),
        (a.receive(buffer()).tag(1).peek().wait(PATIENCE).unwrap_err().error, "receive: No matching message"),
        ("nonsense".parse::<Address>().unwrap_err(), "parse: address \"nonsense\" cannot be read [Invalid]"),
        ("nonsense".parse::<RemoteKey>().unwrap_err(), "parse: remote key \"nonsense\" cannot be read [Invalid]"),
        (a.peer_numbered(9).unwrap_err(), "peer 9 is not in the table of peers"),
        (Hints::new().provider("udp").datagrams().rma().offers().unwrap_err(), ".rma()"),
        (Hints::new().provider("shm").caps(Caps::HMEM).offers().unwrap_err(), "Caps::HMEM is not supported"),
        (Domain::open(&hints("shm").connected()).unwrap().sharing_receives(1).unwrap_err(), ".connected() needs"),
    ];
    for (error, words) in cases {
        let text = error.to_string();
        assert!(text.contains(words) && !text.contains("FI_") && !text.contains("fi_"), "{text}");
    }
}

#[test]
fn a_timeout_names_its_operation_and_its_peer() {
    let [(a, to_b), (b, _)] = connected(&manual("tcp"));
    let (buffer, brief, key) = (|| a.buffer(8).unwrap(), Duration::from_millis(2), RemoteKey::new(1, 0, 8));
    let cases = [
        (a.send(to_b, buffer()).tag(7).matched().wait(brief), format!("send(to {}, tag 7)", b.address())),
        (a.read(to_b, key, buffer()).wait(brief), format!("read(from {})", b.address())),
        (a.receive(buffer()).from(to_b).wait(brief), format!("receive(from {})", b.address())),
        (a.receive(buffer()).wait(brief), "receive(from any peer)".to_owned()),
    ];
    for (outcome, start) in cases {
        let error = outcome.unwrap_err().error;
        assert_eq!(
            (error.kind(), error.to_string()),
            (ErrorKind::TimedOut, start + ": timed out after 2ms [TimedOut]")
        );
    }
}

#[test]
fn debugging_prints_no_key() {
    let hints = hints("tcp").auth_key([201; 32]).with(|info| info.endpoint.auth_key = vec![201; 32]);
    let endpoint = Endpoint::open(&hints).unwrap();
    let text = format!("{hints:?} {:?} {:?}", endpoint.info(), hints.offers());
    assert!(text.contains("auth_key: hidden") && !text.contains("201, 201"), "{text}");
}

#[test]
fn a_subscriber_gets_the_log() {
    struct Lines(mpsc::Sender<String>);
    impl Write for Lines {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            _ = self.0.send(String::from_utf8_lossy(bytes).into());
            Ok(bytes.len())
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let (sender, lines) = mpsc::channel();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(move || Lines(sender.clone())).finish();
    let [(a, to_b), (b, _)] = connected(&manual("tcp"));
    tracing::subscriber::with_default(subscriber, || {
        a.evict(to_b).unwrap();
        rfabric::raw::log::announce("what would go to standard error");
    });
    let [lost, announced] = [(); 2].map(|()| lines.recv_timeout(PATIENCE).unwrap());
    assert!(lost.contains(&format!("INFO rfabric: lost {}", b.address())) && lost.contains("ep_ctrl"), "{lost}");
    assert!(announced.contains("WARN rfabric: what would go to standard error"), "{announced}");
}
