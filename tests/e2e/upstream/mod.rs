//! Providers that are passed through to another libfabric.

mod command;
mod finding;
mod providers;

use std::path::{Path, PathBuf};
use std::process::Command;

use test_support::{isolated, peer, skip, succeeds, workspace_root};

use crate::c_programs::build_with;

/// conda-forge's 2.6, and the distribution's, which is 1.17 on Debian 12.
pub fn libraries() -> Option<[PathBuf; 2]> {
    let system = PathBuf::from(format!("/usr/lib/{}-linux-gnu/libfabric.so.1", std::env::consts::ARCH));
    if !system.exists() || !Path::new("/usr/include/rdma/fabric.h").exists() {
        skip("libfabric-dev is not installed");
        return None;
    }
    Some([peer("mpich")?.join("lib/libfabric.so.1"), system].map(|path| path.canonicalize().unwrap()))
}

/// The library in each line of a statistics file.
pub fn recorded_libraries(statistics: &Path) -> Vec<PathBuf> {
    let library = |line| {
        let record: serde_json::Value = serde_json::from_str(line).unwrap();
        Path::new(record["library"].as_str().expect(line).split_once(" at ").unwrap().1).canonicalize().unwrap()
    };
    std::fs::read_to_string(statistics).unwrap().lines().map(library).collect()
}

/// Builds a shared library from `source`.
fn compile(source: &Path, library: &Path, options: &[&str]) {
    succeeds(
        Command::new("cc").args(["-shared", "-fPIC", "-Wall", "-Werror", "-o"]).args([library, source]).args(options),
    );
}

/// Puts a stand-in for the provider `name` into `directory`, and gives the variable that finds it.
fn plug_in(directory: &Path, name: &str) -> String {
    let (source, named) = (workspace_root().join("tests/c/plug_in.c"), format!("-DNAME={name:?}"));
    let habit = match name {
        // tcp has fewer features than auto, which MPICH counts.
        "cxi" => "-UONLY_CONNECTED",
        "one_fabric" => "-DONE_FABRIC",
        // Open MPI can use tcp only below rxm, with or without rfabric.
        _ => "-DONLY_CONNECTED",
    };
    compile(&source, &directory.join("libstand-in-fi.so"), &[&named, habit, "-lfabric"]);
    format!("FI_PROVIDER_PATH={}", directory.display())
}

fn naming(library: &Path) -> String {
    format!("FI_RFABRIC_UPSTREAM={}", library.display())
}

/// `tests/c/search.c`.
struct Search(PathBuf);

/// What it has printed.
#[derive(Debug)]
struct Found {
    /// The providers in order, or the refusal.
    answer: String,
    libraries: Vec<PathBuf>,
    has_handlers: bool,
    errors: String,
}

impl Search {
    fn build() -> Option<Self> {
        build_with("search", "-O0").map(Self)
    }

    fn directory(&self) -> &Path {
        self.0.parent().unwrap()
    }

    /// `driver` is that of the host's device, and `hinted` the provider in the hints. Each may be empty.
    fn run(&self, driver: &str, variables: &[&str], hinted: &str) -> Found {
        let mut command = isolated(60);
        if !driver.is_empty() {
            command.arg(workspace_root().join("tests/c/device-host")).arg(driver);
        }
        // Cargo's own would have rfabric in it.
        command.env_remove("LD_LIBRARY_PATH").arg("env").args(variables).arg(&self.0);
        let (said, errors) = succeeds(command.args((!hinted.is_empty()).then_some(hinted)));
        let (libraries, rest): (Vec<_>, Vec<_>) = said.lines().partition(|line| line.starts_with('/'));
        let (handlers, answer): (Vec<_>, Vec<_>) = rest.into_iter().partition(|line| line.starts_with("a handler"));
        let libraries = libraries.into_iter().map(PathBuf::from).collect();
        Found { answer: answer.join("\n"), libraries, has_handlers: !handlers.is_empty(), errors }
    }
}
