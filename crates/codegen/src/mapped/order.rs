//! The order in which a tile takes the columns of windows.
//!
//! Those lie channel by channel, with each channel's taps together. A tile takes them tap by tap instead, so that the few
//! that one thread loads lie at one stride, and are all in the margin or none.

use super::index::{Index, Inside};
use super::tile::RUN;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Order {
    pub taps: usize,
    pub channels: usize,
    /// The room that the channels of one tap take.
    padded: usize,
}

impl Order {
    /// For this many columns, whose lowest [digits](Index::digits) have these counts and strides.
    pub fn new(columns: usize, digits: &[(usize, usize)]) -> Self {
        match *digits {
            [(_, near), .., (channels, far)] if far > near && 2 * channels >= RUN => {
                Self { taps: columns / channels, channels, padded: channels.next_multiple_of(RUN) }
            }
            _ => Self { taps: 1, channels: columns, padded: columns },
        }
    }

    /// The room that all columns take.
    pub fn places(self) -> usize {
        self.taps * self.padded
    }

    /// The column that comes at a place, where the guards hold.
    pub fn column(self, place: Index, guards: &mut Vec<Inside>) -> Index {
        if self.taps == 1 {
            return place.below(self.channels, guards);
        }
        let (tap, channel) = place.divided(self.padded);
        channel.below(self.channels, guards) * self.taps + tap.below(self.taps, guards)
    }
}
