//! Which library is loaded, and when.

use std::path::Path;
use std::process::Command;

use test_support::{isolated, succeeds};

use super::{Search, compile, libraries, naming, plug_in};

const OURS: &str = "auto tcp shm tcp;ofi_rxm sockets udp;ofi_rxd";

#[test]
fn it_is_never_mapped_unless_it_is_needed() {
    let (Some(search), Some([_, debian])) = (Search::build(), libraries()) else { return };
    for (driver, variable, hinted) in [
        ("", "FI_PROVIDER=", ""),
        ("", "FI_PROVIDER=tcp;ofi_rxm", ""),
        ("", "FI_PROVIDER=^psm3", "shm"),
        ("", "FI_PROVIDER_PATH=/opt", ""),
        ("mlx5_core", "FI_PROVIDER=", ""),
        ("efa", "FI_PROVIDER=auto", ""),
        ("efa", "FI_PROVIDER=^efa", ""),
        ("cxi", "FI_PROVIDER=", "tcp"),
        ("cxi", "FI_RFABRIC_UPSTREAM= None", ""),
    ] {
        let found = search.run(driver, &[&naming(&debian), variable], hinted);
        let is_untouched = found.libraries.is_empty() && !found.has_handlers && found.errors.is_empty();
        assert!(is_untouched && !found.answer.contains("fi_getinfo"), "{driver} {variable} {hinted}: {found:?}");
    }
    assert_eq!(search.run("", &["FI_PROVIDER=tcp"], "psm3").libraries, [""; 0].map(Path::new));
    let needed = search.run("", &[&naming(&debian)], "psm3");
    assert!(needed.libraries == [debian] && needed.has_handlers, "{needed:?}");
}

#[test]
fn it_is_the_one_that_the_program_would_have_loaded() {
    let (Some(search), Some([conda, debian])) = (Search::build(), libraries()) else { return };
    let (lib, ours) = (conda.parent().unwrap(), search.directory().join("libfabric.so.1"));
    for (variable, expected) in [
        // The program's RUNPATH has rfabric, which is passed over.
        ("LD_LIBRARY_PATH=".to_owned(), &debian),
        (format!("LD_LIBRARY_PATH={}:/nowhere:{}", search.directory().display(), lib.display()), &conda),
        (format!("LD_PRELOAD={} {}", ours.display(), conda.display()), &conda),
        (naming(&conda), &conda),
        (format!("FI_RFABRIC_UPSTREAM= {} ", lib.parent().unwrap().display()), &conda),
    ] {
        let found = search.run("", &[&variable], "upstream:tcp;ofi_rxm");
        assert!(
            found.answer == "upstream:tcp;ofi_rxm" && found.libraries == [expected.clone()],
            "{variable}: {found:?}"
        );
    }
}

/// As a vendor's package installs it, with a file in /etc/ld.so.conf.d.
#[test]
fn one_in_the_linkers_cache_comes_before_the_systems() {
    let (Some(search), Some([_, debian])) = (Search::build(), libraries()) else { return };
    let vendors = search.directory().join("vendor/libfabric.so.1");
    std::fs::create_dir(vendors.parent().unwrap()).unwrap();
    std::fs::copy(debian, &vendors).unwrap();
    let script = r#"mount -t tmpfs tmpfs /var/cache; /sbin/ldconfig -X -C cache -f /dev/null "$PWD/vendor"
        mount --bind cache /etc/ld.so.cache; env -u LD_LIBRARY_PATH ./search upstream:tcp"#;
    let (said, _) = succeeds(isolated(60).current_dir(search.directory()).args(["sh", "-ec", script]));
    assert_eq!(said.lines().nth(1), vendors.canonicalize().unwrap().to_str(), "{said}");
}

#[test]
fn what_is_no_other_libfabric_is_refused_by_name() {
    let (Some(search), Some([_, debian])) = (Search::build(), libraries()) else { return };
    let file = |name: &str| search.directory().join(name);
    std::fs::copy(crate::library(), file("copy.so")).unwrap();
    for (name, source) in [("other", "int other;"), ("old", "int fi_version(void) { return 1 << 16 | 9; }")] {
        std::fs::write(file("source.c"), source).unwrap();
        compile(&file("source.c"), &file(name), &[]);
    }
    std::fs::write(file("client.c"), "int fi_version(void); int client(void) { return fi_version(); }").unwrap();
    compile(&file("client.c"), &file("client"), &["-lfabric"]);
    for (library, says) in [
        (file("absent"), "cannot be found"),
        ("/etc".into(), "is a directory with no libfabric.so.1"),
        (file("source.c"), "cannot be loaded"),
        (file("other"), "does not export fi_version"),
        (file("client"), "is no libfabric, but is linked against one"),
        (file("old"), "is libfabric 1.9"),
        (file("libfabric.so.1"), "is rfabric itself"),
        (file("copy.so"), "is rfabric itself"),
    ] {
        let (found, says) =
            (search.run("", &[&naming(&library)], "efa"), format!("FI_RFABRIC_UPSTREAM {library:?} {says}"));
        assert!(found.answer.contains(&says) && found.errors.matches(&says).count() == 1, "{found:?}");
    }
    let found = search.run("", &["FI_RFABRIC_UPSTREAM=none", "FI_PROVIDER=upstream:tcp"], "");
    assert!(
        found.errors.contains("\"none\" lets no provider be passed through") && found.libraries.is_empty(),
        "{found:?}"
    );

    let script = r#"mount --bind /dev/null "$0"; env -u LD_LIBRARY_PATH FI_PROVIDER=efa ./search"#;
    let (_, errors) = succeeds(isolated(60).current_dir(search.directory()).args(["sh", "-ec", script]).arg(debian));
    assert!(errors.contains("no other libfabric.so.1 is on the program's search path"), "{errors}");
}

#[test]
fn a_library_that_calls_rfabric_back_starts_no_recursion() {
    let Some(search) = Search::build() else { return };
    let (source, wrapper) = (search.directory().join("wrapper.c"), search.directory().join("wrapper.so"));
    let text = r#"#include <dlfcn.h>
        #define PASS_ON(name) long name(long a, long b, long c, long d, long e, long f) { \
            long (*next)() = dlsym(dlopen("libfabric.so.1", RTLD_NOW), #name); return next(a, b, c, d, e, f); }
        PASS_ON(fi_version) PASS_ON(fi_getinfo) PASS_ON(fi_freeinfo) PASS_ON(fi_dupinfo) PASS_ON(fi_fabric) PASS_ON(fi_strerror)"#;
    std::fs::write(&source, text).unwrap();
    succeeds(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&wrapper, &source]));
    let found = search.run("", &[&naming(&wrapper), "FI_PROVIDER=upstream:tcp"], "");
    assert!(found.errors.contains("has called rfabric back") && found.answer.contains("[FI_ENODATA]"), "{found:?}");
}

#[test]
fn the_offers_for_a_device_come_first_and_alone() {
    let (Some(search), Some([conda, _])) = (Search::build(), libraries()) else { return };
    let (library, plug_in) = (naming(&conda), plug_in(search.directory(), "cxi"));
    for (variable, expected) in [
        ("FI_PROVIDER=", format!("upstream:cxi {OURS}")),
        ("FI_PROVIDER=^auto", format!("upstream:cxi {}", OURS.strip_prefix("auto ").unwrap())),
        ("FI_PROVIDER=shm, CXI", "upstream:cxi shm".to_owned()),
        ("FI_PROVIDER=cxi", "upstream:cxi".to_owned()),
    ] {
        let found = search.run("cxi", &[&library, &plug_in, variable], "");
        assert_eq!((found.answer, &*found.errors), (expected, ""), "{variable}");
    }
}

#[test]
fn one_line_says_that_a_device_goes_unused() {
    let (Some(search), Some([conda, _])) = (Search::build(), libraries()) else { return };
    let (library, plug_in) = (naming(&conda), plug_in(search.directory(), "cxi"));
    for (driver, variables, device, why) in [
        ("efa", [&*library, &library], "EFA device efa_0", "offers nothing under efa"),
        ("cxi", [&library, &library], "Slingshot device cxi0", "lists no provider cxi"),
        ("hfi1", [&library, "FI_RFABRIC_UPSTREAM=/absent"], "Omni-Path device hfi1_0", "\"/absent\" cannot be found"),
        ("cxi", [&plug_in, "FI_RFABRIC_KEY=swordfish"], "Slingshot device cxi0", "FI_RFABRIC_KEY asks for protection"),
    ] {
        let found = search.run(driver, &variables, "");
        let says = format!("this job runs on tcp, and not on the {device}: ");
        let is_said = found.errors.lines().count() == 1 && found.errors.contains(&says) && found.errors.contains(why);
        assert!(is_said && found.answer == OURS, "{driver}: {found:?}");
    }
}

#[test]
fn with_encryption_or_a_key_naming_one_is_refused() {
    let (Some(search), Some([conda, _])) = (Search::build(), libraries()) else { return };
    let (library, plug_in) = (naming(&conda), plug_in(search.directory(), "cxi"));
    for (name, value) in [("FI_RFABRIC_ENCRYPT", "yes"), ("FI_RFABRIC_KEY", "swordfish")] {
        let (setting, says) = (format!("{name}={value}"), format!("{name} asks for protection"));
        for (chosen, hinted) in
            [("FI_PROVIDER=cxi", ""), ("FI_PROVIDER=", "upstream:tcp"), ("FI_PROVIDER=upstream:tcp", "tcp")]
        {
            let found = search.run("cxi", &[&library, &plug_in, &setting, chosen], hinted);
            assert!(found.answer.contains(&says) && found.libraries.is_empty(), "{chosen} {hinted}: {found:?}");
            assert_eq!(found.errors.contains(&says), chosen != "FI_PROVIDER=", "{found:?}");
        }
        let found = search.run("cxi", &[&library, &plug_in, &setting], "");
        assert!(found.answer.starts_with("auto ") && found.libraries.is_empty(), "{found:?}");
    }
}

#[test]
fn a_name_can_be_either_librarys() {
    let (Some(search), Some([conda, _])) = (Search::build(), libraries()) else { return };
    for (chosen, hinted, expected) in [
        ("upstream:tcp;ofi_rxm", "", "upstream:tcp;ofi_rxm"),
        ("auto, upstream:tcp;ofi_rxm", "", "auto upstream:tcp;ofi_rxm"),
        ("upstream:tcp;ofi_rxm,shm", "", "upstream:tcp;ofi_rxm shm"),
        ("auto,upstream:tcp", "tcp;ofi_rxm", "upstream:tcp;ofi_rxm"),
        ("auto,upstream:tcp", "auto", "auto"),
        ("tcp", "upstream:tcp;ofi_rxm", "upstream:tcp;ofi_rxm"),
        ("psm3,shm", "", "shm"),
    ] {
        let found = search.run("", &[&naming(&conda), &format!("FI_PROVIDER={chosen}")], hinted);
        assert_eq!((&*found.answer, &*found.errors), (expected, ""), "{chosen} {hinted}");
    }
}

#[test]
fn its_refusals_are_explained() {
    let (Some(search), Some([conda, _])) = (Search::build(), libraries()) else { return };
    for (hinted, says) in [
        ("cxi", "provider \"cxi\" is not in libfabric 2.6 at "),
        ("efa", "it has no offer on this host for any hints"),
        ("upstream:shm;ofi_rxm", "fi_getinfo returned -61 in libfabric 2.6 at "),
        ("upstream:udp;^ofi_rxd", "it has offers for other hints"),
    ] {
        let found = search.run("", &[&naming(&conda)], hinted);
        assert!(found.answer.contains(says) && found.errors.is_empty(), "{hinted}: {found:?}");
    }
}
