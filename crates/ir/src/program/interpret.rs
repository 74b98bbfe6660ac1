//! The plain f64 interpreter that defines what a program means.

use std::collections::VecDeque;
use std::rc::Rc;

use super::{
    FaultId, InputId, ListReduction, Loop, OutputId, Program, Statement, Summand, ValueId, View,
    checked_index,
};
use crate::{Affine, Arena, Argument, DType, Extent, Op, Precision, Scalar, Sizes, apply};

/// Runs a verified program on dense inputs of the right lengths.
///
/// With `operands`, both sides of every product in f32 are first rounded to that precision, which shows how much a
/// model amplifies rounding.
pub fn interpret(
    program: &Program,
    sizes: &Sizes,
    inputs: &Arena<InputId, Vec<Scalar>>,
    operands: Option<Precision>,
) -> Result<Arena<OutputId, Vec<Scalar>>, FaultId> {
    let values = program.values.map(|_| Rc::from([]));
    let (rounded, sources) = (program.values.map(|_| None), program.values.map(|_| None));
    let mut interpreter = Interpreter { program, sizes, operands, values, rounded, sources };
    for (id, input) in program.inputs.iter() {
        interpreter.set(input.value, inputs[id].as_slice().into());
    }
    interpreter.run(&program.body)?;
    Ok(program.outputs.map(|output| interpreter.values[output.value].to_vec()))
}

struct Interpreter<'a> {
    program: &'a Program,
    sizes: &'a Sizes,
    operands: Option<Precision>,
    values: Arena<ValueId, Rc<[Scalar]>>,
    /// Rounded copies, cached so that a weight is rounded once rather than at every step.
    rounded: Arena<ValueId, Option<Rc<[Scalar]>>>,
    /// What each rearranged value was last made from, so that a weight is also transposed once.
    sources: Arena<ValueId, Option<Rc<[Scalar]>>>,
}

impl Interpreter<'_> {
    fn set(&mut self, value: ValueId, data: Rc<[Scalar]>) {
        self.values[value] = data;
        self.rounded[value] = None;
    }

    fn run(&mut self, body: &[Statement]) -> Result<(), FaultId> {
        for statement in body {
            match statement {
                Statement::Tensor { result, op, args } => {
                    if matches!(op, Op::Rearrange(_)) {
                        let source = &self.values[args[0]];
                        if self.sources[*result]
                            .replace(source.clone())
                            .is_some_and(|last| Rc::ptr_eq(&last, source))
                        {
                            continue;
                        }
                    }
                    let program = self.program;
                    let data: Vec<_> =
                        args.iter().map(|&arg| self.argument(*op == Op::MatMul, arg)).collect();
                    let types = args.iter().map(|&arg| program.ty(arg));
                    let args = types.zip(&data).map(|(ty, data)| Argument {
                        shape: &ty.shape,
                        dtype: ty.dtype,
                        data,
                    });
                    self.set(*result, apply(op, &Vec::from_iter(args), &program.ty(*result).shape)?.into());
                }
                Statement::View { result, view, args } => self.set(*result, self.view(view, args)),
                &Statement::Lookup { result, list, index, fault } => {
                    let length = self.program.ty(list).lists[0].get(self.sizes);
                    let index = checked_index(self.values[index][0].integer(), length).ok_or(fault)?;
                    self.set(result, self.element(list, index).into());
                }
                Statement::ListReduction { result, reduction, args } => {
                    self.reduction(*result, reduction, args)
                }
                Statement::Loop(looped) => self.iterate(looped)?,
            }
        }
        Ok(())
    }

    fn argument(&mut self, is_multiplied: bool, value: ValueId) -> Rc<[Scalar]> {
        let exact = &self.values[value];
        match (is_multiplied && self.program.ty(value).dtype.computed_as() == DType::F32, self.operands) {
            (true, Some(precision)) => self.rounded[value]
                .get_or_insert_with(|| exact.iter().map(|&x| precision.round(x.float()).into()).collect())
                .clone(),
            _ => exact.clone(),
        }
    }

    fn element(&self, list: ValueId, index: usize) -> &[Scalar] {
        let length = self.values[list].len() / self.program.ty(list).lists[0].get(self.sizes);
        &self.values[list][index * length..][..length]
    }

    fn view(&self, view: &View, args: &[ValueId]) -> Rc<[Scalar]> {
        match view {
            View::Reindex { extents, index } => self.reindex(args[0], extents, index).into(),
            View::Stack | View::Join(_) => {
                args.iter().flat_map(|&arg| self.values[arg].iter().copied()).collect()
            }
            View::Positions(extent) => {
                (0..extent.get(self.sizes)).map(|position| (position as i64).into()).collect()
            }
        }
    }

    fn reindex(&self, list: ValueId, extents: &[Extent], index: &[Affine]) -> Vec<Scalar> {
        let dimensions = self.program.ty(list).dimensions(self.sizes);
        let item: usize = dimensions[index.len()..].iter().product();
        let lengths: Vec<_> = extents.iter().map(|extent| extent.get(self.sizes)).collect();
        let (mut result, mut point) = (Vec::new(), vec![0; lengths.len()]);
        for mut flat in 0..lengths.iter().product() {
            for (at, length) in point.iter_mut().zip(&lengths).rev() {
                (*at, flat) = ((flat % length) as i64, flat / length);
            }
            let levels = index.iter().zip(&dimensions);
            let offset = levels
                .fold(0, |outer, (index, length)| outer * length + index.at(&point, self.sizes) as usize);
            result.extend_from_slice(&self.values[list][offset * item..][..item]);
        }
        result
    }

    fn reduction(
        &mut self,
        result: ValueId,
        ListReduction { summand, kept }: &ListReduction,
        args: &[ValueId],
    ) {
        let (program, sizes) = (self.program, self.sizes);
        let lengths = |levels: &[Extent]| Vec::from_iter(levels.iter().map(|extent| extent.get(sizes)));
        let is_multiplied = |at: usize| at < 2 && matches!(summand, Summand::Outer(_));
        let data =
            Vec::from_iter(args.iter().enumerate().map(|(at, &arg)| self.argument(is_multiplied(at), arg)));
        let (levels, places) = (lengths(&program.ty(args[0]).lists), lengths(summand.lists()));
        let (terms, each): (usize, usize) = (levels[*kept..].iter().product(), places.iter().product());
        let mut sums = vec![0.0; program.ty(result).elements(sizes)];
        for (at, sum) in sums.chunks_mut((each * program.ty(result).shape.elements()).max(1)).enumerate() {
            for point in at * terms..(at + 1) * terms {
                let tensors = args.iter().zip(&data).map(|(&arg, data)| {
                    let elements = program.ty(arg).shape.elements();
                    &data[point * elements..][..elements]
                });
                summand.add(sum, &Vec::from_iter(tensors), &places);
            }
        }
        self.set(result, sums.into_iter().map(Scalar::from).collect());
    }

    fn iterate(&mut self, looped: &Loop) -> Result<(), FaultId> {
        let initial: Vec<_> = looped.carries.iter().map(|carry| self.values[carry.initial].clone()).collect();
        let mut states = VecDeque::new();
        let mut collected = vec![Vec::new(); looped.results.len()];
        for index in 0..looped.extent.get(self.sizes) {
            for read in &looped.reads {
                self.set(read.element, self.element(read.list, index).into());
            }
            let state = if index < looped.dilation { None } else { states.pop_front() };
            let state = state.unwrap_or_else(|| initial.clone());
            looped.carries.iter().zip(state).for_each(|(carry, data)| self.set(carry.current, data));
            self.run(&looped.body)?;
            states.push_back(looped.carries.iter().map(|carry| self.values[carry.next].clone()).collect());
            for (list, result) in collected.iter_mut().zip(&looped.results) {
                list.extend_from_slice(&self.values[result.element]);
            }
        }
        let last = states.pop_back().unwrap_or(initial);
        looped.carries.iter().zip(last).for_each(|(carry, data)| self.set(carry.last, data));
        looped.results.iter().zip(collected).for_each(|(result, data)| self.set(result.list, data.into()));
        Ok(())
    }
}
