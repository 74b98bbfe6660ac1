//! Where NVIDIA's libraries may be installed.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

static PREFERRED_PACKAGES: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Names the package folders of the Python that runs this process, whose wheels then come before any toolkit.
/// Only the first call counts.
pub fn prefer_packages(folders: Vec<PathBuf>) {
    _ = PREFERRED_PACKAGES.set(folders);
}

/// One place to look for a library.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Place {
    Folder(PathBuf),
    /// Wherever the dynamic loader finds a bare file name.
    LoaderPath,
}

/// Every place, best first, given a way to read environment variables.
pub(super) fn places(variable: impl Fn(&str) -> Option<OsString>) -> Vec<Place> {
    let folder = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    // An empty entry would mean the working directory, from which no code should be loaded unasked.
    let list = |name| -> Vec<PathBuf> {
        let value = variable(name).unwrap_or_default();
        std::env::split_paths(&value).filter(|path| !path.as_os_str().is_empty()).collect()
    };

    let pythons = [folder("VIRTUAL_ENV"), folder("CONDA_PREFIX")].into_iter().flatten();
    let mut pythons: Vec<_> = pythons.chain(python_prefixes(&list("PATH"))).collect();
    pythons.extend(folder("PYTHONUSERBASE").or_else(|| Some(folder("HOME")?.join(".local"))));
    let packages = pythons.iter().flat_map(|prefix| package_folders(prefix)).chain(list("PYTHONPATH"));

    // A conda environment is a toolkit too, and may be on PATH without having been activated.
    let environments = pythons.iter().filter(|prefix| prefix.join("conda-meta").is_dir()).cloned();
    let toolkits = [folder("CUDA_HOME"), folder("CUDA_PATH")].into_iter().flatten().chain(environments);
    let toolkits = toolkits.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let toolkit_folders = toolkits.flat_map(|root| [root.join("lib64"), root.join("lib")]);

    let mut places: Vec<_> = list("WAVEFOLD_CUDA_LIBS").into_iter().map(Place::Folder).collect();
    places
        .extend(PREFERRED_PACKAGES.get().into_iter().flatten().cloned().flat_map(wheels).map(Place::Folder));
    places.push(Place::LoaderPath);
    places.extend(toolkit_folders.chain(packages.flat_map(wheels)).map(Place::Folder));
    places
}

/// The library folders of NVIDIA's wheels among some packages.
fn wheels(packages: PathBuf) -> impl Iterator<Item = PathBuf> {
    let wheels = if packages.is_absolute() { entries(&packages.join("nvidia"), "") } else { Vec::new() };
    wheels.into_iter().map(|wheel| wheel.join("lib"))
}

/// The installation of the first `python3` on the path, or all those that it may stand for if it is a shim.
fn python_prefixes(path: &[PathBuf]) -> Vec<PathBuf> {
    // A virtual environment's python3 is a link out of the environment, so it is not followed.
    let bin = path.iter().find(|bin| bin.is_absolute() && bin.join("python3").is_file());
    match bin.and_then(|bin| Some((bin, bin.parent()?))) {
        // pyenv has the first of these folders, and asdf and mise the second.
        Some((bin, root)) if bin.ends_with("shims") => ["versions", "installs/python"]
            .iter()
            .flat_map(|folder| entries(&root.join(folder), ""))
            .collect(),
        Some((_, prefix)) => vec![prefix.into()],
        None => Vec::new(),
    }
}

/// Where pip puts packages in one Python installation.
fn package_folders(prefix: &Path) -> impl Iterator<Item = PathBuf> {
    // A distribution's own Python, in /usr, installs under /usr/local.
    ["lib", "lib64", "local/lib", "local/lib64"]
        .into_iter()
        .flat_map(|lib| entries(&prefix.join(lib), "python3"))
        .flat_map(|python| [python.join("site-packages"), python.join("dist-packages")])
}

/// The entries of `folder` whose names start with `prefix`, sorted; none if it cannot be read.
pub(super) fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_folders_come_first_and_wheels_beside_python_last() {
        let prefix = tempfile::tempdir().unwrap();
        let wheel = prefix.path().join("lib/python3.12/site-packages/nvidia/cu13/lib");
        std::fs::create_dir_all(&wheel).unwrap();
        std::fs::create_dir(prefix.path().join("bin")).unwrap();
        std::fs::write(prefix.path().join("bin/python3"), "").unwrap();

        let places = places(|name| match name {
            "WAVEFOLD_CUDA_LIBS" => Some(std::env::join_paths(["/first", "", "/second"]).unwrap()),
            "PATH" => Some(prefix.path().join("bin").into()),
            _ => None,
        });
        let folder = |path: &str| Place::Folder(path.into());
        assert_eq!(places[..3], [folder("/first"), folder("/second"), Place::LoaderPath]);
        assert_eq!(places.last(), Some(&Place::Folder(wheel)));
    }

    #[test]
    fn every_usual_way_to_install_is_searched() {
        let wheel = "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib";
        let ways = [
            ("VIRTUAL_ENV", "", wheel.to_owned()),
            ("CONDA_PREFIX", "", wheel.into()),
            ("CONDA_PREFIX", "", "lib".into()),
            ("PATH", "bin", "lib".into()),
            ("PATH", "shims", format!("versions/3.12.1/{wheel}")),
            ("HOME", "", format!(".local/{wheel}")),
            ("PYTHONPATH", "target", "target/nvidia/cu13/lib".into()),
            ("CUDA_PATH", "", "lib64".into()),
        ];
        for (variable, value, libraries) in ways {
            let root = tempfile::tempdir().unwrap();
            let [value, libraries, conda] =
                [value, &libraries, "conda-meta"].map(|path| root.path().join(path));
            [&value, &libraries, &conda].into_iter().try_for_each(std::fs::create_dir_all).unwrap();
            std::fs::write(value.join("python3"), "").unwrap();
            let places = places(|name| (name == variable).then(|| value.clone().into()));
            assert!(places.contains(&Place::Folder(libraries)), "{variable}: {places:?}");
        }
    }
}
