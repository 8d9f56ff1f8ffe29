//! The rule that says which of the two libraries answers a search, and in what order.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fabric_core::settings::{NameFilter, PROVIDER, has_layers};
use fabric_core::{
    Error, ErrorKind, Fault, Info, Mode, MrMode, Protection, Query, Registry, Rejected, Result, Version, log,
};

use super::devices::Device;
use super::{PREFIX, site, without_prefix};
use crate::Library;
use crate::provider::is_utility;

/// What a search says of the provider that it wants.
#[derive(Clone, Copy, Default)]
pub struct Request<'a> {
    /// The hints' `prov_name`.
    pub names: Option<&'a str>,
    /// Their `prov_version`. In a copy of an answer, it tells which library gave that.
    pub version: Version,
    /// The hints refer to an open object of the other library, or with `false` to one of rfabric's.
    pub has_foreign_object: Option<bool>,
    /// The protection that they ask for.
    pub protection: Protection,
    /// Whether they have a key that is meant as protection.
    pub has_key: bool,
}

impl Request<'_> {
    /// Whether its provider and version are those of an answer from the other library.
    pub fn copies_their_answer(&self) -> bool {
        site::loaded().zip(self.names).is_some_and(|(library, name)| library.lists(name, self.version))
    }
}

/// Which libraries to ask.
pub struct Plan<'a> {
    own: &'a Registry,
    request: Request<'a>,
    /// What the other library is asked for, under its own names. An empty name stands for all.
    wanted: Vec<String>,
    excluded: Vec<String>,
    /// The reason for `wanted`, unless those were named.
    devices: Vec<Device>,
    asks_rfabric: bool,
    /// Whether the list of names starts with one of the other library's.
    prefers_theirs: bool,
    /// Whether a wanted name has no prefix, and so may be a slip for one of rfabric's.
    has_plain_name: bool,
    /// Whether a failure is the user's to mend. A name in the hints may be one of several that a program tries.
    is_users_choice: bool,
}

/// The layer that reaches the network.
fn core_of(name: &str) -> Option<&str> {
    without_prefix(name).split(';').map(str::trim).find(|layer| !is_utility(layer) && !layer.starts_with('^'))
}

/// Whether some provider could have both names.
fn overlap(one: &str, other: &str) -> bool {
    core_of(one).zip(core_of(other)).is_none_or(|(one, other)| one.eq_ignore_ascii_case(other))
}

impl<'a> Plan<'a> {
    /// Decides by the request, `FI_PROVIDER` and the host's devices. It loads nothing.
    pub fn new(own: &'a Registry, request: Request<'a>) -> Self {
        let filters = [request.names.map(NameFilter::parse), PROVIDER.filter()];
        let names = |filter: &Option<NameFilter>, excludes| {
            filter
                .iter()
                .filter(|it| it.excludes() == excludes)
                .flat_map(NameFilter::names)
                .cloned()
                .collect::<Vec<_>>()
        };
        let [hinted, chosen] = filters.each_ref().map(|filter| names(filter, false));
        let excluded = filters.iter().flat_map(|filter| names(filter, true)).map(|it| without_prefix(&it).into());
        let mut plan = Self {
            own,
            request,
            wanted: Vec::new(),
            excluded: excluded.collect(),
            devices: Vec::new(),
            asks_rfabric: false,
            prefers_theirs: false,
            has_plain_name: false,
            is_users_choice: false,
        };
        let is_theirs = |name: &&String| !own.has(name);
        if request.has_foreign_object == Some(false) {
            plan.asks_rfabric = true;
        } else if request.has_foreign_object == Some(true) || request.copies_their_answer() {
            plan.want(hinted.first().map_or("", String::as_str));
        } else if !hinted.is_empty() {
            for name in &hinted {
                let (theirs, ours): (Vec<_>, Vec<_>) =
                    chosen.iter().filter(|it| overlap(it, name)).partition(is_theirs);
                if !theirs.is_empty() || is_theirs(&name) && (chosen.is_empty() || !ours.is_empty()) {
                    plan.want(name);
                    plan.is_users_choice |= !theirs.is_empty();
                }
                plan.asks_rfabric |= !is_theirs(&name) && (theirs.is_empty() || !ours.is_empty());
            }
        } else if !chosen.is_empty() {
            for name in &chosen {
                if is_theirs(&name) { plan.want(name) } else { plan.asks_rfabric = true }
            }
            plan.is_users_choice = true;
        } else {
            plan.asks_rfabric = true;
            for device in if site::is_off() { Vec::new() } else { Device::survey() } {
                let before = plan.wanted.len();
                device.providers().iter().for_each(|name| plan.want(name));
                plan.devices.extend((plan.wanted.len() > before).then_some(device));
            }
        }
        plan
    }

    fn want(&mut self, name: &str) {
        self.has_plain_name |= without_prefix(name) == name && !self.own.has(name);
        let name = without_prefix(name);
        if !self.is_excluded(name) && !self.wanted.iter().any(|known| known.eq_ignore_ascii_case(name)) {
            self.prefers_theirs |= !self.asks_rfabric;
            self.wanted.push(name.to_owned());
        }
    }

    fn is_excluded(&self, name: &str) -> bool {
        self.excluded.iter().any(|excluded| has_layers(name, excluded))
    }

    /// The other library's providers that are wanted.
    pub fn wanted(&self) -> &[String] {
        &self.wanted
    }

    /// The devices for which they are wanted, if they were not named.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Whether only the other library is asked.
    pub fn is_theirs_alone(&self) -> bool {
        !self.asks_rfabric && !self.wanted.is_empty()
    }

    /// The other library, if this request may use it.
    pub fn library(&self) -> Result<&'static Library> {
        if self.request.has_key {
            Err(site::unprotected("the hints' auth_key").into())
        } else {
            site::library(self.request.protection)
        }
    }

    /// The answers of both libraries, best first. `theirs` asks for one name, and gives each answer with its own.
    pub fn search<A>(
        &self,
        ours: impl FnOnce() -> Result<Vec<A>>,
        theirs: impl Fn(&'static Library, &str) -> Result<Vec<(String, A)>>,
    ) -> Result<Vec<A>> {
        if self.wanted.is_empty() {
            return ours();
        }
        // The other library goes first: it may need a newer rdma-core than the one that rfabric would load.
        let (mut first, mut last, mut faults, mut is_any_known) = (Vec::new(), Vec::new(), Vec::new(), false);
        match self.library() {
            Err(error) => faults.extend(self.blame(error.into_fault())),
            Ok(library) => {
                for (index, name) in self.wanted.iter().enumerate() {
                    is_any_known |= library.knows(name);
                    let mut answers = match self.ask(library, index, &theirs) {
                        Ok(answers) => answers,
                        Err(error) => {
                            faults.extend(self.blame(explain(library, name, error.into_fault())));
                            continue;
                        }
                    };
                    (if self.prefers_theirs || !self.own.has(name) { &mut first } else { &mut last })
                        .append(&mut answers);
                }
            }
        }
        if first.is_empty() && !self.devices.is_empty() {
            self.announce_fall_back();
        }
        match (self.asks_rfabric || self.has_plain_name && !is_any_known).then(ours) {
            Some(Ok(answers)) => first.extend(answers),
            Some(Err(error)) if error.kind() != ErrorKind::NoData && first.is_empty() && last.is_empty() => {
                return Err(error);
            }
            Some(Err(error)) => faults.extend(error.into_faults()),
            None => {}
        }
        first.append(&mut last);
        if !first.is_empty() {
            return Ok(first);
        }
        let kind = faults.first().filter(|_| !self.asks_rfabric).map_or(ErrorKind::NoData, |fault| fault.kind);
        Err(Error::with_faults(kind, faults).in_call("fi_getinfo"))
    }

    /// The answers for the wanted name at `index`. Without hints, the library also gives those of all other providers.
    fn ask<A>(
        &self,
        library: &'static Library,
        index: usize,
        theirs: impl Fn(&'static Library, &str) -> Result<Vec<(String, A)>>,
    ) -> Result<Vec<A>> {
        let name = &self.wanted[index];
        let mut answers = if library.knows(name) { site::inside(|| theirs(library, name))? } else { Vec::new() };
        answers.retain(|(found, _)| has_layers(found, name) && !self.is_excluded(found));
        if answers.is_empty() {
            return Err(Fault::new(ErrorKind::NoData, format!("{library:?} has no answer")).into());
        }
        answers.retain(|(found, _)| !self.wanted[..index].iter().any(|earlier| has_layers(found, earlier)));
        Ok(answers.into_iter().map(|(_, answer)| answer).collect())
    }

    /// Prints a fault that no hints can mend, since the search may be a probe or find a lesser provider.
    fn blame(&self, fault: Fault) -> Option<Fault> {
        let is_lasting = fault.scope.is_none();
        let is_setting = fault.field.as_deref() == Some(site::SETTING.name) && !site::is_off();
        // A job script may list providers for every kind of host.
        let is_missed = |name: &String| {
            let drives = |device: &Device| device.providers().iter().any(|provider| has_layers(name, provider));
            !self.asks_rfabric || self.own.has(name) || Device::survey().iter().any(drives)
        };
        if self.devices.is_empty()
            && is_lasting
            && (is_setting || self.is_users_choice && self.wanted.iter().any(is_missed))
        {
            log::announce_once(&fault.clone().into());
        }
        let names = Vec::from_iter(self.wanted.iter().map(|name| format!("{PREFIX}{name}")));
        Some(if is_lasting { fault.scope(names.join(", ")) } else { fault })
    }

    /// Why the device's providers cannot be had, if they cannot.
    pub fn obstacle_for(&self, device: &Device) -> Option<Fault> {
        let library = match self.library() {
            Ok(library) => library,
            Err(error) => return Some(error.into_fault()),
        };
        let known = Vec::from_iter(device.providers().iter().copied().filter(|name| library.knows(name)));
        let fault = |reason| Some(Fault::new(ErrorKind::NoData, reason));
        match known.iter().any(|name| has_offers(library, name)) {
            true => None,
            false if known.is_empty() => {
                fault(format!("{library:?} lists no provider {}", device.providers().join(" or ")))
            }
            false => fault(format!("{library:?} offers nothing under {}", known.join(" or "))),
        }
    }

    /// What a job gets in place of such a device.
    pub fn fall_back(&self) -> &'static str {
        let mut hints = Info { mode: Mode::all(), ..Info::default() };
        (hints.fabric.prov_name, hints.domain.mr_mode) =
            (Some("verbs".to_owned()), MrMode::all() - MrMode::BASIC - MrMode::SCALABLE);
        if self.own.discover_own(&Query::from_hints(&hints)).is_ok() { "verbs" } else { "tcp" }
    }

    fn announce_fall_back(&self) {
        static IS_CHECKED: AtomicBool = AtomicBool::new(false);
        if IS_CHECKED.swap(true, Relaxed) {
            return;
        }
        let obstacles: Option<Vec<_>> = self.devices.iter().map(|device| self.obstacle_for(device)).collect();
        let Some(Fault { field, rejected, reason, cause, .. }) = obstacles.and_then(|all| all.into_iter().next())
        else {
            return;
        };
        let rejected = rejected.and_then(|it| if let Rejected::Value(value) = it { Some(value) } else { None });
        let why =
            Vec::from_iter([field, rejected, Some(reason), cause.map(|it| format!("({it})"))].into_iter().flatten());
        let (route, device, setting) = (self.fall_back(), &self.devices[0], site::SETTING.name);
        let line =
            format!("this job runs on {route}, and not on {device}: {}; {setting}=none accepts that", why.join(" "));
        log::announce_once(&Fault::new(ErrorKind::NoDevice, line).into());
    }
}

/// Whether the provider has anything for a program that accepts every duty.
fn has_offers(library: &Library, name: &str) -> bool {
    site::inside(|| library.api().offering_providers()).iter().any(|found| has_layers(found, name))
}

/// Adds what the library's bare code does not say. Only a fault that other hints could mend gets a scope.
fn explain(library: &Library, name: &str, mut fault: Fault) -> Fault {
    if !library.knows(name) {
        let fault =
            Fault::value(ErrorKind::NoData, "provider", format!("\"{name}\""), format!("is not in {library:?}"));
        let remedy = format!(
            "some list a provider only where its device works; or name a plug-in's directory in FI_PROVIDER_PATH, or another library in {}",
            site::SETTING.name
        );
        return fault.one_of(library.core_providers()).remedy(remedy);
    }
    let remedy = match fault.kind {
        ErrorKind::NoData if fault.field.is_some() => None,
        ErrorKind::NoData if has_offers(library, name) => Some(format!(
            "it has offers for other hints; `rfabric info -p '{PREFIX}{name}'` with these finds the smallest change"
        )),
        ErrorKind::NoData => {
            Some("it has no offer on this host for any hints; FI_LOG_LEVEL=info shows its reasons".to_owned())
        }
        _ => Some("FI_LOG_LEVEL=warn shows the library's own reasons".to_owned()),
    };
    fault.remedy = remedy.or(fault.remedy);
    fault.scope(format!("{PREFIX}{name}"))
}
