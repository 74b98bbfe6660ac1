//! The iteration space of each nest of a call, with its hyperplanes. Only a corner is drawn, whatever the sizes.

use std::collections::BTreeSet;

use wavefold_ir::nests::Node;
use wavefold_ir::schedule::{Member, Schedule, Stage};
use wavefold_ir::{Affine, Sizes, join};

use super::sheet::{Place, Sheet};

const MOST_NESTS: usize = 16;
/// The most points across, down and in planes side by side: for a flat space, and for one that needs planes.
const FLAT: [i64; 3] = [20, 8, 1];
const SOLID: [i64; 3] = [6, 6, 3];
/// The rows of a parallel axis are all alike.
const PARALLEL_ROWS: i64 = 2;
const PITCH: i64 = 38;
const INDENT: i64 = 16;

pub(crate) fn draw(name: &str, schedule: &Schedule, sizes: &Sizes) -> String {
    let mut sheet = Sheet::default();
    sheet.write(0, name, true);
    if !sizes.is_empty() {
        let values = schedule.nests.sizes.iter().map(|(size, name)| format!("{name} = {}", sizes[size]));
        sheet.write(0, &join(values, ", "), false);
    }
    sheet.write(
        0,
        "A point runs on the hyperplane k that it shows. Arrows lead to one point from those it reads.",
        false,
    );
    let mut painter = Painter { schedule, sizes, sheet, drawn: 0 };
    painter.stages(&schedule.run, 0);
    let left_out = schedule.run.iter().flat_map(Stage::members).count() - painter.drawn;
    if left_out > 0 {
        painter.sheet.write(0, &format!("… and {left_out} more, which the text of the schedule lists"), true);
    }
    painter.sheet.finish()
}

struct Painter<'a> {
    schedule: &'a Schedule,
    sizes: &'a Sizes,
    sheet: Sheet,
    /// How many nests are on the sheet.
    drawn: usize,
}

impl Painter<'_> {
    fn stages(&mut self, stages: &[Stage], left: i64) {
        for stage in stages {
            if self.drawn == MOST_NESTS {
                return;
            }
            self.sheet.top += INDENT;
            match stage {
                Stage::Loop { extent, body } => {
                    self.sheet.write(
                        left,
                        &format!("loop over {}", extent.show(&self.schedule.nests.sizes)),
                        true,
                    );
                    self.stages(body, left + INDENT);
                }
                Stage::Wavefront(wavefront) => {
                    let title = match wavefront.steps(&self.schedule.nests, self.sizes) {
                        ..=1 => "all at once".into(),
                        steps => format!("wavefront of {steps} hyperplanes"),
                    };
                    self.sheet.write(left, &title, true);
                    for member in wavefront.members.iter().take(MOST_NESTS - self.drawn) {
                        self.member(member, left + INDENT);
                    }
                }
            }
        }
    }

    fn member(&mut self, member: &Member, left: i64) {
        self.drawn += 1;
        let nest = &self.schedule.nests.nests[member.nest];
        let step = self.schedule.nests.show_affine(&member.step(&Affine::identity(member.normal.len())));
        let written = nest.writes.iter().map(|write| &self.schedule.nests.buffers[write.target.buffer].name);
        self.sheet.write(left, &format!("{} on k = {step}", self.schedule.heading(member.nest)), false);
        self.sheet.write(left, &format!("writes {}", join(written, ", ")), false);

        let extents: Vec<_> = nest.axes.iter().map(|axis| axis.extent.get(self.sizes) as i64).collect();
        let corner = Corner::new(member, &extents, (left, self.sheet.top));
        corner.axes(&mut self.sheet);
        corner.points(&mut self.sheet);
        let is_own = |buffer| nest.writes.iter().any(|write| write.target.buffer == buffer);
        // The last point has the most room behind it.
        let target = corner.directions.map(|direction| direction.shown - 1);
        let point = corner.to_point(target, nest.axes.len());
        let reads = nest.cell.values().filter_map(Node::source).map(|source| source.at(&point, self.sizes));
        let sources = reads.filter(|access| is_own(access.buffer)).filter_map(|access| {
            corner.find(&access.index.iter().map(|index| index.at(&point, self.sizes)).collect::<Vec<_>>())
        });
        for source in sources.collect::<BTreeSet<_>>() {
            self.sheet.arrow(corner.place(source), corner.place(target));
        }
        self.sheet.top = corner.bottom();
    }
}

/// The part of a nest's space that is drawn. Its three directions are across, down, and from plane to plane.
struct Corner {
    directions: [Direction; 3],
    /// The hyperplane of its first point.
    offset: i64,
    origin: Place,
}

#[derive(Clone, Copy)]
struct Direction {
    /// None if the nest has too few axes.
    axis: Option<usize>,
    slope: i64,
    shown: i64,
    is_cut: bool,
}

impl Corner {
    fn new(member: &Member, extents: &[i64], origin: Place) -> Self {
        let (skewed, parallel): (Vec<_>, Vec<_>) =
            member.free_axes().partition(|&axis| member.normal[axis] != 0);
        let limits = if skewed.len() > 1 { SOLID } else { FLAT };
        // Inner axes first, so that layers become planes and the batch is left out.
        let mut axes =
            member.sweep.into_iter().chain(skewed.into_iter().rev()).chain(parallel.into_iter().rev());
        let directions = [0, 1, 2].map(|direction| {
            let axis = axes.next().filter(|_| limits[direction] > 1);
            let (slope, extent) = axis.map_or((0, 1), |axis| (member.normal[axis], extents[axis]));
            let limit = if direction == 1 && slope == 0 { PARALLEL_ROWS } else { limits[direction] };
            Direction { axis, slope, shown: extent.min(limit), is_cut: extent > limit }
        });
        Self { directions, offset: member.offset, origin }
    }

    /// Index -1 is where the axes are labelled, and the one after the last is where they are cut.
    fn place(&self, [column, row, plane]: [i64; 3]) -> Place {
        let [across, _, planes] = self.directions;
        let title = i64::from(planes.axis.is_some()) * PITCH / 2;
        let x = (plane * (across.shown + 2) + column + 1) * PITCH + PITCH / 2;
        (self.origin.0 + x, self.origin.1 + title + (row + 1) * PITCH + PITCH / 3)
    }

    fn bottom(&self) -> i64 {
        let down = self.directions[1];
        self.place([0, down.shown, 0]).1 + if down.is_cut { 0 } else { -PITCH / 3 }
    }

    fn contains(&self, point: [i64; 3]) -> bool {
        point.iter().zip(self.directions).all(|(index, direction)| (0..direction.shown).contains(index))
    }

    /// The nest's point at a position. Axes that are not drawn are at 0.
    fn to_point(&self, position: [i64; 3], rank: usize) -> Vec<i64> {
        let direction = |axis| self.directions.iter().position(|direction| direction.axis == Some(axis));
        (0..rank).map(|axis| direction(axis).map_or(0, |direction| position[direction])).collect()
    }

    /// The position of one of the nest's points, if it is drawn.
    fn find(&self, point: &[i64]) -> Option<[i64; 3]> {
        let position = self.directions.map(|direction| direction.axis.map_or(0, |axis| point[axis]));
        (self.contains(position) && self.to_point(position, point.len()) == point).then_some(position)
    }

    fn step(&self, point: [i64; 3]) -> i64 {
        self.offset + point.iter().zip(self.directions).map(|(index, it)| index * it.slope).sum::<i64>()
    }

    fn axes(&self, sheet: &mut Sheet) {
        let [across, down, planes] = self.directions;
        for plane in 0..planes.shown {
            across.label(sheet, |column| nudged(self.place([column, -1, plane]), PITCH / 4));
            down.label(sheet, |row| {
                nudged(self.place([-1, row, plane]), -i64::from(row == down.shown) * PITCH / 3)
            });
        }
        if let Some(axis) = planes.axis {
            for plane in 0..planes.shown + i64::from(planes.is_cut) {
                let text = if plane < planes.shown { format!("i{axis}={plane}") } else { "…".into() };
                sheet.label(nudged(self.place([0, -1, plane]), -PITCH / 3), text);
            }
        }
    }

    fn points(&self, sheet: &mut Sheet) {
        let [columns, rows, planes] = self.directions.map(|direction| direction.shown);
        let all =
            (0..planes * rows * columns).map(|at| [at % columns, at / columns % rows, at / columns / rows]);
        for point @ [column, row, plane] in all.clone() {
            let neighbour = [column - self.directions[1].slope, row + 1, plane];
            if self.directions[0].slope != 0 && self.contains(neighbour) {
                sheet.link(self.place(point), self.place(neighbour), self.step(point));
            }
        }
        all.for_each(|point| sheet.point(self.place(point), self.step(point)));
    }
}

impl Direction {
    fn label(self, sheet: &mut Sheet, place: impl Fn(i64) -> Place) {
        let Some(axis) = self.axis else { return };
        sheet.label(place(0), format!("i{axis}=0"));
        (1..self.shown).for_each(|index| sheet.label(place(index), index));
        if self.is_cut {
            sheet.label(place(self.shown), "…");
        }
    }
}

fn nudged((x, y): Place, down: i64) -> Place {
    (x, y + down)
}
