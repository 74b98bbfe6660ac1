//! The crate's modules import each other in one direction, as its front page says.

use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [&str; 14] = [
    "hardware",
    "request",
    "storage",
    "cuda",
    "plan",
    "context",
    "emit",
    "cell",
    "mapped",
    "tile",
    "matrix",
    "generator",
    "generators",
    "planner",
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter((path.extension() == Some("rs".as_ref())).then(|| path.to_owned())),
    }
}

#[test]
fn each_layer_imports_only_earlier_ones_and_no_generator_another() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let position = |module: &str| LAYERS.iter().position(|layer| *layer == module);
    for file in sources(&root).into_iter().filter(|file| *file != root.join("lib.rs")) {
        let top = Path::new(file.strip_prefix(&root).unwrap().iter().next().unwrap());
        let layer = top.file_stem().unwrap().to_str().unwrap();
        let own = position(layer).unwrap_or_else(|| panic!("`{layer}` is not among the layers"));
        let text = fs::read_to_string(&file).unwrap();
        for path in text.split("crate::").skip(1) {
            let module = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let is_allowed =
                position(module).is_some_and(|used| used < own || used == own && layer != "generators");
            assert!(is_allowed, "{} imports `crate::{module}`", file.display());
        }
        let is_generators_root = file.ends_with("mod.rs") && file.ancestors().nth(3) == Some(&root);
        let leaves_folder =
            text.contains("super::super") || is_generators_root && text.contains("\nuse super::");
        assert!(layer != "generators" || !leaves_folder, "{} reaches another generator", file.display());
    }
}
