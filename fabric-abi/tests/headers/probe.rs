//! Finds out what a set of libfabric headers declares.
//!
//! bindgen translates them, with assertions that tie its layouts to clang's. A generated program
//! then prints each size, offset, type and value.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

const HEADERS: &[&str] = &["fabric", "fi_cm", "fi_collective", "fi_errno", "fi_ext", "fi_tagged", "fi_trigger"];

#[derive(Clone, Debug, Default)]
pub struct Declarations {
    pub structs: BTreeMap<String, Struct>,
    pub constants: BTreeMap<String, u64>,
}

#[derive(Clone, Debug)]
pub struct Struct {
    pub size: usize,
    pub align: usize,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub offset: usize,
    pub size: usize,
    pub type_name: String,
}

/// `type_name` without module paths.
pub fn unqualified(type_name: &str) -> String {
    let mut pieces: Vec<&str> = type_name.split("::").collect();
    let last = pieces.pop().unwrap();
    let in_name = |c: char| c.is_alphanumeric() || c == '_';
    pieces.iter().map(|piece| piece.trim_end_matches(in_name)).chain([last]).collect()
}

/// Everything in `include/rdma`. Macros that bindgen cannot evaluate are found only if `wanted`.
pub fn probe<'a>(include: &Path, wanted: impl Iterator<Item = &'a String>) -> Declarations {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    let run = format!("probe-{}-{}", std::process::id(), RUNS.fetch_add(1, Ordering::Relaxed));
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(run);
    fs::create_dir_all(&dir).unwrap();
    fs::write(dir.join("probe.rs"), program(&translate(include, wanted))).unwrap();

    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "-Awarnings", "--out-dir"]).arg(&dir).arg(dir.join("probe.rs"));
    assert!(rustc.status().unwrap().success());
    let output = Command::new(dir.join("probe")).output().unwrap();
    assert!(output.status.success());
    fs::remove_dir_all(dir).unwrap();
    parse(&String::from_utf8(output.stdout).unwrap())
}

fn translate<'a>(include: &Path, wanted: impl Iterator<Item = &'a String>) -> String {
    let mut source = String::new();
    for header in HEADERS {
        writeln!(source, "#include \"{}/rdma/{header}.h\"", include.display()).unwrap();
    }
    for name in wanted {
        let evaluated = format!("static const long long MACRO_{name} = {name};");
        writeln!(source, "#ifdef {name}\n{evaluated}\n#endif").unwrap();
    }
    let bindings = bindgen::builder()
        .header_contents("all.h", &source)
        .clang_args(["-w", &format!("-I{}", include.display())])
        .allowlist_type("fid?(_.*)?")
        .allowlist_var("(MACRO_)?FI_.*")
        .prepend_enum_name(false)
        .formatter(bindgen::Formatter::None)
        .generate();
    bindings.unwrap().to_string()
}

fn program(bindings: &str) -> String {
    let mut main = String::new();
    for item in syn::parse_file(bindings).unwrap().items {
        match item {
            syn::Item::Const(item) if matches!(*item.ty, syn::Type::Path(_)) => {
                writeln!(main, "constant!({});", item.ident).unwrap();
            }
            syn::Item::Struct(item) if item.ident.to_string().starts_with("fi") => {
                let names = item.fields.iter().map(|field| field.ident.as_ref().unwrap());
                let names: String = names.map(|name| format!(" {name}")).collect();
                writeln!(main, "layout!({}:{names});", item.ident).unwrap();
            }
            _ => {}
        }
    }
    format!("{bindings}\n{REPORTERS}\nfn main() {{\n{main}}}")
}

const REPORTERS: &str = r#"
fn describe<S, F>(_: fn(&S) -> &F) -> String {
    format!("{}\t{}", size_of::<F>(), std::any::type_name::<F>())
}
macro_rules! constant {
    ($name:ident) => { println!("constant\t{}\t{}", stringify!($name), $name as u64) };
}
macro_rules! layout {
    ($name:ident: $($field:ident)*) => {
        println!("struct\t{}\t{}\t{}", stringify!($name), size_of::<$name>(), align_of::<$name>());
        $(println!("field\t{}\t{}\t{}\t{}", stringify!($name), stringify!($field),
            std::mem::offset_of!($name, $field), describe(|it: &$name| &it.$field));)*
    };
}
"#;

fn parse(report: &str) -> Declarations {
    let mut found = Declarations::default();
    let number = |text: &str| text.parse::<usize>().unwrap();
    for line in report.lines() {
        match line.split('\t').collect::<Vec<_>>()[..] {
            ["constant", name, value] => {
                // The compiler's own evaluation comes last, and so prevails.
                let name = name.trim_start_matches("MACRO_");
                found.constants.insert(name.into(), value.parse().unwrap());
            }
            ["struct", name, size, align] => {
                let layout = Struct { size: number(size), align: number(align), fields: vec![] };
                found.structs.insert(name.into(), layout);
            }
            ["field", parent, name, offset, size, type_name] => {
                found.structs.get_mut(parent).unwrap().fields.push(Field {
                    name: name.into(),
                    offset: number(offset),
                    size: number(size),
                    type_name: unqualified(type_name),
                });
            }
            _ => panic!("the probe printed {line:?}"),
        }
    }
    found
}
