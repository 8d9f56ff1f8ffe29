//! Passing providers through to the site's libfabric, by one rule for C and for Rust. `docs/ofi.md` has the rule.

mod devices;
mod plan;
mod search_path;
mod site;

use fabric_core::settings::{Kind, Setting};
use fabric_core::{ErrorKind, Fabric, FabricAttr, Fallback, Info, Query, Registry, Result, statistics};
use serde_json::json;

pub use crate::Library;
pub use crate::api::{Api, InfoList, Parameter};
pub use devices::Device;
pub use plan::{Plan, Request};
pub use site::{SETTING, inside, is_off, loaded};

/// Before a provider's name, it asks for the other library's provider even if rfabric has one of that name.
pub const PREFIX: &str = "upstream:";

static PLUG_INS: Setting = Setting::new(
    "FI_PROVIDER_PATH",
    Kind::Text,
    "Where the libfabric that providers are passed through to finds its plug-ins. rfabric has none of its own.",
);

/// The name as the other library knows it.
pub fn without_prefix(name: &str) -> &str {
    match name.split_at_checked(PREFIX.len()) {
        Some((start, rest)) if start.eq_ignore_ascii_case(PREFIX) && !rest.trim().is_empty() => rest.trim_start(),
        _ => name,
    }
}

/// The library that opens the fabric of this provider and version, unless that is rfabric.
pub fn owner(own: &Registry, attr: &FabricAttr) -> Result<Option<&'static Library>> {
    let Some(name) = attr.prov_name.as_deref() else { return Ok(None) };
    let plan = Plan::new(own, Request { names: Some(name), version: attr.prov_version, ..Request::default() });
    match plan.is_theirs_alone().then(|| plan.library()) {
        Some(Ok(library)) if library.knows(without_prefix(name)) => Ok(Some(library)),
        Some(Err(error)) => Err(site::of_kind(ErrorKind::NoDevice, error.into_fault()).scope(name).into()),
        _ => Ok(None),
    }
}

/// Says in the statistics that a fabric is the library's. Its traffic is not counted.
pub fn record_use(library: &Library, provider: &str) {
    statistics::record(|| json!({"provider": provider, "library": format!("{library:?}")}));
}

/// What gives a [`Registry`] the site's providers.
pub struct Upstream;

impl Fallback for Upstream {
    fn discover(&self, own: &Registry, query: &Query<'_>) -> Result<Vec<Info>> {
        let request = query.hints.map(|hints| Request {
            names: hints.fabric.prov_name.as_deref(),
            version: hints.fabric.prov_version,
            has_foreign_object: None,
            protection: hints.protection,
            // The Rust API promises that it keeps others out, and most providers ignore it.
            has_key: !hints.domain.auth_key.is_empty() || !hints.endpoint.auth_key.is_empty(),
        });
        let theirs = |library: &Library, name: &str| {
            let answers = crate::provider::ask(library.api(), query, name)?.into_iter().map(|mut answer| {
                answer.fabric.api_version = query.version;
                (answer.fabric.prov_name.clone().unwrap_or_default(), answer)
            });
            Ok(answers.collect())
        };
        Plan::new(own, request.unwrap_or_default()).search(|| own.discover_own(query), theirs)
    }

    fn open_fabric(&self, own: &Registry, attr: &FabricAttr) -> Result<Option<Fabric>> {
        let Some(library) = owner(own, attr)? else { return Ok(None) };
        let name = without_prefix(attr.prov_name.as_deref().unwrap_or_default());
        let attr = FabricAttr { prov_name: Some(name.to_owned()), ..attr.clone() };
        let fabric = inside(|| Registry::from_iter(library.providers()).open_fabric(&attr))?;
        record_use(library, name);
        Ok(Some(fabric))
    }

    fn knows(&self, name: &str) -> bool {
        site::library(Default::default()).is_ok_and(|library| library.knows(without_prefix(name)))
    }

    fn settings(&self) -> Vec<&'static Setting> {
        vec![&SETTING, &PLUG_INS]
    }
}
