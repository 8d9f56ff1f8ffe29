//! Offers and settings, each in a network namespace whose interfaces the test has made.

use std::process::Command;

use fabric_core::*;
use fabric_engine::{Carrier, Timer};
use prov_tcp::{TcpCarrier, TcpNetwork, offers};

const HOST: &str = "
    ip link add docker0 type veth peer name down0
    ip link add net0 type veth peer name net1
    ip address add 172.17.0.1/16 dev docker0
    ip address add 10.9.0.1/24 dev down0
    ip address add 10.0.0.1/24 dev net0
    ip address add fd00::1/64 dev net0 nodad
    ip address add fe80::1/64 dev net0 nodad
    ip address add 10.1.0.1/24 dev net1
    ip link add spare type veth peer name docker1
    ip address add 172.18.0.1/16 dev docker1
    for name in net0 net1 docker0 docker1 spare; do ip link set $name addrgenmode none up; done
    until [ $(ip -o link show | grep -c 'state UP') = 4 ]; do sleep 0.01; done";

fn shell(script: &str) -> bool {
    Command::new("sh").args(["-ec", script]).status().is_ok_and(|status| status.success())
}

fn on_host(settings: &[(&str, &str)], body: impl FnOnce()) {
    let prepare = |command: &mut Command| _ = command.envs(settings.iter().copied());
    test_support::run_isolated_with(25, prepare, || {
        if shell(HOST) { body() } else { test_support::skip("cannot make veth interfaces with IPv6") }
    });
}

fn query<'a>(node: Option<&'a str>, service: Option<&'a str>, flags: InfoFlags) -> Query<'a> {
    Query { node, service, flags, ..Query::default() }
}

/// Each reliable connectionless offer as "domain source" or "domain source>destination".
fn summary(query: &Query<'_>) -> Vec<String> {
    let socket = |address: &Address| address.as_socket().unwrap().to_string();
    let line = |info: &Info| {
        let ends: Vec<_> = info.source.iter().chain(&info.destination).map(socket).collect();
        format!("{} {}", info.domain.name.as_deref().unwrap(), ends.join(">"))
    };
    offers(query).unwrap().iter().filter(|info| info.endpoint.kind == EndpointType::RDM).map(line).collect()
}

fn assert_refused(query: &Query<'_>, words: &str) {
    let error = offers(query).unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

fn open(query: &Query<'_>) -> Result<TcpCarrier> {
    let info = offers(query)?.remove(0);
    TcpNetwork::new(&info)?.carrier(&info, Timer::default())
}

#[test]
fn interfaces_are_ranked_and_those_that_are_down_or_link_local_left_out() {
    on_host(&[], || {
        let ranked = ["net1 10.1.0.1:0", "net0 10.0.0.1:0", "net0 [fd00::1]:0", "docker1 172.18.0.1:0"];
        assert_eq!(summary(&Query::default()), [&ranked[..], &["lo 127.0.0.1:0", "lo [::1]:0"]].concat());
        let first = &offers(&Query::default()).unwrap()[0];
        assert_eq!((first.fabric.name.as_deref(), first.endpoint.protocol), (Some("10.1.0.0/24"), Protocol::XNET));
        assert!(first.caps.contains(Caps::LOCAL_COMM | Caps::REMOTE_COMM));
        assert_eq!(summary(&query(Some("10.9.0.1"), None, InfoFlags::SOURCE)), ["down0 10.9.0.1:0"]);
        let link_local = open(&query(Some("fe80::1%net0"), None, InfoFlags::SOURCE)).unwrap().address();
        assert!(link_local.to_string().starts_with("fi_sockaddr_in6://[fe80::1%"), "{link_local}");
    });
}

#[test]
fn a_destination_picks_the_family_and_puts_its_route_first() {
    on_host(&[], || {
        let to = |node, service| summary(&query(node, service, InfoFlags::empty()));
        assert_eq!(to(Some("10.0.0.7"), Some("80"))[0], "net0 10.0.0.1:0>10.0.0.7:80");
        assert_eq!(to(Some("localhost"), Some(" 9 "))[0], "lo 127.0.0.1:0>127.0.0.1:9");
        assert_eq!(to(None, Some("9"))[0], "lo 127.0.0.1:0>127.0.0.1:9");
        assert_eq!(to(Some("fi_sockaddr://172.18.0.2:5?qos=3"), None)[0], "docker1 172.18.0.1:0>172.18.0.2:5");
        assert_eq!(to(Some("[fd00::2]"), None), ["net0 [fd00::1]:0>[fd00::2]:0", "lo [::1]:0>[fd00::2]:0"]);
    });
}

#[test]
fn hinted_addresses_count_where_the_node_does_not_replace_them() {
    on_host(&[], || {
        let address = |text: &str| Some(text.parse::<std::net::SocketAddr>().unwrap().into());
        let hints = Info { source: address("10.0.0.1:1"), destination: address("10.0.0.2:2"), ..Info::default() };
        let with = |node, flags| summary(&Query { hints: Some(&hints), ..query(node, None, flags) });
        assert_eq!(with(None, InfoFlags::empty()), ["net0 10.0.0.1:1>10.0.0.2:2"]);
        assert_eq!(with(Some("10.1.0.5"), InfoFlags::empty()), ["net0 10.0.0.1:1>10.1.0.5:0"]);
        assert_eq!(with(Some("127.0.0.2"), InfoFlags::SOURCE), ["lo 127.0.0.2:0>10.0.0.2:2"]);
        assert_refused(&Query { node: Some("::1"), ..Query::from_hints(&hints) }, "node ::1 is an IPv6 address");
        let foreign = Info { source: Some(Address::from_text("fi_shm://a")), ..Info::default() };
        assert_refused(&Query::from_hints(&foreign), "src_addr fi_shm://a is no IP address");
    });
}

#[test]
fn a_refusal_names_its_field() {
    on_host(&[], || {
        let none = InfoFlags::empty();
        for (node, service, flags, words) in [
            (Some("10.5.0.1"), None, InfoFlags::SOURCE, "node 10.5.0.1 is no address of this host"),
            (Some("localhost"), None, InfoFlags::NUMERICHOST, "node \"localhost\" is not the numeric address"),
            (Some("nowhere.invalid"), None, none, "node \"nowhere.invalid\" cannot be resolved"),
            (Some("fi_shm://a"), None, none, "node \"fi_shm://a\" is no IP address"),
            (Some("fi_sockaddr://127.0.0.1:1"), Some("2"), none, "service \"2\" cannot go with"),
            (None, Some("70000"), none, "service \"70000\" is no port"),
            (None, Some("-1"), none, "service \"-1\" is no port"),
            (None, Some("no-such-service"), none, "service \"no-such-service\" is no port"),
            (None, None, InfoFlags::SOURCE, "FI_SOURCE needs a node or a service"),
        ] {
            assert_refused(&query(node, service, flags), words);
        }
    });
}

#[test]
fn the_list_of_interfaces_is_current() {
    on_host(&[], || {
        let is_offered = || {
            let now = Query { asked_at: Some(std::time::Instant::now()), ..Query::default() };
            summary(&now).contains(&"spare 10.2.0.1:0".to_owned())
        };
        assert!(!is_offered() && shell("ip address add 10.2.0.1/24 dev spare"));
        assert!(is_offered() && shell("ip address del 10.2.0.1/24 dev spare"));
        assert!(!is_offered());
    });
}

#[test]
fn the_interface_setting_chooses_and_confines_a_wildcard() {
    on_host(&[("FI_TCP_IFACE", " lo, NET1")], || {
        assert_eq!(summary(&Query::default()), ["net1 10.1.0.1:0", "lo 127.0.0.1:0", "lo [::1]:0"]);
        assert_eq!(summary(&query(None, Some("80"), InfoFlags::SOURCE))[0], "net1 10.1.0.1:80");
        assert_refused(&query(Some("10.0.0.1"), None, InfoFlags::SOURCE), "FI_TCP_IFACE \"lo, NET1\" rules out net0");
    });
}

#[test]
fn an_unknown_interface_is_refused_with_the_known_ones() {
    on_host(&[("FI_TCP_IFACE", "eth9")], || {
        assert_refused(&Query::default(), "FI_TCP_IFACE \"eth9\" leaves no interface");
        assert_refused(&Query::default(), "accepted: docker0, docker1, down0, lo, net0, net1");
    });
}

#[test]
fn endpoints_keep_to_the_port_range_unless_they_name_a_port() {
    on_host(&[("FI_TCP_PORT_LOW_RANGE", "7000"), ("FI_TCP_PORT_HIGH_RANGE", "7002")], || {
        let port = |carrier: &TcpCarrier| carrier.address().as_socket().unwrap().port();
        let carriers = [(); 3].map(|()| open(&Query::default()).unwrap());
        let mut ports = carriers.each_ref().map(port);
        ports.sort_unstable();
        assert_eq!(ports, [7000, 7001, 7002]);
        let error = open(&Query::default()).err().unwrap();
        assert!(error.kind() == ErrorKind::AddressInUse && error.to_string().contains("FI_TCP_PORT_HIGH_RANGE"));
        let named = query(None, Some("9000"), InfoFlags::SOURCE);
        let first = open(&named).unwrap();
        assert_eq!(first.address().to_string(), "fi_sockaddr_in://10.1.0.1:9000");
        assert!(open(&named).err().unwrap().to_string().contains("cannot listen on 0.0.0.0:9000"));
    });
}

#[test]
fn ports_that_are_no_ports_are_both_refused() {
    on_host(&[("FI_TCP_PORT_LOW_RANGE", "low"), ("FI_TCP_PORT_HIGH_RANGE", "high")], || {
        assert_refused(&Query::default(), "FI_TCP_PORT_LOW_RANGE \"low\"");
        assert_refused(&Query::default(), "FI_TCP_PORT_HIGH_RANGE \"high\"");
    });
}

#[test]
fn a_port_range_that_is_upside_down_is_refused() {
    on_host(&[("FI_TCP_PORT_LOW_RANGE", "9"), ("FI_TCP_PORT_HIGH_RANGE", "8")], || {
        assert_refused(&Query::default(), "FI_TCP_PORT_LOW_RANGE \"9\" is above FI_TCP_PORT_HIGH_RANGE");
    });
}
