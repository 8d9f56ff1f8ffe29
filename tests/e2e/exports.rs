//! The symbols.

use std::process::Command;

use test_support::succeeds;

fn symbols(library: &std::path::Path) -> Vec<String> {
    let (listing, _) = succeeds(Command::new("nm").args(["-D", "--defined-only"]).arg(library));
    let mut names: Vec<_> = listing
        .lines()
        .filter(|line| line.contains(" T "))
        .filter_map(|line| line.split(' ').next_back())
        .map(str::to_owned)
        .collect();
    names.sort();
    names
}

#[test]
fn they_are_upstreams_and_our_headers() {
    let (dynamic, _) = succeeds(Command::new("readelf").arg("-d").arg(crate::library()));
    assert!(dynamic.contains("soname: [libfabric.so.1]"), "{dynamic}");

    let (versioned, own): (Vec<_>, Vec<_>) =
        symbols(&crate::library()).into_iter().partition(|name| name.contains('@'));
    let header = include_str!("../../include/rfabric.h");
    assert!(!own.is_empty() && own.iter().all(|name| header.contains(&format!("{name}("))), "{own:?}");
    let (of_main, versioned): (Vec<_>, Vec<_>) = versioned.into_iter().partition(|name| name.ends_with("_1.10"));
    assert_eq!(of_main, ["fi_dupinfo@FABRIC_1.10", "fi_freeinfo@FABRIC_1.10", "fi_getinfo@FABRIC_1.10"]);
    assert_eq!(versioned.len(), 36);
    let Some(prefix) = test_support::peer("mpich") else { return };
    assert_eq!(versioned, symbols(&prefix.join("lib/libfabric.so.1")));
}
