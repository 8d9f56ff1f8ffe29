//! The values that `set_val` and `get_val` of `"domain ops 1"` reach.

use std::fmt;
use std::ops::RangeInclusive;

use fabric_core::{ErrorKind, Fault, Result};
use fabric_engine::carrier::SMALL_PAYLOAD_LEN;

use crate::carrier::FRAMING_LEN;
use crate::ugni::{Limits, MAX_CREDITS, MAX_SMSG_LEN};

macro_rules! knobs {
    ($($(#[$doc:meta])* $knob:ident = $code:literal, $name:literal, $default:literal, $range:expr;)*) => {
        /// A number that a domain can be tuned by. The codes are those of `dom_ops_val_t`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Knob {
            $($(#[$doc])* $knob = $code,)*
        }

        impl Knob {
            /// Every knob.
            pub const ALL: &[Self] = &[$(Self::$knob),*];

            fn describe(self) -> (&'static str, u32, RangeInclusive<u32>) {
                match self { $(Self::$knob => (concat!("GNI_", $name), $default, $range),)* }
            }
        }
    };
}

knobs! {
    /// Messages of this size and more wait for their receive, which reads them by BTE.
    RendezvousThreshold = 0, "MSG_RENDEZVOUS_THRESHOLD", 16384, SMALL_PAYLOAD_LEN as u32 + 1..=256 << 10;
    /// Reads and writes of this size and more go by BTE, and smaller ones by FMA.
    RdmaThreshold = 1, "RMA_RDMA_THRESHOLD", 8192, 0..=u32::MAX;
    /// The credits of each mailbox.
    MailboxCredits = 8, "MBOX_MAX_CREDIT", 64, 1..=MAX_CREDITS;
    /// The most payload in one short message.
    MailboxMessageSize = 9, "MBOX_MSG_MAX_SIZE", 16384, SMALL_PAYLOAD_LEN as u32..=MAX_SMSG_LEN - FRAMING_LEN as u32;
    /// The events in the hardware queue of arrivals.
    RxQueueSize = 10, "RX_CQ_SIZE", 16384, 1..=1 << 24;
    /// The events in the hardware queue of finished transactions.
    TxQueueSize = 11, "TX_CQ_SIZE", 2048, 1..=1 << 24;
    /// How often a lost transaction, or a registration refused by injection, is tried again.
    MaxRetransmits = 12, "MAX_RETRANSMITS", 5, 0..=1000;
    /// So many of the first attempts at every transaction count as lost.
    ErrorInjectCount = 13, "ERR_INJECT_COUNT", 0, 0..=i32::MAX as u32;
    /// With 0, a registration ends with its use and is not cached.
    LazyDeregistration = 14, "MR_CACHE_LAZY_DEREG", 1, 0..=1;
    /// The entries that the domain claims under [`CachePolicy::Udreg`](crate::CachePolicy).
    UdregClaim = 16, "MR_UDREG_REG_LIMIT", 2048, 0..=Limits::MAX_UDREG_ENTRIES;
}

impl Knob {
    /// The code of `GNI_MR_CACHE`, whose value is a [`CachePolicy`](crate::CachePolicy) and no number.
    pub const CACHE_POLICY_CODE: u32 = 15;

    /// The number of codes in `dom_ops_val_t`.
    const CODES: u32 = 23;

    /// The knob of a code.
    pub fn from_code(code: u32) -> Result<Self> {
        Self::ALL.iter().copied().find(|&knob| knob as u32 == code).ok_or_else(|| {
            let fault = match code < Self::CODES {
                true => Fault::value(ErrorKind::NotImplemented, "t", code, "tunes something that is not simulated"),
                false => Fault::value(ErrorKind::Invalid, "t", code, "is no dom_ops_val_t"),
            };
            fault.one_of(Self::ALL.iter().map(|knob| knob.describe().0).chain(["GNI_MR_CACHE"])).into()
        })
    }
}

impl fmt::Display for Knob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.describe().0)
    }
}

/// A value for every [`Knob`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning([u32; Knob::CODES as usize]);

impl Default for Tuning {
    fn default() -> Self {
        let mut values = [0; Knob::CODES as usize];
        Knob::ALL.iter().for_each(|&knob| values[knob as usize] = knob.describe().1);
        Self(values)
    }
}

impl Tuning {
    /// The value of a knob.
    pub fn get(&self, knob: Knob) -> u32 {
        self.0[knob as usize]
    }

    /// Sets a knob, or says what it accepts.
    pub fn set(&mut self, knob: Knob, value: u32) -> Result<()> {
        let range = knob.describe().2;
        if !range.contains(&value) {
            let fault = Fault::value(ErrorKind::Invalid, knob, value, "is out of range");
            return Err(fault.accepted(format!("{} to {}", range.start(), range.end())).into());
        }
        self.0[knob as usize] = value;
        Ok(())
    }
}
