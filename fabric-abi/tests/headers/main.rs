//! Holds the declarations of `fabric-abi` and the values of `fabric-core` to libfabric's headers.

mod compare;
mod history;
mod ours;
mod probe;

use std::path::Path;

use compare::differences;
use fabric_abi::{Abi, cq_err_entry_size, mr_attr_size};
use probe::{Declarations, probe};

fn hold_to(include: &Path) {
    if !include.join("rdma/fabric.h").exists() {
        return test_support::skip(format!("no libfabric headers in {}", include.display()));
    }
    let ours = ours::declarations();
    let theirs = probe(include, ours.constants.keys());
    let [major, minor] = ["FI_MAJOR_VERSION", "FI_MINOR_VERSION"].map(|it| theirs.constants[it]);
    let release = (major as u32, minor as u32);

    // The main branch still has the number of the last release.
    let is_main = theirs.constants.contains_key("FI_XPU");

    let mut unexplained = differences(&ours, &theirs);
    let mut mistaken = Vec::new();
    for explained in history::differences_from(release, is_main) {
        let before = unexplained.len();
        unexplained.retain(|found| found.split(':').next() != Some(&explained));
        if unexplained.len() == before && history::EXACT.contains(&release) {
            mistaken.push(explained);
        }
    }
    assert!(
        unexplained.is_empty() && mistaken.is_empty(),
        "against {release:?}\nunexplained: {unexplained:#?}\nexplained but absent: {mistaken:#?}"
    );

    let size = |name: &str| theirs.structs[name].size;
    let abi = Abi {
        info: size("fi_info"),
        tx_attr: size("fi_tx_attr"),
        ep_attr: size("fi_ep_attr"),
        domain_attr: size("fi_domain_attr"),
    };
    let api_version = release.0 << 16 | release.1;
    assert_eq!(if is_main { Abi::V1_10 } else { Abi::of_release(api_version) }, abi);
    assert_eq!(cq_err_entry_size(api_version), size("fi_cq_err_entry"));
    assert_eq!(mr_attr_size(api_version), size("fi_mr_attr"));
}

#[test]
fn agrees_with_the_installed_headers() {
    hold_to(Path::new("/usr/include"));
}

#[test]
fn agrees_with_the_headers_of_2_1() {
    if let Some(prefix) = test_support::peer("headers") {
        hold_to(&prefix.join("usr/include"));
    }
}

#[test]
#[ignore = "needs LIBFABRIC_INCLUDE, a directory that holds rdma/fabric.h"]
fn agrees_with_the_headers_given() {
    hold_to(Path::new(&std::env::var_os("LIBFABRIC_INCLUDE").expect("LIBFABRIC_INCLUDE is set")));
}

/// The sizes are those that each release's headers give on 64-bit Linux.
#[test]
fn every_abi_has_its_released_sizes() {
    let released = [
        (Abi::V1_0, [112, 72, 80, 120]),
        (Abi::V1_1, [112, 72, 96, 184]),
        (Abi::V1_2, [120, 72, 96, 184]),
        (Abi::V1_3, [120, 80, 96, 192]),
        (Abi::V1_7, [120, 80, 96, 200]),
        (Abi::V1_8, [120, 80, 96, 208]),
        (Abi::V1_9, [120, 80, 96, 224]),
        (Abi::V1_10, [120, 80, 104, 232]),
    ];
    for (abi, sizes) in released {
        assert_eq!([abi.info, abi.tx_attr, abi.ep_attr, abi.domain_attr], sizes);
    }
    let api = |(major, minor): (u32, u32)| major << 16 | minor;
    let versions = [(1, 4), (1, 5), (1, 18), (1, 19), (1, 20), (1, 21), (1, 22), (2, 0)].map(api);
    assert_eq!(versions.map(cq_err_entry_size), [72, 80, 80, 80, 88, 88, 88, 88]);
    assert_eq!(versions.map(mr_attr_size), [48, 64, 80, 88, 88, 88, 96, 112]);
}

#[test]
fn each_kind_of_mistake_is_noticed() {
    let Some(prefix) = test_support::peer("headers") else { return };
    let ours = ours::declarations();
    let theirs = probe(&prefix.join("usr/include"), ours.constants.keys());
    let known = differences(&ours, &theirs);
    let notices = |expected: &str, mistake: fn(&mut Declarations)| {
        let mut wrong = ours.clone();
        mistake(&mut wrong);
        let mut found = differences(&wrong, &theirs);
        found.retain(|difference| !known.contains(difference));
        assert!(found.iter().any(|it| it.starts_with(expected)), "{expected} among {found:?}");
    };
    fn fields<'a>(all: &'a mut Declarations, name: &str) -> &'a mut Vec<probe::Field> {
        &mut all.structs.get_mut(name).unwrap().fields
    }

    notices("value FI_TAGGED", |all| *all.constants.get_mut("FI_TAGGED").unwrap() <<= 1);
    notices("extra FI_TAGED", |all| _ = all.constants.insert("FI_TAGED".into(), 8));
    notices("missing fi_msg", |all| _ = all.structs.remove("fi_msg"));
    notices("missing fi_msg.data", |all| _ = fields(all, "fi_msg").pop());
    notices("size fid_fabric", |all| all.structs.get_mut("fid_fabric").unwrap().size -= 4);
    notices("field fi_info.mode", |all| fields(all, "fi_info")[2].offset += 8);
    notices("field fi_info.flags", |all| fields(all, "fi_info")[2].name = "flags".into());
    notices("field fi_ops_cq.read", |all| {
        let read = &mut fields(all, "fi_ops_cq")[1];
        read.type_name = read.type_name.replace("isize", "i32");
    });
}
