//! The hand-written CUDA avoids what the compiler is known to get wrong.

use std::fs;
use std::path::{Path, PathBuf};

fn cuda_files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { cuda_files(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|it| it == "cuh" || it == "cu")).collect()
}

/// The branches that may be discarded, and that have a pragma before any brace. The loop macros begin with one.
fn bare_pragmas(source: &str) -> Vec<String> {
    let lines = source.lines().map(|line| line.split("//").next().unwrap());
    let code = Vec::from_iter(lines.filter(|line| !line.starts_with("#else"))).join("\n");
    let starts = ["if constexpr", "else"].into_iter().flat_map(|keyword| code.match_indices(keyword));
    let heads = starts.map(|(start, _)| code[start..].split(['{', ';']).next().unwrap());
    let has_pragma = |head: &&str| ["WF_", "#pragma", "_Pragma"].iter().any(|it| head.contains(it));
    heads.filter(has_pragma).map(str::to_owned).collect()
}

/// When NVRTC 13.0 discards such a branch, it silently drops the next statement too, if that also has a pragma.
#[test]
fn a_loop_with_a_pragma_has_braces_around_it_in_a_constant_branch() {
    assert_eq!(bare_pragmas("if constexpr (A) WF_UNROLLED(i, 2) f(i); else WF_ROLLED(i, 2) g(i);").len(), 2);
    let files = cuda_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/codegen/src"));
    assert!(!files.is_empty());
    for file in files {
        let found = bare_pragmas(&fs::read_to_string(&file).unwrap());
        assert!(found.is_empty(), "{} needs braces in {found:#?}", file.display());
    }
}
