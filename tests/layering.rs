//! Imports go down the layers of docs/architecture.md, and never through the crate root.

use std::path::Path;

/// From the bottom up.
const LAYERS: [&str; 7] = [
    "backend", "autograd", "kernels", "engine", "nn", "train", "api",
];

/// The paths in `source` that leave its layer other than downwards. `depth` is the number of modules
/// from the crate root to the file's own.
fn upward_paths(source: &str, layer: usize, depth: usize) -> Vec<String> {
    // Comments link to public paths, and unit tests use them.
    let before_tests = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = before_tests
        .lines()
        .flat_map(|line| line.split("//").next());
    let paths =
        code.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c)));
    let goes_up = |path: &&str| match path.strip_prefix("crate::") {
        Some(rest) => !LAYERS[..=layer].contains(&rest.split("::").next().unwrap()),
        None => path.matches("super::").count() >= depth,
    };
    paths.filter(goes_up).map(String::from).collect()
}

fn check_folder(folder: &Path, layer: usize, depth: usize) {
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            check_folder(&path, layer, depth + 1);
        } else if !path.ends_with("tests.rs") {
            let depth = depth + usize::from(!path.ends_with("mod.rs"));
            let found = upward_paths(&std::fs::read_to_string(&path).unwrap(), layer, depth);
            assert!(found.is_empty(), "{} imports {found:?}", path.display());
        }
    }
}

#[test]
fn imports_go_down_the_layers() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert_eq!(
        src.read_dir().unwrap().count(),
        LAYERS.len() + 1,
        "the layers and lib.rs"
    );
    for (layer, name) in LAYERS.iter().enumerate() {
        check_folder(&src.join(name), layer, 1);
    }
}

#[test]
fn every_way_up_is_seen() {
    let source = "use crate::backend::a; // crate::nn::b\nuse crate::{c}; crate::nn::d(crate::E, super::super::f, super::g)";
    let expected = ["crate::", "crate::nn::d", "crate::E", "super::super::f"];
    assert_eq!(upward_paths(source, 2, 2), expected);
}
