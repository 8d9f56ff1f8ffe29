use super::*;

fn discover(query: &Query<'_>) -> Result<Info> {
    registry(GniSim::new(Config::default())).discover(query).map(|mut answers| answers.swap_remove(0))
}

#[test]
fn it_is_listed_and_is_offered_only_by_name() {
    assert_eq!(discover(&Query::default()).unwrap_err().kind(), ErrorKind::NoData);
    let listed = discover(&Query { flags: InfoFlags::PROV_ATTR_ONLY, ..Query::default() }).unwrap();
    assert_eq!(listed.fabric.prov_name.unwrap(), "gni-sim");
}

#[test]
fn as_gni_it_takes_basic_registration_at_1_5_and_names_the_simulator() {
    let mut hints = hints();
    (hints.fabric.prov_name, hints.domain.mr_mode) = (Some("gni".to_owned()), MrMode::BASIC);
    let query = Query { version: Version::new(1, 5), ..Query::from_hints(&hints) };
    let info = discover(&query).unwrap();
    assert_eq!((info.domain.mr_mode, info.addr_format), (MrMode::BASIC, AddressFormat::GNI));
    let names = [info.fabric.prov_name, info.fabric.name, info.domain.name].map(Option::unwrap);
    assert_eq!(names, ["gni", "gni-sim", "simulated-kgni0"]);

    let (side, pages) = (Side::bound(open_domain(GniSim::new(config()), &query)).unwrap(), Pages::filled(8, 0));
    assert_eq!(side.register(pages.all(), EVERYTHING, 0).unwrap().base(), pages.address() as u64);
}

#[test]
fn a_service_is_the_cdm_id_in_both_formats() {
    let config = config();
    let text = format!("gni;NONE;NONE;0001;{:#010x};0x00001d2f;02;0x001d2f;0x44710000;00", config.node.id);
    for addr_format in [AddressFormat::GNI, AddressFormat::STR] {
        let hints = Info { addr_format, ..hints() };
        let open = |service, flags| {
            let query = Query { service, flags, ..Query::from_hints(&hints) };
            let side = Side::bound(open_domain(GniSim::new(config), &query))?;
            side.endpoint.enable().map(|()| side)
        };
        let mut server = open(Some("7471"), InfoFlags::SOURCE).unwrap();
        assert_eq!(open(Some("7471"), InfoFlags::SOURCE).err().unwrap().kind(), ErrorKind::AddressInUse);
        let mut client = open(None, InfoFlags::empty()).unwrap();
        let address = client.vector.resolve(Some(&format!("nid{:05}", config.node.id)), Some("7471")).unwrap();
        assert_eq!(address, server.endpoint.address().unwrap());
        assert_eq!(address, client.vector.resolve(Some(&text), None).unwrap());
        assert!(address.as_text().map_or(address.as_bytes().len() == 48, |own| own == text));
        client.meet(&address);
        assert_eq!(carry(&mut client, &mut server, b"hello"[..].into()), b"hello");
    }
}

#[test]
fn bad_names_and_addresses_are_refused() {
    let hints = hints();
    for (node, service, complaint) in [
        ("example.org", "1", "node \"example.org\""),
        ("nid70000", "1", "node \"nid70000\""),
        ("localhost", "http", "service \"http\""),
        ("gni;1;2", "1", "is no gni address"),
        ("nid00007", "1", "is on another node"),
    ] {
        let (node, service) = (Some(node), Some(service));
        let error = discover(&Query { node, service, flags: InfoFlags::SOURCE, ..Query::from_hints(&hints) });
        assert!(error.as_ref().unwrap_err().to_string().contains(complaint), "{error:?}");
    }
    let side = Side::enabled(config());
    assert_eq!(side.vector.insert(&Address::new(AddressFormat::GNI, &[0; 48])).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn nodes_reach_each_other_and_protection_tags_do_not() {
    let (mut sender, mut receiver) = (Side::enabled(config()), Side::enabled(config()));
    sender.meet(&receiver.endpoint.address().unwrap());
    assert_eq!(carry(&mut sender, &mut receiver, b"far"[..].into()), b"far");

    let mut other_job = config();
    other_job.credentials.ptag = 1;
    let (mut stranger, pages) = (Side::enabled(other_job), Pages::filled(8, 0));
    let _region = receiver.register(pages.all(), EVERYTHING, 0).unwrap();
    stranger.meet(&receiver.endpoint.address().unwrap());
    stranger.write(b"intruder"[..].into(), 0, 0);
    assert!(stranger.finish(&mut receiver).unwrap_err().to_string().contains("another ptag"));
    assert_eq!(pages.bytes(), [0; 8]);
}

#[test]
fn settings_are_read_as_typed_or_refused_by_name() {
    if role().is_some() {
        let read = Config::from_environment().map(|Config { node, faults, timing, cache, .. }| {
            (node.limits.udreg_entries, faults.transaction_errors, faults.queue_overruns, timing.slowdown, cache)
        });
        return say(&format!("{read:?}"));
    }
    let names = ["UDREG_ENTRIES", "TRANSACTION_ERRORS", "QUEUE_OVERRUNS", "TIMING", "MR_CACHE"];
    let names = names.map(|name| format!("FI_GNI_SIM_{name}"));
    let read = |values: [&str; 5]| {
        Helper::start("reader", &names.iter().map(String::as_str).zip(values).collect::<Vec<_>>()).hear()
    };
    assert_eq!(read(["2k", "25 %", " 0.5", "ON", "Udreg"]), "Ok((2048, 0.25, 0.5, 1, Udreg))");
    let refusal = read(["-1", "2", "NaN", "fast", "big"]);
    assert!(names.iter().all(|name| refusal.contains(name)), "{refusal}");
}

#[test]
fn knobs_have_the_real_defaults_and_refuse_what_cannot_be() {
    let side = Side::enabled(config());
    let ops = side.ops();
    let values = [0, 1, 8, 9, 10, 11, 12, 13, 14, 16].map(|code| ops.get(Knob::from_code(code).unwrap()));
    assert_eq!(values, [16384, 8192, 64, 16384, 16384, 2048, 5, 0, 1, 2048]);
    assert_eq!(
        [20, 23].map(|code| Knob::from_code(code).unwrap_err().kind()),
        [ErrorKind::NotImplemented, ErrorKind::Invalid]
    );
    assert!(
        ops.set(Knob::MailboxCredits, 0).unwrap_err().to_string().contains("GNI_MBOX_MAX_CREDIT 0 is out of range")
    );
    assert!(ops.set_cache_policy(CachePolicy::Udreg).unwrap_err().to_string().contains("first registration"));
    assert_eq!((ops.get(Knob::MailboxCredits), ops.cache_policy()), (64, CachePolicy::Internal));
}
