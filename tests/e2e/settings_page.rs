//! `docs/settings.md` is what the providers declare. `RFABRIC_UPDATE_DOCS=1` rewrites it.

use std::fmt::Write;

use rfabric::raw::Registry;
use rfabric::raw::settings::Setting;

fn section(title: &str, settings: &[&Setting]) -> String {
    let head = format!("\n## {title}\n\n| Variable | Meaning |\n|---|---|\n");
    settings.iter().fold(head, |table, setting| format!("{table}| `{}` | {} |\n", setting.name, setting.help))
}

#[test]
fn the_manual_has_todays_providers_and_settings() {
    let (registry, mut providers) = (rfabric::registry(), String::new());
    for provider in registry.providers() {
        let (name, aliases) = (provider.name(), provider.aliases().iter().map(|alias| format!("`{alias}`")));
        let page = if name == "udp" { "tcp" } else { name };
        let offered = if provider.is_on_request() { "when named" } else { "always" };
        writeln!(providers, "| [`{name}`]({page}.md) | {offered} | {} |", Vec::from_iter(aliases).join(", ")).unwrap();
    }
    let mut settings = section("Every provider", &Registry::default().settings());
    // auto reads those of the providers that it combines, and udp those of tcp.
    let (mut owners, mut listed) = (registry.providers().to_vec(), Vec::new());
    owners.sort_by_key(|provider| provider.name() == "auto");
    for provider in owners {
        let mut own = provider.settings();
        own.retain(|setting| !listed.contains(&setting.name));
        listed.extend(own.iter().map(|setting| setting.name));
        settings.extend((!own.is_empty()).then(|| section(provider.name(), &own)));
    }
    let page = format!(include_str!("settings.md.in"), providers = providers, settings = settings);
    crate::expect_page("settings.md", &page);
}
