//! A port that is not offered gives its reason.

use fabric_core::settings::NameFilter;

use super::*;

fn reason(change: impl FnOnce(&mut Model)) -> Error {
    let card = Card::install(Model::new("mlx5_0", [PortModel::infiniband()]));
    card.change(change);
    Place::new(provider(Config::default()), "").offers().unwrap_err()
}

#[test]
fn a_host_with_no_usable_port_says_why() {
    assert_says(Place::new(provider(Config::default()), "").offers().unwrap_err(), &["finds no RDMA device"]);
    assert_says(reason(|model| model.ports[0].state = IBV_PORT_DOWN), &["mlx5_0 port 1 is down", "cable"]);
    assert_says(reason(|model| model.ports[0].state = IBV_PORT_INIT), &["not active yet", "subnet manager"]);
    assert_says(reason(|model| model.refuses_to_open = Some(libc::EACCES)), &["no permission to open mlx5_0"]);
    let real_qedr = |model: &mut Model| {
        personalities::qedr(model);
        model.has_datagrams = false;
    };
    assert_says(reason(real_qedr), &["has neither datagram queue pairs nor an IP address"]);
    assert_says(reason(|model| model.ports[0].gids.clear()), &["has no GID"]);
}

#[test]
fn missing_mr_mode_bits_are_named() {
    let error = Hosts::usual().near.with(|hints| hints.domain.mr_mode = MrMode::empty()).offers().unwrap_err();
    assert_says(error, &["domain_attr.mr_mode FI_MR_ALLOCATED is required"]);
}

#[test]
fn a_domain_that_is_down_is_explained_and_is_offered_once_it_is_up() {
    let hosts = Hosts::usual();
    hosts.cards[1].change(|model| model.ports[0].state = IBV_PORT_DOWN);
    assert_says(hosts.far.offers().unwrap_err(), &["\"far\" is not offered", "far port 1 is down"]);
    hosts.cards[1].change(|model| model.ports[0].state = IBV_PORT_ACTIVE);
    hosts.linked();
}

#[test]
fn devices_and_ports_are_chosen_by_name() {
    let _cards = ["mlx4_0", "mlx4_1"]
        .map(|name| Card::install(Model::new(name, [PortModel::infiniband(), PortModel::infiniband()])));
    let chosen = |names| {
        let ports = provider(Config { device_name: Some(NameFilter::parse(names)), ..Config::default() }).ports();
        ports.map(|ports| ports.iter().map(Port::domain_name).collect::<Vec<_>>().join(" "))
    };
    assert_eq!(chosen(" MLX4_1, mlx4_0:2").unwrap(), "mlx4_0:2 mlx4_1:1 mlx4_1:2");
    assert_eq!(chosen("^mlx4_0,mlx4_1:1").unwrap(), "mlx4_1:2");
    assert_eq!(chosen("mlx4").unwrap(), "mlx4_0:1 mlx4_0:2 mlx4_1:1 mlx4_1:2");
    assert_says(chosen("mlx5_0").unwrap_err(), &["FI_VERBS_DEVICE_NAME \"mlx5_0\" leaves no port", "mlx4_1"]);
}

#[test]
fn a_device_that_nobody_has_asked_for_is_not_opened() {
    let config = Config { device_name: Some(NameFilter::parse("near")), ..Config::default() };
    let hosts = Hosts::of(PortModel::infiniband, config, |_| {});
    linked(&hosts.near, &hosts.near);
    assert_eq!(hosts.cards.each_ref().map(|card| card.take_record().openings > 0), [true, false]);
}
