//! The tuner's winners, kept on disk beside the compiled kernels.
//!
//! A record is an entry of the cache whose body is the winner's description in UTF-8.

use std::path::{Path, PathBuf};

use super::cache::{self, Entry};

/// Starts each record and is part of each key. Change it with the layout.
const FORMAT: &[u8] = b"wavefold tuning 1\n";

/// The place of one winner. It is empty if it is damaged or of another version.
#[derive(Debug)]
pub struct Record {
    folder: Option<PathBuf>,
    subject: Vec<String>,
}

impl Record {
    /// `subject` is everything that the winner depends on.
    pub fn new(subject: Vec<String>) -> Self {
        Self { folder: cache::folder().map(|kernels| kernels.with_file_name("tuning")), subject }
    }

    /// The winner's description.
    pub fn read(&self) -> Option<String> {
        String::from_utf8(self.entry(self.folder.as_ref()?).read_body()?).ok()
    }

    /// A record that cannot be written costs only time, so that is no error.
    pub fn write(&self, winner: &str) {
        if let Some(folder) = &self.folder {
            _ = self.entry(folder).write_body(winner.as_bytes());
        }
    }

    fn entry<'a>(&self, folder: &'a Path) -> Entry<'a> {
        Entry::keyed(folder, FORMAT, self.subject.iter().map(String::as_bytes))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const WINNER: &str = "resident: 2 layers at once";

    fn record(folder: &Path, subject: [&str; 2]) -> Record {
        Record { folder: Some(folder.into()), subject: subject.map(String::from).into() }
    }

    #[test]
    fn the_latest_winner_is_remembered_for_its_own_subject_alone() {
        let folder = tempfile::tempdir().unwrap();
        let ours = record(folder.path(), ["ab", "c"]);
        assert_eq!(ours.read(), None);
        ours.write("stepped");
        ours.write(WINNER);
        assert_eq!(record(folder.path(), ["ab", "c"]).read().as_deref(), Some(WINNER));
        assert_eq!(record(folder.path(), ["a", "bc"]).read(), None);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_damaged_record_or_one_of_another_version_is_absent() {
        let folder = tempfile::tempdir().unwrap();
        let record = record(folder.path(), ["a", "b"]);
        record.write(WINNER);
        let path = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        let whole = fs::read(&path).unwrap();
        assert!(whole.starts_with(b"wavefold tuning 1\n") && whole.ends_with(WINNER.as_bytes()));
        let newer = [b"wavefold tuning 2\n", &whole[FORMAT.len()..]].concat();
        let longer = [&whole[..], b"s"].concat();
        let cut = (0..whole.len()).map(|length| whole[..length].to_vec());
        for damaged in cut.chain([newer, longer]) {
            fs::write(&path, damaged).unwrap();
            assert_eq!(record.read(), None);
        }
        record.write(WINNER);
        assert_eq!(record.read().as_deref(), Some(WINNER));
    }

    #[test]
    fn an_unwritable_cache_remembers_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let record = record(&file.path().join("tuning"), ["a", "b"]);
        record.write(WINNER);
        assert_eq!(record.read(), None);
    }
}
