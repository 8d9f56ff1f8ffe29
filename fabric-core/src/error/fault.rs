//! One thing that was wrong, and a list of them.

use std::fmt::{self, Display};
use std::io;

use super::{Error, ErrorKind, Printable, Result};
use crate::FlagSet;

/// What a call refused to take.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rejected {
    /// Exactly these flags.
    Flags {
        /// Their bits.
        bits: u64,
        /// Their names.
        names: String,
    },
    /// This value.
    Value(String),
}

/// One thing that was wrong.
///
/// It reads as a sentence: the field, the rejected value, then the reason, as in
/// "tx_attr.inject_size 8192 is too large".
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// The kind of fault.
    pub kind: ErrorKind,
    /// The provider or peer that it concerns, where a call asks several.
    pub scope: Option<String>,
    /// The argument, attribute or setting at fault.
    pub field: Option<String>,
    /// What was rejected.
    pub rejected: Option<Rejected>,
    /// Why: the rest of the sentence.
    pub reason: String,
    /// What would be accepted.
    pub accepted: Option<String>,
    /// What to change.
    pub remedy: Option<String>,
    /// What the system, the device or the peer said.
    pub cause: Option<String>,
}

impl Fault {
    /// A fault that `reason` describes in a whole sentence.
    #[cold]
    pub fn new(kind: ErrorKind, reason: impl Display) -> Self {
        let reason = reason.to_string();
        Self { kind, scope: None, field: None, rejected: None, reason, accepted: None, remedy: None, cause: None }
    }

    /// `field` has a `value` that cannot be used.
    #[cold]
    pub fn value(kind: ErrorKind, field: impl Display, value: impl Display, reason: impl Display) -> Self {
        let rejected = Some(Rejected::Value(value.to_string()));
        Self { field: Some(field.to_string()), rejected, ..Self::new(kind, reason) }
    }

    /// `field` has `flags` that cannot be used.
    #[cold]
    pub fn flags(kind: ErrorKind, field: impl Display, flags: impl FlagSet, reason: impl Display) -> Self {
        let rejected = Some(Rejected::Flags { bits: flags.raw(), names: flags.to_string() });
        Self { field: Some(field.to_string()), rejected, ..Self::new(kind, reason) }
    }

    /// The fault of `given`, if it has flags that are not among the `accepted`.
    pub fn stray_flags<F: FlagSet>(field: &str, given: F, accepted: F) -> Option<Self> {
        let stray = F::from_raw(given.raw() & !accepted.raw());
        (stray.raw() != 0)
            .then(|| Self::flags(ErrorKind::BadFlags, field, stray, "is not valid here").accepted(accepted))
    }

    /// The fault of `value`, if it is above `limit`.
    pub fn above_limit<T: PartialOrd + Display>(kind: ErrorKind, field: &str, value: T, limit: T) -> Option<Self> {
        (value > limit).then(|| Self::value(kind, field, value, "is too large").accepted(format!("at most {limit}")))
    }

    /// The system refused a step; `reason` says which, as in "cannot listen on 10.0.0.1:80".
    #[cold]
    pub fn system(reason: impl Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let kind = error.raw_os_error().map_or(ErrorKind::Io, ErrorKind::from_errno);
        let fault = Self::new(kind, reason).cause(error);
        match kind {
            ErrorKind::TooManyFiles => fault.remedy("raise the limit on open files (ulimit -n)"),
            // A caller would take this kind for an invitation to repeat the call in silence.
            ErrorKind::Again => Self { kind: ErrorKind::NoSpace, ..fault },
            _ => fault,
        }
    }

    /// Says what would be accepted.
    #[must_use]
    pub fn accepted(self, accepted: impl Display) -> Self {
        Self { accepted: Some(accepted.to_string()), ..self }
    }

    /// Lists the values that would be accepted.
    #[must_use]
    pub fn one_of(self, values: impl IntoIterator<Item: Display>) -> Self {
        let values: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
        self.accepted(if values.is_empty() { "none".to_owned() } else { values.join(", ") })
    }

    /// Says what to change.
    #[must_use]
    pub fn remedy(self, remedy: impl Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    /// Keeps the underlying cause.
    #[must_use]
    pub fn cause(self, cause: impl Display) -> Self {
        Self { cause: Some(cause.to_string()), ..self }
    }

    /// Names the provider or peer that the fault concerns.
    #[must_use]
    pub fn scope(self, scope: impl Display) -> Self {
        Self { scope: Some(scope.to_string()), ..self }
    }

    pub(super) fn write_sentence(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(scope) = &self.scope {
            write!(f, "{}: ", Printable(scope))?;
        }
        if let Some(field) = &self.field {
            write!(f, "{} ", Printable(field))?;
        }
        if let Some(Rejected::Flags { names: text, .. } | Rejected::Value(text)) = &self.rejected {
            write!(f, "{} ", Printable(text))?;
        }
        write!(f, "{}", Printable(&self.reason))
    }

    pub(super) fn write_details(&self, f: &mut fmt::Formatter<'_>, indent: usize) -> fmt::Result {
        for (label, text) in [("accepted", &self.accepted), ("cause", &self.cause), ("remedy", &self.remedy)] {
            if let Some(text) = text {
                write!(f, "\n{:indent$}{label}: {}", "", Printable(text))?;
            }
        }
        Ok(())
    }
}

/// Collects the faults of one call, so that its error can list them all.
#[derive(Clone, Debug, Default)]
pub struct Faults(Vec<Fault>);

impl Faults {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a fault, or nothing when given `None`.
    pub fn add(&mut self, fault: impl Into<Option<Fault>>) {
        self.0.extend(fault.into());
    }

    /// The value of `result`; an error is added to the list instead.
    pub fn absorb<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.0.extend(error.into_faults())).ok()
    }

    /// Succeeds if the list is empty. The first fault decides the kind of the error.
    pub fn into_result(self) -> Result<()> {
        match self.0.first() {
            None => Ok(()),
            Some(first) => Err(Error::with_faults(first.kind, self.0)),
        }
    }

    pub(crate) fn into_vec(self) -> Vec<Fault> {
        self.0
    }
}
