//! A list of providers, and the search through it.

mod names;

use std::sync::Arc;
use std::time::Instant;

use names::{Choice, all as names};

use crate::negotiate::{negotiate, tolerated};
use crate::provider::Provider;
use crate::settings::{KEY, NameFilter, PEER_TIMEOUT, PROVIDER, STATISTICS, Setting, WORKERS};
use crate::{
    AddressFormat, Caps, Error, ErrorKind, Fabric, FabricAttr, Fault, Info, InfoFlags, Query, Result, Version, fork,
    log, tolerance,
};

/// Providers beyond a registry's own, which are looked for only when a search calls for them.
#[doc(hidden)]
pub trait Fallback: Sync {
    /// The whole answer, with that of [`Registry::discover_own`] where it belongs.
    fn discover(&self, own: &Registry, query: &Query<'_>) -> Result<Vec<Info>>;

    /// Opens the fabric, if it is one of these providers'.
    fn open_fabric(&self, own: &Registry, attr: &FabricAttr) -> Result<Option<Fabric>>;

    /// Whether `name` selects one of them.
    fn knows(&self, name: &str) -> bool;

    /// The environment variables that it reads.
    fn settings(&self) -> Vec<&'static Setting>;
}

/// Providers in order of preference.
#[derive(Clone, Default)]
pub struct Registry {
    providers: Vec<Arc<dyn Provider>>,
    fallback: Option<&'static dyn Fallback>,
}

impl FromIterator<Arc<dyn Provider>> for Registry {
    fn from_iter<I: IntoIterator<Item = Arc<dyn Provider>>>(providers: I) -> Self {
        Self { providers: providers.into_iter().collect(), fallback: None }
    }
}

impl Registry {
    /// Adds a provider, as the least preferred.
    pub fn add(&mut self, provider: Arc<dyn Provider>) -> Result<()> {
        if let Some(taken) = names(&*provider).find(|name| self.find(name).is_some()) {
            let fault = Fault::value(ErrorKind::Invalid, "provider name", format!("\"{taken}\""), "is taken");
            return Err(fault.remedy("give the provider another name").into());
        }
        self.providers.push(provider);
        Ok(())
    }

    /// Lets `fallback` take part in every search.
    #[doc(hidden)]
    #[must_use]
    pub fn with_fallback(self, fallback: &'static dyn Fallback) -> Self {
        Self { fallback: Some(fallback), ..self }
    }

    /// The providers.
    pub fn providers(&self) -> &[Arc<dyn Provider>] {
        &self.providers
    }

    /// The environment variables that the core and the providers read.
    pub fn settings(&self) -> Vec<&'static Setting> {
        let mut settings = [
            &[&PROVIDER, &STATISTICS, &PEER_TIMEOUT, &WORKERS, &crate::rails::SETTING, &tolerance::STRICT][..],
            &[&KEY, &crate::key_file::SETTING, &crate::protection::PUBLIC, &crate::protection::ENCRYPT],
            &self.fallback.map_or_else(Vec::new, Fallback::settings),
            &log::SETTINGS[..],
            &crate::cache::SETTINGS[..],
            &crate::suspension::SETTINGS[..],
        ]
        .concat();
        for setting in self.providers.iter().flat_map(|provider| provider.settings()) {
            if !settings.iter().any(|known| known.name == setting.name) {
                settings.push(setting);
            }
        }
        settings
    }

    /// Every endpoint that fits `query`, best first: `fi_getinfo`. If there is none, the error
    /// gives the reasons provider by provider.
    pub fn discover(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        match self.fallback {
            Some(fallback) => fallback.discover(self, query),
            None => self.discover_own(query),
        }
    }

    /// As [`discover`](Self::discover), among [`providers`](Self::providers) alone.
    #[doc(hidden)]
    pub fn discover_own(&self, query: &Query<'_>) -> Result<Vec<Info>> {
        let (_no_fork, hints) = (fork::defer(), query.hints.map(tolerated));
        let query = Query { hints: hints.as_ref(), asked_at: Some(Instant::now()), ..*query };
        self.search(&query, PROVIDER.filter().as_ref()).map_err(|error| error.in_call("fi_getinfo"))
    }

    /// Opens the fabric of an answer from [`discover`](Self::discover).
    pub fn open_fabric(&self, attr: &FabricAttr) -> Result<Fabric> {
        let passed_on = self.fallback.map_or(Ok(None), |fallback| fallback.open_fabric(self, attr));
        if let Some(fabric) = passed_on.map_err(|error| error.in_call("fi_fabric"))? {
            return Ok(fabric);
        }
        let name = attr.prov_name.as_deref().unwrap_or_default();
        let provider =
            self.find(name).ok_or_else(|| self.unknown(ErrorKind::NoDevice, "fabric_attr.prov_name", name).into());
        provider.and_then(|provider| Fabric::open(provider.clone(), attr)).map_err(|error| error.in_call("fi_fabric"))
    }

    /// Whether `name` selects any provider, as it would in `FI_PROVIDER`.
    #[doc(hidden)]
    pub fn knows(&self, name: &str) -> bool {
        self.has(name) || self.fallback.is_some_and(|fallback| fallback.knows(name))
    }

    /// Whether it selects one of [`providers`](Self::providers).
    #[doc(hidden)]
    pub fn has(&self, name: &str) -> bool {
        self.providers.iter().any(|provider| names::admits(&NameFilter::parse(name), &**provider))
    }

    fn search(&self, query: &Query<'_>, environment: Option<&NameFilter>) -> Result<Vec<Info>> {
        check_query(query)?;
        crate::Rails::of(query.hints)?;
        let hinted = query.hints.and_then(|hints| hints.fabric.prov_name.as_deref()).map(NameFilter::parse);
        let hinted = hinted.filter(|filter| !filter.names().is_empty());
        let (choice, mut answers, mut faults) =
            (Choice { hinted: hinted.as_ref(), environment }, Vec::new(), Vec::new());
        let (mut first, mut further) = (Vec::new(), Vec::new());
        for provider in self.providers.iter().map(|provider| &**provider) {
            let mut chosen = choice
                .names(provider, query.flags.contains(InfoFlags::PROV_ATTR_ONLY))
                .into_iter()
                .map(|name| (provider, name));
            if chosen.len() == 0 && choice.is_overruled(provider) {
                faults
                    .push(PROVIDER.refuse(&PROVIDER.text().unwrap_or_default(), "rules it out").scope(provider.name()));
            }
            first.extend(chosen.next());
            // They come last, so that a program which takes the first that fits is not affected.
            further.extend(chosen);
        }
        for (index, &(provider, name)) in first.iter().chain(&further).enumerate() {
            let is_first = index < first.len();
            if query.flags.contains(InfoFlags::PROV_ATTR_ONLY) {
                answers.extend(is_first.then(|| name_only(name, provider.version(), query.version)));
                continue;
            }
            let may_be_local = first.len() == 1 || provider.negotiates();
            match negotiate(provider, name, query)
                .and_then(|found| if may_be_local { Ok(found) } else { check_reach(query, found) })
            {
                Ok(found) => answers.extend(found),
                Err(error) if is_first => {
                    // Nobody sees the refusal of a probe, nor that a stale setting has left only a lesser provider.
                    let is_setting =
                        |fault: &&Fault| fault.field.as_ref().is_some_and(|field| field.starts_with("FI_"));
                    for fault in error
                        .faults()
                        .iter()
                        .filter(is_setting)
                        .filter(|fault| fault.kind == ErrorKind::Invalid && answers.is_empty())
                    {
                        log::announce_once(&fault.clone().into());
                    }
                    faults.extend(error.into_faults().into_iter().map(|fault| fault.scope(name)));
                }
                Err(_) => {}
            }
        }
        if !answers.is_empty() {
            return Ok(answers);
        }
        faults.extend(self.unknown_names("fabric_attr.prov_name", hinted.as_ref(), Self::has));
        faults.extend(self.unknown_names(PROVIDER.name, environment, Self::knows));
        let leaves_one = |filter: &NameFilter| match filter.excludes() {
            true => self.providers.iter().any(|provider| names::admits(filter, &**provider)),
            false => filter.names().iter().any(|name| self.knows(name)),
        };
        if environment.is_some_and(|filter| !leaves_one(filter)) {
            // No query can succeed, so this is not the answer to a probe.
            let fault = PROVIDER.refuse(&PROVIDER.text().unwrap_or_default(), "leaves no provider");
            let fault = fault.one_of(self.providers.iter().map(|provider| provider.name()));
            log::announce_once(&fault.clone().into());
            faults.extend(faults.is_empty().then_some(fault));
        }
        if faults.is_empty() {
            faults.push(Fault::new(ErrorKind::NoData, "every provider is ruled out by name"));
        }
        Err(Error::with_faults(ErrorKind::NoData, faults))
    }

    fn find(&self, name: &str) -> Option<&Arc<dyn Provider>> {
        self.providers.iter().find(|provider| names(&***provider).any(|known| known.eq_ignore_ascii_case(name)))
    }

    fn unknown_names(&self, field: &str, filter: Option<&NameFilter>, is_known: fn(&Self, &str) -> bool) -> Vec<Fault> {
        let wanted = filter.filter(|filter| !filter.excludes()).map_or(&[][..], NameFilter::names);
        let unknown = wanted.iter().filter(|name| !is_known(self, name));
        unknown.map(|name| self.unknown(ErrorKind::NoData, field, name)).collect()
    }

    fn unknown(&self, kind: ErrorKind, field: &str, name: &str) -> Fault {
        Fault::value(kind, field, format!("\"{name}\""), "is no provider of this library")
            .one_of(self.providers.iter().map(|provider| provider.name()))
    }
}

/// Refuses answers that reach only this host, for a query that names an IP host or a port.
fn check_reach(query: &Query<'_>, mut answers: Vec<Info>) -> Result<Vec<Info>> {
    let wants_text = query.hints.is_some_and(|hints| hints.addr_format == AddressFormat::STR);
    let parts = [("node", query.node), ("service", query.service)];
    let named = parts.into_iter().find_map(|(field, text)| Some((field, text.filter(|text| !text.trim().is_empty())?)));
    let Some((field, text)) = named.filter(|(_, text)| !wants_text && !text.contains("://")) else {
        return Ok(answers);
    };
    answers.retain(|answer| answer.caps & (Caps::LOCAL_COMM | Caps::REMOTE_COMM) != Caps::LOCAL_COMM);
    let fault = || Fault::value(ErrorKind::NoData, field, format!("\"{text}\""), "is for a network, and it has none");
    if answers.is_empty() {
        Err(fault().remedy("name this provider alone, if it is meant").into())
    } else {
        Ok(answers)
    }
}

fn name_only(name: &str, prov_version: Version, api_version: Version) -> Info {
    let fabric = FabricAttr {
        name: None,
        prov_name: Some(name.to_owned()),
        prov_version,
        api_version,
        _non_exhaustive: Default::default(),
    };
    Info { fabric, ..Info::default() }
}

fn check_query(query: &Query<'_>) -> Result<()> {
    let mut faults = crate::Faults::new();
    if query.version > Version::CURRENT {
        let fault = Fault::value(ErrorKind::NotImplemented, "version", query.version, "is newer than this library");
        faults.add(fault.accepted(format!("1.0 to {}", Version::CURRENT)));
    }
    faults.add(tolerance::stray_flags("fi_getinfo", "flag", query.flags, InfoFlags::all(), InfoFlags::empty()));
    faults.into_result()
}
