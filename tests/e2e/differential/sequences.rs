//! Sequences of calls, in the language of `tests/c/interpreter.c`.

use fabric_core::{BindFlags, Caps, EndpointType, MrMode};

pub const BOTH: u64 = BindFlags::TRANSMIT.union(BindFlags::RECV).bits();
pub const SEND: u64 = BindFlags::TRANSMIT.bits();
pub const RECV: u64 = BindFlags::RECV.bits();
pub const SHARED: u64 = u64::MAX;
const TRANSFERS: [&str; 9] = ["send", "recv", "tsend", "trecv", "read", "write", "atomic", "fetch", "compare"];

/// The last minor version of 1.x, and of 2.x.
const LAST_MINORS: [u32; 2] = [22, 6];

fn bits() -> impl Iterator<Item = u64> + Clone {
    (0..64).map(|index| 1 << index)
}

/// The least capabilities for a kind of transfer.
fn caps_for(transfer: &str) -> Caps {
    match transfer {
        "tsend" | "trecv" => Caps::TAGGED,
        "read" | "write" => Caps::RMA,
        "atomic" | "fetch" | "compare" => Caps::ATOMIC,
        _ => Caps::MSG,
    }
}

pub fn hints(caps: Caps) -> String {
    let modes = (MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY).bits();
    format!(
        "hint:ep_attr->type={} hint:caps={:#x} hint:domain_attr->mr_mode={modes:#x}",
        EndpointType::RDM.0,
        caps.bits()
    )
}

pub const DOMAIN: &str = "getinfo open:fabric open:domain open:av open:cq";

/// From the hints to an endpoint that reaches itself.
pub fn endpoint() -> String {
    format!("{DOMAIN} open:mr open:ep bind:ep:av bind:ep:cq={BOTH} enable:ep insert:ep")
}

fn usual() -> String {
    format!("{} {}", hints(Caps::MSG), endpoint())
}

/// The usual sequence, with the step that starts with `step` replaced, and then a message.
fn replacing(step: &str, new: &str) -> String {
    let usual = usual();
    let steps: Vec<_> = usual.split(' ').map(|it| if it.starts_with(step) { new } else { it }).collect();
    format!("{} do:plain", steps.join(" "))
}

/// Each of the 64 bits in each set of flags.
pub fn flag_bits() -> Vec<String> {
    let (mut all, usual) = (Vec::new(), usual());
    for bit in bits() {
        let sets = ["caps", "mode", "domain_attr->mr_mode", "domain_attr->caps", "domain_attr->mode"].map(String::from);
        let sides = ["caps", "mode", "op_flags", "msg_order", "comp_order"]
            .iter()
            .flat_map(|field| ["tx", "rx"].map(|side| format!("{side}_attr->{field}")));
        all.extend(
            sets.into_iter().chain(sides).map(|set| replacing("getinfo", &format!("hint:+{set}={bit:#x} getinfo"))),
        );
        for step in
            ["getinfo", "open:fabric", "open:domain", "open:av", "open:cq", "open:ep", "bind:ep:av", "insert:ep"]
        {
            all.push(replacing(step, &format!("{step}={bit:#x}")));
        }
        all.push(replacing("getinfo", &format!("getinfo:node={bit:#x}")));
        all.push(replacing("bind:ep:cq", &format!("bind:ep:cq={:#x}", BOTH | bit)));
        for steps in ["open:cntr bind:ep:cntr", "open:eq bind:ep:eq"] {
            all.push(replacing("enable", &format!("{steps}={bit:#x} enable:ep")));
        }
        for steps in [
            "open:cntr",
            "open:eq",
            "open:poll",
            "open:wait",
            "open:alias",
            "open:poll watch:cq",
            "open:eq bind:domain:eq",
            "open:eq bind:av:eq",
            "open:cntr bind:mr:cntr",
            "bind:mr:ep",
            "open:eq=0x200 eq_write",
            "open:eq=0x200 eq_write eq_read",
            "open:eq=0x200 eq_write eq_sread",
            "readerr",
            "remove",
            "query",
            "raw",
        ] {
            all.push(format!("{usual} {steps}={bit:#x}"));
        }
        all.extend([SEND, RECV].map(|side| format!("{usual} defaults:ep={:#x} do:plain", side | bit)));
        for step in ["open:mr", "open:mr:access"] {
            all.push(format!(
                "{} {} do:write",
                hints(Caps::RMA),
                endpoint().replace("open:mr", &format!("{step}={bit:#x}"))
            ));
        }
        all.extend(TRANSFERS.map(|kind| format!("{} {} do:{kind}={bit:#x}", hints(caps_for(kind)), endpoint())));
        all.push(format!("{} shutdown={bit:#x}", connection(&CLIENT_STEPS)));
    }
    all
}

/// Each value of the attributes that are choices, and small and large ones of those that are limits.
pub fn attributes() -> Vec<String> {
    let mut all = Vec::new();
    let hinting = |field: &str, value: u64| replacing("getinfo", &format!("hint:{field}={value} getinfo"));
    let models = ["threading", "control_progress", "data_progress", "resource_mgmt", "av_type"];
    for value in 1..6 {
        all.extend(models.map(|field| hinting(&format!("domain_attr->{field}"), value)));
        all.extend(["addr_format", "ep_attr->protocol_version", "tx_attr->tclass"].map(|field| hinting(field, value)));
    }
    all.extend((1..32).map(|protocol| hinting("ep_attr->protocol", protocol)));
    all.extend((1..32).map(|protocol| format!("hint:ep_attr->type=1 hint:ep_attr->protocol={protocol} getinfo")));
    let limits = [
        ("ep", "max_msg_size max_order_raw_size max_order_war_size max_order_waw_size mem_tag_format msg_prefix_size"),
        ("tx", "inject_size size iov_limit rma_iov_limit"),
        ("rx", "size iov_limit total_buffered_recv"),
        ("domain", "mr_key_size cq_data_size cq_cnt ep_cnt tx_ctx_cnt rx_ctx_cnt max_ep_tx_ctx max_ep_rx_ctx"),
        ("domain", "max_ep_stx_ctx max_ep_srx_ctx cntr_cnt mr_iov_limit mr_cnt max_err_data"),
    ];
    for (part, fields) in limits {
        for (field, value) in
            fields.split(' ').flat_map(|field| [1, 8, 16, 4096, 65_536, 1 << 30].map(|it| (field, it)))
        {
            all.push(hinting(&format!("{part}_attr->{field}"), value));
        }
    }
    for value in 0..8 {
        for (step, field) in [("av", "type"), ("cq", "format"), ("cq", "wait"), ("cq", "cond")] {
            all.push(replacing(&format!("open:{step}"), &format!("open:{step}:{field}={value}")));
        }
        let objects = ["cntr:events", "cntr:wait", "eq:wait", "wait:wait", "cq2:wait"];
        all.extend(objects.map(|object| format!("{} open:{object}={value}", usual())));
        all.push(replacing("open:cq", &format!("open:cq:wait={value} cq_sread")));
        all.push(format!("{} open:eq:wait={value} open:eq=0x200 eq_write eq_sread", usual()));
    }
    for option in 0..24 {
        for call in ["getopt", "setopt"] {
            all.push(replacing("enable", &format!("{call}:ep={option} enable:ep")));
            all.push(format!("{} {call}:ep={option} do:plain", usual()));
        }
    }
    all.extend(["room=0", "room=1", "cancel", "remove remove"].map(|steps| format!("{} {steps}", usual())));
    all
}

/// Each kind of transfer on endpoints that have asked for other capabilities, or for other directions.
pub fn capabilities() -> Vec<String> {
    let kinds = [Caps::empty(), Caps::MSG, Caps::TAGGED, Caps::RMA, Caps::ATOMIC, Caps::TAGGED | Caps::RMA];
    let directions = (Caps::MESSAGE_DIRECTIONS | Caps::ONE_SIDED_DIRECTIONS).iter().chain([Caps::empty()]);
    let sets = directions.flat_map(|direction| kinds.map(|kind| kind | direction));
    sets.flat_map(|caps| TRANSFERS.map(|kind| format!("{} {} do:{kind}", hints(caps), endpoint()))).collect()
}

/// Each version of the API, with each way to spell the modes of registration.
pub fn versions() -> Vec<String> {
    let versions = (1..).zip(LAST_MINORS).flat_map(|(major, last)| (0..=last).map(move |minor| major << 16 | minor));
    let spellings = [0, 1, 2, 4, 0x70, 0x74];
    let sequence = |version: u32, modes: u32, caps: Caps, kind: &str| {
        format!("api={version:#x} {} hint:domain_attr->mr_mode={modes} {} do:{kind}", hints(caps), endpoint())
    };
    let of_version =
        |it| spellings.map(|modes| [sequence(it, modes, Caps::MSG, "plain"), sequence(it, modes, Caps::RMA, "write")]);
    versions.flat_map(of_version).flatten().collect()
}

const CLIENT_STEPS: [&str; 3] = ["bind:ep:eq", "bind:ep:cq=0xc00", "enable:ep"];

fn connection(client: &[&str]) -> String {
    let hints = format!("{} hint:ep_attr->type={}", hints(Caps::MSG), EndpointType::MSG.0);
    format!("{hints} {DOMAIN} open:eq open:pep bind:pep:eq listen open:ep {} connect do:plain", client.join(" "))
}

/// Ways to put an endpoint together: the hints, the objects, the steps that may come in any order, and the proof.
fn assemblies() -> Vec<(String, &'static str, Vec<String>, String)> {
    let steps = |text: &str| text.split(' ').map(String::from).collect::<Vec<_>>();
    let (plain, sharing) =
        (hints(Caps::MSG), |side| format!("{} hint:ep_attr->{side}_ctx_cnt={SHARED}", hints(Caps::MSG)));
    let basic = format!("bind:ep:av bind:ep:cq={BOTH} enable:ep");
    let counted = "insert:ep do:plain counted:cntr=1".to_owned();
    let completed = "insert:ep do:plain completed=2".to_owned();
    vec![
        (plain.clone(), "ep cntr eq mr", steps(&format!("{basic} bind:ep:cntr={SEND} bind:ep:eq")), counted.clone()),
        (
            plain.clone(),
            "ep cq2",
            steps(&format!("bind:ep:av bind:ep:cq={SEND} bind:ep:cq2={RECV} enable:ep")),
            completed.clone(),
        ),
        (plain.clone(), "ep cntr", steps(&format!("bind:ep:av bind:ep:cntr={BOTH} enable:ep")), counted.clone()),
        (plain.clone(), "ep", steps(&format!("{basic} post")), "insert:ep do:deliver completed=2".to_owned()),
        (plain.clone(), "ep", steps(&format!("bind:ep:av bind:ep:cq={BOTH}")), completed.clone()),
        (plain.clone(), "ep", steps(&format!("{basic} bind:ep:av bind:ep:cq={BOTH} enable:ep")), completed.clone()),
        (
            plain.clone(),
            "ep cntr cntr2",
            steps(&format!("{basic} bind:ep:cntr={SEND} bind:ep:cntr2={SEND}")),
            format!("{counted} counted:cntr2=1"),
        ),
        (plain.clone(), "ep cq2", steps(&format!("{basic} bind:ep:cq2=0")), completed.clone()),
        (plain.clone(), "ep alias poll wait", steps(&format!("{basic} watch:cq")), completed.clone()),
        (sharing("tx"), "stx ep cntr", steps(&format!("{basic} bind:ep:stx bind:ep:cntr={SEND}")), counted.clone()),
        (plain.clone(), "stx ep cntr", steps(&format!("{basic} bind:ep:stx bind:ep:cntr={SEND}")), counted),
        (sharing("rx"), "srx ep", steps(&format!("{basic} bind:ep:srx")), completed),
        (
            plain,
            "sep tx rx",
            steps(&format!("bind:sep:av bind:tx:cq={SEND} bind:rx:cq={RECV} enable:sep enable:tx enable:rx")),
            "insert:sep do:plain completed=2".to_owned(),
        ),
    ]
}

fn permutations<T: Clone>(items: &[T]) -> Vec<Vec<T>> {
    let starting_with = |first: usize| {
        let rest = [&items[..first], &items[first + 1..]].concat();
        permutations(&rest).into_iter().map(move |tail| [vec![items[first].clone()], tail].concat())
    };
    if items.is_empty() { vec![Vec::new()] } else { (0..items.len()).flat_map(starting_with).collect() }
}

fn opening(objects: &str) -> String {
    objects.split(' ').map(|object| format!("open:{object}")).collect::<Vec<_>>().join(" ")
}

/// Each order of binding and enabling.
pub fn orders() -> Vec<String> {
    let mut all: Vec<_> = [&CLIENT_STEPS[..], &CLIENT_STEPS[..2]]
        .iter()
        .flat_map(|steps| permutations(steps))
        .map(|it| connection(&it))
        .collect();
    for (hints, objects, steps, proof) in assemblies() {
        all.extend(
            permutations(&steps)
                .iter()
                .map(|order| format!("{hints} {DOMAIN} {} {} {proof}", opening(objects), order.join(" "))),
        );
    }
    all.sort();
    all.dedup();
    all
}

/// Each object is closed while each other one is all that is left, and in orders that the seed shuffles.
pub fn closings(random: &mut impl FnMut(usize) -> usize) -> Vec<String> {
    let whole = |(hints, objects, steps, proof): (String, &str, Vec<String>, String)| {
        let (enabling, binding): (Vec<_>, Vec<_>) = steps.into_iter().partition(|step| step.starts_with("enable"));
        format!("{hints} {DOMAIN} {} {} {} {proof}", opening(objects), binding.join(" "), enabling.join(" "))
    };
    let mut all = Vec::new();
    for start in assemblies().into_iter().map(whole).chain([connection(&CLIENT_STEPS)]) {
        let mut objects: Vec<_> = start.split(' ').filter_map(|step| step.strip_prefix("open:")).collect();
        objects.extend(start.contains("connect").then_some("ep2"));
        // What holds others comes first.
        let rank = ["alias", "poll", "mr", "tx", "rx", "ep2", "ep", "sep", "pep", "stx", "srx"];
        objects.reverse();
        objects.sort_by_key(|object| rank.iter().position(|it| it == object).unwrap_or(rank.len()));
        let closing =
            |order: &[&str]| order.iter().fold(start.clone(), |steps, object| format!("{steps} close:{object}"));
        for late in 0..objects.len() {
            let mut order = objects.clone();
            order[late..].rotate_left(1);
            all.push(closing(&order));
            for _ in 0..4 {
                order.swap(random(objects.len()), random(objects.len()));
                all.push(closing(&order));
            }
        }
    }
    all
}
