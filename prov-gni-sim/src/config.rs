//! What is simulated, as Rust or the environment says.

use std::ffi::CStr;
use std::str::FromStr;

use fabric_core::settings::{Kind, Setting, parse_boolean, parse_size};
use fabric_core::{Error, ErrorKind, Fault, Faults, Result, log};

use crate::ugni::{Credentials, FaultPlan, Limits, Node, Scope, Timing};
use crate::{Knob, Tuning};

macro_rules! settings {
    ($($name:ident: $kind:ident, $help:literal;)*) => {
        $(static $name: Setting = Setting::new(concat!("FI_GNI_SIM_", stringify!($name)), Kind::$kind, $help);)*
        pub(crate) static SETTINGS: &[&Setting] = &[$(&$name),*];
    };
}

settings! {
    NODE: Integer, "The simulated node that this process is on, 0 to 65535 (default: 0).";
    PTAG: Integer, "The job's protection tag (default: 219).";
    COOKIE: Integer, "The job's cookie (default: 0x44710000).";
    MEMORY_DESCRIPTORS: Size, "The node's memory descriptors, at most 4095 (default: 3686).";
    COMPLETION_QUEUES: Size, "The node's hardware completion queues, at most 2047 (default: 2037).";
    UDREG_ENTRIES: Size, "The budget of udreg entries (default: 4096).";
    UDREG_SCOPE: Text, "Who shares that budget: node (default) or process.";
    UDREG_CLAIM: Size, "The entries that each domain claims under the udreg policy (default: 2048).";
    MR_CACHE: Text, "How registrations are cached: internal (default: the process's cache), udreg or none.";
    SEED: Integer, "Chooses the injected faults (default: 0).";
    TRANSACTION_ERRORS: Text, "The share of transactions that are lost, such as 0.01 or 1% (default: 0).";
    EXHAUSTED_CREDITS: Text, "The share of short messages that find no credit (default: 0).";
    QUEUE_OVERRUNS: Text, "The share of hardware events that are lost to an overrun (default: 0).";
    REFUSED_REGISTRATIONS: Text, "The share of registrations that are refused (default: 0).";
    TIMING: Text, "on: nothing is faster than on an Aries; a number: so many times slower (default: off).";
}

pub(crate) const MAX_SLOWDOWN: u64 = 1_000_000;

/// How a domain caches its registrations: `GNI_MR_CACHE`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CachePolicy {
    /// The process's one cache, which reserves nothing.
    #[default]
    Internal,
    /// The old policy: at its first registration the domain claims [`Knob::UdregClaim`] entries.
    Udreg,
    /// A registration ends with its use.
    None,
}

impl CachePolicy {
    const ALL: [Self; 3] = [Self::Internal, Self::Udreg, Self::None];

    /// What C calls it.
    pub fn name(self) -> &'static CStr {
        match self {
            Self::Internal => c"internal",
            Self::Udreg => c"udreg",
            Self::None => c"none",
        }
    }

    fn choices() -> [(&'static str, Self); 3] {
        Self::ALL.map(|policy| (policy.name().to_str().unwrap_or_default(), policy))
    }
}

impl FromStr for CachePolicy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::choices().into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        found.map(|(_, policy)| policy).ok_or_else(|| {
            let fault = Fault::value(ErrorKind::Invalid, "GNI_MR_CACHE", format!("\"{text}\""), "is no kind of cache");
            fault.one_of(Self::choices().map(|(name, _)| name)).into()
        })
    }
}

/// What a [`GniSim`](crate::GniSim) simulates. The default is a faultless node 0 of a Cray XC.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Config {
    /// The node that this process is on.
    pub node: Node,
    /// The job that it belongs to.
    pub credentials: Credentials,
    /// The faults that it meets.
    pub faults: FaultPlan,
    /// How long the network takes.
    pub timing: Timing,
    /// What each domain starts with.
    pub cache: CachePolicy,
    /// What each domain starts with.
    pub tuning: Tuning,
}

impl Config {
    /// The defaults, changed by the `FI_GNI_SIM_*` variables. The error lists all that are wrong.
    pub fn from_environment() -> Result<Self> {
        let (mut config, mut faults) = (Self::default(), Faults::new());
        macro_rules! numbers {
            ($($place:expr, $setting:ident, $most:expr;)*) => {$(
                if let Some(value) = faults.absorb($setting.number(0..=$most.into())).flatten() {
                    $place = value as _;
                }
            )*};
        }
        let mut udreg_claim = config.tuning.get(Knob::UdregClaim);
        numbers! {
            config.node.id, NODE, u16::MAX;
            config.credentials.ptag, PTAG, u8::MAX;
            config.credentials.cookie, COOKIE, u32::MAX;
            config.node.limits.memory_descriptors, MEMORY_DESCRIPTORS, Limits::MAX_MEMORY_DESCRIPTORS;
            config.node.limits.completion_queues, COMPLETION_QUEUES, Limits::MAX_COMPLETION_QUEUES;
            config.node.limits.udreg_entries, UDREG_ENTRIES, Limits::MAX_UDREG_ENTRIES;
            udreg_claim, UDREG_CLAIM, Limits::MAX_UDREG_ENTRIES;
            config.faults.seed, SEED, u64::MAX;
        }
        faults.absorb(config.tuning.set(Knob::UdregClaim, udreg_claim));
        let scope = UDREG_SCOPE.choice(&[("node", Scope::Node), ("process", Scope::Process)]);
        config.node.limits.udreg_scope = faults.absorb(scope).flatten().unwrap_or(Scope::Node);
        config.cache = faults.absorb(MR_CACHE.choice(&CachePolicy::choices())).flatten().unwrap_or_default();
        for (rate, setting) in [
            (&mut config.faults.transaction_errors, &TRANSACTION_ERRORS),
            (&mut config.faults.exhausted_credits, &EXHAUSTED_CREDITS),
            (&mut config.faults.queue_overruns, &QUEUE_OVERRUNS),
            (&mut config.faults.refused_registrations, &REFUSED_REGISTRATIONS),
        ] {
            *rate = faults.absorb(parsed(setting, parse_rate, "0 to 1, or 0% to 100%")).unwrap_or_default();
        }
        let slowdown = parsed(&TIMING, parse_slowdown, &format!("on, off, or a number up to {MAX_SLOWDOWN}"));
        config.timing.slowdown = faults.absorb(slowdown).unwrap_or_default();
        faults.into_result().map(|()| config)
    }
}

fn parsed<T: Default>(setting: &Setting, parse: fn(&str) -> Option<T>, accepted: &str) -> Result<T> {
    let Some(text) = setting.text() else { return Ok(T::default()) };
    let refusal = || setting.refuse(&text, "cannot be used").accepted(accepted).into();
    // The call that reads it may be a probe, whose refusal nobody sees.
    parse(&text).ok_or_else(refusal).inspect_err(log::announce_once)
}

pub(crate) fn parse_rate(text: &str) -> Option<f64> {
    let (digits, whole) = text.strip_suffix('%').map_or((text, 1.0), |digits| (digits.trim_end(), 100.0));
    Some(digits.parse::<f64>().ok()? / whole).filter(|rate| (0.0..=1.0).contains(rate))
}

pub(crate) fn parse_slowdown(text: &str) -> Option<u32> {
    let factor = parse_boolean(text).map(u64::from).or_else(|| parse_size(text))?;
    (factor <= MAX_SLOWDOWN).then_some(factor as u32)
}
