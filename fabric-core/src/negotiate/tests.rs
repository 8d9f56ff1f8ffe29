use super::*;
use crate::{AddressFormat, Caps, EndpointType, Mode, MrMode, Progress, Rejected, Threading, Version};

fn offer(domain: &str, format: AddressFormat) -> Info {
    let caps = Caps::MESSAGING | Caps::RMA | Caps::MULTI_RECV | Caps::SOURCE | Caps::LOCAL_COMM;
    let mut info = Info { caps: caps.with_implied_directions(), addr_format: format, ..Info::default() };
    info.endpoint.kind = EndpointType::RDM;
    info.endpoint.mem_tag_format = 0xaaaa_aaaa_aaaa_aaaa;
    info.tx.inject_size = 64;
    info.domain.name = Some(domain.to_owned());
    info.domain.threading = Threading::SAFE;
    info
}

fn ask(offers: &[Info], hint: impl FnOnce(&mut Info)) -> Result<Vec<Info>> {
    let mut hints = Info::default();
    hint(&mut hints);
    fit(offers, &Query::from_hints(&hints))
}

fn two() -> [Info; 2] {
    [offer("eth0", AddressFormat::SOCKADDR_IN), offer("lo", AddressFormat::SOCKADDR_IN6)]
}

#[test]
fn grants_only_the_primary_capabilities_that_were_asked_for() {
    let answer = ask(&two(), |hints| hints.caps = Caps::TAGGED | Caps::SEND).unwrap().remove(0);
    assert_eq!(answer.caps, Caps::TAGGED | Caps::SEND | Caps::LOCAL_COMM);
    assert_eq!((answer.tx.caps, answer.rx.caps), (Caps::TAGGED | Caps::SEND, Caps::TAGGED));
}

#[test]
fn echoes_models_and_defaults_to_manual_progress() {
    let answer = ask(&two(), |hints| hints.domain.threading = Threading::DOMAIN).unwrap().remove(0);
    assert_eq!((answer.domain.threading, answer.domain.data_progress), (Threading::DOMAIN, Progress::MANUAL));
}

#[test]
fn lists_every_fault_with_what_is_accepted() {
    let error = ask(&two(), |hints| {
        hints.caps = Caps::MSG | Caps::HMEM;
        hints.tx.inject_size = 65;
        hints.domain.name = Some("ib0".to_owned());
    })
    .unwrap_err();
    let [name, caps, size] = error.faults() else { panic!("{error}") };
    assert_eq!(name.accepted.as_deref(), Some("\"eth0\", \"lo\""));
    assert_eq!(caps.rejected, Some(Rejected::Flags { bits: Caps::HMEM.bits(), names: "FI_HMEM".to_owned() }));
    assert_eq!((size.field.as_deref(), size.accepted.as_deref()), (Some("tx_attr.inject_size"), Some("at most 64")));
}

#[test]
fn an_address_family_selects_its_offers() {
    let count = |format| ask(&two(), |hints| hints.addr_format = format).map(|answers| answers.len()).ok();
    let formats = [AddressFormat::SOCKADDR_IN, AddressFormat::SOCKADDR, AddressFormat::STR];
    assert_eq!(formats.map(count), [Some(1), Some(2), None]);
}

#[test]
fn required_modes_must_be_accepted_and_the_rest_are_cleared() {
    let mut offers = two();
    offers.iter_mut().for_each(|offer| offer.domain.mr_mode = MrMode::VIRT_ADDR);
    let error = ask(&offers, |_| {}).unwrap_err();
    assert!(error.to_string().contains("domain_attr.mr_mode FI_MR_VIRT_ADDR is required"), "{error}");
    let answer = ask(&offers, |hints| (hints.mode, hints.domain.mr_mode) = (Mode::all(), MrMode::all())).unwrap();
    assert_eq!((answer[0].mode, answer[0].domain.mr_mode), (Mode::empty(), MrMode::VIRT_ADDR));
}

#[test]
fn old_applications_get_the_old_spelling_of_mr_mode() {
    let spelled = |version, asked| {
        let answers = ask(&two(), |hints| (hints.fabric.api_version, hints.domain.mr_mode) = (version, asked));
        answers.unwrap()[0].domain.mr_mode
    };
    assert_eq!(spelled(Version::new(1, 4), MrMode::empty()), MrMode::SCALABLE);
    assert_eq!(spelled(Version::new(1, 5), MrMode::BASIC), MrMode::BASIC);
    assert_eq!(spelled(Version::new(1, 5), MrMode::LOCAL), MrMode::empty());
}

#[test]
fn a_tag_format_keeps_its_fields_and_gains_the_spare_bits() {
    let answer = ask(&two(), |hints| hints.endpoint.mem_tag_format = 0x00c0_0000_7fff_ffff).unwrap().remove(0);
    assert_eq!(answer.endpoint.mem_tag_format, 0xffc0_0000_7fff_ffff);
}
