//! Links the library as `libfabric.so.1`, with libfabric's symbol versions.
//!
//! A crate outside the workspace may name this as its own build script: see `docs/providers.md`.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    // Cargo runs this again when it is rebuilt, which a change to an included file causes too.
    println!("cargo::rerun-if-env-changed=CC");
    println!(r#"cargo::rustc-check-cfg=cfg(feature, values("own-providers"))"#);
    let variadic = write_out("variadic.c", include_str!("src/exports/variadic.c"));
    let wrappers = include_str!("src/exports/uncancellable.c");
    cc::Build::new()
        .file(variadic)
        .file(write_out("uncancellable.c", wrappers))
        .warnings_into_errors(true)
        .compile("rfabric_c");
    for (name, _) in wrappers.lines().filter_map(|line| line.strip_prefix("WRAP(")?.split_once(',')) {
        link(format!("-Wl,--wrap={name}"));
    }

    let versions = write_out("versions.map", include_str!("src/exports/versions.map"));
    link(format!("-Wl,--version-script={}", versions.display()));
    link("-Wl,-soname,libfabric.so.1");
    // MPIs unload their plug-ins, and the background thread and the exit hook must outlive that.
    link("-Wl,-z,nodelete");
    // The script is lld's, and names the functions of an optimized build.
    let has_own_linker = env::var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("-fuse-ld"));
    if env::var("OPT_LEVEL").is_ok_and(|level| level == "3") && !has_own_linker {
        link(format!("-Wl,-T,{}", write_out("start-up.ld", include_str!("src/exports/start-up.ld")).display()));
    }
    // GNU ld refuses named versions beside rustc's own list of exports. Rust ships lld everywhere,
    // but uses it unasked only on x86-64.
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch != "x86_64") {
        link(format!("-B{}", bundled_linkers().display()));
        link("-fuse-ld=lld");
    }
}

/// Sources are included and written out, because the package's directory need not be this file's.
fn write_out(name: &str, text: &str) -> PathBuf {
    let path = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join(name);
    std::fs::write(&path, text).expect("the build's directory is writable");
    path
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
