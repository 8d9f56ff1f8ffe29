//! The scripts and helpers keep the promises that other tests rely on.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use test_support::{run_isolated, skip, workspace_root};

/// A directory that serves as the cache and, holding only basic tools, as the whole `PATH`.
fn bare_machine(name: &str) -> PathBuf {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{}", std::process::id()));
    fs::create_dir_all(&dir).unwrap();
    let path = env::var_os("PATH").unwrap();
    for tool in ["flock", "mkdir", "rm", "sleep", "touch"] {
        let real = env::split_paths(&path).map(|bin| bin.join(tool)).find(|file| file.exists());
        symlink(real.unwrap(), dir.join(tool)).unwrap();
    }
    dir
}

fn peer_on(machine: &Path, name: &str) -> Command {
    let mut command = Command::new(workspace_root().join("scripts/peer"));
    command.arg(name).env("PATH", machine).env("XDG_CACHE_HOME", machine);
    command
}

#[test]
fn peer_names_the_absent_tool() {
    let machine = bare_machine("absent");
    let needs = [("mpich", "micromamba"), ("headers", "apt"), ("mpi4py", "pip"), ("pip-mpich", "pip")];
    for (name, tool) in needs {
        let output = peer_on(&machine, name).output().unwrap();
        assert_eq!(output.status.code(), Some(77), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("needs {tool}")));
    }
    assert_eq!(peer_on(&machine, "..").output().unwrap().status.code(), Some(2));
    fs::remove_dir_all(machine).unwrap();
}

#[test]
fn concurrent_peers_install_once() {
    let machine = bare_machine("concurrent");
    let installer = machine.join("micromamba");
    let script = "#!/bin/sh\necho run >>\"$XDG_CACHE_HOME/runs\"\nsleep 0.2\nmkdir \"$5\"\n";
    fs::write(&installer, script).unwrap();
    fs::set_permissions(&installer, fs::Permissions::from_mode(0o755)).unwrap();

    let runs = [(); 4].map(|()| peer_on(&machine, "mpich").stdout(Stdio::piped()).spawn().unwrap());
    for run in runs {
        let printed = String::from_utf8(run.wait_with_output().unwrap().stdout).unwrap();
        assert_eq!(Path::new(printed.trim()), machine.join("fabric-peers/mpich"));
    }
    assert_eq!(fs::read_to_string(machine.join("runs")).unwrap(), "run\n");
    fs::remove_dir_all(machine).unwrap();
}

#[test]
fn isolation_leaves_no_route_and_an_empty_dev_shm() {
    run_isolated(60, || {
        let routes = fs::read_to_string("/proc/net/route").unwrap();
        assert_eq!(routes.lines().skip(1).count(), 0, "{routes}");
        assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    });
}

#[test]
fn a_skip_shows_through_capture_and_fails_in_ci() {
    const NAME: &str = "a_skip_shows_through_capture_and_fails_in_ci";
    if env::var_os("SKIP_ON_PURPOSE").is_some() {
        return skip("no adapter");
    }
    for (ci, passes) in [("", true), ("true", false)] {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args([NAME, "--exact"]).env("SKIP_ON_PURPOSE", "1").env("CI", ci);
        let output = again.output().unwrap();
        assert_eq!(output.status.success(), passes);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(stderr.lines().any(|line| line == format!("SKIPPED: {NAME}: no adapter")));
    }
}
