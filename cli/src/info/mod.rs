//! `rfabric info`: what each provider offers, or why it offers nothing.

mod demands;
mod fields;
mod listing;

use std::net::ToSocketAddrs;
use std::process::ExitCode;

use clap::Args;
use demands::{Candidate, Demand};
use fields::{Field, Kind};
use rfabric::raw::settings::NameFilter;
use rfabric::raw::{Fault, Info, Registry};
use rfabric::upstream::{PREFIX, without_prefix};

use crate::{Result, Source, status, upstream};

const EXAMPLES: &str = "Examples:
  rfabric info
  rfabric info -t rdm -c 'FI_TAGGED|FI_REMOTE_COMM'
  rfabric info -p verbs --hint mr_mode=0 --hint inject_size=8k

Names of values can be given in any letter case and without their prefix. With any hint, each provider gives its \
verdict, and the smallest change that would make it match.";

#[derive(Args)]
#[command(after_long_help = EXAMPLES)]
pub struct Options {
    /// Only these providers, separated by commas, or after ^ all but these
    #[arg(long, short, value_name = "NAMES")]
    provider: Option<String>,
    /// Only this interface or device
    #[arg(long, short, value_name = "NAME", help_heading = "Hints")]
    domain: Option<String>,
    /// Only this network
    #[arg(long, short, value_name = "NAME", help_heading = "Hints")]
    fabric: Option<String>,
    /// The capabilities that are needed, such as 'FI_MSG|FI_RMA'
    #[arg(long, short, help_heading = "Hints")]
    caps: Option<String>,
    /// The modes that the program accepts [default: all]
    #[arg(long, short, value_name = "MODES", help_heading = "Hints")]
    mode: Option<String>,
    /// The kind of endpoint: rdm, msg or dgram
    #[arg(long, short = 't', alias = "ep_type", value_name = "TYPE", help_heading = "Hints")]
    ep_type: Option<String>,
    /// The format of addresses, such as FI_SOCKADDR_IN
    #[arg(long, short, alias = "addr_format", value_name = "FORMAT", help_heading = "Hints")]
    addr_format: Option<String>,
    /// The host to be reached
    #[arg(long, short, value_name = "HOST", help_heading = "Hints")]
    node: Option<String>,
    /// Its port, or with only --src-addr the local one
    #[arg(long, short = 'P', help_heading = "Hints")]
    port: Option<String>,
    /// The local address
    #[arg(long, short, alias = "src_addr", value_name = "HOST", help_heading = "Hints")]
    src_addr: Option<String>,
    /// Any field that --verbose shows, such as domain_attr.threading=FI_THREAD_SAFE; can be repeated
    #[arg(long, short = 'H', value_name = "FIELD=VALUE", help_heading = "Hints")]
    hint: Vec<String>,
    /// Show every field of each offer
    #[arg(long, short)]
    verbose: bool,
    /// As --verbose, but only the fields whose names contain this
    #[arg(long, short, value_name = "TEXT")]
    info: Option<String>,
    /// List the providers' names
    #[arg(long, short, conflicts_with_all = ["env", "getenv"])]
    list: bool,
    /// List the environment variables
    #[arg(long, short, conflicts_with = "library")]
    env: bool,
    /// List the environment variables whose names contain this
    #[arg(long, short, value_name = "TEXT", conflicts_with = "library")]
    getenv: Option<String>,
    #[command(flatten)]
    source: Source,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One provider's answer.
struct Verdict {
    provider: String,
    /// Whose it is, unless it is built in.
    library: Option<String>,
    is_passed_through: bool,
    offers: Vec<Info>,
    /// Why there is no offer.
    faults: Vec<Fault>,
    /// What would make it match. There is nothing if it has no offer on this host for any hints.
    changes: Vec<String>,
}

impl Verdict {
    /// The name of one of its offers, as `FI_PROVIDER` would have it.
    fn label(&self, name: &str) -> String {
        if self.is_passed_through { format!("{PREFIX}{name}") } else { name.to_owned() }
    }
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let (registry, is_ours) = options.source.load()?;
    if options.env || options.getenv.is_some() {
        return listing::settings(&registry, options.getenv.as_deref().unwrap_or_default(), options.json).map(status);
    }
    let names = options.providers(&registry)?;
    if options.list {
        return listing::names(&names, options.json).map(|()| ExitCode::SUCCESS);
    }
    let demands = options.demands()?;
    let library =
        options.source.library.as_deref().map(prov_ofi::Library::load).transpose()?.map(|it| format!("{it:?}"));
    let verdicts: Vec<_> = names
        .iter()
        .map(|name| judge(&Candidate { registry: &registry, name }, &demands, library.as_deref()))
        .collect();
    match (options.json, options.verbose || options.info.is_some()) {
        (true, _) => listing::json(&verdicts),
        (_, true) => listing::fields(&verdicts, options.info.as_deref().unwrap_or_default()),
        _ => listing::table(&verdicts, demands.is_empty() && is_ours),
    }?;
    if !options.json {
        listing::owners(&verdicts)?;
        listing::verdicts(&verdicts, !demands.is_empty())?;
    }
    Ok(status(verdicts.iter().any(|verdict| !verdict.offers.is_empty())))
}

/// `library` is the one that `--library` names.
fn judge(candidate: &Candidate<'_>, demands: &[Demand], library: Option<&str>) -> Verdict {
    let (offers, mut faults, changes) = match candidate.offers(demands) {
        Ok(offers) => (offers, Vec::new(), Vec::new()),
        Err(mismatch) => match candidate.offers([]) {
            Ok(_) => (Vec::new(), mismatch.into_faults(), candidate.smallest_change(demands)),
            Err(absence) => (Vec::new(), absence.into_faults(), Vec::new()),
        },
    };
    faults.iter_mut().for_each(|fault| fault.scope = None);
    let passed_to = library.is_none().then(|| upstream::library_of(candidate.registry, candidate.name)).flatten();
    let (is_passed_through, library) = (passed_to.is_some(), passed_to.or(library.map(str::to_owned)));
    Verdict { provider: candidate.name.to_owned(), library, is_passed_through, offers, faults, changes }
}

impl Options {
    /// The providers to ask. One that is offered only on request must be named, here or in `FI_PROVIDER`.
    fn providers(&self, registry: &Registry) -> Result<Vec<String>> {
        let filter = self.provider.as_deref().map(NameFilter::parse).filter(|filter| !filter.names().is_empty());
        crate::check_provider_names(registry, filter.as_ref().map_or(&[], NameFilter::names))?;
        if let Some(filter) = filter.as_ref().filter(|filter| !filter.excludes()) {
            return Ok(filter.names().iter().map(|name| name.to_ascii_lowercase()).collect());
        }
        let variable = NameFilter::parse(&std::env::var("FI_PROVIDER").unwrap_or_default());
        let is_requested = |name| self.list || !variable.excludes() && variable.lists(name);
        let offered =
            registry.providers().iter().filter(|provider| !provider.is_on_request() || is_requested(provider.name()));
        let mut names = Vec::from_iter(offered.map(|provider| provider.name().to_owned()));
        if self.source.library.is_none() {
            names = upstream::among(registry, names);
        }
        let is_wanted = |name: &String| {
            filter.as_ref().is_none_or(|filter| filter.admits(name) && filter.admits(without_prefix(name)))
        };
        Ok(names.into_iter().filter(is_wanted).collect())
    }

    fn demands(&self) -> Result<Vec<Demand>> {
        let named = [
            ("ep_attr.type", &self.ep_type),
            ("caps", &self.caps),
            ("mode", &self.mode),
            ("addr_format", &self.addr_format),
            ("domain_attr.name", &self.domain),
            ("fabric_attr.name", &self.fabric),
        ];
        let named = named.into_iter().filter_map(|(name, text)| Some(Ok((name, text.as_deref()?))));
        let free =
            self.hint.iter().map(|hint| hint.split_once('=').ok_or_else(|| format!("--hint {hint}: give FIELD=VALUE")));
        let (mut demands, mut given) = (Vec::new(), Vec::new());
        for hint in named.chain(free) {
            let (name, text) = hint?;
            let field = Field::named(name)?;
            if given.contains(&field.name) && !matches!(field.kind, Kind::Flags(_)) {
                return Err(format!("{} is given twice", field.name).into());
            }
            given.push(field.name);
            demands.extend(Demand::of(field, &field.parse(text)?));
        }

        if let Some(source) = self.src_addr.as_deref().filter(|_| self.node.is_some()) {
            let resolved =
                (source.trim(), 0).to_socket_addrs().map_err(|error| format!("--src-addr {source}: {error}"))?;
            demands.extend(resolved.take(1).map(|socket| Demand::Source(socket.into())));
        }
        let [node, service] = [self.node.as_ref().or(self.src_addr.as_ref()), self.port.as_ref()]
            .map(|text| text.map(|it| it.trim().to_owned()));
        if node.is_some() || service.is_some() {
            demands.push(Demand::Place { node, service, is_local: self.node.is_none() && self.src_addr.is_some() });
        }
        Ok(demands)
    }
}
