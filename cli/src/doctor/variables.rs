//! `FI_*` variables whose names or values are mistyped.

use rfabric::raw::settings::{self, Kind, NameFilter, Setting};
use rfabric::raw::{Registry, log, suspension};

use super::finding::{Finding, Level};
use crate::values::likeliest;

const CHECK: &str = "variables";

/// Upstream's names that are within a slip of ours.
const NO_SLIPS: [&str; 2] = ["FI_NET_", "FI_SM2_"];

/// Comes after the other checks, in which the library has met the settings of each provider.
pub fn examine() -> Vec<Finding> {
    let registry = rfabric::registry();
    let known = registry.settings();
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let mut names: Vec<_> = names.filter(|name| name.to_ascii_uppercase().starts_with("FI_")).collect();
    names.sort();
    let (ours, others): (Vec<_>, Vec<_>) = names.iter().partition(|name| known.iter().any(|it| it.name == **name));

    let mut findings = bad_values(&known);
    findings.extend(provider_names(&registry, &known, &findings));
    if findings.is_empty() {
        let names: Vec<_> = ours.iter().map(|name| name.as_str()).collect();
        let text = if ours.is_empty() {
            "none of rfabric's is set".to_owned()
        } else {
            format!("in use: {}", names.join(", "))
        };
        findings.push(Level::Ok.finding(CHECK, text));
    }
    let theirs = rfabric::upstream::loaded().map(|library| (library, library.api().parameters()));
    findings.extend(others.into_iter().map(|name| {
        if let Some((library, _)) = theirs.as_ref().filter(|(_, all)| all.iter().any(|it| it.name == *name)) {
            return Level::Ok.finding(CHECK, format!("{name} is read by {library:?}"));
        }
        let is_upstreams = NO_SLIPS.iter().any(|prefix| name.starts_with(prefix));
        match likeliest(name, known.iter().map(|setting| setting.name)).filter(|_| !is_upstreams) {
            Some(meant) => {
                Level::Problem.finding(CHECK, format!("{name} is no setting")).remedy(format!("did you mean {meant}?"))
            }
            None => {
                Level::Note.finding(CHECK, format!("{name} is not read by rfabric; `rfabric info --env` lists what is"))
            }
        }
    }));
    findings
}

/// Each reading of a bad value announces it. The first of a variable is the one with its real range.
fn bad_values(known: &[&Setting]) -> Vec<Finding> {
    _ = (
        log::enabled("core", log::Level::Warn, log::Subsystem::Core),
        settings::peer_timeout(),
        suspension::absence_limit(),
    );
    for setting in known {
        match setting.kind {
            Kind::Boolean => drop(setting.boolean()),
            Kind::Integer | Kind::Size => drop(setting.number(0..=u64::MAX)),
            Kind::Text => {}
        }
    }
    let (mut findings, mut blamed) = (Vec::new(), Vec::new());
    for fault in log::hold_announcements().into_iter().flat_map(rfabric::Error::into_faults) {
        if fault.field.is_some() && !blamed.contains(&fault.field) {
            findings.push(Level::Problem.of_fault(CHECK, &fault, "correct it, or unset it"));
            blamed.push(fault.field);
        }
    }
    findings
}

/// The library passes over a name that it does not know, as long as another in the list will do.
fn provider_names(registry: &Registry, known: &[&Setting], found: &[Finding]) -> Vec<Finding> {
    let providers = registry.providers().iter();
    let names: Vec<_> = providers.flat_map(|it| [it.name()].into_iter().chain(it.aliases().iter().copied())).collect();
    let filter = known.iter().find(|setting| setting.name == "FI_PROVIDER").and_then(|setting| setting.filter());
    let is_blamed = found.iter().any(|finding| finding.text.starts_with("FI_PROVIDER "));
    let unknown = filter.iter().flat_map(NameFilter::names).filter(|name| !registry.knows(name));
    let warn = |name: &String| {
        let remedy = likeliest(name, names.iter().copied()).map_or_else(
            || "remove it; `rfabric info --list` has the names".to_owned(),
            |it| format!("did you mean {it}?"),
        );
        Level::Warning.finding(CHECK, format!("FI_PROVIDER names \"{name}\", which is no provider")).remedy(remedy)
    };
    unknown.filter(|_| !is_blamed).map(warn).collect()
}
