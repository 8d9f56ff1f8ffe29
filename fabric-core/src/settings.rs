//! Environment variables, read as people type them or refused by name.

use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use crate::{Error, ErrorKind, Fault, Result};

/// The providers that the user allows.
#[doc(hidden)]
pub static PROVIDER: Setting = Setting::new(
    "FI_PROVIDER",
    Kind::Text,
    "Use only these providers, separated by commas, or after ^ all but these (default: all).",
);

/// The fault of using a provider that `FI_PROVIDER` names after a `^`, for one that builds on it.
#[doc(hidden)]
pub fn exclusion_of(provider: &str) -> Option<Fault> {
    let text = PROVIDER.text()?;
    let filter = NameFilter::parse(&text);
    let fault = || Fault {
        kind: ErrorKind::NoData,
        ..PROVIDER.refuse(&text, &format!("rules out {provider}, which it needs"))
    };
    (filter.excludes() && filter.lists(provider)).then(fault)
}

/// Where endpoints record their traffic.
#[doc(hidden)]
pub static STATISTICS: Setting = Setting::new(
    "FI_RFABRIC_STATS",
    Kind::Text,
    "A file to which each endpoint appends a line of JSON about its traffic when it closes (default: none).",
);

/// The key of the endpoints that are given none.
#[doc(hidden)]
pub static KEY: Setting = Setting::new(
    "FI_RFABRIC_KEY",
    Kind::Text,
    "The only key that admits a peer, for endpoints without an auth_key (default: the secret in an address does, and so does the key file).",
);

pub(crate) static PEER_TIMEOUT: Setting = Setting::new(
    "FI_RFABRIC_PEER_TIMEOUT",
    Kind::Text,
    "For how long a peer's host may be silent before operations to it fail, from 2s to 24h (default: 60s).",
);

/// For how long a peer's host may be silent. A process that does not poll is not silent: its host answers.
pub fn peer_timeout() -> Result<Duration> {
    Ok(PEER_TIMEOUT.seconds(2..=86_400)?.unwrap_or(Duration::from_secs(60)))
}

pub(crate) static WORKERS: Setting = Setting::new(
    "FI_RFABRIC_WORKERS",
    Kind::Integer,
    "Over how many locks a scalable endpoint spreads its contexts, and a listener its connections, from 1 to 64 (default: the number of CPUs, but at least 16, and at most one for each 256 free file descriptors).",
);

/// The most workers that share one address.
#[doc(hidden)]
pub fn workers() -> Result<u8> {
    let cpus = || std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64).clamp(16, 64);
    Ok(WORKERS.number(1..=64)?.unwrap_or_else(|| cpus().min(free_descriptors().div_ceil(256)).max(1)) as u8)
}

/// An estimate, from the lowest number that is free. Each pair of workers that talk needs one.
fn free_descriptors() -> u64 {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    let lowest = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
    lowest.map_or(0, |lowest| limit.saturating_sub(std::os::fd::AsRawFd::as_raw_fd(&lowest) as u64))
}

/// The type of a setting's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Any text.
    Text,
    /// A whole number.
    Integer,
    /// Yes or no.
    Boolean,
    /// A number of bytes or items, with an optional `k`, `m` or `g`.
    Size,
}

/// An environment variable. One that is empty counts as unset.
#[derive(Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The variable.
    pub name: &'static str,
    /// The type of its value.
    pub kind: Kind,
    /// What it does, and its default.
    pub help: &'static str,
}

impl Setting {
    /// Declares a setting.
    pub const fn new(name: &'static str, kind: Kind, help: &'static str) -> Self {
        Self { name, kind, help }
    }

    /// The first of several names for one thing that is set, or else the first.
    pub fn first_set(settings: &[&'static Self]) -> &'static Self {
        settings.iter().find(|setting| setting.text().is_some()).unwrap_or(&settings[0])
    }

    /// The value, without the spaces around it.
    pub fn text(&self) -> Option<String> {
        let value = std::env::var_os(self.name)?;
        Some(value.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// The value as it is, whatever its encoding, without the spaces around it.
    pub fn bytes(&self) -> Option<Vec<u8>> {
        Some(std::env::var_os(self.name)?.as_bytes().trim_ascii().to_vec()).filter(|bytes| !bytes.is_empty())
    }

    /// The value as a time, whose seconds lie within `range`.
    pub fn seconds(&self, range: RangeInclusive<u64>) -> Result<Option<Duration>> {
        let parse = |text: &str| parse_seconds(text).filter(|seconds| range.contains(seconds)).map(Duration::from_secs);
        let accepted = || format!("whole seconds from {} to {}, such as 90, 90s, 2m or 1h", range.start(), range.end());
        self.parsed(parse, accepted)
    }

    /// The value as a time up to `most`. A bare number counts milliseconds.
    pub fn milliseconds(&self, most: Duration) -> Result<Option<Duration>> {
        let parse = |text: &str| parse_time(text, Duration::from_millis).filter(|time| *time <= most);
        self.parsed(parse, || format!("a time up to {} s, such as 1500, 1500ms or 2s", most.as_secs()))
    }

    /// The value as a limit. Job scripts give -1 for none, which is the highest number.
    pub fn limit(&self) -> Result<Option<u64>> {
        let parse = |text: &str| if text == "-1" { Some(u64::MAX) } else { parse_size(text) };
        self.parsed(parse, || "a number, or -1 for no limit".to_owned())
    }

    /// The value as a number within `range`.
    pub fn number(&self, range: RangeInclusive<u64>) -> Result<Option<u64>> {
        let parse = |text: &str| parse_size(text).filter(|number| range.contains(number));
        self.parsed(parse, || format!("a number from {} to {}", range.start(), range.end()))
    }

    /// The value as yes or no.
    pub fn boolean(&self) -> Result<Option<bool>> {
        self.parsed(parse_boolean, || "yes, no, true, false, on, off, 1 or 0".to_owned())
    }

    /// The one of `choices` that the value names, in any letter case.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<Option<T>> {
        let find = |text: &str| choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|choice| choice.1);
        self.parsed(find, || choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(", "))
    }

    /// The value as a list of names.
    pub fn filter(&self) -> Option<NameFilter> {
        self.text().map(|text| NameFilter::parse(&text))
    }

    /// The fault of a `value` that cannot be used.
    pub fn refuse(&self, value: &str, reason: &str) -> Fault {
        Fault::value(ErrorKind::Invalid, self.name, format!("\"{value}\""), reason)
    }

    fn parsed<T>(&self, parse: impl Fn(&str) -> Option<T>, accepted: impl Fn() -> String) -> Result<Option<T>> {
        let refuse = |text: &str| {
            let error = Error::from(self.refuse(text, "cannot be used").accepted(accepted()));
            // The call that reads it may be a probe, whose refusal nobody sees.
            crate::log::announce_once(&error);
            error
        };
        self.text().map(|text| parse(&text).ok_or_else(|| refuse(&text))).transpose()
    }
}

/// Reads a number such as `4096`, `0x1000`, `64k` or `2 MiB`. The suffixes are powers of 1,024.
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    if let Some(digits) = text.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok();
    }
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(1 << shift)
}

/// Reads a time such as `90`, `90 s`, `5min`, `1.5h` or `1h 30m`, as whole seconds.
pub fn parse_seconds(text: &str) -> Option<u64> {
    parse_time(text, Duration::from_secs).filter(|time| time.subsec_nanos() == 0).map(|time| time.as_secs())
}

fn parse_time(text: &str, of_number: fn(u64) -> Duration) -> Option<Duration> {
    let text = text.trim().to_ascii_lowercase();
    text.parse().map(of_number).or_else(|_| humantime::parse_duration(&text)).ok()
}

/// Reads yes or no in their usual spellings.
pub fn parse_boolean(text: &str) -> Option<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "1" | "y" | "yes" | "true" | "on" => Some(true),
        "0" | "n" | "no" | "false" | "off" => Some(false),
        _ => None,
    }
}

/// Whether a provider's `name`, such as `tcp;ofi_rxm`, has each layer of `pattern`, and none that follows a `^` there.
#[doc(hidden)]
pub fn has_layers(name: &str, pattern: &str) -> bool {
    let has = |layer: &str| name.split(';').any(|own| own.eq_ignore_ascii_case(layer.trim()));
    pattern.is_empty() || pattern.split(';').all(|layer| layer.strip_prefix('^').map_or(has(layer), |it| !has(it)))
}

/// Names separated by commas: the only ones wanted or, after a leading `^`, the ones not wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameFilter {
    excludes: bool,
    names: Vec<String>,
}

impl NameFilter {
    /// Reads a list.
    pub fn parse(text: &str) -> Self {
        let names = text.split(',').map(|name| name.trim().trim_start_matches('^').trim_start().to_owned());
        Self { excludes: text.trim_start().starts_with('^'), names: names.filter(|name| !name.is_empty()).collect() }
    }

    /// Whether the list holds the names that are not wanted.
    pub fn excludes(&self) -> bool {
        self.excludes
    }

    /// The names.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Whether `name` is in the list, in any letter case.
    pub fn lists(&self, name: &str) -> bool {
        self.names.iter().any(|listed| listed.eq_ignore_ascii_case(name))
    }

    /// Whether a name in the list is the start of `name`.
    pub fn lists_prefix_of(&self, name: &str) -> bool {
        self.names.iter().any(|listed| name.get(..listed.len()).is_some_and(|start| start.eq_ignore_ascii_case(listed)))
    }

    /// Whether `name` is wanted.
    pub fn admits(&self, name: &str) -> bool {
        self.lists(name) != self.excludes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_typed() {
        for (text, size) in [("0", 0), (" 64k ", 65536), ("2 MiB", 2 << 20), ("1G", 1 << 30), ("0X1f", 31)] {
            assert_eq!(parse_size(text), Some(size), "{text}");
        }
        for text in ["", "k", "-1", "1.5k", "64q", "99999999999t"] {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }

    #[test]
    fn times_are_read_as_typed() {
        for (text, seconds) in [
            ("90", 90),
            (" 5 S", 5),
            ("2m", 120),
            ("3 Minutes", 180),
            ("1h", 3600),
            ("4000ms", 4),
            ("1.5h", 5400),
            ("1h 30m", 5400),
        ] {
            assert_eq!(parse_seconds(text), Some(seconds), "{text}");
        }
        for text in ["", "s", "-1", "1.5", "1500ms", "2k", "18446744073709551615h"] {
            assert_eq!(parse_seconds(text), None, "{text}");
        }
    }

    #[test]
    fn booleans_are_read_as_typed() {
        assert_eq!([" Yes", "OFF", "2"].map(parse_boolean), [Some(true), Some(false), None]);
    }

    #[test]
    fn filters_include_or_exclude() {
        let (only, except) = (NameFilter::parse("TCP, shm,"), NameFilter::parse(" ^tcp,^shm"));
        assert_eq!(["tcp", "shm", "verbs"].map(|name| only.admits(name)), [true, true, false]);
        assert_eq!(["tcp", "shm", "verbs"].map(|name| except.admits(name)), [false, false, true]);
    }
}
