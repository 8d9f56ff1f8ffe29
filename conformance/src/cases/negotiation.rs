use fabric_core::{
    AvType, Caps, EndpointType, ErrorKind, Info, Mode, MrMode, OpFlags, Order, Progress, Query, Threading, Version,
};

use crate::Group;
use crate::case::Topic;
use crate::rig::{Must, Target, refusal};

#[track_caller]
fn finds_nothing(target: &Target, change: impl FnOnce(&mut Info)) {
    assert_eq!(refusal(target.ask(change)).kind(), ErrorKind::NoData);
}

/// Every answer to the hints, or none if they cannot be met, which is also correct.
fn answers(target: &Target, change: impl FnOnce(&mut Info)) -> Vec<Info> {
    target
        .ask(change)
        .unwrap_or_else(|error| if error.kind() == ErrorKind::NoData { Vec::new() } else { panic!("{error}") })
}

pub(super) fn add(topic: &mut Topic<'_>) {
    topic.bare("names", "An answer names its provider, fabric and domain.", |target| {
        for info in target.ask(|_| {}).must() {
            assert!(
                info.fabric.name.is_some() && info.domain.name.is_some() && info.fabric.prov_name.is_some(),
                "{info:?}"
            );
        }
    });
    topic.bare("source_address", "An answer has a source address, even if none was asked for.", |target| {
        target.ask(|_| {}).must().iter().for_each(|info| assert!(info.source.is_some(), "{info:?}"));
    });
    topic.bare("endpoint_type", "Answers have the endpoint type that was asked for.", |target| {
        for kind in [EndpointType::RDM, EndpointType::DGRAM] {
            answers(target, |hints| hints.endpoint.kind = kind)
                .iter()
                .for_each(|info| assert_eq!(info.endpoint.kind, kind));
        }
    });
    topic.bare("primary_caps", "Only the primary capabilities that were asked for are enabled.", |target| {
        let primary = Caps::MESSAGING | Caps::ONE_SIDED | Caps::DIRECTED_RECV;
        assert_eq!(target.offered(|hints| hints.caps = Caps::MSG).caps & primary, Caps::MSG);
    });
    topic.bare("implied_directions", "With no modifier, a capability has all of its directions.", |target| {
        assert!(target.offered(|hints| hints.caps = Caps::MSG).caps.contains(Caps::SEND | Caps::RECV));
    });
    topic.bare("modifiers", "A modifier limits a capability to that direction.", |target| {
        assert_eq!(
            target.offered(|hints| hints.caps = Caps::MSG | Caps::SEND).caps & Caps::MESSAGE_DIRECTIONS,
            Caps::SEND
        );
    });
    topic.bare("secondary_caps", "A secondary capability that was asked for is in every answer.", |target| {
        for cap in [
            Caps::MULTI_RECV,
            Caps::SOURCE,
            Caps::FENCE,
            Caps::TRIGGER,
            Caps::LOCAL_COMM,
            Caps::REMOTE_COMM,
            Caps::SHARED_AV,
        ] {
            answers(target, |hints| hints.caps = Caps::MSG | cap)
                .iter()
                .for_each(|info| assert!(info.caps.contains(cap), "{cap}"));
        }
    });
    topic.bare("modes", "An answer requires no mode that the application did not accept.", |target| {
        for info in answers(target, |hints| (hints.mode, hints.domain.mr_mode) = (Mode::empty(), MrMode::ALLOCATED)) {
            assert_eq!((info.mode, info.domain.mr_mode - MrMode::ALLOCATED), (Mode::empty(), MrMode::empty()));
        }
    });
    topic.bare("sizes_met", "Sizes in an answer are at least those that were asked for.", |target| {
        let best = target.offered(|_| {});
        let info = target.offered(|hints| (hints.tx.inject_size, hints.rx.size) = (best.tx.inject_size, best.rx.size));
        assert!(info.tx.inject_size >= best.tx.inject_size && info.rx.size >= best.rx.size, "{info:?}");
    });
    topic.bare("inject_size_unmet", "An inject size that cannot be met gives FI_ENODATA.", |target| {
        finds_nothing(target, |hints| hints.tx.inject_size = 1 << 60);
    });
    topic.bare("iov_limit_unmet", "An iov limit that cannot be met gives FI_ENODATA.", |target| {
        finds_nothing(target, |hints| hints.tx.iov_limit = 1 << 40);
    });
    topic.bare("cq_data_unmet", "A size of CQ data that cannot be met gives FI_ENODATA.", |target| {
        finds_nothing(target, |hints| hints.domain.cq_data_size = 1 << 20);
    });
    topic.bare("domain_name", "A domain name limits the answers to that domain.", |target| {
        let name = target.offered(|_| {}).domain.name;
        target
            .ask(|hints| hints.domain.name = name.clone())
            .must()
            .iter()
            .for_each(|info| assert_eq!(info.domain.name, name));
        finds_nothing(target, |hints| hints.domain.name = Some("no-such-domain".to_owned()));
    });
    topic.bare("address_format", "Answers have the address format that was asked for.", |target| {
        let format = target.offered(|_| {}).addr_format;
        target
            .ask(|hints| hints.addr_format = format)
            .must()
            .iter()
            .for_each(|info| assert!(format.includes(info.addr_format)));
    });
    topic.bare("answer_as_hints", "An answer, given as hints, is answered again.", |target| {
        let info = target.offered(|hints| hints.caps = Caps::MSG);
        assert!(target.find(&info).must()[0].caps.contains(info.caps));
    });
    topic.bare("api_version", "An answer carries the API version that was asked for.", |target| {
        assert_eq!(
            target.offered(|hints| hints.fabric.api_version = Version::new(1, 9)).fabric.api_version,
            Version::new(1, 9)
        );
    });

    topic.page = "fi_endpoint(3)";
    topic.bare("context_caps", "A context's capabilities are among the endpoint's.", |target| {
        let info = target.offered(|hints| hints.caps = Caps::MSG);
        assert!(
            info.caps.contains(info.tx.caps | info.rx.caps),
            "{} and {} in {}",
            info.tx.caps,
            info.rx.caps,
            info.caps
        );
    });
    topic.group = Group::Promise;
    topic.bare("unasked_caps", "Hints with no capabilities get none that older programs do not know.", |target| {
        let unknown = Caps::TAGGED_MULTI_RECV | Caps::TAGGED_DIRECTED_RECV;
        answers(target, |_| {}).iter().for_each(|info| assert!(!info.rx.caps.intersects(unknown), "{}", info.rx.caps));
    });
    topic.bare("unknown_host", "No connected or datagram endpoint leads to a host that does not exist.", |target| {
        for kind in [EndpointType::MSG, EndpointType::DGRAM] {
            let mut hints = target.hints();
            hints.endpoint.kind = kind;
            let query = Query { node: Some("nowhere.invalid"), service: Some("7471"), ..Query::from_hints(&hints) };
            assert_eq!(refusal(target.registry.discover(&query)).kind(), ErrorKind::NoData);
        }
    });
    topic.group = Group::Manual;
    topic.bare("order", "An order that was asked for is in every answer.", |target| {
        for order in [Order::SAS, Order::RAW, Order::WAW, Order::WAR, Order::SAW, Order::ATOMIC_WAW] {
            answers(target, |hints| hints.tx.msg_order = order)
                .iter()
                .for_each(|info| assert!(info.tx.msg_order.contains(order), "{order}"));
        }
    });
    topic.bare("op_flags", "Default flags that were asked for are in the answer.", |target| {
        let flags = OpFlags::COMPLETION | OpFlags::TRANSMIT_COMPLETE;
        assert!(target.offered(|hints| hints.tx.op_flags = flags).tx.op_flags.contains(flags));
    });
    topic.bare("tag_format", "A tag has at least the bits that were asked for.", |target| {
        let info = target.offered(|hints| (hints.caps, hints.endpoint.mem_tag_format) = (Caps::TAGGED, 0x30ff));
        assert!(info.endpoint.mem_tag_format.leading_zeros() <= 0x30ffu64.leading_zeros());
    });

    topic.page = "fi_domain(3)";
    topic.bare("threading", "An answer is at least as safe for threads as was asked for.", |target| {
        assert_eq!(target.offered(|hints| hints.domain.threading = Threading::SAFE).domain.threading, Threading::SAFE);
    });
    topic.bare("progress", "Automatic progress, if asked for, is in every answer.", |target| {
        assert_eq!(
            target.offered(|hints| hints.domain.data_progress = Progress::AUTO).domain.data_progress,
            Progress::AUTO
        );
    });
    topic.bare("av_type", "An answer has the type of address vector that was asked for.", |target| {
        assert_eq!(target.offered(|hints| hints.domain.av_type = AvType::TABLE).domain.av_type, AvType::TABLE);
    });

    (topic.page, topic.group) = ("fi_getinfo(3)", Group::Core);
    topic.bare("future_version", "A version newer than the library's gives FI_ENOSYS.", |target| {
        let query = Query { version: Version::new(99, 0), ..Query::default() };
        assert_eq!(refusal(target.registry.discover(&query)).kind(), ErrorKind::NotImplemented);
    });
}
