//! Errors in the words of this API. The layers below use libfabric's, which C programs need.

use fabric_core::{
    AtomicOp, Caps, Code, Datatype, EndpointOption, EndpointType, Error, ErrorKind, Fault, FlagSet, MrMode, OpFlags,
    Order, Progress, Rejected, Result,
};

/// What has a method, or a name of its own.
const NAMES: [(&str, &str); 16] = [
    ("FI_RMA", ".rma()"),
    ("FI_ATOMIC", ".atomics()"),
    ("FI_DIRECTED_RECV", ".senders()"),
    ("FI_SOURCE", ".senders()"),
    ("FI_SOURCE_ERR", ".strangers()"),
    ("FI_TRIGGER", ".triggers()"),
    ("FI_NAMED_RX_CTX", ".contexts()"),
    ("FI_EP_MSG", ".connected()"),
    ("FI_EP_DGRAM", ".datagrams()"),
    ("FI_PROGRESS_AUTO", ".automatic_progress()"),
    ("FI_PEEK", ".peek()"),
    ("FI_REMOTE_CQ_DATA", ".data()"),
    ("FI_ATOMIC_READ", "AtomicOp::READ"),
    ("FI_ATOMIC_WRITE", "AtomicOp::WRITE"),
    ("FI_FLOAT", "f32"),
    ("FI_DOUBLE", "f64"),
];

/// The longer of two that overlap comes first.
const PHRASES: [(&str, &str); 15] = [
    ("to the caps in the hints", "to the hints"),
    ("fabric_attr.prov_name", "provider"),
    ("domain_attr.name", "domain"),
    ("ep_attr.type", "the kind of endpoint"),
    ("tx_attr.", "tx."),
    ("rx_attr.", "rx."),
    ("ep_attr.", "endpoint."),
    ("domain_attr.", "domain."),
    ("fabric_attr.", "fabric."),
    ("fi_av_insert", "add_peer"),
    ("fi_enable", "enable"),
    ("fi_connect", "connect"),
    ("fi_accept", "accept"),
    ("fi_getopt", "option"),
    ("address vector", "table of peers"),
];

/// Makes a result that of one of this API's methods.
pub(crate) trait Called {
    fn called(self, method: &'static str) -> Self;
}

impl<T> Called for Result<T> {
    #[inline(always)]
    fn called(self, method: &'static str) -> Self {
        self.map_err(|error| error.called(method))
    }
}

impl Called for Error {
    /// Only [`ErrorKind::Again`] stays bare, since it is a part of normal running.
    #[inline]
    fn called(self, method: &'static str) -> Self {
        #[cold]
        fn reworded(error: Error, method: &'static str) -> Error {
            let error = if error.is_bare() { error.into_fault().into() } else { error };
            error.for_rust(method, reword)
        }
        if self.kind() == ErrorKind::Again && self.is_bare() { self } else { reworded(self, method) }
    }
}

fn reword(fault: &mut Fault) {
    if let (Some("capability"), Some(Rejected::Flags { bits, names })) = (fault.field.as_deref(), &mut fault.rejected) {
        // The hints imply the directions.
        let kinds = Caps::from_bits_retain(*bits) - Caps::ONE_SIDED_DIRECTIONS - Caps::MESSAGE_DIRECTIONS;
        if !kinds.is_empty() {
            *names = kinds.to_string();
            fault.remedy = Some(format!("add {kinds} to the hints"));
        }
    }
    if fault.field.as_deref() == Some("fi_addr") {
        fault.field = Some("peer".to_owned());
    }
    // What is quoted is the program's own text.
    let rejected = fault.rejected.as_mut().and_then(|rejected| match rejected {
        Rejected::Flags { names: text, .. } | Rejected::Value(text) if !text.starts_with('"') => Some(text),
        _ => None,
    });
    let others = [fault.field.as_mut(), fault.accepted.as_mut(), fault.remedy.as_mut(), rejected];
    for text in others.into_iter().flatten().chain([&mut fault.reason]) {
        *text = translated(text);
    }
}

fn translated(text: &str) -> String {
    let text = PHRASES.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to));
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let translate = |piece: &str| {
        let word = piece.trim_end_matches(|c| !is_in_name(c));
        rust_name(word).map_or_else(|| piece.to_owned(), |name| name + &piece[word.len()..])
    };
    text.split_inclusive(|c| !is_in_name(c)).map(translate).collect()
}

/// `None` for any other word, such as an environment variable.
fn rust_name(word: &str) -> Option<String> {
    fn flag<F: FlagSet>(word: &str, prefix: &str, set: &str) -> Option<String> {
        F::NAMES.iter().find(|(name, _)| *name == word)?;
        Some(format!("{set}::{}", word.strip_prefix(prefix)?))
    }
    fn code<C: Code>(word: &str, prefix: &str, set: &str) -> Option<String> {
        C::all().find(|code| code.name() == Some(word))?;
        Some(format!("{set}::{}", word.strip_prefix(prefix)?))
    }
    let bare = word.strip_prefix("FI_")?;
    let number = |prefix, sign| Some(format!("{sign}{}", bare.strip_prefix(prefix)?.parse::<u8>().ok()?));
    (NAMES.iter().find(|(name, _)| *name == word).map(|(_, name)| (*name).to_owned()))
        .or_else(|| number("INT", 'i').or_else(|| number("UINT", 'u')))
        .or_else(|| flag::<Caps>(word, "FI_", "Caps"))
        .or_else(|| flag::<OpFlags>(word, "FI_", "OpFlags"))
        .or_else(|| flag::<Order>(word, "FI_ORDER_", "Order"))
        .or_else(|| flag::<MrMode>(word, "FI_MR_", "MrMode"))
        .or_else(|| code::<AtomicOp>(word, "FI_", "AtomicOp"))
        .or_else(|| code::<Datatype>(word, "FI_", "Datatype"))
        .or_else(|| code::<EndpointType>(word, "FI_EP_", "EndpointType"))
        .or_else(|| code::<EndpointOption>(word, "FI_OPT_", "EndpointOption"))
        .or_else(|| code::<Progress>(word, "FI_PROGRESS_", "Progress"))
}

/// The error of a `method` that has waited on `object` for `timeout`.
#[cold]
pub(crate) fn timed_out(method: &'static str, object: impl std::fmt::Display, timeout: std::time::Duration) -> Error {
    let fault = Fault::new(ErrorKind::TimedOut, format!("timed out after {timeout:?}"));
    Error::from(fault).during(method, object).for_rust(method, |_| {})
}
