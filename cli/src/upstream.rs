//! The providers that are passed through to the site's libfabric, as the subcommands name them.

use rfabric::raw::Registry;
use rfabric::upstream::{PREFIX, Plan, Request, without_prefix};

use crate::output::sentence;

/// Upstream's providers that rfabric lacks.
const KNOWN: [&str; 12] =
    ["cxi", "efa", "lnx", "lpp", "mlx", "ofi_mrail", "opx", "psm2", "psm3", "sm2", "ucx", "usnic"];

fn plan_for<'a>(registry: &'a Registry, name: &'a str) -> Plan<'a> {
    Plan::new(registry, Request { names: Some(name), ..Request::default() })
}

/// Those that `FI_PROVIDER` or this host's devices call for, with their prefix. It loads nothing.
pub fn wanted(registry: &Registry) -> Vec<String> {
    Plan::new(registry, Request::default()).wanted().iter().map(|name| format!("{PREFIX}{name}")).collect()
}

/// The [`wanted`] ones, and then those of rfabric's `names` that they do not replace.
pub fn among(registry: &Registry, mut names: Vec<String>) -> Vec<String> {
    names.retain(|name| !plan_for(registry, name).is_theirs_alone());
    [wanted(registry), names].concat()
}

/// The library that answers to `name`, unless that is rfabric.
pub fn library_of(registry: &Registry, name: &str) -> Option<String> {
    let plan = plan_for(registry, name);
    plan.is_theirs_alone().then(|| plan.library().map_or_else(|_| "none".to_owned(), |library| format!("{library:?}")))
}

/// Whether a program's libfabric may have this provider. With an RPATH, it is not the one that this command finds.
pub fn may_exist(name: &str) -> bool {
    let is_known = |layer: &str| KNOWN.iter().any(|known| known.eq_ignore_ascii_case(layer.trim()));
    without_prefix(name) != name || name.split(';').any(is_known) || std::env::var_os("FI_PROVIDER_PATH").is_some()
}

/// The end of the refusal of `name`: what the site's libfabric has, or why it was not asked.
pub fn other_names(registry: &Registry, name: &str) -> String {
    match plan_for(registry, name).library() {
        Err(error) if may_exist(name) => format!("\n  cause: {}", sentence(&error.into_fault())),
        _ => rfabric::upstream::loaded().map_or_else(String::new, |library| {
            format!("\n  or after {PREFIX}, from {library:?}: {}", Vec::from_iter(library.core_providers()).join(", "))
        }),
    }
}
