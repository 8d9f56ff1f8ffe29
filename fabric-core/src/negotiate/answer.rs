//! What an application is told about an offer that meets its hints.

use super::faults::accepted_mr_modes;
use crate::{Address, Caps, Info, Mode, MrMode, Progress, Query, Version};

/// Secondary capabilities that cost nothing, and so come unasked.
const FREE_CAPS: Caps = Caps::LOCAL_COMM.union(Caps::REMOTE_COMM).union(Caps::MULTI_RECV).union(Caps::FENCE);

/// MPICH takes every capability that it is shown. These change what completions mean or how it
/// opens its endpoints, so nobody gets them by accident. fabtests takes the last two for a fault.
const ON_REQUEST: Caps = Caps::SOURCE_ERR
    .union(Caps::AV_USER_ID)
    .union(Caps::NAMED_RX_CTX)
    .union(Caps::SHARED_AV)
    .union(Caps::TRIGGER)
    .union(Caps::TAGGED_MULTI_RECV)
    .union(Caps::TAGGED_DIRECTED_RECV);

/// The modes that an application may impose on a provider that does not need them.
pub(super) const CHOOSABLE_MR_MODES: MrMode = MrMode::VIRT_ADDR.union(MrMode::PROV_KEY);

pub(super) fn to(query: &Query<'_>, offer: &Info) -> Info {
    let mut answer = offer.clone();
    if let Some(hints) = query.hints {
        narrow_caps(&mut answer, hints);
        adopt_choices(&mut answer, hints);
    } else {
        answer.caps -= ON_REQUEST;
    }
    answer.tx.caps = answer.caps.transmit_side();
    answer.rx.caps = answer.caps.receive_side();
    answer.domain.caps |= answer.caps.domain_side();
    answer.domain.data_progress = chosen(answer.domain.data_progress, Progress::MANUAL);
    answer.domain.control_progress = chosen(answer.domain.control_progress, Progress::AUTO);
    spell_mr_mode(&mut answer, query);
    answer
}

fn chosen<T: Default + PartialEq>(wanted: T, otherwise: T) -> T {
    if wanted == T::default() { otherwise } else { wanted }
}

fn narrow_caps(answer: &mut Info, hints: &Info) {
    let kinds = Caps::MESSAGING | Caps::ONE_SIDED;
    let mut wanted = hints.caps;
    if wanted.is_empty() {
        wanted = answer.caps - ON_REQUEST;
    }
    wanted |= hints.tx.caps | hints.rx.caps | hints.domain.caps;
    if !wanted.intersects(kinds) {
        wanted |= answer.caps & kinds;
    }
    answer.caps &= wanted.with_implied_directions() | FREE_CAPS;
    if !answer.caps.contains(Caps::MSG | Caps::RECV) && !hints.caps.contains(Caps::MULTI_RECV) {
        answer.caps -= Caps::MULTI_RECV;
    }
    answer.domain.caps &= hints.domain.caps | FREE_CAPS;
}

fn adopt_choices(answer: &mut Info, hints: &Info) {
    macro_rules! adopt {
        ($($part:ident.$field:ident),*) => {$(
            answer.$part.$field = chosen(hints.$part.$field.clone(), std::mem::take(&mut answer.$part.$field));
        )*};
    }
    adopt!(tx.op_flags, tx.tclass, rx.op_flags, rx.total_buffered_recv);
    adopt!(endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt, endpoint.auth_key, endpoint.auth_key_size);
    adopt!(domain.threading, domain.control_progress, domain.data_progress, domain.resource_mgmt, domain.av_type);
    adopt!(domain.tclass, domain.auth_key, domain.auth_key_size);
    (answer.protection, answer.rails) = (hints.protection, hints.rails.clone());
    if let Some(secret) = hints.destination.as_ref().and_then(Address::secret) {
        answer.destination = answer.destination.take().map(|destination| destination.with_secret(Some(secret)));
    }
    answer.endpoint.mem_tag_format = widen_tag_format(hints.endpoint.mem_tag_format, answer.endpoint.mem_tag_format);
}

/// Keeps the application's fields, and gives it the bits that are left as one more field.
fn widen_tag_format(wanted: u64, offered: u64) -> u64 {
    let spare = wanted.leading_zeros().saturating_sub(offered.leading_zeros());
    match (wanted, spare) {
        (0, _) => offered,
        (_, 0) => wanted,
        // Fields alternate between ones and zeros and the first is ones, so the first one grows.
        _ => wanted | (u64::MAX >> offered.leading_zeros()) & !(u64::MAX >> wanted.leading_zeros()),
    }
}

/// Answers in the 1.0 spelling to those who know no other or asked in it.
fn spell_mr_mode(answer: &mut Info, query: &Query<'_>) {
    let required = answer.domain.mr_mode;
    let asked = query.hints.map_or(MrMode::empty(), |hints| hints.domain.mr_mode);
    let only_legacy = !asked.is_empty() && (asked - MrMode::BASIC - MrMode::SCALABLE - MrMode::LOCAL).is_empty();
    if query.version >= Version::new(1, 5) && !(only_legacy && asked != MrMode::LOCAL) {
        return;
    }
    let basic = asked.contains(MrMode::BASIC) || required.intersects(MrMode::BASIC.expanded());
    answer.domain.mr_mode = if basic { MrMode::BASIC } else { MrMode::SCALABLE };
    if required.contains(MrMode::LOCAL) {
        debug_assert!(query.hints.is_none_or(|hints| accepted_mr_modes(hints, query.version).contains(MrMode::LOCAL)));
        answer.mode |= Mode::LOCAL_MR;
    }
}
