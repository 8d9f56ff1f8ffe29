//! The providers that a library lists, and what each offers.

use std::sync::Arc;

use fabric_core::provider::{self, Provider};
use fabric_core::settings::has_layers;
use fabric_core::{ErrorKind, FabricAttr, Info, InfoFlags, Query, Result, Version};

use crate::api::Api;
use crate::domain::Fabric;
use crate::modes;

struct Foreign {
    api: &'static Api,
    name: String,
    version: Version,
    /// Its name under each utility provider.
    stacks: Vec<&'static str>,
}

/// Each provider's name and version, once.
pub fn list(api: &Api) -> Result<Vec<(String, Version)>> {
    let mut listed: Vec<(String, Version)> = Vec::new();
    for Info { fabric, .. } in api.getinfo(&Query { flags: InfoFlags::PROV_ATTR_ONLY, ..Query::default() })? {
        let name = fabric.prov_name.filter(|name| listed.iter().all(|(known, _)| known != name));
        listed.extend(name.map(|name| (name, fabric.prov_version)));
    }
    Ok(listed)
}

pub fn wrap(api: &'static Api, listed: &[(String, Version)]) -> Vec<Arc<dyn Provider>> {
    let layers = listed.iter().map(|(name, _)| name).filter(|name| is_utility(name) && !name.starts_with("ofi_hook_"));
    let wrap_one = |(name, version): &(String, Version)| {
        // These last as long as the library, which is wrapped once.
        let stacks = layers.clone().filter(|_| !is_utility(name)).map(|layer| &*format!("{name};{layer}").leak());
        Arc::new(Foreign { api, name: name.clone(), version: *version, stacks: stacks.collect() }) as _
    };
    listed.iter().map(wrap_one).collect()
}

/// Whether a provider only runs on top of another.
pub fn is_utility(name: &str) -> bool {
    name.starts_with("ofi_") || name.starts_with("off_")
}

/// The answers of the provider or stack that has this `name`.
pub fn ask(api: &Api, query: &Query<'_>, name: &str) -> Result<Vec<Info>> {
    let Some(hints) = query.hints else {
        // Hints that named the provider would also refuse every mode, so all are asked.
        let mut answers = api.getinfo(query)?;
        answers.retain(|answer| has_layers(answer.fabric.prov_name.as_deref().unwrap_or_default(), name));
        return Ok(answers);
    };
    let mut hints = hints.clone();
    hints.fabric.prov_name = Some(name.to_owned());
    // The hints go as they are first: a provider may use a mode that it does not need.
    match api.getinfo(&Query { hints: Some(&hints), ..*query }) {
        Err(error) if error.kind() == ErrorKind::NoData && modes::widen(&hints) != hints => {
            let mut answers = api.getinfo(&Query { hints: Some(&modes::widen(&hints)), ..*query })?;
            answers.iter_mut().for_each(|answer| api.hidden.hide(answer, hints.mode));
            Ok(answers)
        }
        outcome => outcome,
    }
}

impl Provider for Foreign {
    fn name(&self) -> &str {
        &self.name
    }

    fn aliases(&self) -> &[&str] {
        &self.stacks
    }

    fn version(&self) -> Version {
        self.version
    }

    /// A utility provider's offers are also those of the provider beneath it.
    fn is_on_request(&self) -> bool {
        is_utility(&self.name)
    }

    fn negotiates(&self) -> bool {
        true
    }

    fn offers(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let named = query.hints.and_then(|hints| hints.fabric.prov_name.as_deref()).unwrap_or_default();
        let is_named = |name: &str| named.split(',').any(|listed| listed.trim().eq_ignore_ascii_case(name));
        let stack = self.stacks.iter().copied().find(|stack| is_named(stack) && !is_named(&self.name));
        ask(self.api, query, stack.unwrap_or(&self.name))
    }

    unsafe fn open_fabric(&self, attr: &FabricAttr) -> Result<Box<dyn provider::Fabric>> {
        Ok(Box::new(Fabric::open(self.api, attr)?))
    }
}
