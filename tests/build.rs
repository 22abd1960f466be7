//! Compiles the library that the suite preloads. The VM has no compiler, so the suite carries it.

use std::{env, path::Path, process::Command};

fn main() {
    const SOURCE: &str = "suite/support/posing.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    let library = Path::new(&env::var_os("OUT_DIR").unwrap()).join("posing.so");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wall", SOURCE, "-o"]);
    let status = compiler.arg(library).status().expect("cannot run cc");
    assert!(status.success(), "cc could not compile {SOURCE}");
}
