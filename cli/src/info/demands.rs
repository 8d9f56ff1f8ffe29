//! Hints as a list of separate demands, and the fewest of them that must change for a provider to match.
//!
//! The search only asks the provider, so it works on any libfabric, and each answer has been tried.

use rfabric::raw::{Address, Info, InfoFlags, Mode, MrMode, Query, Registry};

use super::fields::{Field, Kind, Value};

#[derive(Clone)]
pub enum Demand {
    /// Of a set of flags or duties, one bit.
    Field(&'static Field, Value),
    Source(Address),
    Place {
        node: Option<String>,
        service: Option<String>,
        is_local: bool,
    },
}

impl Demand {
    /// All that a field with this value demands.
    pub fn of(field: &'static Field, value: &Value) -> Vec<Self> {
        let each = |bits: u64| {
            let bits = (0..64).map(|index| 1 << index).filter(move |bit| bits & bit != 0);
            bits.map(|bit| Self::Field(field, Value::Number(bit))).collect()
        };
        match field.kind {
            Kind::Flags(_) => each(value.number()),
            Kind::Duties(_) => {
                let mut accepted = Info::default();
                (field.set)(&mut accepted, value);
                accepted.domain.mr_mode = accepted.domain.mr_mode.expanded();
                each((field.get)(&willing()).number() & !(field.get)(&accepted).number())
            }
            _ => vec![Self::Field(field, value.clone())],
        }
    }
}

/// Hints that ask for nothing and accept every duty.
fn willing() -> Info {
    let mut hints = Info { mode: Mode::all(), ..Info::default() };
    hints.domain.mr_mode = MrMode::all() - MrMode::BASIC - MrMode::SCALABLE;
    hints
}

/// One provider, to be asked again and again.
pub struct Candidate<'a> {
    pub registry: &'a Registry,
    pub name: &'a str,
}

impl Candidate<'_> {
    pub fn offers<'d>(&self, demands: impl IntoIterator<Item = &'d Demand>) -> rfabric::Result<Vec<Info>> {
        let (mut hints, mut query) = (willing(), Query::default());
        hints.fabric.prov_name = Some(self.name.to_owned());
        for demand in demands {
            match demand {
                Demand::Field(field, value) => {
                    let (old, bit) = ((field.get)(&hints).number(), value.number());
                    let value = match field.kind {
                        Kind::Flags(_) => Value::Number(old | bit),
                        Kind::Duties(_) => Value::Number(old & !bit),
                        _ => value.clone(),
                    };
                    (field.set)(&mut hints, &value);
                }
                Demand::Source(address) => hints.source = Some(address.clone()),
                Demand::Place { node, service, is_local } => {
                    (query.node, query.service) = (node.as_deref(), service.as_deref());
                    query.flags.set(InfoFlags::SOURCE, *is_local);
                }
            }
        }
        self.registry.discover(&Query { hints: Some(&hints), ..query })
    }

    fn meets<'d>(&self, demands: impl IntoIterator<Item = &'d Demand>) -> bool {
        self.offers(demands).is_ok()
    }

    /// What to change, in words. The provider has offers, but none for these `demands`.
    pub fn smallest_change(&self, demands: &[Demand]) -> Vec<String> {
        let (possible, mut dropped): (Vec<_>, Vec<_>) = demands.iter().partition(|&demand| self.meets([demand]));
        let conflicting = self.fewest_conflicting(&possible);
        dropped.extend(conflicting.iter().map(|&index| possible[index]));
        let mut kept: Vec<_> = without(&possible, &conflicting).cloned().collect();

        let mut changes = Vec::new();
        let is_of = |demand: &&Demand, name| matches!(demand, Demand::Field(field, _) if field.name == name);
        while let Some(&demand) = dropped.first() {
            let mut gone: Vec<_> = match demand {
                Demand::Field(field, _) => dropped.extract_if(.., |other| is_of(other, field.name)).collect(),
                _ => vec![dropped.remove(0)],
            };
            changes.push(match gone.swap_remove(0) {
                Demand::Field(field, value) => {
                    let others =
                        gone.iter().filter_map(|it| if let Demand::Field(_, value) = it { Some(value) } else { None });
                    let value = others.fold(value.clone(), |all, bit| Value::Number(all.number() | bit.number()));
                    self.replace(field, &value, &mut kept)
                }
                Demand::Source(_) => "leave out the source address".to_owned(),
                Demand::Place { .. } => "leave out the node and the port".to_owned(),
            });
        }
        changes
    }

    /// The places of the demands that do not go with the rest. Up to three are the fewest possible; of more, none
    /// could stay.
    fn fewest_conflicting(&self, demands: &[&Demand]) -> Vec<usize> {
        let places = || (0..demands.len()).rev();
        let pairs = places().flat_map(|one| (0..one).map(move |other| vec![other, one]));
        let mut few = [Vec::new()].into_iter().chain(places().map(|one| vec![one])).chain(pairs);
        few.find(|left_out| self.meets(without(demands, left_out))).unwrap_or_else(|| {
            (0..demands.len()).fold(Vec::new(), |mut left_out, next| {
                if !self.meets(without(&demands[..=next], &left_out)) {
                    left_out.push(next);
                }
                left_out
            })
        })
    }

    /// Says what `field` can be in place of `value`, and adds that to what is `kept`.
    fn replace(&self, field: &'static Field, value: &Value, kept: &mut Vec<Demand>) -> String {
        let name = field.name;
        let fits = |value: &Value| self.meets(kept.iter().chain([&Demand::Field(field, value.clone())]));
        let (verb, instead) = match field.kind {
            Kind::Flags(_) => return format!("remove {} from {name}", field.show(value)),
            Kind::Duties(_) => return format!("add {} to {name}", field.show(value)),
            Kind::Limit(_) => {
                let (mut low, mut high) = (0, value.number());
                while high - low > 1 {
                    let middle = low.midpoint(high);
                    *if fits(&Value::Number(middle)) { &mut low } else { &mut high } = middle;
                }
                ("lower", Some(Value::Number(low)))
            }
            Kind::Code(_) | Kind::Name => ("set", self.offers(&*kept).iter().flatten().map(field.get).find(fits)),
        };
        let Some(instead) = instead else { return format!("leave {name} unset") };
        let change = format!("{verb} {name} to {}", field.show(&instead));
        kept.push(Demand::Field(field, instead));
        change
    }
}

fn without<'a>(demands: &'a [&Demand], places: &'a [usize]) -> impl Iterator<Item = &'a Demand> {
    demands.iter().enumerate().filter(|(place, _)| !places.contains(place)).map(|(_, demand)| *demand)
}
