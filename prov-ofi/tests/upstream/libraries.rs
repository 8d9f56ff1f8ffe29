//! The libraries under test. Each is `None` once its absence has been reported as a skip.

use std::path::{Path, PathBuf};
use std::process::Command;

use fabric_core::Registry;
use prov_ofi::Library;

/// Upstream 2.6.
pub fn newest() -> Option<PathBuf> {
    Some(test_support::peer("mpich")?.join("lib/libfabric.so.1"))
}

/// The distribution's, which is 1.17 on Debian 12.
pub fn system() -> Option<PathBuf> {
    let path = PathBuf::from(format!("/usr/lib/{}-linux-gnu/libfabric.so.1", std::env::consts::ARCH));
    if !path.exists() || !Path::new("/usr/include/rdma/fabric.h").exists() {
        test_support::skip("libfabric-dev is not installed");
        return None;
    }
    Some(path)
}

/// `strict.c`, over the distribution's.
pub fn strict() -> Option<PathBuf> {
    system().map(|_| compile("strict", include_str!("strict.c")))
}

/// A shared library of the calling test's own.
pub fn compile(name: &str, source: &str) -> PathBuf {
    let test = std::thread::current().name().unwrap().replace("::", "-");
    let stem = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{test}-{name}"));
    let (c_file, library) = (stem.with_extension("c"), stem.with_extension("so"));
    // An isolated test comes here twice, and by then the first file may be mapped.
    let fresh = stem.with_extension("new");
    std::fs::write(&c_file, source).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&fresh).arg(c_file);
    assert!(cc.status().unwrap().success());
    std::fs::rename(fresh, &library).unwrap();
    library
}

pub fn registry(path: &Path) -> Registry {
    let mut registry = Registry::default();
    Library::load(path).unwrap().providers().into_iter().for_each(|provider| registry.add(provider).unwrap());
    registry
}
