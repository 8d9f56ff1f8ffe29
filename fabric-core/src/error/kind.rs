//! The kinds of error, and the code that C sees for each.

use std::ffi::CStr;
use std::fmt;

macro_rules! kinds {
    ($($kind:ident = $errno:expr, $name:literal, $text:literal;)*) => {
        /// What kind of thing went wrong. It decides the error code that C sees.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $(#[doc = concat!("`", $name, "`: ", $text, ".")] $kind,)*
        }

        impl ErrorKind {
            /// Every kind.
            pub const ALL: &'static [Self] = &[$(Self::$kind),*];

            /// The positive error code.
            #[inline]
            pub const fn errno(self) -> i32 {
                match self { $(Self::$kind => $errno,)* }
            }

            /// The name of the code in C.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$kind => $name,)* }
            }

            /// A few words on the kind as a whole.
            pub fn summary(self) -> &'static CStr {
                let text = match self { $(Self::$kind => concat!($text, "\0"),)* };
                CStr::from_bytes_until_nul(text.as_bytes()).unwrap_or_default()
            }
        }
    };
}

kinds! {
    NotPermitted = libc::EPERM, "FI_EPERM", "Operation not permitted";
    NotFound = libc::ENOENT, "FI_ENOENT", "No such entry";
    Interrupted = libc::EINTR, "FI_EINTR", "Interrupted";
    Io = libc::EIO, "FI_EIO", "Input or output failed";
    TooBig = libc::E2BIG, "FI_E2BIG", "Too many items";
    BadDescriptor = libc::EBADF, "FI_EBADF", "Bad file descriptor";
    Again = libc::EAGAIN, "FI_EAGAIN", "Not now; try again";
    NoMemory = libc::ENOMEM, "FI_ENOMEM", "Out of memory";
    AccessDenied = libc::EACCES, "FI_EACCES", "Permission denied";
    BadAddress = libc::EFAULT, "FI_EFAULT", "Bad memory address";
    Busy = libc::EBUSY, "FI_EBUSY", "Still in use";
    NoDevice = libc::ENODEV, "FI_ENODEV", "No such device";
    Invalid = libc::EINVAL, "FI_EINVAL", "Invalid argument";
    TooManyFiles = libc::EMFILE, "FI_EMFILE", "Too many open files";
    NoSpace = libc::ENOSPC, "FI_ENOSPC", "No space left";
    NotImplemented = libc::ENOSYS, "FI_ENOSYS", "Not implemented";
    NoMessage = libc::ENOMSG, "FI_ENOMSG", "No matching message";
    NoData = libc::ENODATA, "FI_ENODATA", "Nothing matches";
    Protocol = libc::EPROTO, "FI_EPROTO", "Protocol error";
    Overflow = libc::EOVERFLOW, "FI_EOVERFLOW", "Value too large";
    MessageSize = libc::EMSGSIZE, "FI_EMSGSIZE", "Message too long";
    NoSuchOption = libc::ENOPROTOOPT, "FI_ENOPROTOOPT", "No such option";
    Unsupported = libc::EOPNOTSUPP, "FI_EOPNOTSUPP", "Operation not supported";
    AddressInUse = libc::EADDRINUSE, "FI_EADDRINUSE", "Address already in use";
    AddressUnavailable = libc::EADDRNOTAVAIL, "FI_EADDRNOTAVAIL", "Address not available";
    NetworkDown = libc::ENETDOWN, "FI_ENETDOWN", "Network is down";
    NetworkUnreachable = libc::ENETUNREACH, "FI_ENETUNREACH", "Network is unreachable";
    ConnectionAborted = libc::ECONNABORTED, "FI_ECONNABORTED", "Connection aborted";
    ConnectionReset = libc::ECONNRESET, "FI_ECONNRESET", "Connection reset by peer";
    NoBuffers = libc::ENOBUFS, "FI_ENOBUFS", "No buffer space";
    AlreadyConnected = libc::EISCONN, "FI_EISCONN", "Already connected";
    NotConnected = libc::ENOTCONN, "FI_ENOTCONN", "Not connected";
    Shutdown = libc::ESHUTDOWN, "FI_ESHUTDOWN", "Endpoint was shut down";
    TimedOut = libc::ETIMEDOUT, "FI_ETIMEDOUT", "Timed out";
    ConnectionRefused = libc::ECONNREFUSED, "FI_ECONNREFUSED", "Connection refused";
    HostDown = libc::EHOSTDOWN, "FI_EHOSTDOWN", "Host is down";
    HostUnreachable = libc::EHOSTUNREACH, "FI_EHOSTUNREACH", "No route to host";
    Already = libc::EALREADY, "FI_EALREADY", "Already under way";
    InProgress = libc::EINPROGRESS, "FI_EINPROGRESS", "Now under way";
    RemoteIo = libc::EREMOTEIO, "FI_EREMOTEIO", "Failed at the peer";
    Canceled = libc::ECANCELED, "FI_ECANCELED", "Operation canceled";
    KeyRejected = libc::EKEYREJECTED, "FI_EKEYREJECTED", "Key rejected";
    Other = 256, "FI_EOTHER", "Error of no other kind";
    TooSmall = 257, "FI_ETOOSMALL", "Buffer is too small";
    BadState = 258, "FI_EOPBADSTATE", "Not possible in the object's state";
    FailureAvailable = 259, "FI_EAVAIL", "An error entry is waiting to be read";
    BadFlags = 260, "FI_EBADFLAGS", "Flags not supported";
    NoEventQueue = 261, "FI_ENOEQ", "No event queue is bound";
    WrongDomain = 262, "FI_EDOMAIN", "Object belongs to another domain";
    NoCompletionQueue = 263, "FI_ENOCQ", "No completion queue is bound";
    Checksum = 264, "FI_ECRC", "Checksum mismatch";
    Truncated = 265, "FI_ETRUNC", "Message truncated";
    NoKey = 266, "FI_ENOKEY", "Key not available";
    NoAddressVector = 267, "FI_ENOAV", "No address vector is bound";
    Overrun = 268, "FI_EOVERRUN", "Queue overrun";
    NoReceiver = 269, "FI_ENORX", "Receiver has no buffer";
    NoRegistrations = 270, "FI_ENOMR", "Out of memory registrations";
    Firewalled = 271, "FI_EFIREWALLADDR", "Peer is behind a firewall";
}

impl ErrorKind {
    /// The kind of a code that came from the system or from another library, of either sign.
    pub fn from_errno(errno: i32) -> Self {
        match errno.saturating_abs() {
            libc::ENFILE => Self::TooManyFiles,
            libc::EPIPE => Self::ConnectionReset,
            errno => Self::ALL.iter().copied().find(|kind| kind.errno() == errno).unwrap_or(Self::Other),
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
