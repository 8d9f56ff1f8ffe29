//! What a program gets from the other library, in C and in Rust.

use std::time::Duration;

use rfabric::{Endpoint, Hints};
use test_support::{isolated, run_isolated_with, succeeds};

use super::{libraries, naming, plug_in};
use crate::clients::has_debians_tools;
use crate::{all_cores, preloaded, scratch};

#[test]
fn one_process_uses_both_libraries() {
    let (Some(program), Some(libraries)) = (crate::c_programs::build("two_libraries"), libraries()) else { return };
    let plug_in = plug_in(program.parent().unwrap(), "one_fabric");
    for library in libraries {
        let (said, _) = succeeds(isolated(60).args(["env", &naming(&library), &plug_in]).arg(&program));
        assert_eq!(said, "done\n", "{library:?}");
    }
}

#[test]
fn every_field_is_as_the_library_gives_it_alone() {
    let (true, Some(libraries)) = (has_debians_tools(), libraries()) else { return };
    for library in libraries {
        for (provider, caps) in [("tcp", "FI_MSG"), ("tcp", "FI_COLLECTIVE"), ("shm", "FI_HMEM")] {
            // The same process id, since shm's address has it.
            let query = ["fi_info", "-v", "-c", caps];
            let variables = [format!("LD_PRELOAD={}", library.display()), format!("FI_PROVIDER={provider}")];
            let alone = succeeds(isolated(60).arg("env").args(variables).args(query));
            let variables = [naming(&library), format!("FI_PROVIDER=upstream:{provider}")];
            let passed = succeeds(preloaded(60).args(variables).args(query));
            assert!(alone.0.contains(caps) && passed == alone, "{library:?} {provider} {caps}:\n{}", passed.0);
        }
    }
}

#[test]
fn a_client_reaches_a_server_that_runs_upstream() {
    let (true, Some(_), _turn) = (has_debians_tools(), libraries(), all_cores()) else { return };
    let script = r#"ping="fi_pingpong -p tcp -e msg -c -I 50 -S 4096"
        env -u LD_PRELOAD $ping >/dev/null & server=$!
        until ss -Hltn sport = :47592 | grep -q .; do sleep 0.05; done
        FI_PROVIDER=upstream:tcp $ping 127.0.0.1 && wait $server"#;
    let (table, errors) = succeeds(preloaded(60).args(["sh", "-c", script]));
    assert_eq!((table.matches("=50").count(), &*errors), (1, ""), "{table}");
}

#[test]
fn the_rust_api_follows_the_same_rule() {
    let Some([conda, _]) = libraries() else { return };
    let prepare = |command: &mut std::process::Command| {
        let plug_in = plug_in(&scratch(), "cxi");
        command.env("FI_RFABRIC_UPSTREAM", conda).envs(plug_in.split_once('='));
    };
    run_isolated_with(60, prepare, || {
        let first = |hints: Hints| hints.offers().map(|all| all[0].info().fabric.prov_name.clone().unwrap());
        assert!(first(Hints::new().provider("shm")).is_ok() && rfabric::upstream::loaded().is_none());
        succeeds(
            std::process::Command::new(test_support::workspace_root().join("tests/c/device-host"))
                .args(["cxi", "true"]),
        );
        assert_eq!(first(Hints::new()).unwrap(), "cxi");
        for protected in [Hints::new().encrypted(), Hints::new().auth_key("swordfish")] {
            assert_eq!(first(protected.clone()).unwrap(), "auto");
            assert!(first(protected.provider("cxi")).unwrap_err().to_string().contains("asks for protection"));
        }
        for (hints, is_ours) in [
            (Hints::new(), false),
            (Hints::new().provider("upstream:tcp"), false),
            (Hints::new().provider("tcp"), true),
        ] {
            let (endpoint, patience) =
                (Endpoint::open(&hints.bind("127.0.0.1", None)).unwrap(), Duration::from_secs(20));
            assert_eq!(endpoint.info().fabric.prov_version == rfabric::raw::Version::CURRENT, is_ours);
            let itself = endpoint.add_peer(endpoint.address()).unwrap();
            let receiving = endpoint.receive(endpoint.buffer(8).unwrap()).start().unwrap();
            endpoint.send(itself, endpoint.buffer_from(*b"hello").unwrap()).wait(patience).unwrap();
            assert_eq!(&receiving.wait(patience).unwrap().buffer[..], b"hello");
            assert_eq!(rfabric::suspend(Some(patience)).and_then(|()| rfabric::resume()).is_ok(), is_ours);
        }
    });
}
