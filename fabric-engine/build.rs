//! Compiles the arithmetic of C's `long double`, a type that Rust does not have.

fn main() {
    println!("cargo::rerun-if-changed=src/atomic/long_double.c");
    cc::Build::new().file("src/atomic/long_double.c").warnings_into_errors(true).compile("rfabric_long_double");
}
