//! Holds `src/sys` to the headers of libibverbs, librdmacm and the kernel.
//!
//! bindgen translates them. A generated program then has both declarations, and prints each difference.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use prov_verbs::sys::VerbsTable;

const HEADERS: [&str; 2] = ["/usr/include/infiniband/verbs.h", "/usr/include/rdma/rdma_cma.h"];

/// It repeats names of the others, and so is read apart.
const KERNEL_HEADER: &str = "/usr/include/rdma/rdma_user_cm.h";

const FILES: [&str; 6] = ["attributes", "cm", "constants", "functions", "objects", "work"];

/// What C leaves without a name, puts in a union or names by a macro.
const ELSEWHERE: [(&str, &str); 11] = [
    ("IBV_QPF_GRH_REQUIRED", "IB_UVERBS_QPF_GRH_REQUIRED"),
    ("ibv_event_element", "ibv_async_event__bindgen_ty_1"),
    ("ibv_target", "ibv_send_wr__bindgen_ty_2"),
    ("ibv_rdma_target", "ibv_send_wr__bindgen_ty_2__bindgen_ty_1"),
    ("ibv_atomic_target", "ibv_send_wr__bindgen_ty_2__bindgen_ty_2"),
    ("ibv_ud_target", "ibv_send_wr__bindgen_ty_2__bindgen_ty_3"),
    ("ibv_binding", "ibv_send_wr__bindgen_ty_4__bindgen_ty_1"),
    ("ibv_send_wr.bind_mw", "__bindgen_anon_2.bind_mw"),
    ("ibv_send_wr.imm_data", "__bindgen_anon_1.imm_data"),
    ("ibv_wc.imm_data", "__bindgen_anon_1.imm_data"),
    ("rdma_ucm_event_resp.param", "param.conn"),
];

/// The structures of which only the start is declared. The libraries allocate them, or fill no more.
const PREFIXES: &str =
    "ibv_ah ibv_comp_channel ibv_context ibv_cq ibv_device ibv_mw ibv_pd ibv_port_attr ibv_qp ibv_srq";

const PRELUDE: &str = r#"
fn size<S, T>(_: impl FnOnce(&S) -> *const T) -> usize { size_of::<T>() }
fn name<T>(_: impl FnOnce() -> T) -> String { plain(std::any::type_name::<T>()) }
fn function<S, T>(_: impl FnOnce(&S) -> *const T) -> String { Some(name(|| -> T { loop {} })).filter(|it| it.contains("fn(")).unwrap_or_default() }
fn plain(name: &str) -> String {
    ["probe::ours::", "probe::theirs::", "attributes::", "functions::", "objects::", "work::", "_compat_"].iter().fold(name.to_owned(), |name, part| name.replace(part, ""))
}
fn same<T: PartialEq + std::fmt::Debug>(what: &str, ours: T, theirs: T) {
    if ours != theirs { println!("{what}: {ours:?}, not {theirs:?}") }
}
"#;

fn in_c<'a>(ours: &str, otherwise: &'a str) -> &'a str {
    ELSEWHERE.iter().find(|(name, _)| *name == ours).map_or(otherwise, |found| found.1)
}

/// One statement for each constant, structure, field and function.
fn comparisons(source: &str) -> String {
    let (mut code, mut owner) = (String::new(), None);
    for line in source.lines() {
        let words: Vec<_> = line.split([' ', ':']).filter(|word| !word.is_empty()).collect();
        match (&words[..], owner) {
            (["pub", "const", name, ..], _) => {
                writeln!(code, "same({name:?}, ours::{name} as i64, theirs::{} as i64);", in_c(name, name))
            }
            (["pub", "struct" | "union", name, "{"], _) if !name.starts_with('$') => {
                let (_, theirs) = *owner.insert((*name, in_c(name, name)));
                let layout = |of: String| format!("std::alloc::Layout::new::<{of}>()");
                let [ours, theirs] = [format!("ours::{name}"), format!("theirs::{theirs}")].map(layout);
                match PREFIXES.split(' ').any(|prefix| prefix == *name) {
                    true => writeln!(code, "same({name:?}, {ours}.size().max({theirs}.size()), {theirs}.size());"),
                    false => writeln!(code, "same({name:?}, {ours}, {theirs});"),
                }
            }
            (["pub", field, ..], Some((name, theirs))) if !field.starts_with('_') => {
                let describe = |of: String, field: &str| {
                    let place = format!("|it: &{of}| &raw const it.{field}");
                    format!("(std::mem::offset_of!({of}, {field}), size({place}), function({place}))")
                };
                let path = format!("{name}.{field}");
                let [ours, theirs] = [
                    describe(format!("ours::{name}"), field),
                    describe(format!("theirs::{theirs}"), in_c(&path, field)),
                ];
                writeln!(code, "same({path:?}, {ours}, {theirs});")
            }
            (["}"], _) => {
                owner = None;
                Ok(())
            }
            _ => Ok(()),
        }
        .unwrap();
    }
    for (name, signature) in VerbsTable::signatures() {
        let arguments =
            if signature.contains("fn()") { String::new() } else { "_,".repeat(signature.split(',').count()) };
        let theirs = format!("name(|| theirs::{name} as unsafe extern \"C\" fn({arguments}) -> _)");
        writeln!(code, "same({name:?}, function(|it: &ours::VerbsTable| &raw const it.{name}), {theirs});").unwrap();
    }
    code
}

/// The differences of our declarations, after `edit`.
fn differences(edit: fn(String) -> String) -> Option<String> {
    if !HEADERS.iter().all(|header| Path::new(header).exists()) {
        test_support::skip("needs the headers of libibverbs-dev and librdmacm-dev");
        return None;
    }
    let [theirs, kernel] = [&HEADERS[..], &[KERNEL_HEADER]].map(|headers| {
        let builder =
            bindgen::builder().headers(headers.iter().copied()).prepend_enum_name(false).generate_comments(false);
        let builder = builder.allowlist_item("_?(ibv|IBV|ib_uverbs|rdma|RDMA)_.*").formatter(bindgen::Formatter::None);
        builder.generate().unwrap()
    });
    // The probe has no dependencies.
    let read = |file| {
        let source = std::fs::read_to_string(format!("{}/src/sys/{file}.rs", env!("CARGO_MANIFEST_DIR"))).unwrap();
        source.replace("#[derive(zerocopy", "// ")
    };
    let ours = edit(FILES.map(|file| format!("pub use {file}::*;\nmod {file} {{\n{}}}\n", read(file))).concat());
    let main = comparisons(&ours);
    assert!(main.lines().count() > 350, "the declarations were not all read");

    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(std::thread::current().name().unwrap());
    std::fs::create_dir_all(&directory).unwrap();
    let program = format!(
        "mod kernel {{ {kernel} }}\nmod theirs {{ pub use super::kernel::*; {theirs} }}\nmod ours {{\n{ours}}}\n{PRELUDE}\nfn main() {{ unsafe {{\n{main}}} }}"
    );
    std::fs::write(directory.join("probe.rs"), program).unwrap();
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    test_support::succeeds(
        rustc.args(["--edition=2021", "-Awarnings", "--out-dir"]).arg(&directory).arg(directory.join("probe.rs")),
    );
    Some(test_support::succeeds(&mut Command::new(directory.join("probe"))).0)
}

#[test]
fn our_declarations_agree_with_the_headers() {
    differences(|source| source).inspect(|found| assert_eq!(found, ""));
}

#[test]
fn each_kind_of_mistake_would_be_noticed() {
    let spoil = |source: String| {
        let mistakes = [
            ("IBV_QPS_SQD: u32 = 4", "IBV_QPS_SQD: u32 = 5"),
            ("pub _qp_type: u32", "pub _qp_type: [u32; 3]"),
            ("pub lid: u16", "pub lid: u8"),
            ("_before_poll_cq: [usize; 1]", "_before_poll_cq: [usize; 2]"),
            ("ibv_ack_cq_events(*mut ibv_cq, u32)", "ibv_ack_cq_events(*mut ibv_cq, u64)"),
        ];
        mistakes.into_iter().fold(source, |source, (right, wrong)| source.replace(right, wrong))
    };
    let Some(found) = differences(spoil) else { return };
    for what in ["IBV_QPS_SQD:", "ibv_send_wr:", "ibv_port_attr.lid:", "ibv_context_ops.poll_cq:", "ibv_ack_cq_events:"]
    {
        assert!(found.lines().any(|line| line.starts_with(what)), "{what}\n{found}");
    }
}
