//! Compiles the BPF object with clang, and generates the Rust side of `bpf/layout.h`.

use std::{
    cell::RefCell,
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
    rc::Rc,
};

use bindgen::{
    FieldVisibilityKind,
    callbacks::{FieldInfo, ParseCallbacks},
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() {
    println!("cargo:rerun-if-changed=bpf");
    println!("cargo:rerun-if-env-changed=CLANG");
    if let Err(error) = build() {
        for line in error.to_string().lines() {
            println!("cargo::error={line}");
        }
    }
}

fn build() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    compile_programs(&out)?;
    generate_layouts(&out)
}

fn compile_programs(out: &Path) -> Result<()> {
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let target = match env::var("CARGO_CFG_TARGET_ENDIAN")?.as_str() {
        "big" => "bpfeb",
        _ => "bpfel",
    };
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    let output = Command::new(&clang)
        // v3 would spill half words to the stack: see `stack.h`.
        .args(["-target", target, "-mcpu=v2", "-O2", "-g"])
        .args(["-Wall", "-Wextra", "-Werror", "-fno-strict-aliasing"])
        .arg(format!("-I{}", env::var("DEP_BPF_INCLUDE")?))
        // Debian keeps <asm/types.h> here, where clang does not look for a BPF target.
        .arg(format!("-idirafter/usr/include/{arch}-linux-gnu"))
        .arg("-fdebug-compilation-dir=.")
        .args(["-c", "bpf/quicpath.bpf.c", "-o"])
        .arg(out.join("quicpath.bpf.o"))
        .output()
        .map_err(|error| format!("cannot run {clang}: {error}; install clang or set CLANG"))?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{clang} could not compile the BPF programs:\n{complaint}").into());
    }
    Ok(())
}

/// Notes the fields of `struct qp_stats` as bindgen meets them.
#[derive(Debug, Default, Clone)]
struct CounterNames(Rc<RefCell<Vec<String>>>);

impl ParseCallbacks for CounterNames {
    fn field_visibility(&self, field: FieldInfo<'_>) -> Option<FieldVisibilityKind> {
        if field.type_name == "qp_stats" {
            self.0.borrow_mut().push(field.field_name.into());
        }
        None
    }
}

fn generate_layouts(out: &Path) -> Result<()> {
    let names = CounterNames::default();
    let layouts = bindgen::builder()
        .header("bpf/layout.h")
        .allowlist_item("qp_.*|QP_.*")
        .derive_default(true)
        .derive_eq(true)
        .derive_hash(true)
        .parse_callbacks(Box::new(names.clone()))
        .generate()?;
    let pairs: Vec<String> = (names.0.borrow().iter())
        .map(|name| format!("({name:?}, self.{name})"))
        .collect();
    let source = format!(
        "{layouts}
        impl qp_stats {{
            /// Every counter with its name, in the order of the C structure.
            pub fn named(&self) -> [(&'static str, u64); {}] {{ [{}] }}
        }}",
        pairs.len(),
        pairs.join(", "),
    );
    Ok(fs::write(out.join("layout.rs"), source)?)
}
