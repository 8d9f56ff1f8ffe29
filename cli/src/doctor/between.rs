//! Connecting on every provider, within this host or to another, and saying what stops it.

use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rfabric::ErrorKind;
use rfabric::raw::{Protection, log, settings};
use rfabric_conformance::Role;
use serde::{Deserialize, Serialize};

use super::finding::{Finding, Level};
use super::trial::{Opening, Outcome, Stop, Trial};
use super::{conformance, rails};
use crate::machine::{self, Interface};
use crate::meeting::Channel;
use crate::output::bytes;
use crate::profile::{self, Profile};
use crate::report::Report;
use crate::{Result, values};

const RELIABLE: [&str; 4] = ["auto", "verbs", "tcp", "shm"];
/// A trial waits for six things, which must end before the other side gives up on this one.
const MOST_PATIENCE: Duration = Duration::from_secs(15);

pub fn patience(text: &str) -> std::result::Result<Duration, &'static str> {
    values::seconds(text).ok().filter(|time| !time.is_zero() && *time <= MOST_PATIENCE).ok_or("give up to 15 seconds")
}

/// What to try.
pub struct Plan {
    named: Vec<String>,
    patience: Duration,
    conforms: bool,
}

impl Plan {
    pub fn new(named: &[String], patience: Duration, conforms: bool) -> Result<Self> {
        crate::check_provider_names(&rfabric::registry(), named)?;
        Ok(Self { named: named.to_vec(), patience, conforms })
    }

    fn trials(&self, others: &[&str]) -> Vec<Trial> {
        let usual = RELIABLE.iter().chain(others).map(|name| (*name).to_owned()).collect();
        let names = if self.named.is_empty() { usual } else { self.named.clone() };
        let trial = |provider| Trial {
            provider,
            leader_calls: true,
            on_known_route: false,
            sources: None,
            needs_key: false,
            patience: self.patience,
        };
        names.into_iter().map(trial).collect()
    }

    /// How much it matters that a provider has nothing to offer.
    fn absence(&self) -> Level {
        if self.named.is_empty() { Level::Note } else { Level::Problem }
    }
}

/// What one side tells of itself.
#[derive(Serialize, Deserialize)]
struct Host {
    profile: Profile,
    /// The interface on which the two sides talk.
    route: Option<Interface>,
    link_layers: Vec<String>,
    rails: rails::Choice,
    has_key: bool,
    encrypts: bool,
    peer_timeout: Option<Duration>,
    findings: Vec<Finding>,
}

impl Host {
    fn this(address: Option<IpAddr>, findings: Vec<Finding>) -> Self {
        let active = machine::ports().into_iter().filter(prov_verbs::Port::is_active);
        Self {
            profile: Profile::of_this_host(address),
            route: machine::interfaces().into_iter().find(|it| address.is_some_and(|ip| it.addresses.contains(&ip))),
            link_layers: active.map(|port| port.link_layer.to_string()).collect(),
            rails: rails::Choice::of_this_host(),
            has_key: settings::KEY.bytes().is_some(),
            encrypts: Protection::default().with_settings().is_ok_and(|protection| protection.encrypts),
            peer_timeout: settings::peer_timeout().ok(),
            findings,
        }
    }
}

#[derive(Serialize, Deserialize)]
enum Order {
    Try(Trial),
    /// Run the conformance suite on this provider.
    Conform(String),
    Report(Vec<Finding>),
}

fn order(channel: &mut Channel, trial: &Trial) -> Result<Outcome> {
    channel.tell(&Order::Try(trial.clone()))?;
    trial.run(channel, true)
}

fn follow(mut channel: Channel, report: &mut Report) -> Result<Vec<Finding>> {
    loop {
        match channel.hear()? {
            Order::Try(trial) => {
                _ = Trial { patience: trial.patience.min(MOST_PATIENCE), ..trial }.run(&mut channel, false)?
            }
            Order::Conform(provider) => _ = conformance::examine(&mut channel, Role::Target, &provider, report)?,
            Order::Report(findings) => return Ok(findings),
        }
    }
}

/// Tries each provider between two endpoints of this process.
pub fn examine_alone(plan: &Plan, passed_through: &[String]) -> Result<Vec<Finding>> {
    let (ours, theirs) = UnixStream::pair()?;
    let (mut channel, theirs) = (Channel::over(ours)?, Channel::over(theirs)?);
    std::thread::spawn(|| follow(theirs, &mut Report::default()).is_ok());
    let (mut findings, mut is_any_offered) = (Vec::new(), false);
    let mut trials = plan.trials(&Vec::from_iter(passed_through.iter().map(String::as_str)));
    // Where FI_PROVIDER has `upstream:tcp`, that is also what `tcp` stands for.
    trials.retain(|it| {
        !plan.named.is_empty()
            || crate::upstream::library_of(&rfabric::registry(), &it.provider).is_none()
            || passed_through.contains(&it.provider)
    });
    for trial in trials {
        let Outcome { openings: [opening, second], traffic } = order(&mut channel, &trial)?;
        is_any_offered |= !matches!(opening, Opening::Absent(_));
        let finding = |level: Level, text: String| level.finding(&trial.provider, text);
        findings.push(match (opening, second, traffic) {
            (Opening::Open { domain, .. }, _, Some(Ok(_))) => {
                finding(Level::Ok, format!("two endpoints on {domain} reach each other"))
            }
            (.., Some(Err(stop))) => {
                finding(Level::Problem, format!("two endpoints of this host cannot talk: {}", stop.reason))
                    .remedy("let this host's firewall pass its own traffic; FI_LOG_LEVEL=info shows each step")
            }
            (Opening::Absent(why) | Opening::Failed(why), ..) if is_about_a_bad_setting(&why) => {
                finding(Level::Note, "not tried, because of a variable above".to_owned())
            }
            (Opening::Absent(why), ..) => {
                finding(plan.absence(), format!("not available: {}", why.lines().next().unwrap_or_default()))
            }
            (Opening::Failed(why), ..) | (_, Opening::Failed(why) | Opening::Absent(why), _) => {
                finding(Level::Problem, format!("cannot open two endpoints: {why}"))
            }
            _ => continue,
        });
    }
    if !is_any_offered {
        findings.push(
            Level::Problem.finding("providers", "none is available").remedy("`rfabric info` gives each one's reasons"),
        );
    }
    Ok(findings)
}

fn is_about_a_bad_setting(text: &str) -> bool {
    let faults = log::hold_announcements().into_iter().flat_map(rfabric::Error::into_faults);
    faults.filter_map(|fault| fault.field).any(|field| text.starts_with(&field))
}

/// The report on two hosts, of which this one has `findings`. The side with the plan leads.
pub fn examine(
    mut channel: Channel,
    plan: Option<&Plan>,
    findings: Vec<Finding>,
    report: &mut Report,
) -> Result<Vec<Finding>> {
    let this = Host::this(channel.local, findings);
    let that = channel.swap(&this)?;
    let mut hosts = if plan.is_some() { [this, that] } else { [that, this] };
    profile::tell_apart(hosts.each_mut().map(|host| &mut host.profile));
    for host in &hosts {
        report.host(&host.profile)?;
        report.findings(&format!("Findings on {}", host.profile.name), &host.findings)?;
    }
    let findings = match plan {
        Some(plan) => lead(channel, plan, &hosts, report)?,
        None => follow(channel, report)?,
    };
    report.findings("Findings between the hosts", &findings).map(|()| findings)
}

fn lead(mut channel: Channel, plan: &Plan, hosts: &[Host; 2], report: &mut Report) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for host in hosts {
        let notable = host.findings.iter().filter(|it| it.level >= Level::Warning || it.check == "program");
        findings
            .extend(notable.map(|it| Finding { text: format!("on {}: {}", host.profile.name, it.text), ..it.clone() }));
    }
    findings.extend(differences(hosts));
    let mut are_keys_compared = false;
    for trial in plan.trials(&["udp"]) {
        let provider = trial.provider.clone();
        let calls = connect(&mut channel, hosts, trial.clone(), plan.absence())?;
        // Keys and the suite need a reliable endpoint.
        let connects = provider != "udp" && calls.iter().all(|call| call.level == Level::Ok);
        findings.extend(calls);
        let choices = hosts.each_ref().map(|host| (&*host.profile.name, &host.rails));
        findings.extend(rails::examine(choices, &trial, |trial| order(&mut channel, trial))?);
        if connects && !std::mem::replace(&mut are_keys_compared, true) {
            findings.extend(compare_keys(&mut channel, hosts, trial)?);
        }
        if connects && plan.conforms {
            channel.tell(&Order::Conform(provider.clone()))?;
            findings.push(conformance::examine(&mut channel, Role::Initiator, &provider, report)?);
        }
    }
    channel.tell(&Order::Report(findings.clone()))?;
    Ok(findings)
}

fn differences([this, that]: &[Host; 2]) -> Vec<Finding> {
    let (mut findings, here, there) = (Vec::new(), &this.profile.name, &that.profile.name);
    let mut warn = |check, text: String, remedy| findings.push(Level::Warning.finding(check, text).remedy(remedy));
    if let (Some(Interface { name, mtu: Some(mtu), .. }), Some(Interface { name: other, mtu: Some(theirs), .. })) =
        (&this.route, &that.route)
        && mtu != theirs
    {
        let text = format!("{name} on {here} has an MTU of {mtu}, and {other} on {there} one of {theirs}");
        warn("interfaces", text, "if they share a network, give both the same MTU");
    }
    if let (Some(ours), Some(theirs)) = (this.link_layers.first(), that.link_layers.first())
        && !this.link_layers.iter().any(|layer| that.link_layers.contains(layer))
    {
        let text = format!("the active ports of {here} are {ours}, and those of {there} are {theirs}");
        warn("rdma", text, "set both hosts' ports to one link layer, or use FI_PROVIDER=tcp");
    }
    if let (Some(ours), Some(theirs)) = (this.peer_timeout, that.peer_timeout)
        && ours != theirs
    {
        let text = format!("the peer timeout is {ours:?} on {here}, and {theirs:?} on {there}");
        warn("variables", text, "give FI_RFABRIC_PEER_TIMEOUT the same value everywhere");
    }
    findings
}

/// Calls from each side in turn, since a firewall may let only one of them.
fn connect(channel: &mut Channel, hosts: &[Host; 2], trial: Trial, absence: Level) -> Result<Vec<Finding>> {
    let finding = |level: Level, text: String| level.finding(&trial.provider, text);
    if profile::is_out_of_reach(&trial.provider, hosts.each_ref().map(|host| &host.profile)) {
        return Ok(vec![finding(Level::Note, "not tried: it reaches only one host and network namespace".to_owned())]);
    }
    let mut findings = Vec::new();
    for (caller, called) in [(0, 1), (1, 0)] {
        let trial = Trial { leader_calls: caller == 0, ..trial.clone() };
        let Outcome { openings, traffic } = order(channel, &trial)?;
        let Some(traffic) = traffic else { return Ok(unopened(&trial.provider, hosts, &openings, absence)) };
        let end = |side: usize| match &openings[side] {
            Opening::Open { domain, .. } => format!("{} ({domain})", hosts[side].profile.name),
            _ => hosts[side].profile.name.clone(),
        };
        let way = format!("from {} to {}", end(caller), end(called));
        findings.push(match traffic {
            Ok(time) => finding(Level::Ok, format!("{way}: connects, and a round trip takes {time:.0?}")),
            Err(stop) => {
                let what = match (stop.errno == ErrorKind::TimedOut.errno(), stop.is_at_the_first_message()) {
                    (true, true) => format!("no answer within {:?}", trial.patience),
                    (false, true) => stop.reason.clone(),
                    (_, false) => format!("small messages pass, but one of {} does not", bytes(stop.size as u64)),
                };
                finding(Level::Problem, format!("{way}: {what}"))
                    .remedy(remedy(channel, hosts, &trial, &openings, &stop, called)?)
            }
        });
    }
    Ok(findings)
}

/// Calls as a client does that knows only its server's host and port, where the whole address is known to work.
fn compare_keys(channel: &mut Channel, [this, that]: &[Host; 2], trial: Trial) -> Result<Option<Finding>> {
    let traffic = order(channel, &Trial { needs_key: true, ..trial })?.traffic;
    let is_refused =
        traffic.and_then(std::result::Result::err).is_some_and(|it| it.errno == ErrorKind::AccessDenied.errno());
    let (here, there) = (&this.profile.name, &that.profile.name);
    let text = format!(
        "{here} and {there} have different keys: an MPI job runs, but a client that knows only a host and a port is refused"
    );
    let remedy = format!("on {here}, run `rfabric key --print | ssh {there} rfabric key --install`");
    Ok(is_refused.then(|| Level::Warning.finding("key", text).remedy(remedy)))
}

fn unopened(provider: &str, hosts: &[Host; 2], openings: &[Opening; 2], absence: Level) -> Vec<Finding> {
    if let [Opening::Absent(why), Opening::Absent(_)] = openings {
        return vec![
            absence.finding(provider, format!("available on neither host: {}", why.lines().next().unwrap_or_default())),
        ];
    }
    let of_host = |(host, opening): (&Host, &Opening)| match opening {
        Opening::Open { .. } => None,
        Opening::Absent(why) => Some(
            absence.max(Level::Warning).finding(provider, format!("not available on {}: {why}", host.profile.name)),
        ),
        Opening::Failed(why) => {
            Some(Level::Problem.finding(provider, format!("cannot open an endpoint on {}: {why}", host.profile.name)))
        }
    };
    hosts.iter().zip(openings).filter_map(of_host).collect()
}

fn remedy(
    channel: &mut Channel,
    hosts: &[Host; 2],
    trial: &Trial,
    openings: &[Opening; 2],
    stop: &Stop,
    called: usize,
) -> Result<String> {
    let is_verbs = trial.provider.starts_with("verbs");
    if stop.errno == ErrorKind::AccessDenied.errno() {
        return Ok(match hosts.each_ref().map(|host| host.has_key) {
            _ if hosts[0].encrypts != hosts[1].encrypts => {
                format!("set FI_RFABRIC_ENCRYPT on {} too", hosts[usize::from(hosts[0].encrypts)].profile.name)
            }
            [false, false] => "run both sides as the same user".to_owned(),
            [true, true] => "the two hosts' FI_RFABRIC_KEY differ: make them the same".to_owned(),
            [first, _] => {
                format!("set the same FI_RFABRIC_KEY on {}, which has none", hosts[usize::from(first)].profile.name)
            }
        });
    }
    if !stop.is_at_the_first_message() {
        return Ok(
            "full-sized packets are lost: give both hosts, and each switch between them, the same MTU".to_owned()
        );
    }
    let strays = hosts.iter().zip(openings).filter_map(|(host, opening)| match (&host.route, opening) {
        (Some(route), Opening::Open { domain, .. }) if *domain != route.name => {
            Some(format!("FI_{}_IFACE={} on {}", if is_verbs { "VERBS" } else { "TCP" }, route.name, host.profile.name))
        }
        _ => None,
    });
    let strays: Vec<_> = strays.collect();
    if !strays.is_empty()
        && matches!(order(channel, &Trial { on_known_route: true, ..trial.clone() })?.traffic, Some(Ok(_)))
    {
        return Ok(format!("it works with {}", strays.join(" and ")));
    }
    let host = &hosts[called].profile.name;
    Ok(match &*trial.provider {
        _ if is_verbs => {
            "check that both ports are on one fabric and partition and, for RoCE, that UDP port 4791 passes".to_owned()
        }
        "udp" => format!("let UDP through the firewall to {host}, if the job uses datagrams"),
        _ => format!(
            "let TCP through the firewall to {host}; FI_TCP_PORT_LOW_RANGE and FI_TCP_PORT_HIGH_RANGE confine the ports"
        ),
    })
}
