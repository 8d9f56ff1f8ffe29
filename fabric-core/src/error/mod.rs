//! Refusals that explain themselves.

mod fault;
mod kind;

use std::fmt::{self, Display, Write};

pub use fault::{Fault, Faults, Rejected};
pub use kind::ErrorKind;

/// The result of a call to the fabric.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refused call or a failed operation: the call, its object, and every [`Fault`] that was found.
///
/// Outcomes that are part of normal running, such as [`ErrorKind::Again`], carry only their kind
/// and cost no allocation.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    report: Option<Box<Report>>,
}

#[derive(Clone, Default, PartialEq, Eq)]
struct Report {
    call: Option<&'static str>,
    object: Option<String>,
    faults: Vec<Fault>,
    /// Whether it shows its kind as Rust spells it.
    is_for_rust: bool,
}

impl Error {
    /// An error of `kind` that lists `faults`.
    #[cold]
    pub fn with_faults(kind: ErrorKind, faults: Vec<Fault>) -> Self {
        Self { kind, report: Some(Box::new(Report { faults, ..Report::default() })) }
    }

    /// The kind of error.
    #[inline]
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The positive code that C sees.
    #[inline]
    pub fn errno(&self) -> i32 {
        self.kind.errno()
    }

    /// Whether there is nothing to tell but the kind.
    #[inline]
    #[doc(hidden)]
    pub fn is_bare(&self) -> bool {
        self.report.is_none()
    }

    /// The call that failed: a method of the safe API, or a function of libfabric's manual.
    pub fn call(&self) -> Option<&'static str> {
        self.report.as_ref()?.call
    }

    /// The objects that the call was made on.
    pub fn object(&self) -> Option<&str> {
        self.report.as_ref()?.object.as_deref()
    }

    /// Everything that was found to be wrong.
    pub fn faults(&self) -> &[Fault] {
        self.report.as_ref().map_or(&[], |report| &report.faults)
    }

    /// The faults; a bare error gives one that states its kind.
    pub fn into_faults(self) -> Vec<Fault> {
        match self.report {
            Some(report) if !report.faults.is_empty() => report.faults,
            _ => vec![Fault::new(self.kind, self.kind.summary().to_string_lossy())],
        }
    }

    /// Its first fault, whose reason also tells the others.
    pub fn into_fault(self) -> Fault {
        let mut faults = self.into_faults();
        let mut first = faults.remove(0);
        for other in faults {
            let rejected = other.rejected.map(|(Rejected::Flags { names: text, .. } | Rejected::Value(text))| text);
            let words = Vec::from_iter([other.field, rejected, Some(other.reason)].into_iter().flatten());
            first.reason = format!("{}; {}", first.reason, words.join(" "));
        }
        first
    }

    /// Names the call and its object. A bare error stays bare.
    #[inline]
    #[must_use]
    pub fn during(mut self, call: &'static str, object: impl Display) -> Self {
        if let Some(report) = &mut self.report {
            report.object = Some(object.to_string());
        }
        self.in_call(call)
    }

    /// Names the call and keeps the object. A bare error stays bare.
    #[inline]
    #[must_use]
    pub fn in_call(mut self, call: &'static str) -> Self {
        if let Some(report) = &mut self.report {
            report.call = Some(call);
        }
        self
    }

    /// Makes it an error of the safe API's `call`, with each fault changed by `reword`. A bare error stays bare.
    #[doc(hidden)]
    #[must_use]
    pub fn for_rust(mut self, call: &'static str, reword: impl FnMut(&mut Fault)) -> Self {
        if let Some(report) = &mut self.report {
            (report.call, report.is_for_rust) = (Some(call), true);
            report.faults.iter_mut().for_each(reword);
        }
        self
    }
}

impl From<ErrorKind> for Error {
    #[inline]
    fn from(kind: ErrorKind) -> Self {
        Self { kind, report: None }
    }
}

impl From<Fault> for Error {
    #[cold]
    fn from(fault: Fault) -> Self {
        Self::with_faults(fault.kind, vec![fault])
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.call(), self.object()) {
            (Some(call), Some(object)) => write!(f, "{call}({}): ", Printable(object))?,
            (Some(call), None) => write!(f, "{call}: ")?,
            (None, _) => {}
        }
        let is_for_rust = self.report.as_ref().is_some_and(|report| report.is_for_rust);
        let kind = if is_for_rust { format!("{:?}", self.kind) } else { self.kind.to_string() };
        match self.faults() {
            [] => write!(f, "{} [{kind}]", self.kind.summary().to_string_lossy()),
            [fault] => {
                fault.write_sentence(f)?;
                write!(f, " [{kind}]")?;
                fault.write_details(f, 2)
            }
            faults => {
                write!(f, "{} faults [{kind}]", faults.len())?;
                faults.iter().try_for_each(|fault| {
                    f.write_str("\n  - ")?;
                    fault.write_sentence(f)?;
                    fault.write_details(f, 4)
                })
            }
        }
    }
}

/// The same text as [`Display`], so that `?` in `main` and `unwrap` explain themselves too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Shows text from a user or a peer with its control characters escaped, so that it cannot forge
/// a line of a log or drive a terminal.
#[derive(Clone, Copy, Debug)]
pub struct Printable<'a>(pub &'a str);

impl Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(
            |c| {
                if c.is_control() { write!(f, "{}", c.escape_debug()) } else { f.write_char(c) }
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BindFlags, FlagSet};

    #[test]
    fn one_fault_reads_as_a_sentence() {
        let accepted = BindFlags::TRANSMIT | BindFlags::RECV | BindFlags::SELECTIVE_COMPLETION;
        let fault = Fault::stray_flags("flag", BindFlags::from_raw(1 << 16 | 1 << 10), accepted).unwrap();
        assert_eq!(
            Error::from(fault).during("fi_ep_bind", "tcp endpoint, completion queue").to_string(),
            "fi_ep_bind(tcp endpoint, completion queue): flag FI_MULTI_RECV is not valid here [FI_EBADFLAGS]\n  \
             accepted: FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION"
        );
    }

    #[test]
    fn several_faults_are_listed_and_foreign_text_stays_on_its_line() {
        let mut faults = Faults::new();
        faults.add(Fault::new(ErrorKind::NoAddressVector, "first").remedy("mend it"));
        faults.add(Fault::value(ErrorKind::Invalid, "name", "a\nb\x1b", "is odd"));
        assert_eq!(
            faults.into_result().unwrap_err().to_string(),
            "2 faults [FI_ENOAV]\n  - first\n    remedy: mend it\n  - name a\\nb\\u{1b} is odd"
        );
    }

    #[test]
    fn every_kind_survives_its_errno() {
        for &kind in ErrorKind::ALL {
            assert_eq!(ErrorKind::from_errno(-kind.errno()), kind);
        }
    }
}
