//! Every kind of endpoint and transfer, from one device to the other.

use super::*;

macro_rules! scenarios {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            run_test(|| {
                for [near, far] in [Config::default(), by_number()].each_ref().map(places) {
                    scenarios::$name(&near, &far);
                }
            });
        }
    )*};
}

scenarios!(
    messages_of_every_size,
    constant_data,
    a_large_send_that_nobody_takes,
    crossing_floods,
    completed_sends_outlast_their_sender,
    accesses_by_the_device,
    a_sleeper_wakes,
    connected_endpoints,
    only_holders_of_the_key
);

#[test]
fn datagrams() {
    run_test(|| {
        let [near, far] = places(&Config::default());
        scenarios::datagrams(&near, &far);

        let [near, far] = [near, far].map(|place| {
            place
                .with(|hints| (hints.endpoint.kind, hints.addr_format) = (EndpointType::DGRAM, AddressFormat::SOCKADDR))
        });
        assert!(linked(&near, &far).0.address().as_socket().is_some());
    });
}

#[test]
fn a_listeners_port_is_free_once_it_closes() {
    run_test(|| {
        let own: Address = "fi_sockaddr_in://192.0.2.2:7471".parse().unwrap();
        let [near, far] = places(&Config::default());
        // The connection outlasts its listener.
        scenarios::connected_endpoints_with(&near, &far.with(|hints| hints.source = Some(own.clone())), || {
            assert_eq!(Side::at(&far.with(|hints| hints.source = Some(own.clone()))).address(), own);
        });
    });
}

#[test]
fn ports_that_differ_in_their_mtu_use_the_smaller() {
    run_test(|| {
        let _change = Change::new("ip link set rdma1 mtu 1500", "ip link set rdma1 mtu 4200");
        let mtus = Verbs::default().ports().unwrap().into_iter().map(|port| port.mtu.bytes());
        assert_eq!(mtus.collect::<Vec<_>>(), [4096, 1024]);
        for [large, small] in [Config::default(), by_number()].each_ref().map(places) {
            for (mut caller, mut called) in [pair(&large, &small), pair(&small, &large)] {
                assert_carries(&mut caller, &mut called, &pattern(8000));
                assert_carries(&mut called, &mut caller, &pattern(8000));
            }
        }
    });
}

#[test]
fn ipv6() {
    run_test(|| {
        let _change = Change::new(
            "for i in 0 1; do ip address add 2001:db8::1$i/64 dev rdma$i nodad; done",
            "for i in 0 1; do ip address del 2001:db8::1$i/64 dev rdma$i; done",
        );
        let [ipv4, place] = [AddressFormat::SOCKADDR_IN, AddressFormat::SOCKADDR_IN6]
            .map(|format| places(&Config::default())[0].with(|hints| hints.addr_format = format));
        assert!(
            ipv4.offers().unwrap().iter().all(|offer| offer.source.as_ref().unwrap().as_socket().unwrap().is_ipv4())
        );
        let (mut one, mut other) = linked(&place, &place);
        assert_says(one.address(), &["[2001:db8::10]"]);
        assert_carries(&mut other, &mut one, &pattern(20_000));
    });
}

#[test]
fn a_node_and_a_service_choose_the_port() {
    run_test(|| {
        let place = Place::new(Verbs::default(), "");
        let ask = |node, flags| {
            place.registry.discover(&Query {
                node: Some(node),
                service: Some("7471"),
                flags,
                ..Query::from_hints(&place.hints)
            })
        };
        let own = ask("192.0.2.2", InfoFlags::SOURCE).unwrap().remove(0);
        assert_eq!(own.domain.name.as_deref(), Some("rxe1"));
        let side = Side::at(&place.with(|hints| hints.source = own.source.clone()));
        assert_eq!(side.address().to_string(), "fi_sockaddr_in://192.0.2.2:7471");
        assert_says(
            side.domain.open_endpoint(&own).unwrap_err(),
            &["cannot listen on 192.0.2.2:7471", "FI_EADDRINUSE"],
        );
        assert_says(
            ask("127.0.0.1", InfoFlags::empty()).unwrap_err(),
            &["no active port leads", "rxe0 port 1 (Ethernet, 192.0.2.1)"],
        );
    });
}

#[test]
fn a_child_that_closes_everything_leaves_its_parent_connected() {
    run_test(|| {
        let [near, far] = places(&Config::default());
        let (mut one, mut other) = linked(&near, &far);
        let (message, mut room, mut status) = (pattern(50_000), vec![0; 50_000], -1);
        carry(&mut one, &mut other, &message, &mut room);
        // SAFETY: the child only drops its copies, and ends.
        unsafe {
            if libc::fork() == 0 {
                drop((one, other));
                libc::_exit(0);
            }
            libc::wait(&mut status);
        }
        room.fill(0);
        carry(&mut one, &mut other, &message, &mut room);
        assert!(status == 0 && room == message);
    });
}
