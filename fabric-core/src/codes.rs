//! libfabric's enumerations. Each is a number with names, because C can pass any number.

use std::fmt;

/// An enumeration that can name its values.
pub trait Code: Copy + fmt::Display {
    /// Each value's name in C, and its number.
    const NAMES: &'static [(&'static str, u32)];

    /// The number that C uses.
    fn raw(self) -> u32;

    /// The value with this number, known or not.
    fn from_raw(number: u32) -> Self;

    /// The name in C, if the value has one.
    fn name(self) -> Option<&'static str> {
        Self::NAMES.iter().find(|(_, number)| *number == self.raw()).map(|(name, _)| *name)
    }

    /// Every value that has a name.
    fn all() -> impl Iterator<Item = Self> {
        Self::NAMES.iter().map(|(_, number)| Self::from_raw(*number))
    }
}

macro_rules! c_name {
    ($prefix:literal, $value:ident) => {
        concat!($prefix, stringify!($value))
    };
    ($prefix:literal, $value:ident, $name:literal) => {
        $name
    };
}

macro_rules! code {
    ($(#[$doc:meta])* $code:ident($prefix:literal) {
        $($(#[doc = $help:literal])* $value:ident $(as $name:literal)? = $number:literal,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $code(pub u32);

        impl $code {
            $(
                #[doc = concat!("`", c_name!($prefix, $value $(, $name)?), "`.")]
                $(#[doc = $help])*
                pub const $value: Self = Self($number);
            )*
        }

        impl Code for $code {
            const NAMES: &'static [(&'static str, u32)] = &[$((c_name!($prefix, $value $(, $name)?), $number)),*];

            fn raw(self) -> u32 {
                self.0
            }

            fn from_raw(number: u32) -> Self {
                Self(number)
            }
        }

        impl fmt::Display for $code {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => write!(f, "{}", self.0),
                }
            }
        }

        impl fmt::Debug for $code {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

code! {
    /// How the bytes of an address are laid out.
    AddressFormat("FI_ADDR_") {
        UNSPEC as "FI_FORMAT_UNSPEC" = 0,
        /// Any socket address.
        SOCKADDR as "FI_SOCKADDR" = 1,
        SOCKADDR_IN as "FI_SOCKADDR_IN" = 2,
        SOCKADDR_IN6 as "FI_SOCKADDR_IN6" = 3,
        SOCKADDR_IB as "FI_SOCKADDR_IB" = 4,
        PSMX = 5,
        GNI = 6,
        BGQ = 7,
        MLX = 8,
        /// Text that ends in a zero byte.
        STR = 9,
        PSMX2 = 10,
        IB_UD = 11,
        EFA = 12,
        PSMX3 = 13,
        OPX = 14,
        CXI = 15,
        UCX = 16,
        /// An IPv4 or IPv6 socket address.
        SOCKADDR_IP as "FI_SOCKADDR_IP" = 17,
    }
}

impl AddressFormat {
    /// Whether an address in `other` format is also one in this format.
    pub fn includes(self, other: Self) -> bool {
        let ip = matches!(other, Self::SOCKADDR_IN | Self::SOCKADDR_IN6 | Self::SOCKADDR_IP);
        match self {
            Self::UNSPEC => true,
            Self::SOCKADDR => ip || matches!(other, Self::SOCKADDR | Self::SOCKADDR_IB),
            Self::SOCKADDR_IP => ip,
            _ => self == other,
        }
    }
}

code! {
    /// The kind of endpoint.
    EndpointType("FI_EP_") {
        UNSPEC = 0,
        /// Reliable and connected.
        MSG = 1,
        /// Unreliable and connectionless.
        DGRAM = 2,
        /// Reliable and connectionless.
        RDM = 3,
    }
}

code! {
    /// The wire protocol that an endpoint reports.
    Protocol("FI_PROTO_") {
        UNSPEC = 0,
        RDMA_CM_IB_RC = 1,
        IWARP = 2,
        IB_UD = 3,
        PSMX = 4,
        UDP = 5,
        SOCK_TCP = 6,
        MXM = 7,
        IWARP_RDM = 8,
        IB_RDM = 9,
        GNI = 10,
        RXM = 11,
        RXD = 12,
        MLX = 13,
        NETWORKDIRECT = 14,
        PSMX2 = 15,
        SHM = 16,
        MRAIL = 17,
        RSTREAM = 18,
        RDMA_CM_IB_XRC = 19,
        EFA = 20,
        PSMX3 = 21,
        RXM_TCP = 22,
        OPX = 23,
        CXI = 24,
        XNET = 25,
        COLL = 26,
        UCX = 27,
        SM2 = 28,
        CXI_RNR = 29,
        LPP = 30,
        LNX = 31,
    }
}

code! {
    /// Which calls the application keeps from running at the same time.
    Threading("FI_THREAD_") {
        UNSPEC = 0,
        /// None.
        SAFE = 1,
        FID = 2,
        /// Any two on one domain.
        DOMAIN = 3,
        COMPLETION = 4,
        ENDPOINT = 5,
    }
}

code! {
    /// Who moves operations along.
    Progress("FI_PROGRESS_") {
        UNSPEC = 0,
        /// The provider, by itself.
        AUTO = 1,
        /// The application, by reading its queues and counters.
        MANUAL = 2,
        CONTROL_UNIFIED = 3,
    }
}

code! {
    /// Whether the provider keeps queues from overrunning.
    ResourceManagement("FI_RM_") {
        UNSPEC = 0,
        DISABLED = 1,
        ENABLED = 2,
    }
}

code! {
    /// How an address vector numbers its entries.
    AvType("FI_AV_") {
        UNSPEC = 0,
        /// In any way.
        MAP = 1,
        /// From zero, in the order of insertion.
        TABLE = 2,
    }
}

code! {
    /// How a thread can wait for a queue or a counter.
    WaitObject("FI_WAIT_") {
        /// It cannot.
        NONE = 0,
        /// Through the blocking calls only.
        UNSPEC = 1,
        SET = 2,
        /// Also on a file descriptor.
        FD = 3,
        MUTEX_COND = 4,
        YIELD = 5,
        POLLFD = 6,
    }
}

code! {
    /// What a blocking read of a completion queue would like to wait for.
    WaitCondition("FI_CQ_COND_") {
        NONE = 0,
        THRESHOLD = 1,
    }
}

code! {
    /// What a counter counts.
    CounterEvents("FI_CNTR_EVENTS_") {
        /// Completed operations.
        COMP = 0,
        /// The bytes of completed operations.
        BYTES = 1,
    }
}

code! {
    /// A property of an endpoint.
    EndpointOption("FI_OPT_") {
        /// A multi-receive buffer is released when less than this is left.
        MIN_MULTI_RECV = 0,
        CM_DATA_SIZE = 1,
        BUFFERED_MIN = 2,
        BUFFERED_LIMIT = 3,
        SEND_BUF_SIZE = 4,
        RECV_BUF_SIZE = 5,
        TX_SIZE = 6,
        RX_SIZE = 7,
        FI_HMEM_P2P = 8,
        XPU_TRIGGER = 9,
        CUDA_API_PERMITTED = 10,
        SHARED_MEMORY_PERMITTED = 11,
        MAX_MSG_SIZE = 12,
        MAX_TAGGED_SIZE = 13,
        MAX_RMA_SIZE = 14,
        MAX_ATOMIC_SIZE = 15,
        INJECT_MSG_SIZE = 16,
        INJECT_TAGGED_SIZE = 17,
        INJECT_RMA_SIZE = 18,
        INJECT_ATOMIC_SIZE = 19,
        FIREWALL_ADDR = 20,
    }
}

impl EndpointOption {
    /// The size in bytes of the option's type in C.
    pub fn c_size(self) -> usize {
        match self {
            Self::CUDA_API_PERMITTED | Self::SHARED_MEMORY_PERMITTED | Self::FIREWALL_ADDR => size_of::<bool>(),
            Self::FI_HMEM_P2P => size_of::<libc::c_int>(),
            _ => size_of::<usize>(),
        }
    }
}

code! {
    /// The type of the elements of an atomic operation.
    Datatype("FI_") {
        INT8 = 0,
        UINT8 = 1,
        INT16 = 2,
        UINT16 = 3,
        INT32 = 4,
        UINT32 = 5,
        INT64 = 6,
        UINT64 = 7,
        FLOAT = 8,
        DOUBLE = 9,
        FLOAT_COMPLEX = 10,
        DOUBLE_COMPLEX = 11,
        LONG_DOUBLE = 12,
        LONG_DOUBLE_COMPLEX = 13,
        INT128 = 14,
        UINT128 = 15,
        FLOAT16 = 16,
        BFLOAT16 = 17,
        FLOAT8_E4M3 = 18,
        FLOAT8_E5M2 = 19,
    }
}

impl Datatype {
    /// The size of one element in bytes, if the type is known.
    pub fn size(self) -> Option<usize> {
        Some(match self {
            Self::INT8 | Self::UINT8 | Self::FLOAT8_E4M3 | Self::FLOAT8_E5M2 => 1,
            Self::INT16 | Self::UINT16 | Self::FLOAT16 | Self::BFLOAT16 => 2,
            Self::INT32 | Self::UINT32 | Self::FLOAT => 4,
            Self::INT64 | Self::UINT64 | Self::DOUBLE | Self::FLOAT_COMPLEX => 8,
            Self::INT128 | Self::UINT128 | Self::DOUBLE_COMPLEX | Self::LONG_DOUBLE => 16,
            Self::LONG_DOUBLE_COMPLEX => 32,
            _ => return None,
        })
    }
}

code! {
    /// What an atomic operation does to each element of its target.
    AtomicOp("FI_") {
        MIN = 0,
        MAX = 1,
        SUM = 2,
        PROD = 3,
        LOR = 4,
        LAND = 5,
        BOR = 6,
        BAND = 7,
        LXOR = 8,
        BXOR = 9,
        READ as "FI_ATOMIC_READ" = 10,
        WRITE as "FI_ATOMIC_WRITE" = 11,
        /// Writes where the compared value equals the target.
        CSWAP = 12,
        CSWAP_NE = 13,
        CSWAP_LE = 14,
        CSWAP_LT = 15,
        CSWAP_GE = 16,
        CSWAP_GT = 17,
        /// Writes the bits that are set in the compared value.
        MSWAP = 18,
        DIFF = 19,
    }
}
