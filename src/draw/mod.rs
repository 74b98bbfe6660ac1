//! Levels of the compiler as pictures.

mod dataflow;
mod sheet;
pub(crate) mod space;

use crate::error::{Error, Result};
use crate::{Model, Scenario, Stage};

const LONGEST_LINE: usize = 120;

/// A file format for pictures. What they show is for people to read, and may change in any release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum PictureFormat {
    /// Scalable Vector Graphics.
    Svg,
    /// Graphviz's language, which `dot -Tsvg` lays out.
    Dot,
}

impl Model {
    /// A picture of one stage: [`Stage::Schedule`] as [`PictureFormat::Svg`] is the iteration space with its
    /// hyperplanes, and [`Stage::Nests`] as [`PictureFormat::Dot`] is the dataflow graph. Any other pair is an error.
    ///
    /// Only the iteration space depends on the scenario, through its sizes. Of a long axis, only the start is drawn.
    ///
    /// ```
    /// use wavefold::models::{Kind, Stack};
    /// use wavefold::{PictureFormat, Scenario, Stage};
    ///
    /// let stack = Stack::new(Kind::Gru, 32, 3);
    /// let model = stack.model(&stack.random_weights(1)?)?;
    /// assert!(model.draw(Stage::Schedule, PictureFormat::Svg, &Scenario::new().size("length", 10))?.starts_with("<svg"));
    /// # Ok::<(), wavefold::Error>(())
    /// ```
    pub fn draw(&self, stage: Stage, format: PictureFormat, scenario: &Scenario) -> Result<String> {
        self.doubts().check_cell()?;
        match (stage, format) {
            (Stage::Schedule, PictureFormat::Svg) => {
                Ok(space::draw(self.name(), self.schedule(), &self.sizes_in(scenario)?))
            }
            (Stage::Nests, PictureFormat::Dot) => Ok(dataflow::draw(self.name(), self.schedule())),
            _ => Err(Error::argument(format!(
                "the stage `{stage}` cannot be drawn as {format}; `schedule` can as svg, and `nests` as dot"
            ))),
        }
    }
}

/// Text that may hold a user's names, as one short line without the characters that XML forbids.
fn printable(text: &str) -> String {
    let mut line = String::new();
    for (count, letter) in text.chars().enumerate() {
        match letter {
            _ if count == LONGEST_LINE => return line + "…",
            _ if letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}') => {
                line.extend(letter.escape_default());
            }
            _ => line.push(letter),
        }
    }
    line
}
