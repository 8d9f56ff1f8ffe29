//! Every way in which one offer falls short of the hints.

use std::fmt::Display;

use crate::{
    AvType, Code, ErrorKind, Fault, Faults, FlagSet, Info, Mode, MrMode, OpFlags, Progress, ResourceManagement,
    Threading, Version, tolerance,
};

const KIND: ErrorKind = ErrorKind::NoData;

/// The faults of `offer`. Its `siblings` supply the other values that a field could take.
pub(super) fn between(offer: &Info, hints: &Info, version: Version, siblings: &[Info]) -> Vec<Fault> {
    let mut check = Check { offer, hints, siblings, faults: Faults::new(), tolerated: Vec::new() };
    check.identity();
    check.capabilities();
    check.duties(version);
    check.models();
    check.limits();
    let faults = check.faults.into_vec();
    for fault in check.tolerated.into_iter().filter(|_| faults.is_empty()) {
        tolerance::excuse("fi_getinfo", fault, "the answer has the limit");
    }
    faults
}

/// The ways of registering that the application has said it can work with.
pub(super) fn accepted_mr_modes(hints: &Info, version: Version) -> MrMode {
    let mut modes = hints.domain.mr_mode;
    let legacy = version < Version::new(1, 5);
    if legacy && modes.is_empty() {
        modes = MrMode::BASIC;
    }
    if hints.mode.contains(Mode::LOCAL_MR) && (legacy || modes.intersects(MrMode::BASIC | MrMode::SCALABLE)) {
        modes |= MrMode::LOCAL;
    }
    modes.expanded()
}

struct Check<'a> {
    offer: &'a Info,
    hints: &'a Info,
    siblings: &'a [Info],
    faults: Faults,
    tolerated: Vec<Fault>,
}

impl Check<'_> {
    fn identity(&mut self) {
        self.choice("ep_attr.type", |info| info.endpoint.kind, |wanted, offered| wanted.0 == 0 || wanted == offered);
        self.choice(
            "ep_attr.protocol",
            |info| info.endpoint.protocol,
            |wanted, offered| wanted.0 == 0 || wanted == offered,
        );
        self.choice("addr_format", |info| info.addr_format, |wanted, offered| wanted.includes(offered));
        let same_name = |wanted: String, offered: String| wanted == "\"\"" || wanted.eq_ignore_ascii_case(&offered);
        let quoted = |name: &Option<String>| format!("\"{}\"", name.as_deref().unwrap_or_default());
        self.choice("fabric_attr.name", |info| quoted(&info.fabric.name), same_name);
        self.choice("domain_attr.name", |info| quoted(&info.domain.name), same_name);
    }

    fn capabilities(&mut self) {
        let (offer, hints) = (self.offer, self.hints);
        self.subset("caps", hints.caps, offer.caps);
        // What `caps` has been refused for is not repeated for its parts.
        let refused = hints.caps - offer.caps;
        self.subset("tx_attr.caps", hints.tx.caps - refused, offer.caps);
        self.subset("rx_attr.caps", hints.rx.caps - refused, offer.caps);
        self.subset("domain_attr.caps", hints.domain.caps - refused, offer.caps | offer.domain.caps);
        let tolerated = if tolerance::is_granted() { tolerance::TRANSMIT_DEFAULTS } else { OpFlags::empty() };
        self.subset("tx_attr.op_flags", hints.tx.op_flags - tolerated, OpFlags::TRANSMIT_DEFAULTS);
        self.subset("rx_attr.op_flags", hints.rx.op_flags, OpFlags::RECEIVE_DEFAULTS);
        self.subset("tx_attr.msg_order", hints.tx.msg_order, offer.tx.msg_order);
        self.subset("rx_attr.msg_order", hints.rx.msg_order, offer.rx.msg_order);
        self.subset("tx_attr.comp_order", hints.tx.comp_order, offer.tx.comp_order);
        self.subset("rx_attr.comp_order", hints.rx.comp_order, offer.rx.comp_order);
    }

    fn duties(&mut self, version: Version) {
        let (offer, hints) = (self.offer, self.hints);
        self.required("mode", offer.mode - hints.mode);
        self.required("domain_attr.mr_mode", offer.domain.mr_mode - accepted_mr_modes(hints, version));
    }

    fn models(&mut self) {
        let (offer, hints) = (&self.offer.domain, &self.hints.domain);
        let threading =
            |model| offer.threading == Threading::SAFE || model == offer.threading || model == Threading::DOMAIN;
        self.model("domain_attr.threading", hints.threading, threading);
        let progress = |offered| move |model| offered != Progress::MANUAL || model != Progress::AUTO;
        self.model("domain_attr.control_progress", hints.control_progress, progress(offer.control_progress));
        self.model("domain_attr.data_progress", hints.data_progress, progress(offer.data_progress));
        let managed =
            |model| offer.resource_mgmt != ResourceManagement::DISABLED || model != ResourceManagement::ENABLED;
        self.model("domain_attr.resource_mgmt", hints.resource_mgmt, managed);
        self.model("domain_attr.av_type", hints.av_type, |kind| {
            offer.av_type == AvType::UNSPEC || kind == offer.av_type
        });
    }

    fn limits(&mut self) {
        let (offer, hints) = (self.offer, self.hints);
        macro_rules! at_most {
            ($judge:expr, $part:ident as $name:literal: $($field:ident),*) => {$(
                let field = concat!($name, ".", stringify!($field));
                self.faults.add($judge(Fault::above_limit(KIND, field, hints.$part.$field, offer.$part.$field)));
            )*};
        }
        let firm = |fault| fault;
        at_most!(firm, tx as "tx_attr": inject_size, size, iov_limit, rma_iov_limit);
        at_most!(firm, rx as "rx_attr": size, iov_limit);
        at_most!(firm, endpoint as "ep_attr": max_msg_size, auth_key_size);
        at_most!(firm, endpoint as "ep_attr": max_order_raw_size, max_order_war_size, max_order_waw_size);
        at_most!(firm, domain as "domain_attr": cq_data_size, cntr_cnt, mr_iov_limit, mr_cnt, auth_key_size);
        at_most!(firm, domain as "domain_attr": max_ep_auth_key, max_group_id, max_cntr_value, max_err_cntr_value);
        // Upstream does not look at these. They are logged only of an offer that is taken.
        let mut loose = |fault: Option<Fault>| {
            if !tolerance::is_granted() {
                return fault;
            }
            self.tolerated.extend(fault);
            None
        };
        at_most!(loose, endpoint as "ep_attr": protocol_version);
        at_most!(loose, domain as "domain_attr": mr_key_size, cq_cnt, ep_cnt, tx_ctx_cnt, rx_ctx_cnt);
        at_most!(loose, domain as "domain_attr": max_ep_tx_ctx, max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx);

        let limits = &offer.domain;
        self.contexts("ep_attr.tx_ctx_cnt", hints.endpoint.tx_ctx_cnt, limits.max_ep_tx_ctx, limits.max_ep_stx_ctx);
        self.contexts("ep_attr.rx_ctx_cnt", hints.endpoint.rx_ctx_cnt, limits.max_ep_rx_ctx, limits.max_ep_srx_ctx);

        let width = |format: u64| u64::BITS - format.leading_zeros();
        let (wanted, offered) = (hints.endpoint.mem_tag_format, width(offer.endpoint.mem_tag_format));
        if width(wanted) > offered {
            let fault = Fault::value(KIND, "ep_attr.mem_tag_format", format!("{wanted:#x}"), "is too wide");
            self.faults.add(fault.accepted(format!("at most {offered} bits")));
        }
    }

    fn contexts(&mut self, field: &str, wanted: usize, most: usize, most_sharing: usize) {
        if wanted != usize::MAX {
            self.faults.add(Fault::above_limit(KIND, field, wanted, most));
        } else if most_sharing == 0 {
            let fault = Fault::value(KIND, field, "FI_SHARED_CONTEXT", "is not supported");
            self.faults.add(fault.accepted(format!("at most {most}")));
        }
    }

    /// A field whose value differs from offer to offer.
    fn choice<T: Display + PartialEq>(&mut self, field: &str, of: impl Fn(&Info) -> T, fits: impl Fn(T, T) -> bool) {
        if fits(of(self.hints), of(self.offer)) {
            return;
        }
        let elsewhere = self.siblings.iter().any(|sibling| fits(of(self.hints), of(sibling)));
        let fault = if elsewhere {
            Fault::value(KIND, field, of(self.hints), "does not go with the other hints").accepted(of(self.offer))
        } else {
            let mut offered = Vec::new();
            for value in self.siblings.iter().map(&of) {
                if !offered.contains(&value) {
                    offered.push(value);
                }
            }
            Fault::value(KIND, field, of(self.hints), "is not offered").one_of(offered)
        };
        self.faults.add(fault);
    }

    fn model<C: Code>(&mut self, field: &str, wanted: C, supported: impl Fn(C) -> bool) {
        if wanted.raw() != 0 && !(wanted.name().is_some() && supported(wanted)) {
            let accepted = C::all().skip(1).filter(|&model| supported(model));
            self.faults.add(Fault::value(KIND, field, wanted, "is not supported").one_of(accepted));
        }
    }

    fn subset<F: FlagSet>(&mut self, field: &str, wanted: F, offered: F) {
        let missing = F::from_raw(wanted.raw() & !offered.raw());
        if missing.raw() != 0 {
            self.faults.add(Fault::flags(KIND, field, missing, "is not supported").accepted(offered));
        }
    }

    fn required(&mut self, field: &str, missing: impl FlagSet) {
        if missing.raw() != 0 {
            let fault = Fault::flags(KIND, field, missing, "is required, and the hints lack it");
            self.faults.add(fault.remedy(format!("add {missing} to {field} if the application can work that way")));
        }
    }
}
