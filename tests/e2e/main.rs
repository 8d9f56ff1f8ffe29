//! The release build of `libfabric.so.1`, as programs that we did not write meet it.

mod c_programs;
mod checkpoint;
mod clients;
mod differential;
mod exports;
mod guest;
mod mpi;
mod names;
mod open_mpi;
mod own_provider;
mod packaging;
mod rails;
mod run;
mod settings_page;
mod support_table;
mod upstream;
mod verbs;

use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The modules of mpi4py's suite that do the most with the fabric in the least time.
const PART_OF_MPI4PY: [&str; 5] =
    ["test_p2p_buf_matched", "test_p2p_obj", "test_msgzero", "test_cco_obj", "test_rma_nb"];
const TESTS_IN_PART: usize = 165;

fn library() -> PathBuf {
    test_support::release("libfabric.so")
}

/// An empty directory of the calling test's own.
fn scratch() -> PathBuf {
    let directory =
        PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(std::thread::current().name().unwrap().replace("::", "-"));
    let _ = std::fs::remove_dir_all(&directory);
    std::fs::create_dir_all(&directory).unwrap();
    directory
}

/// A command on loopback alone, with our library preloaded; the caller adds variables and a program.
fn preloaded(seconds: u32) -> Command {
    let mut command = test_support::isolated(seconds);
    command.arg("env").arg(format!("LD_PRELOAD={}", library().display()));
    command
}

/// Jobs that spin on every core take turns.
fn all_cores() -> MutexGuard<'static, ()> {
    static CORES: Mutex<()> = Mutex::new(());
    CORES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How many operations each endpoint that wrote to this statistics file sent by `route`.
fn sent_by(route: &str, statistics: &std::path::Path) -> Vec<u64> {
    let lines = std::fs::read_to_string(statistics).expect("our library recorded no traffic");
    let operations =
        |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["sent"][route]["operations"].as_u64();
    lines.lines().map(|line| operations(line).unwrap_or(0)).collect()
}

/// Checks a generated page of the manual, or with `RFABRIC_UPDATE_DOCS` set rewrites it.
fn expect_page(name: &str, text: &str) {
    let path = test_support::workspace_root().join("docs").join(name);
    if std::env::var_os("RFABRIC_UPDATE_DOCS").is_some() {
        std::fs::write(&path, text).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == text, "out of date: run this test with RFABRIC_UPDATE_DOCS=1");
}
