//! The two failures from the field: a retry count of 20, and a card with a port of each kind.

use std::ptr::null_mut;

use driver::TABLE;
use prov_verbs::check;

use super::*;

/// Another program's reliable queue pair, on this thread's first card.
struct Foreign(*mut ibv_qp);

impl Foreign {
    fn new() -> Self {
        // SAFETY: each call gets what the one before it has made, and nothing is destroyed.
        unsafe {
            let context = (TABLE.ibv_open_device)(*(TABLE.ibv_get_device_list)(&mut 0));
            let cq = (TABLE.ibv_create_cq)(context, 1, null_mut(), (TABLE.ibv_create_comp_channel)(context), 0);
            let mut init = ibv_qp_init_attr { send_cq: cq, recv_cq: cq, qp_type: IBV_QPT_RC, ..Default::default() };
            Self((TABLE.ibv_create_qp)((TABLE.ibv_alloc_pd)(context), &mut init))
        }
    }

    fn bare(&self, attr: ibv_qp_attr) -> i32 {
        // SAFETY: the pair is live.
        unsafe { (TABLE.ibv_modify_qp)(self.0, &mut { attr }, checker::required(attr.qp_state) as i32) }
    }

    fn checked(&self, attr: ibv_qp_attr) -> Result<()> {
        // SAFETY: as above.
        unsafe { check::modify_qp(&TABLE, self.0, &attr, checker::required(attr.qp_state)) }
    }
}

/// What both programs gave: an address by LID.
fn by_lid(qp_state: u32, port_num: u8) -> ibv_qp_attr {
    let ah_attr = ibv_ah_attr { dlid: 7, port_num, ..Default::default() };
    ibv_qp_attr { qp_state, port_num, ah_attr, path_mtu: 3, ..Default::default() }
}

#[test]
fn a_retry_count_of_20_is_named_where_the_driver_says_einval() {
    let card = Card::install(Model::new("qedr0", [PortModel::infiniband()]));
    let pair = Foreign::new();
    pair.checked(by_lid(IBV_QPS_INIT, 1)).and(pair.checked(by_lid(IBV_QPS_RTR, 1))).unwrap();
    let attr = ibv_qp_attr { retry_cnt: 20, ..by_lid(IBV_QPS_RTS, 1) };
    assert_eq!((pair.bare(attr), card.take_complaints().len()), (libc::EINVAL, 1));

    card.take_record();
    assert_eq!(
        pair.checked(attr).unwrap_err().to_string(),
        "ibv_modify_qp(RC queue pair on qedr0 port 1, RTR to RTS): retry_cnt 20 does not fit its 3 bits [FI_EINVAL]\n  \
         accepted: 0 to 7"
    );
    assert!(card.take_record().transitions.is_empty());
    pair.checked(ibv_qp_attr { retry_cnt: 7, ..attr }).unwrap();
}

#[test]
fn every_setting_passes_the_same_check() {
    let _card = Card::install(Model::new("qedr0", [PortModel::ethernet()]));
    let usual = Config::default;
    for (config, name, fault, accepted) in [
        (Config { retry_cnt: 20, ..usual() }, "RETRY_CNT", "retry_cnt 20", "0 to 7"),
        (Config { rnr_retry: 8, ..usual() }, "RNR_RETRY", "rnr_retry 8", "0 to 7"),
        (Config { timeout: 32, ..usual() }, "TIMEOUT", "timeout 32", "0 to 31"),
        (Config { min_rnr_timer: 256, ..usual() }, "MIN_RNR_TIMER", "min_rnr_timer 256", "0 to 31"),
        (Config { rd_atomic: Some(17), ..usual() }, "RD_ATOMIC", "max_rd_atomic 17", "0 to 16"),
        (Config { pkey_index: 1, ..usual() }, "PKEY_INDEX", "pkey_index 1", "0 to 0"),
        (Config { gid_idx: Some(259), ..usual() }, "GID_IDX", "sgid_index 259", "RoCE v2"),
        (Config { mtu: Some(Mtu::MAX), ..usual() }, "MTU", "path_mtu IBV_MTU_4096", "at most IBV_MTU_1024"),
    ] {
        let error = Place::new(provider(config), "").offers().unwrap_err();
        assert_says(error, &[fault, accepted, &format!("change FI_VERBS_{name}")]);
    }
}

fn refusal_by(card: usize) -> Error {
    let hosts = Hosts::of(PortModel::ethernet, Config::default(), |_| {});
    hosts.cards[card].change(|model| model.refuses_state = Some(IBV_QPS_RTS));
    let (mut caller, mut called) = pair(&hosts.near, &hosts.far);
    caller.send(b"hello");
    caller.finish(&mut called).unwrap_err()
}

#[test]
fn a_drivers_own_refusal_comes_with_every_attribute() {
    let attributes = ["sq_psn", "timeout 20", "retry_cnt 6", "rnr_retry 7", "max_rd_atomic 16"];
    assert_says(
        refusal_by(0),
        &[&["RC queue pair on near port 1, RTR to RTS", "Invalid argument"], &attributes[..]].concat(),
    );
}

#[test]
fn the_caller_hears_of_a_refusal_by_the_peers_driver() {
    assert_says(refusal_by(1), &["RC queue pair on far port 1, RTR to RTS", "the peer has printed the rest"]);
}

fn mixed_card(name: &'static str) -> Card {
    Card::install(Model::new(name, [PortModel::infiniband(), PortModel::ethernet()]))
}

#[test]
fn an_ethernet_port_that_is_addressed_by_lid_is_named() {
    let card = mixed_card("mlx4_0");
    let (first, second) = (Foreign::new(), Foreign::new());
    first.checked(by_lid(IBV_QPS_INIT, 1)).and(first.checked(by_lid(IBV_QPS_RTR, 1))).unwrap();
    second.checked(by_lid(IBV_QPS_INIT, 2)).unwrap();
    assert_eq!((second.bare(by_lid(IBV_QPS_RTR, 2)), card.take_complaints().len()), (libc::EINVAL, 1));
    let error = second.checked(by_lid(IBV_QPS_RTR, 2)).unwrap_err();
    assert_says(
        error,
        &["INIT to RTR", "by LID, and mlx4_0 port 2 is Ethernet", "grh.sgid_index to 3 (::ffff:198.18."],
    );
}

#[test]
fn each_port_of_a_mixed_card_is_a_domain_with_its_own_addressing() {
    let cards = [mixed_card("mlx4_0"), mixed_card("mlx4_1")];
    cards[1].change(|model| model.ports[0].mtu = 4);
    let place = |domain| Place::new(provider(Config::default()), domain);
    let names: Vec<_> = place("").offers().unwrap().into_iter().map(|offer| offer.domain.name.unwrap()).collect();
    // Each is listed as verbs, and as verbs;ofi_rxm.
    assert_eq!(names, ["mlx4_0:1", "mlx4_1:1", "mlx4_0:2", "mlx4_1:2"].repeat(2));

    let paths = |near, far| {
        linked(&place(near), &place(far));
        cards.each_ref().map(|card| {
            let attr = card.take_record().transitions.into_iter().find(|attr| attr.qp_state == IBV_QPS_RTR).unwrap();
            let route = (attr.ah_attr.is_global != 0).then_some(attr.ah_attr.grh.sgid_index);
            (route, Mtu::from_code(attr.path_mtu).unwrap().bytes())
        })
    };
    assert_eq!(paths("mlx4_0:1", "mlx4_1:1"), [(None, 2048); 2]);
    assert_eq!(paths("mlx4_0:2", "mlx4_1:2"), [(Some(3), 1024); 2]);
}

#[test]
fn pairing_infiniband_with_ethernet_is_refused_naming_both() {
    let _card = mixed_card("mlx4_0");
    let [infiniband, ethernet] =
        ["mlx4_0:1", "mlx4_0:2"].map(|domain| Side::at(&Place::new(provider(Config::default()), domain)));
    let error = infiniband.vector.insert(&ethernet.address()).unwrap_err();
    assert_says(error, &["mlx4_0 port 1 is an InfiniBand port", "the Ethernet port of GID ::ffff:198.18."]);
    let error = ethernet.vector.insert(&infiniband.address()).unwrap_err();
    assert_says(error, &["mlx4_0 port 2 is an Ethernet port", "the InfiniBand port of GID fe80::1:"]);
}
