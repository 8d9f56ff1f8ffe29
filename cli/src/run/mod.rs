//! `rfabric run`: an unmodified program on our library.

mod library;
mod summary;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};

use clap::Args;
use rfabric::raw::settings::{NameFilter, STATISTICS};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;

use crate::Result;

const EXAMPLES: &str = "Examples:
  rfabric run -- fi_info
  rfabric run --stats -- mpiexec -n 4 ./program
  mpiexec -n 64 rfabric run -- ./program      for a launcher that does not pass variables on to other hosts

It preloads the library, which beats an RPATH. It also tells MPICH, Open MPI and Intel MPI to use libfabric, in each \
of their variables that is not set already.";

#[derive(Args)]
#[command(after_long_help = EXAMPLES)]
pub struct Options {
    /// End with a summary of the traffic, on standard error
    #[arg(long)]
    stats: bool,
    /// Give that summary as one line of JSON
    #[arg(long, requires = "stats")]
    json: bool,
    /// Use only this provider, as FI_PROVIDER does
    #[arg(long, short, value_name = "NAME")]
    provider: Option<String>,
    /// Preload this file [default: the library that was built or installed with this command]
    #[arg(long, value_name = "PATH")]
    library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]).env("LD_PRELOAD", library::preload(options.library.as_deref())?);
    if let Some(names) = &options.provider {
        crate::check_provider_names(&rfabric::registry(), NameFilter::parse(names).names())?;
        command.env("FI_PROVIDER", names);
    }
    choose_libfabric_in_mpi(&mut command, options.provider.clone().or_else(|| std::env::var("FI_PROVIDER").ok()));
    let cannot_start = |error: io::Error| {
        crate::output::remark(format_args!("rfabric: cannot run {:?}: {error}", options.command[0]));
        ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    };
    if !options.stats {
        return Ok(cannot_start(command.exec()));
    }

    let record = summary::Record::prepare()?;
    let status = match supervise(command.env(STATISTICS.name, record.path())) {
        Ok(status) => status,
        Err(error) => return Ok(cannot_start(error)),
    };
    if let Err(error) = record.summarize(options.json) {
        crate::output::remark(format_args!("rfabric: cannot give the summary: {error}"));
    }
    if let Some(signal) = status.signal() {
        // A shell stops a script only if its command has itself died of the interrupt.
        _ = (signal == SIGINT).then(|| signal_hook::low_level::emulate_default_handler(signal));
        return Ok(ExitCode::from(128 + signal as u8));
    }
    Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
}

/// Left alone, most builds of an MPI prefer another network library, and never call ours.
fn choose_libfabric_in_mpi(command: &mut Command, providers: Option<String>) {
    let filter = NameFilter::parse(&providers.unwrap_or_default());
    let names = if filter.excludes() { Vec::new() } else { filter.names().to_vec() };
    // auto has tcp's addresses.
    let is_left = |name: &&str| !(filter.lists(name) || *name == "auto" && filter.lists("tcp"));
    let usual = ["auto", "verbs", "tcp"].into_iter().find(is_left).unwrap_or("auto");
    let included = if names.is_empty() { usual.to_owned() } else { names.join(",").to_ascii_lowercase() };
    // Open MPI's tagged layer wants a provider that reaches other hosts.
    let mut layers = match &*included {
        "shm" => vec![("pml", "ob1"), ("btl", "self,ofi"), ("btl_ofi_mode", "2"), ("btl_ofi_provider_include", "shm")],
        names => vec![("pml", "cm"), ("mtl", "ofi"), ("mtl_ofi_provider_include", names)],
    };
    layers.push(("osc", "^ucx"));
    let is_set = |name: &str| std::env::var_os(name).is_some();
    let has_chosen = is_set("OMPI_MCA_pml") || is_set("OMPI_MCA_mtl_ofi_provider_exclude");
    let open_mpi = layers.into_iter().filter(|_| !has_chosen).map(|(name, value)| (format!("OMPI_MCA_{name}"), value));
    let others = [("MPIR_CVAR_CH4_NETMOD", "ofi"), ("I_MPI_FABRICS", "ofi"), ("I_MPI_OFI_LIBRARY_INTERNAL", "0")];
    let others = others.map(|(name, value)| (name.to_owned(), value));
    command.envs(open_mpi.chain(others).filter(|(name, _)| !is_set(name)));
}

/// Runs `command` to its end, and passes on the signals that processes send to this one.
fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
    // A handler would undo for the program what `nohup` has asked for.
    let forwarded =
        [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter().filter(|&it| !crate::system::is_ignored(it));
    let mut signals = SignalsInfo::<WithOrigin>::new(forwarded.chain([SIGCHLD]))?;
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // Those of the terminal have reached the program already.
        let sent = signals.wait().filter(|origin| origin.signal != SIGCHLD && origin.process.is_some());
        for signal in sent.filter_map(|origin| Signal::from_named_raw(origin.signal)) {
            _ = kill_process(Pid::from_child(&child), signal);
        }
    }
}
