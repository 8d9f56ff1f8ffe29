//! Help, completions and manual pages.

use crate::{rfabric, script};

#[test]
fn every_subcommand_has_help_a_page_and_a_completion() {
    let (_, help, _) = rfabric(&["--help"]);
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names: Vec<_> = listed.filter_map(|line| line.split_whitespace().next()).filter(|&it| it != "help").collect();
    assert!(["info", "doctor", "run", "bench"].iter().all(|name| names.contains(name)), "{help}");

    let pages = tempfile::tempdir().unwrap();
    assert_eq!(rfabric(&["manual", pages.path().to_str().unwrap()]).0, 0);
    let complete = r#"bash -c 'source <("$0" completions BASH); COMP_WORDS=(rfabric ""); COMP_CWORD=1
        _rfabric rfabric "" rfabric; echo "${COMPREPLY[@]}"' "$0""#;
    let (_, completions, _) = script(complete);
    for name in names {
        let page = std::fs::read_to_string(pages.path().join(format!("rfabric-{name}.1"))).unwrap();
        assert!(page.contains(".SH SYNOPSIS") && completions.split(' ').any(|word| word == name), "{name}");
        assert!(rfabric(&[name, "--help"]).1.contains(&format!("Usage: rfabric {name}")));
    }
}
