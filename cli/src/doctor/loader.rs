//! Which libfabric a program will load, by asking the dynamic linker.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::finding::{Finding, Level};
use crate::Result;
use crate::run::library::{contains, is_rfabric};

const CHECK: &str = "program";
const SONAME: &str = "libfabric.so.1";

/// The file that a shell would start for `program`.
pub fn find(program: &Path) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let searched =
        std::env::split_paths(&path).filter(|_| program.components().count() == 1).map(|it| it.join(program));
    let as_given = if program.components().count() == 1 { Path::new(".").join(program) } else { program.to_owned() };
    let found = searched.chain([as_given]).find(|file| file.is_file());
    Ok(found.ok_or_else(|| format!("{} is no file, and is not in PATH", program.display()))?)
}

/// The linker's account of its searches, and the libraries that it has found, whose lines start with a tab.
struct Trace(String);

impl Trace {
    fn of(command: &mut Command) -> std::io::Result<Self> {
        let output = command.env("LD_DEBUG", "libs").env("LC_ALL", "C").env_remove("LD_DEBUG_OUTPUT").output()?;
        Ok(Self(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()))
    }

    /// The first libfabric, whose symbols win, and how it was found. There is no file if it is missing.
    fn libfabric(&self) -> Option<(Option<PathBuf>, String)> {
        let is_libfabric = |name: &str| name.rsplit('/').next().is_some_and(|file| file.starts_with("libfabric.so"));
        self.0.lines().filter_map(|line| line.strip_prefix('\t')).find_map(|line| {
            let line = line.rsplit_once(" (0x").map_or(line, |(names, _)| names);
            match line.split_once(" => ") {
                None => is_libfabric(line).then(|| (Some(line.into()), "LD_PRELOAD".to_owned())),
                Some((name, file)) => {
                    is_libfabric(name).then(|| ((file != "not found").then(|| file.into()), self.reason()))
                }
            }
        })
    }

    fn reason(&self) -> String {
        let last = self.0.rsplit_once(&format!("find library={SONAME}")).map_or("", |(_, rest)| rest);
        let search =
            last.lines().take_while(|line| !line.contains("find library=")).filter(|it| it.contains(" search ")).last();
        match search.and_then(|line| line.rsplit_once("\t(")).map(|(_, source)| source.trim_end_matches(')')) {
            Some("system search path") | None => "the system's search path".to_owned(),
            Some(source) => {
                source.replacen("RPATH from file", "the RPATH of", 1).replacen("RUNPATH from file", "the RUNPATH of", 1)
            }
        }
    }
}

/// What a plug-in with no search path of its own would get.
fn by_default() -> Option<(Option<PathBuf>, String)> {
    let mut preload = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    preload.push(format!(" {SONAME}"));
    let mut command = Command::new(std::env::current_exe().ok()?);
    Trace::of(command.env("LD_PRELOAD", preload).env("LD_TRACE_LOADED_OBJECTS", "1")).ok()?.libfabric()
}

pub fn examine(program: &Path) -> Finding {
    let name = program.display();
    let remedy = format!("start it with `rfabric run -- {name}`");
    let linked = match Trace::of(Command::new("ldd").arg(program)) {
        Ok(trace) => trace.libfabric(),
        Err(error) => return Level::Warning.finding(CHECK, format!("cannot run ldd: {error}")).remedy("install ldd"),
    };
    let mode = program.metadata().map_or(0, |metadata| std::os::unix::fs::MetadataExt::mode(&metadata));
    if linked.is_some() && mode & (libc::S_ISUID | libc::S_ISGID) != 0 {
        return Level::Warning
            .finding(
                CHECK,
                format!("{name} is set-user-ID or set-group-ID, so LD_PRELOAD and LD_LIBRARY_PATH may be ignored"),
            )
            .remedy("install rfabric as the system's libfabric, with `make install SHADOW=yes`");
    }
    // Upstream names FI_PROVIDER_PATH so in its own code, and its callers do not.
    if linked.is_none() && contains(program, "\0provider_path\0") && contains(program, "fi_getinfo") {
        return Level::Warning
            .finding(CHECK, format!("{name} has a libfabric built into it, which cannot be replaced"))
            .remedy("link it to the shared libfabric.so.1");
    }
    let (verb, level) = match linked {
        Some(_) => (format!("{name} loads"), Level::Warning),
        None => (
            format!("{name} is not linked to libfabric; a plug-in or module of it with no RPATH would load"),
            Level::Note,
        ),
    };
    match linked.or_else(by_default) {
        Some((Some(file), reason)) if is_rfabric(&file) => {
            Level::Ok.finding(CHECK, format!("{verb} rfabric, {}, by {reason}", file.display()))
        }
        Some((Some(file), reason)) => {
            level.finding(CHECK, format!("{verb} another libfabric, {}, by {reason}", file.display())).remedy(remedy)
        }
        Some((None, _)) => {
            Level::Problem.finding(CHECK, format!("{name} needs {SONAME}, which is not found")).remedy(remedy)
        }
        None => level.finding(CHECK, format!("{verb} none")).remedy(remedy),
    }
}
