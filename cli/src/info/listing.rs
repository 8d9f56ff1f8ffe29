//! What `rfabric info` prints.

use std::io::Write;

use anstream::stdout;
use rfabric::raw::settings::Setting;
use rfabric::raw::{Info, Printable, Registry};
use rfabric::upstream::PREFIX;
use serde_json::{Map, Value, json};

use super::Verdict;
use super::fields::FIELDS;
use crate::output::{BAD, GOOD, HEADING, QUIET, Table, lines, print_json, sentence};
use crate::profile::shown;
use crate::{Result, card, machine};

fn text(name: &Option<String>) -> &str {
    name.as_deref().unwrap_or("-")
}

/// The states of this host's interfaces and ports, by the names of their domains.
struct Links(Vec<(&'static str, String, bool, String)>);

impl Links {
    fn survey(verdicts: &[Verdict]) -> Self {
        let wants_ports = verdicts.iter().any(|verdict| verdict.provider.starts_with("verbs"));
        let ports = if wants_ports { machine::ports() } else { Vec::new() };
        let ports = ports.iter().map(|port| ("verbs", port.domain_name(), port.is_active(), machine::port_state(port)));
        let interfaces = machine::interfaces().into_iter().map(|it| ("tcp", it.name.clone(), it.is_up, it.state()));
        Self(ports.chain(interfaces).collect())
    }

    fn state(&self, offer: &Info) -> Option<&str> {
        self.0.iter().find(|(_, name, ..)| name == text(&offer.domain.name)).map(|(.., state)| &**state)
    }

    /// The domains of `provider` that are down, and their states.
    fn down<'a>(&'a self, provider: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let down = self.0.iter().filter(move |(owner, _, is_up, _)| *owner == provider && !is_up);
        down.map(|(_, name, _, state)| (&**name, &**state))
    }
}

fn short_address(offer: &Info) -> String {
    match offer.source.as_ref().map(|source| (source.as_socket(), source.as_text())) {
        Some((Some(socket), _)) if socket.port() == 0 => socket.ip().to_string(),
        Some((Some(socket), _)) => socket.to_string(),
        Some((_, Some(text))) => text.to_owned(),
        _ => "-".to_owned(),
    }
}

/// One row for each address of each provider, with its kinds of endpoint.
pub fn table(verdicts: &[Verdict], with_those_down: bool) -> Result<()> {
    let links = Links::survey(verdicts);
    let (mut table, mut is_empty) =
        (Table::new(["PROVIDER", "DOMAIN", "FABRIC", "ADDRESS", "ENDPOINTS", "LINK"]), true);
    for verdict in verdicts {
        let mut rows: Vec<([String; 5], Vec<String>)> = Vec::new();
        for offer in &verdict.offers {
            let (fabric, address, link) = (&offer.fabric, short_address(offer), links.state(offer).unwrap_or("-"));
            let cells = [text(&fabric.prov_name), text(&offer.domain.name), text(&fabric.name), &address, link];
            let kind = offer.endpoint.kind.to_string().trim_start_matches("FI_EP_").to_ascii_lowercase();
            match rows.iter_mut().find(|(known, _)| *known == cells) {
                Some((_, kinds)) if kinds.contains(&kind) => {}
                Some((_, kinds)) => kinds.push(kind),
                None => rows.push((cells.map(str::to_owned), vec![kind])),
            }
        }
        for ([provider, domain, fabric, address, link], kinds) in rows {
            table.row([verdict.label(&provider), domain, fabric, address, kinds.join(" "), link]);
            is_empty = false;
        }
        for (domain, state) in links.down(&verdict.provider).filter(|_| with_those_down) {
            table.styled_row(QUIET, [&verdict.provider, domain, "-", "-", "-", state]);
            is_empty = false;
        }
    }
    Ok(if is_empty { Ok(()) } else { table.write(&mut stdout()) }?)
}

/// Every field of every offer whose name contains `part`.
pub fn fields(verdicts: &[Verdict], part: &str) -> Result<()> {
    let (mut out, part) = (stdout().lock(), part.trim().to_ascii_lowercase());
    let chosen: Vec<_> = FIELDS.iter().filter(|field| field.name.contains(&part)).collect();
    if chosen.is_empty() && !card::fields(None).iter().any(|(name, _)| name.contains(&part)) {
        return Err(format!("--info {part}: no field's name contains that").into());
    }
    for (verdict, offer) in verdicts.iter().flat_map(|verdict| verdict.offers.iter().map(move |offer| (verdict, offer)))
    {
        let place = format!("{} {} {}", text(&offer.domain.name), short_address(offer), offer.endpoint.kind);
        let mut table = Table::new([&verdict.label(text(&offer.fabric.prov_name)), &place]);
        chosen.iter().for_each(|field| table.row([format!("  {}", field.name), field.show(&(field.get)(offer))]));
        for (name, value) in card::fields(offer.nic.as_ref()).into_iter().filter(|(name, _)| name.contains(&part)) {
            match value {
                Value::Null => {}
                Value::String(text) => table.row([format!("  {name}"), text]),
                number => table.row([format!("  {name}"), number.to_string()]),
            }
        }
        table.write(&mut out)?;
    }
    Ok(())
}

/// Says whose the providers are that [`Verdict::label`] marks.
pub fn owners(verdicts: &[Verdict]) -> Result<()> {
    let passed = verdicts.iter().find(|verdict| verdict.is_passed_through && !verdict.offers.is_empty());
    if let Some(library) = passed.and_then(|verdict| verdict.library.as_deref()) {
        writeln!(stdout(), "\n{PREFIX} marks the providers of {}. The others are rfabric's.", Printable(library))?;
    }
    Ok(())
}

/// Why each provider without an offer has none; with hints, also which ones match.
pub fn verdicts(verdicts: &[Verdict], has_hints: bool) -> Result<()> {
    let mut out = stdout().lock();
    let mut gap = if verdicts.iter().all(|verdict| verdict.offers.is_empty()) { "" } else { "\n" };
    for verdict in verdicts.iter().filter(|verdict| has_hints || verdict.offers.is_empty()) {
        let (style, word) = match (verdict.offers.is_empty(), verdict.changes.is_empty()) {
            (false, _) => (GOOD, "matches"),
            (true, false) => (BAD, "does not match"),
            (true, true) => (QUIET, "is not available"),
        };
        let (gap, name) = (std::mem::take(&mut gap), Printable(&verdict.provider));
        writeln!(out, "{gap}{HEADING}{name}{HEADING:#} {style}{word}{style:#}")?;
        verdict.faults.iter().try_for_each(|fault| writeln!(out, "  {}", lines(&sentence(fault), 2)))?;
        if !verdict.changes.is_empty() {
            writeln!(out, "  {HEADING}smallest change:{HEADING:#} {}", Printable(&verdict.changes.join("; ")))?;
        }
    }
    Ok(())
}

pub fn json(verdicts: &[Verdict]) -> Result<()> {
    let links = Links::survey(verdicts);
    let offer = |offer: &Info| {
        let mut fields: Map<_, _> =
            FIELDS.iter().map(|it| (it.name.to_owned(), it.to_json(&(it.get)(offer)))).collect();
        fields.insert("fabric_attr.prov_name".to_owned(), json!(offer.fabric.prov_name));
        fields.insert("src_addr".to_owned(), json!(offer.source));
        fields.insert("dest_addr".to_owned(), json!(offer.destination));
        fields.insert("link".to_owned(), json!(links.state(offer)));
        fields.extend(card::fields(offer.nic.as_ref()).map(|(name, value)| (name.to_owned(), value)));
        fields
    };
    let provider = |verdict: &Verdict| {
        json!({
            "provider": verdict.provider,
            "library": verdict.library.as_deref().unwrap_or("rfabric"),
            "offers": Vec::from_iter(verdict.offers.iter().map(offer)),
            "faults": Vec::from_iter(verdict.faults.iter().map(|it| json!({"field": it.field, "text": sentence(it)}))),
            "smallest_change": verdict.changes,
            "down": Vec::from_iter(links.down(&verdict.provider).map(|(domain, _)| domain)),
        })
    };
    print_json(&Value::from_iter(verdicts.iter().map(provider)))
}

pub fn names(names: &[String], as_json: bool) -> Result<()> {
    if as_json {
        print_json(&names)
    } else {
        Ok(names.iter().try_for_each(|it| writeln!(stdout(), "{}", Printable(it)))?)
    }
}

/// The settings whose names contain `part`. Says whether there is one.
pub fn settings(registry: &Registry, part: &str, as_json: bool) -> Result<bool> {
    let mut settings = registry.settings();
    settings.retain(|setting| setting.name.contains(&part.trim().to_ascii_uppercase()));
    if as_json {
        let describe = |it: &&Setting| json!({"name": it.name, "help": it.help, "value": shown(it)});
        print_json(&Value::from_iter(settings.iter().map(describe)))?;
    } else {
        for setting in &settings {
            let value = shown(setting).map(|text| format!("={}", Printable(&text))).unwrap_or_default();
            writeln!(stdout(), "{HEADING}{}{HEADING:#}{value}\n  {}", setting.name, setting.help)?;
        }
    }
    Ok(!settings.is_empty())
}
