//! The modes whose duties this crate takes on, so that the caller need not offer them.

use std::collections::HashMap;

use fabric_core::{EndpointType, Info, Mode};
use rustix_futex_sync::Mutex;

/// Scratch space for each operation, and lists of segments that last as long: see [`crate::loans`].
pub const SUPPLIED: Mode = Mode::CONTEXT.union(Mode::CONTEXT2).union(Mode::ASYNC_IOV);

fn modes(info: &mut Info) -> [&mut Mode; 3] {
    [&mut info.mode, &mut info.tx.mode, &mut info.rx.mode]
}

/// Every mode of an endpoint.
pub fn in_force(info: &Info) -> Mode {
    info.mode | info.tx.mode | info.rx.mode
}

/// `hints` that also offer the supplied modes.
pub fn widen(hints: &Info) -> Info {
    let mut wider = hints.clone();
    let [whole, contexts @ ..] = modes(&mut wider);
    *whole |= SUPPLIED;
    // A context without modes has those of the whole.
    contexts.into_iter().filter(|mode| !mode.is_empty()).for_each(|mode| *mode |= SUPPLIED);
    wider
}

/// A provider, a fabric and a kind of endpoint.
type Offer = (Option<String>, Option<String>, EndpointType);

fn offer(info: &Info) -> Offer {
    (info.fabric.prov_name.clone(), info.fabric.name.clone(), info.endpoint.kind)
}

/// The modes that were taken out of answers, and must be put back when one is opened.
#[derive(Default)]
pub struct Hidden(Mutex<HashMap<Offer, [Mode; 3]>>);

impl Hidden {
    /// Takes the supplied modes that were not `offered` out of `answer`.
    pub fn hide(&self, answer: &mut Info, offered: Mode) {
        let mut all = self.0.lock();
        for (hidden, mode) in all.entry(offer(answer)).or_default().iter_mut().zip(modes(answer)) {
            *hidden |= *mode & (SUPPLIED - offered);
            *mode -= SUPPLIED - offered;
        }
    }

    pub fn restore(&self, answer: &mut Info) {
        let hidden = self.0.lock().get(&offer(answer)).copied().unwrap_or_default();
        hidden.into_iter().zip(modes(answer)).for_each(|(hidden, mode)| *mode |= hidden);
    }
}
