//! The engine's top-level modules import one another in no circle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

type Graph = BTreeMap<String, BTreeSet<String>>;

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

/// Comments are gone, and a string or a doc comment is one token.
fn tokens(source: &str) -> Vec<TokenTree> {
    source.parse::<TokenStream>().unwrap().into_iter().collect()
}

/// Adds the first name of each path in a tree such as `{a::b, c}`.
fn first_names(tree: &TokenTree, names: &mut BTreeSet<String>) {
    let TokenTree::Group(group) = tree else {
        assert!(!is(tree, "*"), "a glob from the crate's root hides what it imports");
        names.insert(tree.to_string());
        return;
    };
    for path in Vec::from_iter(group.stream()).split(|token| is(token, ",")).filter(|path| !path.is_empty()) {
        first_names(&path[0], names);
    }
}

/// Adds what code that lies `depth` modules below the crate's root takes from that root.
fn imports(code: &[TokenTree], depth: usize, names: &mut BTreeSet<String>) {
    let (mut rest, mut from) = (code, depth);
    loop {
        (rest, from) = match rest {
            [] => return,
            [start, colon, _, next, ..] if (is(start, "crate") || is(start, "super")) && is(colon, ":") => {
                let from = if is(start, "crate") { 0 } else { from - 1 };
                if from == 0 {
                    first_names(next, names);
                    (&rest[4..], depth)
                } else {
                    (&rest[3..], from)
                }
            }
            [keyword, _, TokenTree::Group(body), rest @ ..] if is(keyword, "mod") => {
                imports(&Vec::from_iter(body.stream()), depth + 1, names);
                (rest, depth)
            }
            [TokenTree::Group(group), rest @ ..] => {
                imports(&Vec::from_iter(group.stream()), from, names);
                (rest, depth)
            }
            [_, rest @ ..] => (rest, depth),
        };
    }
}

/// The module that each of the root's re-exports comes from.
fn homes(root: &str) -> BTreeMap<String, String> {
    let mut homes = BTreeMap::new();
    for statement in tokens(root).split(|token| is(token, ";")) {
        let mut path = statement.iter().skip_while(|token| !is(token, "use")).skip(1);
        let Some(module) = path.find(|token| !["crate", "self", ":"].iter().any(|prefix| is(token, prefix))) else {
            continue;
        };
        let items = path.last().unwrap_or(module).to_string();
        for item in items.trim_matches(['{', '}']).split(',') {
            homes.extend(
                item.rsplit([' ', ':']).find(|word| !word.is_empty()).map(|it| (it.into(), module.to_string())),
            );
        }
    }
    homes
}

/// Which modules each imports. `files` has each source by its path below `src`.
fn graph(files: &BTreeMap<String, String>) -> Graph {
    let (homes, mut graph) = (homes(&files["lib.rs"]), Graph::new());
    for (path, source) in files.iter().filter(|(path, _)| *path != "lib.rs") {
        let modules: Vec<_> = path.trim_end_matches(".rs").trim_end_matches("/mod").split('/').collect();
        let mut names = BTreeSet::new();
        imports(&tokens(source), modules.len(), &mut names);
        let used = names.iter().map(|name| homes.get(name).unwrap_or(name)).filter(|name| *name != modules[0]);
        graph.entry(modules[0].into()).or_default().extend(used.cloned());
    }
    graph
}

fn circle(graph: &Graph) -> Option<String> {
    fn from<'a>(graph: &'a Graph, module: &'a str, trail: &[&'a str]) -> Option<String> {
        let longer = [trail, &[module]].concat();
        match trail.iter().position(|seen| *seen == module) {
            Some(start) => Some(longer[start..].join(" -> ")),
            None => graph[module].iter().find_map(|next| from(graph, next, &longer)),
        }
    }
    for name in graph.values().flatten() {
        assert!(graph.contains_key(name), "crate::{name} is neither a module nor a re-export of one");
    }
    graph.keys().find_map(|module| from(graph, module, &[]))
}

fn read(directory: &Path, prefix: &str, files: &mut BTreeMap<String, String>) {
    for entry in directory.read_dir().unwrap().map(Result::unwrap) {
        let name = format!("{prefix}{}", entry.file_name().display());
        if entry.path().is_dir() {
            read(&entry.path(), &format!("{name}/"), files);
        } else if name.ends_with(".rs") {
            files.insert(name, std::fs::read_to_string(entry.path()).unwrap());
        }
    }
}

#[test]
fn the_engine_has_no_import_circle() {
    let mut files = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "", &mut files);
    let graph = graph(&files);
    assert!(graph["objects"].contains("protocol") && graph["objects"].contains("network"), "{graph:?}");
    assert_eq!(circle(&graph), None);
}

#[test]
fn a_circle_is_found_however_it_is_spelt() {
    let circle_with = |source: &str| {
        let root = "mod a; mod b; mod c; pub use a::{Other, Timer};";
        let files = [("lib.rs", root), ("a.rs", "use crate::b::B;"), ("b/inner.rs", source), ("c/mod.rs", "")];
        circle(&graph(&files.map(|(path, source)| (path.into(), source.into())).into()))
    };
    for source in [
        "use crate::a::A;",
        "use crate::Timer;",
        "use crate::{c::{X, Y}, a};",
        "use super::super::a;",
        "use super::{B, super::Other};",
        "fn f() { crate::a::f() }",
        "mod tests { use super::super::super::a; }",
    ] {
        assert_eq!(circle_with(source).as_deref(), Some("a -> b -> a"), "{source}");
    }
    for source in [
        "// crate::a\n/* crate::a */ /// [`crate::Timer`]\npub(crate) const A: &str = \"crate::a\";",
        "use crate::c::{a, Timer};",
        "use super::a;",
        "mod tests { use super::super::a; }",
    ] {
        assert_eq!(circle_with(source), None, "{source}");
    }
}
