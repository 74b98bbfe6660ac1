//! Compiled kernels kept on disk between runs.
//!
//! An entry is `FORMAT`, a SHA-256 checksum of its key and body, and the body: the code's length as 8
//! little-endian bytes, the code and the log. Anything unreadable or unexpected counts as a miss.

use std::io::Write;
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;
use sha2::{Digest, Sha256};

use super::nvrtc::{self, Compiled};
use crate::Result;

/// Starts each entry and is part of each key. Change it with the layout.
const FORMAT: &[u8] = b"wavefold kernel 1\n";
const LARGEST_ENTRY: u64 = 1 << 30;

/// Like [`compile`](super::compile), through a cache in `WAVEFOLD_CACHE_DIR` or else the user's cache folder.
///
/// The state of the cache changes only how long this takes, and it can be deleted at any time.
pub fn compile_cached(source: &str, arch: &str) -> Result<Compiled> {
    let compile = || nvrtc::compile(source, arch);
    let Some(folder) = folder() else { return compile() };
    let version = nvrtc::version()?;
    Entry::new(&folder, source, &nvrtc::options(arch, version), version).read_or(compile)
}

pub(super) fn folder() -> Option<PathBuf> {
    let root = match std::env::var_os("WAVEFOLD_CACHE_DIR") {
        Some(chosen) if !chosen.is_empty() => chosen.into(),
        _ => etcetera::choose_base_strategy().ok()?.cache_dir().join("wavefold"),
    };
    Some(root.join("kernels"))
}

/// A file that is deleted unless it is renamed. Whoever may read the folder may read it, unlike a plain temporary one.
pub(super) fn new_file(folder: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    std::fs::create_dir_all(folder)?;
    tempfile::Builder::new().make_in(folder, |name| std::fs::File::create_new(name))
}

pub(super) struct Entry<'a> {
    folder: &'a Path,
    format: &'static [u8],
    key: [u8; 32],
}

impl<'a> Entry<'a> {
    /// The architecture is one of the `options`.
    fn new(folder: &'a Path, source: &str, options: &[String], (major, minor): (i32, i32)) -> Self {
        let compiler = format!("{major}.{minor}");
        let fixed = [compiler.as_bytes(), source.as_bytes()];
        Self::keyed(folder, FORMAT, fixed.into_iter().chain(options.iter().map(String::as_bytes)))
    }

    /// An entry of any kind, which `format` names.
    pub fn keyed<'k>(folder: &'a Path, format: &'static [u8], key: impl Iterator<Item = &'k [u8]>) -> Self {
        let first: &'k [u8] = format;
        Self { folder, format, key: digest([first].into_iter().chain(key)) }
    }

    fn path(&self) -> PathBuf {
        self.folder.join(self.key.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    }

    fn read_or(&self, compile: impl FnOnce() -> Result<Compiled>) -> Result<Compiled> {
        if let Some(compiled) = self.read() {
            return Ok(compiled);
        }
        let compiled = compile()?;
        // A cache that cannot be written costs only time.
        _ = self.write(&compiled);
        Ok(compiled)
    }

    pub fn read_body(&self) -> Option<Vec<u8>> {
        // Opening a pipe would wait for ever.
        std::fs::metadata(self.path())
            .ok()
            .filter(|entry| entry.is_file() && entry.len() <= LARGEST_ENTRY)?;
        let file = std::fs::read(self.path()).ok()?;
        let (checksum, body) = file.strip_prefix(self.format)?.split_first_chunk()?;
        (*checksum == digest([&self.key, body])).then(|| body.to_vec())
    }

    fn read(&self) -> Option<Compiled> {
        let body = self.read_body()?;
        let (length, rest) = body.split_first_chunk()?;
        let (code, log) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
        Some(Compiled { code: code.to_vec(), log: String::from_utf8(log.to_vec()).ok()? })
    }

    fn write(&self, Compiled { code, log }: &Compiled) -> std::io::Result<()> {
        self.write_body(&[&(code.len() as u64).to_le_bytes(), code.as_slice(), log.as_bytes()].concat())
    }

    pub fn write_body(&self, body: &[u8]) -> std::io::Result<()> {
        // Renamed into place, so that readers and other writers see a whole entry or none.
        let mut file = new_file(self.folder)?;
        file.write_all(&[self.format, &digest([self.key.as_slice(), body]), body].concat())?;
        file.persist(self.path())?;
        Ok(())
    }
}

/// Hashes each part with its length, so that moving a boundary changes the result.
fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> [u8; 32] {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize().into()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn compiled() -> Compiled {
        Compiled { code: vec![1, 2, 3, 0, 255], log: "report".into() }
    }

    fn entry<'a>(folder: &'a Path, source: &str) -> Entry<'a> {
        Entry::new(folder, source, &nvrtc::options("sm_90a", (13, 0)), (13, 0))
    }

    fn assert_compiles(entry: &Entry) {
        assert_eq!(entry.read_or(|| Ok(compiled())).unwrap(), compiled());
    }

    #[test]
    fn a_kernel_is_compiled_once() {
        let folder = tempfile::tempdir().unwrap();
        assert_compiles(&entry(folder.path(), "a"));
        assert_eq!(entry(folder.path(), "a").read_or(|| panic!("compiled again")).unwrap(), compiled());
    }

    #[test]
    fn the_key_covers_source_architecture_and_compiler() {
        let key = |source, arch, version| {
            Entry::new(Path::new(""), source, &nvrtc::options(arch, version), version).key
        };
        let first = key("a", "sm_90", (13, 0));
        for other in [key("b", "sm_90", (13, 0)), key("a", "sm_90a", (13, 0)), key("a", "sm_90", (13, 1))] {
            assert_ne!(first, other);
        }
    }

    #[test]
    fn any_damage_is_a_miss_and_is_repaired() {
        let folder = tempfile::tempdir().unwrap();
        let entry = entry(folder.path(), "a");
        assert_compiles(&entry);
        let whole = fs::read(entry.path()).unwrap();
        for position in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[position] ^= 1;
            for damaged in [&flipped[..], &whole[..position]] {
                fs::write(entry.path(), damaged).unwrap();
                assert_eq!(entry.read(), None);
            }
        }
        assert_compiles(&entry);
        assert_eq!(entry.read(), Some(compiled()));
    }

    #[test]
    fn another_kernels_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let (first, second) = (entry(folder.path(), "a"), entry(folder.path(), "b"));
        assert_compiles(&first);
        fs::copy(first.path(), second.path()).unwrap();
        assert_eq!(second.read(), None);
    }

    #[test]
    fn an_unwritable_cache_still_compiles() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_compiles(&entry(&file.path().join("kernels"), "a"));
    }

    #[test]
    #[cfg(unix)]
    fn a_folder_a_pipe_or_a_huge_file_in_place_of_an_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let entries = ["a", "b", "c"].map(|source| entry(folder.path(), source));
        fs::create_dir(entries[0].path()).unwrap();
        assert!(std::process::Command::new("mkfifo").arg(entries[1].path()).status().unwrap().success());
        fs::File::create(entries[2].path()).unwrap().set_len(LARGEST_ENTRY + 1).unwrap();
        entries.iter().for_each(assert_compiles);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_read_only_cache_serves_what_is_whole_and_compiles_the_rest() {
        use std::os::unix::fs::PermissionsExt;

        unsafe extern "C" {
            safe fn setfsuid(user: u32) -> i32;
        }
        let folder = tempfile::tempdir().unwrap();
        let [whole, damaged, absent] = ["a", "b", "c"].map(|source| entry(folder.path(), source));
        assert_compiles(&whole);
        fs::write(damaged.path(), FORMAT).unwrap();
        let allow = |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        allow(&whole.path(), 0o444);
        allow(folder.path(), 0o555);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // Root may write anywhere, so this thread becomes nobody. For other users the call does nothing.
                setfsuid(65_534);
                assert_eq!(
                    absent.write(&compiled()).unwrap_err().kind(),
                    std::io::ErrorKind::PermissionDenied
                );
                assert_eq!(whole.read(), Some(compiled()));
                [damaged, absent].iter().for_each(assert_compiles);
            });
        });
        allow(folder.path(), 0o755);
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_kernels_are_the_same_while_the_cache_is_damaged_deleted_and_raced() {
        const SOURCE: &str = r#"extern "C" __global__ void twice(float* x) { *x *= 2; }"#;
        let (root, compile) = (tempfile::tempdir().unwrap(), || nvrtc::compile(SOURCE, "sm_90a"));
        let (folder, wanted) = (root.path().join("kernels"), compile().unwrap().code);
        let entry = entry(&folder, SOURCE);
        let use_and_spoil = |round: usize| {
            assert_eq!(entry.read_or(compile).unwrap().code, wanted);
            // Another thread may have got there first.
            _ = match round % 3 {
                0 => fs::remove_dir_all(&folder),
                1 => fs::File::options().write(true).open(entry.path()).and_then(|file| file.set_len(200)),
                _ => Ok(()),
            };
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|first| _ = scope.spawn(move || (first..first + 6).for_each(use_and_spoil)))
        });
    }

    #[test]
    fn concurrent_writers_leave_one_whole_entry() {
        let folder = tempfile::tempdir().unwrap();
        let entry = entry(folder.path(), "a");
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for _ in 0..20 {
                        entry.write(&compiled()).unwrap();
                        assert_eq!(entry.read(), Some(compiled()));
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
