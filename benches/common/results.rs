//! Where a run's figures go: the benchmark's page, and a folder of details for each precision beside it.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::machine::Machine;
use super::page::Page;
use super::tables;

pub struct Results {
    pub page: Page,
    pub details: PathBuf,
    /// The precision, or `cpu`. It ends each heading, so that a run leaves the sections of the others.
    pub label: String,
    pub conditions: String,
}

impl Results {
    /// Creates the folders, so that a bad path fails before anything is timed.
    pub fn open(machine: &Machine, page: Page) -> Result<Self> {
        let label = if machine.gpu.is_some() { machine.precision.to_string() } else { "cpu".into() };
        let details = page.path.with_file_name(&label);
        std::fs::create_dir_all(&details).with_context(|| format!("cannot create {}", details.display()))?;
        Ok(Self { page, details, label, conditions: machine.describe()? })
    }

    /// Puts a table on the page, with a remark below it. False if the page kept a fuller one.
    pub fn publish(&self, title: &str, rows: &[Vec<String>], remark: &str) -> Result<bool> {
        let table = tables::markdown(&tables::without_empty_columns(rows));
        let body = format!("{}.\n\n{table}\n{remark}", self.conditions);
        self.page.update(&format!("{title} ({})", self.label), &format!("{}\n", body.trim_end()))
    }

    pub fn write_details(&self, name: &str, text: &str) -> Result<()> {
        tables::write(&self.details.join(name), text)
    }

    pub fn print_paths(&self) {
        println!(
            "The page is {}, and the details are in {}",
            self.page.path.display(),
            self.details.display()
        );
    }
}
