//! A list of providers, and the search through it.

use std::sync::Arc;

use crate::negotiate::negotiate;
use crate::provider::Provider;
use crate::settings::{KEY, Kind, NameFilter, PEER_TIMEOUT, STATISTICS, Setting};
use crate::{Error, ErrorKind, Fabric, FabricAttr, Fault, Info, InfoFlags, Query, Result, Version, log};

static PROVIDER: Setting = Setting::new(
    "FI_PROVIDER",
    Kind::Text,
    "Use only these providers, separated by commas, or after ^ all but these (default: all).",
);

static PLUG_INS: Setting =
    Setting::new("FI_PROVIDER_PATH", Kind::Text, "Not used: this library loads no provider plug-ins.");

/// Providers in order of preference.
#[derive(Clone, Default)]
pub struct Registry {
    providers: Vec<Arc<dyn Provider>>,
}

impl FromIterator<Arc<dyn Provider>> for Registry {
    fn from_iter<I: IntoIterator<Item = Arc<dyn Provider>>>(providers: I) -> Self {
        Self { providers: providers.into_iter().collect() }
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

    /// The providers.
    pub fn providers(&self) -> &[Arc<dyn Provider>] {
        &self.providers
    }

    /// The environment variables that the core and the providers read.
    pub fn settings(&self) -> Vec<&'static Setting> {
        let mut settings = [
            &[&PROVIDER, &PLUG_INS, &STATISTICS, &KEY, &PEER_TIMEOUT],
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
        self.search(query, PROVIDER.filter().as_ref()).map_err(|error| error.in_call("fi_getinfo"))
    }

    /// Opens the fabric of an answer from [`discover`](Self::discover).
    pub fn open_fabric(&self, attr: &FabricAttr) -> Result<Fabric> {
        let name = attr.prov_name.as_deref().unwrap_or_default();
        let provider =
            self.find(name).ok_or_else(|| self.unknown(ErrorKind::NoDevice, "fabric_attr.prov_name", name).into());
        provider.and_then(|provider| Fabric::open(provider.clone(), attr)).map_err(|error| error.in_call("fi_fabric"))
    }

    fn search(&self, query: &Query<'_>, environment: Option<&NameFilter>) -> Result<Vec<Info>> {
        check_query(query)?;
        let plug_ins = PLUG_INS.text().map(|path| PLUG_INS.refuse(&path, "is not used: no provider plug-in is loaded"));
        if let Some(fault) = &plug_ins {
            log::write("core", log::Level::Warn, log::Subsystem::Core, Error::from(fault.clone()));
        }
        let hinted = query.hints.and_then(|hints| hints.fabric.prov_name.as_deref()).map(NameFilter::parse);
        let hinted = hinted.filter(|filter| !filter.names().is_empty());
        let mut answers = Vec::new();
        let mut faults = Vec::new();
        for provider in &self.providers {
            if hinted.as_ref().is_some_and(|filter| !admits(filter, &**provider)) {
                continue;
            }
            if environment.is_some_and(|filter| !admits(filter, &**provider)) {
                if hinted.is_some() {
                    let value = PROVIDER.text().unwrap_or_default();
                    faults.push(PROVIDER.refuse(&value, "rules it out").scope(provider.name()));
                }
                continue;
            }
            let asked_as = [hinted.as_ref(), environment]
                .into_iter()
                .flatten()
                .find_map(|filter| names(&**provider).find(|name| !filter.excludes() && filter.lists(name)));
            let name = asked_as.unwrap_or(provider.name());
            if query.flags.contains(InfoFlags::PROV_ATTR_ONLY) {
                answers.push(name_only(name, provider.version(), query.version));
            } else if asked_as.is_some() || !provider.is_on_request() {
                match negotiate(&**provider, name, query) {
                    Ok(found) => answers.extend(found),
                    Err(error) => faults.extend(error.into_faults().into_iter().map(|fault| fault.scope(name))),
                }
            }
        }
        if !answers.is_empty() {
            return Ok(answers);
        }
        faults.extend(self.unknown_names("fabric_attr.prov_name", hinted.as_ref()));
        faults.extend(self.unknown_names(PROVIDER.name, environment));
        faults.extend(plug_ins);
        if environment.is_some_and(|filter| !self.providers.iter().any(|provider| admits(filter, &**provider))) {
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

    fn unknown_names(&self, field: &str, filter: Option<&NameFilter>) -> Vec<Fault> {
        let wanted = filter.filter(|filter| !filter.excludes()).map_or(&[][..], NameFilter::names);
        let unknown = wanted.iter().filter(|name| self.find(name).is_none());
        unknown.map(|name| self.unknown(ErrorKind::NoData, field, name)).collect()
    }

    fn unknown(&self, kind: ErrorKind, field: &str, name: &str) -> Fault {
        Fault::value(kind, field, format!("\"{name}\""), "is no provider of this library")
            .one_of(self.providers.iter().map(|provider| provider.name()))
    }
}

fn names(provider: &dyn Provider) -> impl Iterator<Item = &str> {
    [provider.name()].into_iter().chain(provider.aliases().iter().copied())
}

/// An alias selects its provider, but only the provider's own name excludes it.
fn admits(filter: &NameFilter, provider: &dyn Provider) -> bool {
    if filter.excludes() { filter.admits(provider.name()) } else { names(provider).any(|name| filter.admits(name)) }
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
    faults.add(Fault::stray_flags("flag", query.flags, InfoFlags::all()));
    faults.into_result()
}
