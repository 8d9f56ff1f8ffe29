//! Which names a provider answers under.
//!
//! Upstream's names have layers, as in `tcp;ofi_rxm`. Naming a layer selects or excludes every name that has it.

use crate::provider::Provider;
use crate::settings::{NameFilter, has_layers};

/// Its own name, and then its aliases.
pub(super) fn all(provider: &dyn Provider) -> impl Iterator<Item = &str> {
    [provider.name()].into_iter().chain(provider.aliases().iter().copied())
}

/// Whether the filter leaves the provider any name.
pub(super) fn admits(filter: &NameFilter, provider: &dyn Provider) -> bool {
    all(provider).any(|name| admits_as(filter, provider, name))
}

fn admits_as(filter: &NameFilter, provider: &dyn Provider, name: &str) -> bool {
    let is_listed = provider.is_listed_as(name);
    let describes = |text: &String| has_layers(name, text);
    let is_named = filter.lists(name) || (is_listed || name == provider.name()) && filter.names().iter().any(describes);
    // An alias that is not listed is only another spelling.
    if filter.excludes() { !is_named && (is_listed || !filter.lists(provider.name())) } else { is_named }
}

/// What the hints and `FI_PROVIDER` say.
pub(super) struct Choice<'a> {
    pub(super) hinted: Option<&'a NameFilter>,
    pub(super) environment: Option<&'a NameFilter>,
}

impl Choice<'_> {
    /// The names to answer under. With `is_roll_call`, a provider that is offered only on request answers too.
    pub(super) fn names<'p>(&self, provider: &'p dyn Provider, is_roll_call: bool) -> Vec<&'p str> {
        let filters = || [self.hinted, self.environment].into_iter().flatten();
        let is_asked = filters().any(|filter| !filter.excludes());
        let is_offered = |name: &&str| {
            is_asked
                || (is_roll_call || !provider.is_on_request())
                    && (*name == provider.name() || provider.is_listed_as(name))
        };
        let both = |name: &&str| filters().all(|filter| admits_as(filter, provider, name));
        let mut names: Vec<_> = all(provider).filter(is_offered).filter(both).collect();
        // The two may know one provider by different names.
        if let (None, Some(hinted), Some(environment)) = (names.first(), self.hinted, self.environment)
            && !hinted.excludes()
            && !environment.excludes()
            && admits(environment, provider)
        {
            names.extend(all(provider).find(|name| admits_as(hinted, provider, name)));
        }
        names
    }

    /// Whether the hints would have a provider that has no name left.
    pub(super) fn is_overruled(&self, provider: &dyn Provider) -> bool {
        let ruled_out =
            |filter: &NameFilter| filter.excludes() && filter.lists(provider.name()) || !admits(filter, provider);
        self.hinted.is_some_and(|filter| admits(filter, provider)) && self.environment.is_some_and(ruled_out)
    }
}
