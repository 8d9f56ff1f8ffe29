//! `rfabric info`.

use crate::{json, rfabric, script};

fn rows(table: &str) -> Vec<String> {
    let rows = table.lines().skip(1).take_while(|line| !line.is_empty());
    rows.map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

#[test]
fn the_table_has_each_address_once_and_links_that_are_down() {
    let (status, table, _) = script(
        r#"ip link add idle type veth peer name other; ip address add 10.9.0.1/24 dev idle
        "$0" info -p ' TCP, shm'"#,
    );
    let rows = rows(&table);
    assert_eq!((status, &*rows[0]), (0, "tcp lo 127.0.0.0/8 127.0.0.1 rdm msg dgram up, MTU 65536"));
    assert_eq!(rows[rows.len() - 2..], ["tcp idle - - - down, MTU 1500", "shm shm shm fi_shm://* rdm msg dgram -"]);
}

#[test]
fn fi_infos_filters_narrow_it() {
    let filters = ["info", "-p", "tcp", "-t", "FI_EP_MSG", "-a", "FI_SOCKADDR_IN", "-d", "lo", "-c", "FI_MSG|FI_RMA"];
    assert_eq!(rows(&rfabric(&filters).1), ["tcp lo 127.0.0.0/8 127.0.0.1 msg up, MTU 65536"]);
    let found = json(&rfabric(&["info", "-p", "tcp", "-n", "127.0.0.1", "-P", "7471", "--json"]).1);
    assert_eq!(found[0]["offers"][0]["dest_addr"], "fi_sockaddr_in://127.0.0.1:7471");
    assert_eq!(rfabric(&["info", "-l"]).1, "auto\nverbs\ntcp\nshm\ngni-sim\nudp\n");
}

#[test]
fn each_provider_gives_a_verdict_and_the_smallest_change() {
    let (status, report, _) = rfabric(&["info", "-c", "tagged, remote_comm"]);
    assert_eq!(status, 0);
    for line in ["tcp matches", "shm does not match", "  smallest change: remove FI_REMOTE_COMM from caps"] {
        assert!(report.lines().any(|said| said == line), "{report}");
    }

    let ask = |caps, inject_size: &str| {
        let size = format!("inject_size={inject_size}");
        let (status, verdicts, _) = rfabric(&["info", "-p", "tcp", "-c", caps, "-H", &size, "--json"]);
        (status, json(&verdicts)[0]["smallest_change"].clone())
    };
    let changes = ["remove FI_HMEM from caps", "lower tx_attr.inject_size to 4096"];
    assert_eq!(ask("FI_TAGGED|FI_HMEM", "1M"), (1, serde_json::json!(changes)));
    assert_eq!(ask("FI_TAGGED", "4096"), (0, serde_json::json!([])));
    assert_eq!(ask("FI_TAGGED", "4097").0, 1);
}

#[test]
fn of_two_hints_that_only_conflict_one_is_changed() {
    let verdicts = json(&rfabric(&["info", "-p", "tcp", "-t", "dgram", "-c", "rma", "--json"]).1);
    assert_eq!(verdicts[0]["smallest_change"], serde_json::json!(["remove FI_RMA from caps"]));
}

#[test]
fn the_key_is_never_shown() {
    for options in ["-e", "-e --json", "-v", "--json"] {
        let (status, said, _) = script(&format!(r#"FI_RFABRIC_KEY=swordfish "$0" info {options}"#));
        assert!(status == 0 && !said.contains("swordfish"), "{said}");
        assert_eq!(said.contains("(hidden)"), options.starts_with("-e"));
    }
}

#[test]
fn the_card_is_shown_and_reported() {
    let host = test_support::workspace_root().join("tests/c/nic-host");
    let on_host = |arguments: &str| script(&format!(r#"'{}' "$0" {arguments}"#, host.display())).1;
    let offers = json(&on_host("info -p tcp -t rdm --json"))[0]["offers"].take();
    let slow = offers.as_array().unwrap().iter().find(|offer| offer["domain_attr.name"] == "slow").unwrap();
    assert!(slow["nic.bus_attr.pci"] == "0000:13:00.1" && slow["nic.link_attr.speed"] == 1_000_000_000, "{slow}");
    assert_eq!(rows(&on_host("info -p tcp -t rdm -d left --info driver"))[0], "nic.device_attr.driver mlx5_core");
    let report = on_host("doctor -p tcp --report /dev/stdout");
    let card =
        "left: PCI 0000:11:00.1, vendor 0x15b3, device 0x101b, revision 0x00, driver mlx5_core, Ethernet, 100 Gb/s";
    assert!(report.contains(card) && report.contains("== Findings\n"), "{report}");
}
