//! `rfabric run`: an unmodified program on our library.

pub mod library;
mod summary;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use clap::Args;
use rfabric::raw::settings::{NameFilter, STATISTICS};
use rfabric::raw::suspension::control::ENABLED as CONTROL;
use rfabric::upstream::{self, Device};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use signal_hook::consts::SIGCHLD;

use crate::Result;
use crate::job::roster::{Root, Roster};
use crate::job::schedule::Schedule;
use crate::job::{criu, remote_shell, streams, supervision};

const EXAMPLES: &str = "Examples:
  rfabric run -- fi_info
  rfabric run --stats -- mpiexec -n 4 ./program
  rfabric run --checkpoint-every 30m saved -- mpiexec -n 4 ./program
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
    /// Checkpoint the job this often, such as 30m, to DIR
    #[arg(long, num_args = 2, value_names = ["TIME", "DIR"])]
    checkpoint_every: Vec<OsString>,
    /// Checkpoint the job on this signal, such as USR1; DIR is that of --checkpoint-every unless given
    #[arg(long, num_args = 1..=2, value_names = ["SIGNAL", "DIR"])]
    checkpoint_on: Vec<OsString>,
    /// Have MPICH reach other hosts through this command, such as ssh, so that the job can be checkpointed
    #[arg(long, value_name = "COMMAND")]
    remote_shell: Option<String>,
    #[command(flatten)]
    criu: criu::Choice,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]).env("LD_PRELOAD", library::preload(options.library.as_deref())?);
    if upstream::SETTING.text().is_none() {
        command.envs(library::displaced().map(|library| (upstream::SETTING.name, library)));
    }
    if let Some(names) = &options.provider {
        let mut checked = NameFilter::parse(names).names().to_vec();
        checked.retain(|name| !crate::upstream::may_exist(name));
        crate::check_provider_names(&rfabric::registry(), &checked)?;
        command.env("FI_PROVIDER", names);
    }
    choose_libfabric_in_mpi(&mut command, options.provider.clone().or_else(|| std::env::var("FI_PROVIDER").ok()));
    let cannot_start = |error: io::Error| {
        crate::output::remark(format_args!("rfabric: cannot run {:?}: {error}", options.command[0]));
        ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    };
    if std::env::var_os(CONTROL.name).is_none() {
        command.env(CONTROL.name, "1");
    }
    let schedule = Schedule::of_run(&options.checkpoint_every, &options.checkpoint_on, &options.criu)?;
    // The signal that asks for a checkpoint may go to this whole process group, and must not end the job first.
    let is_apart = schedule.as_ref().is_some_and(|schedule| schedule.signal.is_some()) || supervision::should_detach();
    if is_apart {
        supervision::detach(&mut command);
    }
    let mut standard = streams::present("self");
    // Nothing would stop it from reading what is typed for others.
    if is_apart && supervision::is_in_background() {
        command.stdin(Stdio::null());
        standard[0] = None;
    }
    command.env(streams::VARIABLE, serde_json::to_string(&standard)?);
    if !options.stats && schedule.is_none() && options.remote_shell.is_none() {
        return Ok(cannot_start(command.exec()));
    }

    let statistics = options.stats.then(summary::Record::prepare).transpose()?;
    command.envs(statistics.as_ref().map(|record| (STATISTICS.name, record.path())));
    let roster = Roster::create(options.remote_shell.as_deref())?;
    let _helper = options.remote_shell.is_some().then(|| remote_shell::offer(&mut command, &roster)).transpose()?;
    let mut signals = supervision::signals(schedule.as_ref(), [SIGCHLD])?;
    let timer = schedule.map(Schedule::start).transpose()?;
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => return Ok(cannot_start(error)),
    };
    roster.add(None, Root::of(child.id() as i32)?)?;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        for origin in signals.wait().filter(|origin| origin.signal != SIGCHLD) {
            match (Signal::from_named_raw(origin.signal), origin.process) {
                (Some(signal), Some(_)) => _ = kill_process(Pid::from_child(&child), signal),
                (Some(signal), None) if is_apart => _ = kill_process_group(Pid::from_child(&child), signal),
                // Those of the terminal have reached the program already.
                _ => {}
            }
        }
    };
    drop(timer);
    if let Some(Err(error)) = statistics.map(|record| record.summarize(options.json)) {
        crate::output::remark(format_args!("rfabric: cannot give the summary: {error}"));
    }
    Ok(supervision::exit_like(status))
}

/// Left alone, most builds of an MPI prefer another network library, and never call ours.
fn choose_libfabric_in_mpi(command: &mut Command, providers: Option<String>) {
    let filter = NameFilter::parse(&providers.unwrap_or_default());
    let names = if filter.excludes() {
        Vec::new()
    } else {
        filter.names().iter().map(|name| upstream::without_prefix(name)).collect()
    };
    // auto has tcp's addresses.
    let is_left = |name: &&str| !(filter.lists(name) || *name == "auto" && filter.lists("tcp"));
    let usual = ["auto", "verbs", "tcp"].into_iter().find(is_left).unwrap_or("auto");
    // Open MPI takes the first answer that its list has, and those for such a device come first.
    let devices = if upstream::is_off() { Vec::new() } else { Device::survey() };
    let usual = Vec::from_iter(devices.iter().flat_map(Device::providers).copied().filter(is_left).chain([usual]));
    let included = if names.is_empty() { usual } else { names }.join(",").to_ascii_lowercase();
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
