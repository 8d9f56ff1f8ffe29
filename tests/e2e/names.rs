//! What `fi_getinfo` lists for the names, hosts and variables that programs and job scripts give.

use test_support::succeeds;

use crate::clients::has_debians_tools;
use crate::preloaded;

/// The values of one of `fi_info`'s fields, without repeats in a row, and what was printed on standard error.
fn listed(field: &str, script: &str) -> (String, String) {
    let (listing, errors) = succeeds(preloaded(30).args(["sh", "-ec", script]));
    let mut values: Vec<_> = listing.lines().filter_map(|line| line.trim().strip_prefix(field)).collect();
    values.dedup();
    (values.join(" "), errors)
}

fn providers(script: &str) -> String {
    let (names, errors) = listed("provider: ", script);
    assert_eq!(errors, "", "{script}");
    names
}

const ON_IP: &str = "auto tcp udp tcp;ofi_rxm sockets udp;ofi_rxd";

#[test]
fn a_layer_selects_or_excludes_each_name_that_has_it() {
    if !has_debians_tools() {
        return;
    }
    assert_eq!(providers("FI_PROVIDER=udp fi_info -t FI_EP_RDM"), "udp;ofi_rxd");
    assert_eq!(providers("FI_PROVIDER=ofi_rxm fi_info"), "tcp;ofi_rxm");
    assert_eq!(providers("fi_info -p 'tcp;^ofi_rxm'"), "tcp");
    assert_eq!(providers("FI_PROVIDER=^shm fi_info"), ON_IP);
    assert_eq!(providers("FI_PROVIDER=^tcp fi_info"), "sockets shm udp udp;ofi_rxd");
}

#[test]
fn each_name_has_upstreams_defaults() {
    if !has_debians_tools() {
        return;
    }
    let progress = |name| listed("progress: ", &format!("fi_info -v -t FI_EP_RDM -p '{name}'")).0;
    assert_eq!(["sockets", "tcp"].map(progress), ["FI_PROGRESS_AUTO", "FI_PROGRESS_MANUAL"]);
    assert_eq!(listed("protocol: ", "fi_info -p 'tcp;ofi_rxm'").0, "FI_PROTO_RXM");
}

#[test]
fn a_host_or_a_port_never_ends_on_shm() {
    if !has_debians_tools() {
        return;
    }
    for place in ["-n 127.0.0.1", "-n localhost -P 7471", "-P 7471", "-s '*' -P 7471"] {
        assert_eq!(providers(&format!("fi_info {place}")), ON_IP, "{place}");
    }
    let (sources, _) = listed("src_addr: ", "fi_info -v -p tcp -a FI_SOCKADDR_IN -s '*' -P 7471");
    assert_eq!(sources, "fi_sockaddr_in://0.0.0.0:7471");
}

#[test]
fn variables_take_the_values_of_job_scripts_and_bind_only_their_own_provider() {
    if !has_debians_tools() {
        return;
    }
    let all = providers("fi_info");
    for setting in ["FI_TCP_PORT_HIGH_RANGE=65536", "FI_RFABRIC_SUSPEND_LIMIT=1h", "FI_MR_CACHE_MAX_SIZE=-1"] {
        assert_eq!(providers(&format!("{setting} fi_info")), all, "{setting}");
    }
    assert_eq!(providers("FI_PROVIDER=tcp FI_SOCKETS_IFACE=ib0 FI_UDP_IFACE=ib0 fi_info"), "tcp tcp;ofi_rxm");
    assert_eq!(providers("FI_PROVIDER=sockets FI_TCP_IFACE=ib0 FI_SOCKETS_IFACE=l fi_info"), "sockets");
    let (_, errors) = listed("provider: ", "FI_TCP_IFACE=ib0 fi_info");
    assert!(errors.contains("FI_TCP_IFACE \"ib0\" leaves no interface"), "{errors}");
}

#[test]
fn auto_leaves_out_interfaces_that_lead_to_no_other_host() {
    if !has_debians_tools() {
        return;
    }
    let host = "ip link add docker0 type veth peer name eth0
        ip address add 172.17.0.1/16 dev docker0; ip address add 10.1.0.1/24 dev eth0
        ip link set docker0 up; ip link set eth0 up; fi_info -t FI_EP_RDM -a FI_SOCKADDR_IN";
    let domains = |options| listed("domain: ", &format!("{host} {options}")).0;
    assert_eq!(["-p auto", "-p auto -d lo", "-p 'tcp;^ofi_rxm'"].map(domains), ["eth0", "lo", "eth0 docker0 lo"]);
}
