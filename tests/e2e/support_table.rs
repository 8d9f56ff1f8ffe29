//! `docs/support.md` is what the providers offer and the shim refuses. `RFABRIC_UPDATE_DOCS=1` rewrites it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

use rfabric::raw::{Caps, EndpointType, FlagSet, Info, MrMode, Query};

const PROVIDERS: [&str; 6] = ["auto", "verbs", "tcp", "shm", "gni-sim", "udp"];
const KINDS: [(EndpointType, &str); 3] =
    [(EndpointType::RDM, "R"), (EndpointType::MSG, "M"), (EndpointType::DGRAM, "D")];

/// Calls, and what an endpoint must be for them to work.
type Calls = (&'static str, Caps, fn(&Info) -> bool);

const CALLS: [Calls; 13] = [
    ("`fi_send*`, `fi_recv*`, `fi_inject`, `fi_cancel`, `fi_ep_alias`", Caps::MSG, |_| true),
    ("`fi_senddata`, `fi_injectdata`", Caps::MSG, |info| info.domain.cq_data_size > 0),
    ("`fi_tsend*`, `fi_trecv*`, `fi_tinject*`", Caps::TAGGED, |_| true),
    ("`fi_read*`, `fi_write*`, `fi_inject_write*`", Caps::RMA, |_| true),
    ("`fi_atomic*`, `fi_fetch_atomic*`, `fi_compare_atomic*`", Caps::ATOMIC, |_| true),
    (
        "`fi_passive_ep`, `fi_listen`, `fi_connect`, `fi_accept`, `fi_reject`, `fi_shutdown`, `fi_getpeer`",
        Caps::MSG,
        |info| info.endpoint.kind == EndpointType::MSG,
    ),
    ("`fi_av_insert*`, `fi_av_remove`, `fi_av_lookup`, `fi_av_set_user_id`", Caps::AV_USER_ID, |info| {
        info.endpoint.kind != EndpointType::MSG
    }),
    ("`fi_scalable_ep`, `fi_tx_context`, `fi_rx_context`", Caps::MSG, |info| info.domain.max_ep_rx_ctx > 1),
    ("`fi_stx_context`", Caps::MSG, |info| info.domain.max_ep_stx_ctx > 0),
    ("`fi_srx_context`", Caps::MSG, |info| info.domain.max_ep_srx_ctx > 0),
    ("`fi_cntr_*`", Caps::MSG, |info| info.domain.cntr_cnt > 0),
    ("`fi_mr_bind` with a counter", Caps::RMA_EVENT, |_| true),
    ("`FI_QUEUE_WORK`, `FI_CANCEL_WORK`, `FI_FLUSH_WORK`", Caps::TRIGGER, |_| true),
];

fn offer(provider: &str, kind: EndpointType, caps: Caps) -> Option<Info> {
    let mut hints = Info { caps, ..Info::default() };
    (hints.endpoint.kind, hints.fabric.prov_name) = (kind, Some(provider.to_owned()));
    hints.domain.mr_mode = MrMode::BASIC.expanded() | MrMode::LOCAL;
    rfabric::registry().discover(&Query::from_hints(&hints)).ok().map(|mut offers| offers.swap_remove(0))
}

fn cells(caps: Caps, fits: fn(&Info) -> bool) -> [String; PROVIDERS.len()] {
    PROVIDERS.map(|provider| {
        let works = |(kind, _): &&(EndpointType, &str)| {
            offer(provider, *kind, caps).is_some_and(|info| info.caps.contains(caps) && fits(&info))
        };
        KINDS.iter().filter(works).map(|(_, letter)| *letter).collect::<Vec<_>>().join(" ")
    })
}

fn table(title: &str, rows: impl Iterator<Item = (String, [String; PROVIDERS.len()])>) -> String {
    let head = format!("| {title} | {} |\n|---|{}\n", PROVIDERS.join(" | "), "---|".repeat(PROVIDERS.len()));
    rows.fold(head, |table, (name, cells)| format!("{table}| {name} | {} |\n", cells.join(" | ")))
}

/// The calls that the shim's tables refuse, by the feature that each refusal names.
fn collect_absent(directory: &Path, absent: &mut BTreeMap<String, BTreeSet<String>>) {
    for path in std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            collect_absent(&path, absent);
            continue;
        }
        for entry in std::fs::read_to_string(path).unwrap().split(": absent!(").skip(1) {
            let quoted: Vec<_> = entry.split('"').take(4).collect();
            // The others are calls on the wrong kind of object.
            if !["way to", " for a", " a passive"].iter().any(|words| quoted[3].contains(words)) {
                absent.entry(quoted[3].to_owned()).or_default().insert(format!("`{}`", quoted[1]));
            }
        }
    }
}

fn page() -> String {
    let all_caps = (0..64).map(|bit| Caps::from_raw(1 << bit)).filter(|&cap| Caps::all().contains(cap));
    let (present, absent_caps): (Vec<_>, Vec<_>) = all_caps
        .map(|cap| (format!("`{cap}`"), cells(cap, |_| true)))
        .partition(|(_, cells)| cells.iter().any(|cell| !cell.is_empty()));
    let calls = table("Calls", CALLS.iter().map(|&(calls, caps, fits)| (calls.to_owned(), cells(caps, fits))));
    let capabilities = table("Capability", present.into_iter());
    let absent_caps = absent_caps.into_iter().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
    let (mut absent, mut refused) = (BTreeMap::new(), String::new());
    collect_absent(&test_support::workspace_root().join("src"), &mut absent);
    for (feature, calls) in absent {
        writeln!(refused, "| {feature} | {} |", Vec::from_iter(calls).join(", ")).unwrap();
    }
    format!(
        include_str!("support.md.in"),
        calls = calls,
        capabilities = capabilities,
        absent_caps = absent_caps,
        refused = refused
    )
}

/// The page is made in the guest, because verbs offers nothing without a device.
#[test]
fn the_manual_has_todays_table() {
    const OUTPUT: &str = "RFABRIC_TEST_SUPPORT_PAGE";
    if let Some(file) = std::env::var_os(OUTPUT) {
        return std::fs::write(file, page()).unwrap();
    }
    let (directory, program, thread) = (crate::scratch(), std::env::current_exe().unwrap(), std::thread::current());
    let command = [&format!("{OUTPUT}=page"), program.to_str().unwrap(), "--exact", thread.name().unwrap()];
    let Some(guest) = test_support::guest::run(600, &directory, &command) else { return };
    assert!(guest.status.success(), "{guest:?}");
    let page = std::fs::read_to_string(directory.join("page")).unwrap();
    crate::expect_page("support.md", &page);
}
