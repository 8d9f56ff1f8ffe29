//! What is installed or published, used where the checkout cannot be seen.

use std::path::{Path, PathBuf};
use std::process::Command;

use test_support::{isolated, peer, skip, succeeds, target_directory, workspace_root};

use crate::clients::has_debians_tools;
use crate::run::{build_two_ranks, summaries};
use crate::{all_cores, library};

/// Lies outside the checkout, as `scratch` does not.
fn elsewhere() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}

fn make(target: &str, variables: &[(&str, &Path)]) -> Command {
    let mut make = Command::new("make");
    make.args(["--silent", target]).current_dir(workspace_root()).env_remove("MAKEFLAGS");
    make.arg(format!("BUILD={}", library().parent().unwrap().display()));
    make.args(variables.iter().map(|(name, value)| format!("{name}={}", value.display())));
    make
}

fn files_under(directory: &Path) -> Vec<String> {
    let (listing, _) = succeeds(Command::new("find").arg(directory).args(["!", "-type", "d", "-printf", "%P\n"]));
    listing.lines().map(str::to_owned).collect()
}

/// A shell script in `directory`, for which the checkout and its builds are gone.
fn without_checkout(directory: &Path, script: &str) -> Command {
    let hide = r#"mount -t tmpfs tmpfs "$TARGET"; mount -t tmpfs tmpfs "$CHECKOUT""#;
    let mut command = isolated(300);
    command.args(["sh", "-ec", &format!("{hide}\n{script}")]).current_dir(directory);
    command.env("CHECKOUT", workspace_root()).env("TARGET", target_directory()).env_remove("LD_LIBRARY_PATH");
    command
}

/// `setup` must put the command in the `PATH`.
fn runs_fi_info_and_an_mpi_job(directory: &Path, setup: &str) {
    let Some(mpich) = peer("pip-mpich").filter(|_| has_debians_tools()) else { return };
    build_two_ranks(&mpich, directory);
    let script = format!(
        r#"{setup}
        fi_info -l | grep -c '^auto:' || :
        rfabric run -- fi_info | grep -m 1 provider:
        MPIR_CVAR_NOLOCAL=1 rfabric run --stats --json -- "$0" -n 2 ./two_ranks"#
    );
    let _turn = all_cores();
    let (said, errors) = succeeds(without_checkout(directory, &script).arg(mpich.join("bin/mpiexec")));
    assert_eq!((&*said, summaries(&errors)), ("0\nprovider: auto\n2 ranks agree\n", vec![(2, "shm".to_owned())]));
}

#[test]
fn the_installed_tree_works_and_can_be_removed() {
    let directory = elsewhere();
    let prefix = directory.path().join("prefix");
    succeeds(&mut make("install", &[("PREFIX", &prefix)]));
    let files = files_under(&prefix);
    for file in ["share/man/man1/rfabric.1", "share/bash-completion/completions/rfabric", "share/doc/rfabric/README.md"]
    {
        assert!(files.iter().any(|installed| installed == file), "{files:?}");
    }
    assert!(!files.iter().any(|file| file.starts_with("lib/libfabric")), "{files:?}");
    runs_fi_info_and_an_mpi_job(directory.path(), "PATH=$PWD/prefix/bin:$PATH");

    let script = r#"printf '#include <rfabric.h>\nint main(void) { return *rfabric_last_error(); }\n' >empty.c
        cc empty.c $(PKG_CONFIG_PATH=prefix/lib/pkgconfig pkg-config --cflags --libs rfabric) && ./a.out"#;
    succeeds(&mut without_checkout(directory.path(), script));

    // A client's build asks pkg-config for libfabric, or is given a prefix.
    let script = r#"printf '#include <rdma/fabric.h>\nint main(void) { return fi_version() != FI_VERSION(2, 6); }\n' >new.c
        ofi=$PWD/prefix/lib/rfabric; export PKG_CONFIG_PATH=$ofi/pkgconfig
        cc new.c $(pkg-config --cflags --libs 'libfabric >= 2.6') && ./a.out
        test -r $ofi/include/rdma/fabric.h -a -r $ofi/include/rfabric.h -a -r $ofi/lib/pkgconfig/libfabric.pc
        cc new.c -I$ofi/include -L$ofi/lib -Wl,-rpath,$ofi/lib -lfabric && ./a.out"#;
    succeeds(&mut without_checkout(directory.path(), script));

    std::fs::write(prefix.join("share/man/man1/rfabric-of-another.1"), "").unwrap();
    succeeds(&mut make("uninstall", &[("PREFIX", &prefix)]));
    assert_eq!(files_under(&prefix), ["share/man/man1/rfabric-of-another.1"]);
}

#[test]
fn it_shadows_only_when_asked_and_replaces_no_other_libfabric() {
    let directory = elsewhere();
    let link = directory.path().join("opt/my tools/lib/libfabric.so.1");
    let make = |target, shadow| {
        let variables =
            [("DESTDIR", directory.path()), ("PREFIX", Path::new("/opt/my tools/")), ("SHADOW", Path::new(shadow))];
        let output = make(target, &variables).output().unwrap();
        if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
    };
    make("install", "Yes").unwrap();
    assert!(std::fs::read(&link).unwrap() == std::fs::read(library()).unwrap());
    make("install", "no").unwrap();
    assert!(!link.is_symlink());
    assert!(make("install", "perhaps").unwrap_err().contains("SHADOW is 'perhaps'"));

    make("install", "yes").unwrap();
    std::fs::remove_file(&link).and_then(|()| std::fs::write(&link, "another")).unwrap();
    assert!(make("install", "yes").unwrap_err().contains("is another libfabric"));
    make("uninstall", "no").unwrap();
    assert_eq!(files_under(directory.path()), ["opt/my tools/lib/libfabric.so.1"]);
    assert!(make("uninstall", "no").unwrap_err().contains("is not installed"));
}

#[test]
fn the_debian_package_works() {
    if Command::new("dpkg-shlibdeps").arg("--version").output().is_err() {
        return skip("needs dpkg-dev");
    }
    let directory = elsewhere();
    let (package, _) = succeeds(&mut make("deb", &[("OUT", directory.path())]));
    let (depends, _) = succeeds(Command::new("dpkg-deb").args(["--field", package.trim_end(), "Depends"]));
    assert!(depends.contains("libc6 (>= "), "{depends}");
    // A database of its own leaves this system's alone, and has none of the dependencies.
    let setup = "mkdir -p root/var/lib/dpkg; PATH=$PWD/root/usr/bin:$PATH:/usr/sbin:/sbin
        dpkg --root=root --log=log --force-depends --install rfabric_*.deb >said 2>&1 || cat said";
    runs_fi_info_and_an_mpi_job(directory.path(), setup);
}

/// A repository with the checkout's files as they are now.
fn repository(directory: &Path) -> PathBuf {
    let script = r#"mkdir "$0"; git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -x -C "$0"
        cd "$0"; git init -q; git add -A; git -c user.name=test -c user.email=test@example.invalid commit -qm copy"#;
    let repository = directory.join("repository");
    succeeds(Command::new("sh").args(["-ec", script]).arg(&repository).current_dir(workspace_root()));
    repository
}

fn cargo(directory: &Path) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(directory).env("CARGO_TARGET_DIR", directory.join("target")).env("CARGO_PROFILE_DEV_DEBUG", "0");
    cargo
}

#[test]
#[ignore = "builds everything afresh; make test-full runs it"]
fn cargo_installs_a_command_that_can_bench() {
    let (directory, _turn) = (elsewhere(), all_cores());
    let repository = repository(directory.path());
    let url = format!("file://{}", repository.display());
    succeeds(cargo(directory.path()).args(["install", "--locked", "--root", "root", "--git", &url, "rfabric-cli"]));
    [repository, directory.path().join("target")].iter().try_for_each(std::fs::remove_dir_all).unwrap();
    let (table, _) = succeeds(&mut without_checkout(directory.path(), "root/bin/rfabric bench"));
    assert_eq!(["\ntcp ", "\nshm "].map(|provider| table.matches(provider).count()), [8, 8], "{table}");
}

#[test]
#[ignore = "builds everything afresh; make test-full runs it"]
fn a_new_crate_runs_the_readmes_example() {
    let (directory, _turn) = (elsewhere(), all_cores());
    let (url, project) = (format!("file://{}", repository(directory.path()).display()), directory.path().join("hello"));
    succeeds(cargo(directory.path()).args(["new", "--vcs", "none", "hello"]));
    let example = include_str!("../../README.md").split("```rust\n").nth(1).unwrap().split("```").next().unwrap();
    std::fs::write(project.join("src/main.rs"), example).unwrap();
    succeeds(cargo(&project).args(["add", "rfabric", "--git", &url]));
    succeeds(cargo(&project).arg("build"));
    assert_eq!(succeeds(&mut without_checkout(&project, "target/debug/hello")).0, "hello\n");
}

#[test]
#[ignore = "builds everything afresh; make test-full runs it"]
fn every_crate_can_be_packaged() {
    let (directory, _turn) = (elsewhere(), all_cores());
    let repository = repository(directory.path());
    let (_, said) = succeeds(cargo(&repository).args(["package", "--workspace", "--locked"]));
    assert!(
        ["rfabric", "rfabric-cli", "rfabric-shim"].iter().all(|name| said.contains(&format!("Verifying {name} v"))),
        "{said}"
    );
}
