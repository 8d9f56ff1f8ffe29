//! Callers through rdma_cm that are no endpoints of ours.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;

use prov_verbs::sys::*;
use stderr::Stderr;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::*;

fn ask<C: IntoBytes + Immutable, R: FromBytes>(mut cm: &File, cmd: u32, command: impl FnOnce(u64) -> C) -> R {
    let mut response = R::new_zeroed();
    let header = rdma_ucm_cmd_hdr { cmd, in_: size_of::<C>() as u16, out: size_of::<R>() as u16 };
    let command = command((&raw mut response).expose_provenance() as u64);
    cm.write_all(&[header.as_bytes(), command.as_bytes()].concat()).unwrap();
    response
}

fn padded<const LEN: usize>(bytes: &[u8]) -> [u8; LEN] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

/// Calls `to` from the near device, and gives the data of the rejection.
fn rejection(to: &Address, private_data: &[u8]) -> String {
    let cm = &File::options().read(true).write(true).open("/dev/infiniband/rdma_cm").unwrap();
    let next = |expected| {
        assert!(sync::wait_readable(cm.as_fd(), sync::Deadline::after(Some(PATIENCE))), "no event {expected}");
        let event: rdma_ucm_event_resp =
            ask(cm, RDMA_USER_CM_CMD_GET_EVENT, |response| rdma_ucm_get_event { response });
        assert_eq!(event.event, expected);
        event.param.private_data
    };
    let (ps, qp_type, timeout_ms) = (RDMA_PS_TCP as u16, IBV_QPT_RC as u8, 5000);
    let id = ask(cm, RDMA_USER_CM_CMD_CREATE_ID, |response| rdma_ucm_create_id {
        uid: 1,
        response,
        ps,
        qp_type,
        reserved: [0; 5],
    });
    let from: Address = "fi_sockaddr_in://192.0.2.1:0".parse().unwrap();
    let [src_addr, dst_addr] = [&from, to].map(|address| padded(address.as_bytes()));
    let () = ask(cm, RDMA_USER_CM_CMD_RESOLVE_IP, |_| rdma_ucm_resolve_ip { src_addr, dst_addr, id, timeout_ms });
    next(RDMA_CM_EVENT_ADDR_RESOLVED);
    let () = ask(cm, RDMA_USER_CM_CMD_RESOLVE_ROUTE, |_| rdma_ucm_resolve_route { id, timeout_ms });
    next(RDMA_CM_EVENT_ROUTE_RESOLVED);
    let (private_data, private_data_len) = (padded(private_data), private_data.len() as u8);
    let conn_param =
        rdma_ucm_conn_param { private_data, private_data_len, qp_num: 0xabcd, valid: 1, ..FromZeros::new_zeroed() };
    let () = ask(cm, RDMA_USER_CM_CMD_CONNECT, |_| rdma_ucm_connect { conn_param, id, _rest: [0; 3] });
    String::from_utf8_lossy(&next(RDMA_CM_EVENT_REJECTED)).trim_end_matches('\0').to_owned()
}

#[test]
fn each_is_rejected_with_a_line_and_none_displaces_a_peer() {
    run_test(|| {
        let [near, far] = places(&Config::default());
        let ((mut peer, mut server), message, mut room) = (linked(&near, &far), pattern(50_000), vec![0; 50_000]);
        peer.send(&message);
        let terms = [IBV_LINK_LAYER_ETHERNET, 3, 16, 0];
        let claim = |protocol: &[u8]| [protocol, &terms, &[1, 0, 0, 0, 0, 0, 0, 0]].concat();
        let visits = [
            (Vec::new(), "is not an rfabric endpoint", "Fit is not an rfabric endpoint"),
            (vec![2; 56], "is not an rfabric endpoint", "Fit is not an rfabric endpoint"),
            (claim(b"rfv4"), "has another version", "Fit has another version of rfabric's protocol"),
        ];
        // `auto` tries every peer, so it is turned away with no line.
        let stderr = Stderr::capture();
        assert_eq!(rejection(&server.address(), &claim(b"rfa3")), "Rit is of another provider");
        for (number, (private_data, line, answer)) in (1..).zip(visits) {
            assert_eq!(rejection(&server.address(), &private_data), answer);
            assert_says(stderr.line(number), &["verbs refuses", "192.0.2.1", line]);
        }
        server.receive(&mut room);
        server.finish(&mut peer).and(peer.finish(&mut server)).unwrap();
        assert!(room == message);
    });
}
