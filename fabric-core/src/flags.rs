//! Every set of flags, with libfabric's values and names.
//!
//! libfabric gives one bit different meanings in different calls, so each use has its own type.

use std::fmt;

/// A set of flags that can name its bits, also those that do not belong to it.
pub trait FlagSet: Copy + fmt::Display {
    /// Each flag's name in C, and its bit.
    const NAMES: &'static [(&'static str, u64)];

    /// The bits that are set, known or not.
    fn raw(self) -> u64;

    /// The set with exactly these bits, known or not.
    fn from_raw(bits: u64) -> Self;

    /// The name in C of each bit that is set. A bit that has none is given by its number.
    fn names(self) -> Vec<String> {
        let own = Self::NAMES.iter().filter(|(_, bit)| self.raw() & bit != 0);
        let known = Self::NAMES.iter().fold(0, |all, (_, bit)| all | bit);
        let foreign = (0..64).filter(|index| self.raw() & !known & (1 << index) != 0);
        own.map(|(name, _)| (*name).to_owned()).chain(foreign.map(Self::name_foreign_bit)).collect()
    }

    /// Names a bit that is no member of this set.
    #[doc(hidden)]
    fn name_foreign_bit(index: u32) -> String;
}

fn numbered(index: u32) -> String {
    format!("bit {index} ({:#x})", 1u64 << index)
}

/// Bits below 36 mean the same in every call, so a misplaced one can be called by its name.
fn common_or_numbered(index: u32) -> String {
    let common = Caps::NAMES.iter().chain(OpFlags::NAMES).chain(QueueFlags::NAMES).chain(InfoFlags::NAMES);
    match common.into_iter().find(|(_, bit)| index < 36 && *bit == 1 << index) {
        Some((name, _)) => (*name).to_owned(),
        None => numbered(index),
    }
}

macro_rules! flag_set {
    ($(#[$doc:meta])* $set:ident($prefix:literal, $foreign:ident) {
        $($(#[doc = $help:literal])* $flag:ident = $index:literal,)*
    }) => {
        bitflags::bitflags! {
            $(#[$doc])*
            #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
            #[repr(transparent)]
            pub struct $set: u64 {
                $(
                    #[doc = concat!("`", $prefix, stringify!($flag), "`.")]
                    $(#[doc = $help])*
                    const $flag = 1 << $index;
                )*
            }
        }

        impl FlagSet for $set {
            const NAMES: &'static [(&'static str, u64)] =
                &[$((concat!($prefix, stringify!($flag)), 1 << $index)),*];

            fn raw(self) -> u64 {
                self.bits()
            }

            fn from_raw(bits: u64) -> Self {
                Self::from_bits_retain(bits)
            }

            fn name_foreign_bit(index: u32) -> String {
                $foreign(index)
            }
        }

        impl fmt::Display for $set {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&if self.is_empty() { "none".to_owned() } else { self.names().join(" | ") })
            }
        }

        impl fmt::Debug for $set {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

flag_set! {
    /// What an endpoint or a domain can do.
    Caps("FI_", common_or_numbered) {
        /// Untagged messages.
        MSG = 1,
        /// Reads and writes of a peer's memory.
        RMA = 2,
        /// Tagged messages.
        TAGGED = 3,
        /// Atomic operations on a peer's memory.
        ATOMIC = 4,
        MULTICAST = 5,
        COLLECTIVE = 6,
        /// Initiates reads.
        READ = 8,
        /// Initiates writes.
        WRITE = 9,
        /// Receives messages.
        RECV = 10,
        /// Sends messages.
        SEND = 11,
        /// Is the target of reads.
        REMOTE_READ = 12,
        /// Is the target of writes.
        REMOTE_WRITE = 13,
        /// One buffer can receive many untagged messages.
        MULTI_RECV = 16,
        /// Operations can wait for a counter.
        TRIGGER = 20,
        /// Operations can wait for earlier ones.
        FENCE = 21,
        AV_USER_ID = 41,
        PEER = 43,
        /// A tagged receive can name its source.
        TAGGED_DIRECTED_RECV = 45,
        /// One buffer can receive many tagged messages.
        TAGGED_MULTI_RECV = 46,
        /// Device memory.
        HMEM = 47,
        EXACT_DIRECTED_RECV = 48,
        RMA_PMEM = 49,
        /// A message from outside the address vector is reported with its sender's address.
        SOURCE_ERR = 50,
        /// Reaches peers on this host.
        LOCAL_COMM = 51,
        /// Reaches peers on other hosts.
        REMOTE_COMM = 52,
        SHARED_AV = 53,
        /// The target counts the accesses to its memory.
        RMA_EVENT = 56,
        /// Completions tell who sent a message.
        SOURCE = 57,
        NAMED_RX_CTX = 58,
        /// A receive can name its source.
        DIRECTED_RECV = 59,
    }
}

impl Caps {
    /// The capabilities that carry messages.
    pub const MESSAGING: Self = Self::MSG.union(Self::TAGGED);
    /// The capabilities that reach into a peer's memory.
    pub const ONE_SIDED: Self = Self::RMA.union(Self::ATOMIC);
    /// The directions of [`Self::MESSAGING`].
    pub const MESSAGE_DIRECTIONS: Self = Self::SEND.union(Self::RECV);
    /// The directions of [`Self::ONE_SIDED`].
    pub const ONE_SIDED_DIRECTIONS: Self =
        Self::READ.union(Self::WRITE).union(Self::REMOTE_READ).union(Self::REMOTE_WRITE);

    /// Adds the directions that are implied where none is named.
    #[must_use]
    pub fn with_implied_directions(mut self) -> Self {
        for (kinds, directions) in
            [(Self::MESSAGING, Self::MESSAGE_DIRECTIONS), (Self::ONE_SIDED, Self::ONE_SIDED_DIRECTIONS)]
        {
            if self.intersects(kinds) && !self.intersects(directions) {
                self |= directions;
            }
        }
        self
    }

    /// The part that concerns a transmit context.
    #[must_use]
    pub fn transmit_side(self) -> Self {
        let kinds = Self::MESSAGING | Self::ONE_SIDED | Self::MULTICAST | Self::COLLECTIVE | Self::HMEM;
        self & (kinds | Self::SEND | Self::READ | Self::WRITE | Self::TRIGGER | Self::FENCE | Self::NAMED_RX_CTX)
    }

    /// The part that concerns a receive context.
    #[must_use]
    pub fn receive_side(self) -> Self {
        let transmit_only = Self::SEND | Self::READ | Self::WRITE | Self::FENCE | Self::NAMED_RX_CTX;
        self - transmit_only - self.domain_side()
    }

    /// The part that concerns a domain.
    #[must_use]
    pub fn domain_side(self) -> Self {
        self & (Self::LOCAL_COMM | Self::REMOTE_COMM | Self::SHARED_AV | Self::AV_USER_ID | Self::PEER)
    }
}

flag_set! {
    /// Duties that a provider puts on the application.
    Mode("FI_", numbered) {
        CONTEXT = 59,
        MSG_PREFIX = 58,
        ASYNC_IOV = 57,
        RX_CQ_DATA = 56,
        LOCAL_MR = 55,
        CONTEXT2 = 52,
    }
}

flag_set! {
    /// How memory is registered and addressed.
    MrMode("FI_MR_", numbered) {
        /// The 1.0 spelling of `VIRT_ADDR | ALLOCATED | PROV_KEY`.
        BASIC = 0,
        /// The 1.0 spelling of no requirement.
        SCALABLE = 1,
        /// Local buffers must be registered too.
        LOCAL = 2,
        RAW = 3,
        /// Peers address a region by its virtual address, not from zero.
        VIRT_ADDR = 4,
        /// Only mapped memory can be registered.
        ALLOCATED = 5,
        /// The provider chooses the keys.
        PROV_KEY = 6,
        MMU_NOTIFY = 7,
        RMA_EVENT = 8,
        /// A region must be bound to an endpoint and enabled.
        ENDPOINT = 9,
        HMEM = 10,
        COLLECTIVE = 11,
    }
}

impl MrMode {
    /// Replaces the 1.0 spellings with the bits that they stand for.
    #[must_use]
    pub fn expanded(self) -> Self {
        let basic = Self::VIRT_ADDR | Self::ALLOCATED | Self::PROV_KEY;
        (self - Self::BASIC - Self::SCALABLE) | if self.contains(Self::BASIC) { basic } else { Self::empty() }
    }
}

flag_set! {
    /// Which operations keep their order: `RAW` is a read after a write, and `S` is a send.
    Order("FI_ORDER_", numbered) {
        RAR = 0,
        RAW = 1,
        RAS = 2,
        WAR = 3,
        WAW = 4,
        WAS = 5,
        SAR = 6,
        SAW = 7,
        SAS = 8,
        DATA = 16,
        RMA_RAR = 32,
        RMA_RAW = 33,
        RMA_WAR = 34,
        RMA_WAW = 35,
        ATOMIC_RAR = 36,
        ATOMIC_RAW = 37,
        ATOMIC_WAR = 38,
        ATOMIC_WAW = 39,
    }
}

flag_set! {
    /// Modifies one transfer.
    OpFlags("FI_", common_or_numbered) {
        MULTICAST = 5,
        /// The buffer receives messages until it is nearly full.
        MULTI_RECV = 16,
        /// Carries a word to the target's completion.
        REMOTE_CQ_DATA = 17,
        /// More operations follow at once.
        MORE = 18,
        /// Looks for a message without receiving it.
        PEEK = 19,
        TRIGGER = 20,
        /// Waits for every earlier operation to the same peer.
        FENCE = 21,
        /// Reports success, too.
        COMPLETION = 24,
        /// The buffer is free when the call returns.
        INJECT = 25,
        /// Completes when the buffer is free.
        INJECT_COMPLETE = 26,
        /// Completes when the peer's endpoint has the data.
        TRANSMIT_COMPLETE = 27,
        /// Completes when the peer has processed the data.
        DELIVERY_COMPLETE = 28,
        COMMIT_COMPLETE = 30,
        /// Completes when a receive has matched the message.
        MATCH_COMPLETE = 31,
        AUTH_KEY = 57,
        /// Reserves a peeked message, or receives one that was reserved.
        CLAIM = 59,
        /// Drops a peeked or claimed message.
        DISCARD = 58,
    }
}

impl OpFlags {
    /// The completion levels that every kind of transmission accepts.
    pub const LEVELS: Self = Self::INJECT_COMPLETE.union(Self::TRANSMIT_COMPLETE).union(Self::DELIVERY_COMPLETE);
    /// The flags that can be an endpoint's defaults for transmitting.
    pub const TRANSMIT_DEFAULTS: Self = Self::LEVELS.union(Self::COMPLETION).union(Self::INJECT);
    /// The flags that can be an endpoint's defaults for receiving.
    pub const RECEIVE_DEFAULTS: Self = Self::COMPLETION.union(Self::MULTI_RECV);
    /// A receive that can give its message back: see [`Service`](crate::provider::Service). C has no such flag.
    #[doc(hidden)]
    pub const TENTATIVE: Self = Self::from_bits_retain(1);
}

flag_set! {
    /// Tells what kind of operation a completion reports.
    CompletionFlags("FI_", common_or_numbered) {
        SEND = 11,
        RECV = 10,
        RMA = 2,
        ATOMIC = 4,
        MSG = 1,
        TAGGED = 3,
        MULTICAST = 5,
        READ = 8,
        WRITE = 9,
        REMOTE_READ = 12,
        REMOTE_WRITE = 13,
        /// The completion's data word is valid.
        REMOTE_CQ_DATA = 17,
        /// The multi-receive buffer is the application's again.
        MULTI_RECV = 16,
        MORE = 18,
        CLAIM = 59,
    }
}

flag_set! {
    /// Chooses the operations that a bound queue or counter reports.
    BindFlags("FI_", common_or_numbered) {
        /// For a queue, all outbound operations; for a counter, sends. C also calls it `FI_SEND`.
        TRANSMIT = 11,
        RECV = 10,
        READ = 8,
        WRITE = 9,
        REMOTE_READ = 12,
        REMOTE_WRITE = 13,
        /// Only operations with [`OpFlags::COMPLETION`] report success.
        SELECTIVE_COMPLETION = 59,
    }
}

flag_set! {
    /// What registered memory may be used for.
    Access("FI_", common_or_numbered) {
        RECV = 10,
        SEND = 11,
        READ = 8,
        WRITE = 9,
        REMOTE_READ = 12,
        REMOTE_WRITE = 13,
        COLLECTIVE = 6,
    }
}

flag_set! {
    /// Modifies a search for providers.
    InfoFlags("FI_", common_or_numbered) {
        /// Looks at the network interfaces again.
        RESCAN = 35,
        /// Lists the providers, whether or not they are usable.
        PROV_ATTR_ONLY = 54,
        /// The node is a numeric address: no name is looked up.
        NUMERICHOST = 55,
        /// The node and service are the local address.
        SOURCE = 57,
    }
}

flag_set! {
    /// Modifies an address vector or an insertion.
    AvFlags("FI_", common_or_numbered) {
        READ = 8,
        MORE = 18,
        EVENT = 24,
        AV_USER_ID = 41,
        FIREWALL_ADDR = 42,
        PEER = 43,
        AUTH_KEY = 57,
        SYNC_ERR = 58,
        SYMMETRIC = 59,
    }
}

flag_set! {
    /// Modifies a registration.
    MrFlags("FI_", common_or_numbered) {
        MR_DMABUF = 40,
        MR_SINGLE_USE = 41,
        HMEM_HOST_ALLOC = 45,
        HMEM_DEVICE_ONLY = 46,
        RMA_PMEM = 49,
        /// A counter will be bound to the region.
        RMA_EVENT = 56,
        AUTH_KEY = 57,
    }
}

flag_set! {
    /// Modifies a completion queue, an event queue or a counter.
    QueueFlags("FI_", common_or_numbered) {
        /// The application may add events.
        WRITE = 9,
        AFFINITY = 29,
        PEER = 43,
    }
}

flag_set! {
    /// Chooses the class of atomic operation that a query is about.
    AtomicFlags("FI_", common_or_numbered) {
        TAGGED = 3,
        FETCH_ATOMIC = 58,
        COMPARE_ATOMIC = 59,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_own_foreign_and_unknown_bits() {
        let flags = BindFlags::from_raw(1 << 11 | 1 << 16 | 1 << 62);
        assert_eq!(flags.to_string(), "FI_TRANSMIT | FI_MULTI_RECV | bit 62 (0x4000000000000000)");
        assert_eq!(MrMode::from_raw(1 << 16).to_string(), "bit 16 (0x10000)");
        assert_eq!(Caps::empty().to_string(), "none");
    }

    #[test]
    fn implies_directions_only_where_none_is_named() {
        let caps = (Caps::TAGGED | Caps::SEND | Caps::RMA).with_implied_directions();
        assert_eq!(caps, Caps::TAGGED | Caps::SEND | Caps::RMA | Caps::ONE_SIDED_DIRECTIONS);
    }
}
