//! Checks scopes and types in a program.

use super::{Elements, Loop, Program, Statement, ValueId};
use crate::{Arena, Extent, Type, Verify, ensure};

impl Verify for Program {
    fn verify(&self) -> Result<(), String> {
        let mut scope = Scope { program: self, visible: self.values.map(|_| false), defined: Vec::new() };
        for input in self.inputs.values() {
            let fixed = self.ty(input.value).lists.iter().all(|extent| matches!(extent, Extent::Fixed(_)));
            ensure!(fixed || !input.is_weight, "weight {:?} has a run-time size", input.name);
            scope.define(input.value, self.ty(input.value))?;
        }
        scope.body(&self.body)?;
        self.outputs.values().try_for_each(|output| scope.get(output.value).map(drop))
    }
}

struct Scope<'a> {
    program: &'a Program,
    visible: Arena<ValueId, bool>,
    defined: Vec<ValueId>,
}

impl<'a> Scope<'a> {
    fn get(&self, value: ValueId) -> Result<&'a Type, String> {
        ensure!(self.visible[value], "{value} is used where it is not defined");
        Ok(self.program.ty(value))
    }

    fn get_all(&self, values: &[ValueId]) -> Result<Vec<&'a Type>, String> {
        values.iter().map(|&value| self.get(value)).collect()
    }

    fn define(&mut self, value: ValueId, ty: &Type) -> Result<(), String> {
        ensure!(!self.visible[value], "{value} is defined twice");
        ensure!(self.program.ty(value) == ty, "{value} should be {}", ty.show(&self.program.sizes));
        ensure!(ty.shape.elements() > 0, "{value} is an empty tensor");
        self.visible[value] = true;
        self.defined.push(value);
        Ok(())
    }

    fn body(&mut self, body: &[Statement]) -> Result<(), String> {
        body.iter().try_for_each(|statement| match statement {
            Statement::Tensor { result, op, args } => {
                let types = self.get_all(args)?;
                ensure!(types.iter().all(|ty| ty.lists.is_empty()), "{result} takes a list as a tensor");
                let shapes: Vec<_> = types.iter().map(|ty| &ty.shape).collect();
                self.define(*result, &Type::tensor(op.result_shape(&shapes)?))
            }
            Statement::View { result, view, args } => {
                self.define(*result, &view.result_type(&self.get_all(args)?)?)
            }
            &Statement::Lookup { result, list, index, .. } => {
                let (list, index) = (self.get(list)?, self.get(index)?);
                ensure!(list.lists.len() == 1, "{result} is not looked up in a list of tensors");
                ensure!(
                    index.lists.is_empty() && index.shape.elements() == 1,
                    "{result} has no single index"
                );
                self.define(result, &Type::tensor(list.shape.clone()))
            }
            Statement::ListReduction { result, reduction, args } => {
                self.define(*result, &reduction.result_type(&self.get_all(args)?)?)
            }
            Statement::Loop(looped) => self.iteration(looped),
        })
    }

    fn iteration(&mut self, looped: &Loop) -> Result<(), String> {
        let outside = self.defined.len();
        for &Elements { list, element } in &looped.reads {
            let ty = self.program.ty(element);
            ensure!(*self.get(list)? == ty.list(looped.extent), "{element} is no element of {list}");
            self.define(element, ty)?;
        }
        for carry in &looped.carries {
            self.define(carry.current, self.get(carry.initial)?)?;
        }
        self.body(&looped.body)?;
        let mut after = Vec::new();
        for carry in &looped.carries {
            ensure!(self.get(carry.next)? == self.get(carry.current)?, "{} changes type", carry.current);
            after.push((carry.last, self.get(carry.next)?.clone()));
        }
        for result in &looped.results {
            after.push((result.list, self.get(result.element)?.list(looped.extent)));
        }
        self.defined.drain(outside..).for_each(|value| self.visible[value] = false);
        after.iter().try_for_each(|(value, ty)| self.define(*value, ty))
    }
}
