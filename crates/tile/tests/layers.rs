//! Each layer of the crate uses only those before it.

use std::{collections::HashSet, fs, path::Path};

const LAYERS: [&str; 6] = ["arch", "emit", "memory", "tile", "host", "blocks"];

/// The path and the code, without comments, of each file under `folder`.
fn sources(folder: &Path) -> Vec<(String, String)> {
    let paths = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let read = |path: &Path| {
        let text = fs::read_to_string(path).unwrap();
        let code = text.lines().filter(|it| !it.trim_start().starts_with("//"));
        (path.display().to_string(), Vec::from_iter(code).join("\n"))
    };
    paths
        .flat_map(|path| match path.is_dir() {
            true => sources(&path),
            false => vec![read(&path)],
        })
        .collect()
}

/// The identifiers from each `start` in `code` up to the next of the `ends`.
fn names_after<'a>(code: &'a str, start: &str, ends: &[char]) -> HashSet<&'a str> {
    let stretches = code.split(start).skip(1);
    let stretches = stretches.filter_map(|rest| rest.split(ends).next());
    let names = stretches.flat_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_'));
    names.collect()
}

#[test]
fn no_layer_names_a_later_one_or_its_types() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let layers = LAYERS.map(|layer| sources(&root.join(layer)));
    let mut faults = Vec::new();
    for (number, later) in layers.iter().enumerate() {
        let exported = later
            .iter()
            .flat_map(|(_, code)| names_after(code, "\npub use ", &[';']));
        let mut own: HashSet<_> = exported
            .filter(|name| name.starts_with(char::is_uppercase))
            .collect();
        own.insert(LAYERS[number]);
        for (path, code) in layers[..number].iter().flatten() {
            let used = &names_after(code, "use crate::", &[';'])
                | &names_after(code, "crate::", &['(', ' ', '{', ',', ')']);
            faults.extend(used.intersection(&own).map(|it| format!("{path}: {it}")));
        }
    }
    assert_eq!(faults, [""; 0]);
}
