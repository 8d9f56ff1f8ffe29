//! Lists the ways in which our declarations differ from a set of headers.

use crate::probe::{Declarations, Field, Struct};

/// Each difference as `kind item`, and after a colon any detail.
pub fn differences(ours: &Declarations, theirs: &Declarations) -> Vec<String> {
    let mut found = Vec::new();
    for (name, value) in &ours.constants {
        match theirs.constants.get(name) {
            None => found.push(format!("extra {name}")),
            Some(real) if real != value => found.push(format!("value {name}: {value}, not {real}")),
            Some(_) => {}
        }
    }
    for (name, layout) in &ours.structs {
        match theirs.structs.get(name) {
            None => found.push(format!("extra {name}")),
            Some(real) => compare_struct(name, layout, real, &mut found),
        }
    }
    let lacking = theirs.structs.keys().filter(|name| !ours.structs.contains_key(*name));
    found.extend(lacking.map(|name| format!("missing {name}")));
    found
}

/// Ours may be longer: that is reported once, by the first field that theirs lacks.
fn compare_struct(name: &str, ours: &Struct, theirs: &Struct, found: &mut Vec<String>) {
    for (field, real) in ours.fields.iter().zip(&theirs.fields) {
        if !same_field(field, real) {
            found.push(format!("field {name}.{}: {field:?}, not {real:?}", field.name));
        }
    }
    if let Some(real) = theirs.fields.get(ours.fields.len()) {
        found.push(format!("missing {name}.{}", real.name));
    }
    let appended = ours.fields.get(theirs.fields.len());
    found.extend(appended.map(|field| format!("extra {name}.{}", field.name)));
    let shape = (appended.map_or(ours.size, |field| field.offset), ours.align);
    if shape != (theirs.size, theirs.align) {
        found.push(format!("size {name}: {shape:?}, not {:?}", (theirs.size, theirs.align)));
    }
}

fn same_field(ours: &Field, theirs: &Field) -> bool {
    // We flatten unions and flexible arrays, and a union may have no name.
    let flattened = ["__bindgen_ty", "__IncompleteArray"].map(|it| theirs.type_name.contains(it));
    (ours.offset, ours.size) == (theirs.offset, theirs.size)
        && (ours.name == theirs.name || theirs.name.starts_with("__bindgen_anon"))
        && (ours.type_name == theirs.type_name || flattened.contains(&true))
}
