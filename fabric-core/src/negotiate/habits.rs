//! Hints that are only [tolerated](crate::tolerance).

use crate::{Direction, Fault, FlagSet, Info, Order, tolerance};

const CALL: &str = "fi_getinfo";

/// The hints without what upstream pays no heed to. A strict process gets them as they are.
pub(crate) fn tolerated(hints: &Info) -> Info {
    let mut hints = hints.clone();
    let Info { caps, tx, rx, domain, .. } = &mut hints;
    for (field, caps) in [("caps", caps), ("tx_attr.caps", &mut tx.caps), ("rx_attr.caps", &mut rx.caps)] {
        drop_unknown(field, caps);
    }
    drop_unknown("domain_attr.caps", &mut domain.caps);
    for (field, direction, flags) in [
        ("tx_attr.op_flags", Direction::Transmit, &mut tx.op_flags),
        ("rx_attr.op_flags", Direction::Receive, &mut rx.op_flags),
    ] {
        *flags = tolerance::default_flags(CALL, field, direction, *flags).unwrap_or(*flags);
    }
    for (field, order) in [("tx_attr.msg_order", &mut tx.msg_order), ("rx_attr.msg_order", &mut rx.msg_order)] {
        drop_unknown::<Order>(field, order);
    }
    hints
}

/// A bit that libfabric gives no meaning here asks for nothing.
fn drop_unknown<F: FlagSet>(field: &str, flags: &mut F) {
    let known = F::from_raw(F::NAMES.iter().fold(0, |all, (_, bit)| all | bit));
    if tolerance::excuse(CALL, Fault::stray_flags(field, *flags, known), "it is ignored").is_none() {
        *flags = F::from_raw(flags.raw() & known.raw());
    }
}
