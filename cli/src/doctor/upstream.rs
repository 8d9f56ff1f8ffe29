//! Whether providers are passed through to the site's libfabric, and what they then lack.

use rfabric::upstream::{self, Device, Plan, Request, SETTING};

use super::finding::{Finding, Level};
use crate::output::sentence;

const CHECK: &str = "upstream";

/// The providers that are passed through, with their prefix, and the findings. It comes before anything that loads
/// rdma-core, of which the library may need a newer one.
pub fn examine() -> (Vec<String>, Vec<Finding>) {
    let registry = rfabric::registry();
    let plan = Plan::new(&registry, Request::default());
    let remedy = format!("set {} to a libfabric.so.1 that has it", SETTING.name);
    let (mut findings, mut names) = (Vec::new(), plan.wanted().to_vec());
    for device in Device::survey() {
        let is_wanted = |name: &&str| names.iter().any(|wanted| wanted.eq_ignore_ascii_case(name));
        if !device.providers().iter().any(is_wanted) {
            let setting = if upstream::is_off() { SETTING.name } else { "FI_PROVIDER" };
            findings.push(Level::Note.finding(CHECK, format!("{device} is left unused by {setting}")));
        } else if let Some(mut fault) = plan.obstacle_for(&device) {
            let remedy = fault.remedy.take().unwrap_or_else(|| remedy.clone());
            let text = format!("jobs run on {}, and not on {device}: {}", plan.fall_back(), sentence(&fault));
            findings.push(Level::Warning.finding(CHECK, text).remedy(remedy));
            names.retain(|name| !device.providers().contains(&&**name));
        }
    }
    let is_named =
        SETTING.text().is_some() && !upstream::is_off() && findings.iter().all(|it| it.level != Level::Warning);
    match (!names.is_empty() || is_named).then(|| plan.library()) {
        Some(Ok(library)) => {
            names.retain(|name| library.knows(name));
            findings.push(Level::Ok.finding(
                CHECK,
                match &*names {
                    [] => format!("{library:?} is there for the providers that rfabric lacks"),
                    names => format!("{} from {library:?}; the other providers are rfabric's", names.join(", ")),
                },
            ));
            if !names.is_empty() {
                let text = "those have none of rfabric's protection: no keys, encryption, checks, recovery from outages or checkpoints";
                findings.push(Level::Note.finding(CHECK, text));
            }
        }
        Some(Err(error)) => {
            let fault = error.into_fault();
            let is_bad_setting = fault.field.as_deref() == Some(SETTING.name) && !upstream::is_off();
            let level = match (is_bad_setting || plan.is_theirs_alone(), names.is_empty()) {
                (true, _) => Level::Problem,
                (false, false) => Level::Warning,
                (false, true) => Level::Note,
            };
            findings.push(level.of_fault(CHECK, &fault, &remedy));
            names.clear();
        }
        None if findings.is_empty() => {
            findings
                .push(Level::Ok.finding(CHECK, "no device needs another libfabric, so every provider is rfabric's"));
        }
        None => {}
    }
    (names.iter().map(|name| format!("{}{name}", upstream::PREFIX)).collect(), findings)
}
