//! Where each axis of a tensor lies.

use std::cmp::Reverse;

use wavefold_dsl::raw::Outcome;
use wavefold_ir::{Affine, Extent};

use crate::size::{Size, show};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Axis {
    /// Nowhere, since the elements are the same all along it. Every axis of length 1 is such.
    Repeat(Size),
    /// In these list levels, the most significant first. A reshape can thus take apart what another has merged.
    Levels(Vec<usize>),
    Row {
        length: usize,
        stride: usize,
    },
}

/// Each list level belongs to one axis, and the axes in the row fill it without gaps.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Frame {
    pub axes: Vec<Axis>,
    pub lists: Vec<Extent>,
}

impl Frame {
    pub fn repeating(shape: &[Size]) -> Self {
        Self { axes: shape.iter().cloned().map(Axis::Repeat).collect(), lists: Vec::new() }
    }

    /// Row-major order, with the first `levels` axes as lists.
    pub fn dense(shape: &[Size], levels: usize) -> Outcome<Self> {
        let frame = Self::repeating(shape).with_row(&Vec::from_iter(levels..shape.len()))?;
        (0..levels).try_fold(frame, Self::with_level)
    }

    /// The same with a list even for an axis of length 1, as an array has.
    pub fn listing(shape: &[Size], levels: usize) -> Outcome<Self> {
        let frame = Self::repeating(shape).with_row(&Vec::from_iter(levels..shape.len()))?;
        (0..levels).try_fold(frame, |frame, axis| Ok(frame.with_levels(axis, &[shape[axis].extent()?])))
    }

    /// Puts axes that lie nowhere into the row, the outermost first.
    pub fn with_row(mut self, row: &[usize]) -> Outcome<Self> {
        let mut stride: usize = 1;
        for &axis in row.iter().rev() {
            let length = self.size(axis).length().filter(|&length| length > 0).ok_or_else(|| {
                format!("dimension {axis} of {} must be fixed, and at least 1", show(&self.shape()))
            })?;
            if length > 1 {
                self.axes[axis] = Axis::Row { length, stride };
                stride = stride.saturating_mul(length);
            }
        }
        Ok(self)
    }

    /// Makes an axis the innermost list, if it lies nowhere and may be longer than 1.
    pub fn with_level(self, axis: usize) -> Outcome<Self> {
        match &self.axes[axis] {
            Axis::Repeat(size) if !size.is(1) => {
                let extent = size.extent()?;
                Ok(self.with_levels(axis, &[extent]))
            }
            _ => Ok(self),
        }
    }

    pub fn with_levels(mut self, axis: usize, factors: &[Extent]) -> Self {
        self.axes[axis] = Axis::Levels((self.lists.len()..).take(factors.len()).collect());
        self.lists.extend(factors);
        self
    }

    /// Makes an axis that lies nowhere the outermost list, even if its length is 1.
    pub fn with_outer_level(mut self, axis: usize) -> Outcome<Self> {
        self.lists.insert(0, self.size(axis).extent()?);
        self.renumber(|level| level + 1);
        self.axes[axis] = Axis::Levels(vec![0]);
        Ok(self)
    }

    /// The frame in which an axis lies nowhere and has another size. The other axes close up.
    pub fn without(&self, axis: usize, size: Size) -> Self {
        let mut frame = self.clone();
        match std::mem::replace(&mut frame.axes[axis], Axis::Repeat(size)) {
            Axis::Repeat(_) => {}
            Axis::Levels(gone) => {
                let kept = (0..self.lists.len()).filter(|level| !gone.contains(level));
                frame.lists = kept.map(|level| self.lists[level]).collect();
                frame.renumber(|level| level - gone.iter().filter(|&&other| other < level).count());
            }
            Axis::Row { length, stride: gone } => {
                for other in &mut frame.axes {
                    match other {
                        Axis::Row { stride, .. } if *stride > gone => *stride /= length,
                        _ => {}
                    }
                }
            }
        }
        frame
    }

    fn renumber(&mut self, new: impl Fn(usize) -> usize) {
        for axis in &mut self.axes {
            if let Axis::Levels(levels) = axis {
                levels.iter_mut().for_each(|level| *level = new(*level));
            }
        }
    }

    pub fn levels(&self, axis: usize) -> &[usize] {
        if let Axis::Levels(levels) = &self.axes[axis] { levels } else { &[] }
    }

    pub fn factors(&self, axis: usize) -> Vec<Extent> {
        self.levels(axis).iter().map(|&level| self.lists[level]).collect()
    }

    pub fn size(&self, axis: usize) -> Size {
        match &self.axes[axis] {
            Axis::Repeat(size) => size.clone(),
            Axis::Levels(_) => Self::size_of(&self.factors(axis)),
            &Axis::Row { length, .. } => Extent::Fixed(length).into(),
        }
    }

    /// The size of an axis that is made of these lists.
    pub fn size_of(factors: &[Extent]) -> Size {
        let factors: Vec<Size> = factors.iter().map(|&extent| extent.into()).collect();
        // Only more levels than a list can have would fail, and those are refused when they are traced.
        Size::product(&factors).unwrap_or_else(|_| i64::MAX.into())
    }

    pub fn shape(&self) -> Vec<Size> {
        (0..self.axes.len()).map(|axis| self.size(axis)).collect()
    }

    /// The length and stride of an axis in the row.
    pub fn in_row(&self, axis: usize) -> Option<(usize, usize)> {
        if let Axis::Row { length, stride } = self.axes[axis] { Some((length, stride)) } else { None }
    }

    /// The axes in the row, the outermost first.
    pub fn row_axes(&self) -> Vec<usize> {
        let mut axes: Vec<_> = (0..self.axes.len()).filter(|&axis| self.in_row(axis).is_some()).collect();
        axes.sort_by_key(|&axis| Reverse(self.in_row(axis).map(|(_, stride)| stride)));
        axes
    }

    /// The axes in lists, the outermost first.
    pub fn list_axes(&self) -> Vec<usize> {
        let mut axes: Vec<_> = (0..self.axes.len()).filter(|&axis| !self.levels(axis).is_empty()).collect();
        axes.sort_by_key(|&axis| self.levels(axis)[0]);
        axes
    }

    pub fn width(&self) -> usize {
        (0..self.axes.len())
            .filter_map(|axis| self.in_row(axis))
            .fold(1, |width, (length, _)| width.saturating_mul(length))
    }

    /// The index along an axis, from those of its levels. All but the first of these must be fixed.
    pub fn index(&self, axis: usize) -> Outcome<Affine> {
        self.levels(axis).iter().try_fold(Affine::default(), |outer, &level| match self.lists[level] {
            Extent::Fixed(length) => Ok(outer * length as i64 + Affine::axis(level)),
            Extent::Named(_) if outer == 0.into() => Ok(Affine::axis(level)),
            Extent::Named(_) => {
                Err("an axis cannot be cut into pieces whose size is known only at run time".into())
            }
        })
    }

    /// Sets the index of each level of an axis, given the index along that axis.
    pub fn spread(&self, axis: usize, mut along: Affine, index: &mut [Affine]) {
        if let Some((&outermost, inner)) = self.levels(axis).split_first() {
            for &level in inner.iter().rev() {
                (along, index[level]) = along.divided(self.lists[level]);
            }
            index[outermost] = along;
        }
    }
}
