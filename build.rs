//! Links the library as `libfabric.so.1`, with libfabric's symbol versions.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src/exports/variadic.c");
    println!("cargo::rerun-if-changed=src/exports/versions.map");
    cc::Build::new().file("src/exports/variadic.c").warnings_into_errors(true).compile("rfabric_variadic");

    let root = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets it"));
    link(format!("-Wl,--version-script={}", root.join("src/exports/versions.map").display()));
    link("-Wl,-soname,libfabric.so.1");
    // MPIs unload their plug-ins, and the background thread and the exit hook must outlive that.
    link("-Wl,-z,nodelete");
    // GNU ld refuses named versions beside rustc's own list of exports. Rust ships lld everywhere,
    // but uses it unasked only on x86-64.
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch != "x86_64") {
        link(format!("-B{}", bundled_linkers().display()));
        link("-fuse-ld=lld");
    }
}

fn link(argument: impl AsRef<str>) {
    println!("cargo::rustc-link-arg-cdylib={}", argument.as_ref());
}

fn bundled_linkers() -> PathBuf {
    let rustc = env::var_os("RUSTC").expect("cargo sets it");
    let sysroot = Command::new(rustc).args(["--print", "sysroot"]).output().expect("rustc runs").stdout;
    let host = env::var("HOST").expect("cargo sets it");
    [String::from_utf8_lossy(&sysroot).trim(), "lib/rustlib", &host, "bin/gcc-ld"].iter().collect()
}
