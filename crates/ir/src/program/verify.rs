//! Checks scopes and types in a program.

use super::{Elements, GradientRule, Loop, Program, Statement, ValueId};
use crate::{Arena, DType, Extent, Op, Type, Verify, ensure};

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

fn are_alike(a: &Type, b: &Type) -> bool {
    (&a.lists, &a.shape, a.dtype.computed_as()) == (&b.lists, &b.shape, b.dtype.computed_as())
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
        ensure!(are_alike(self.program.ty(value), ty), "{value} should be {}", ty.show(&self.program.sizes));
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
                let dtypes: Vec<_> = types.iter().map(|ty| ty.dtype).collect();
                if let &Op::CustomGradient { rule, inputs } = op {
                    self.gradient_rule(&self.program.gradient_rules[rule], &types, inputs)?;
                }
                self.define(*result, &Type::tensor(op.result_shape(&shapes)?, op.result_dtype(&dtypes)?))
            }
            Statement::View { result, view, args } => {
                self.define(*result, &view.result_type(&self.get_all(args)?)?)
            }
            &Statement::Lookup { result, list, index, .. } => {
                let (list, index) = (self.get(list)?, self.get(index)?);
                ensure!(list.lists.len() == 1, "{result} is not looked up in a list of tensors");
                ensure!(
                    index.lists.is_empty() && index.shape.elements() == 1 && index.dtype == DType::I64,
                    "{result} has no single index"
                );
                self.define(result, &list.with_lists(Vec::new()))
            }
            Statement::ListReduction { result, reduction, args } => {
                self.define(*result, &reduction.result_type(&self.get_all(args)?)?)
            }
            Statement::Loop(looped) => self.iteration(looped),
        })
    }

    fn gradient_rule(&mut self, rule: &GradientRule, args: &[&Type], inputs: usize) -> Result<(), String> {
        let counts = (rule.parameters.len(), rule.gradients.len());
        ensure!(counts == (args.len(), inputs), "a gradient rule does not suit its arguments");
        let outside = self.defined.len();
        self.define(rule.cotangent, args[0])?;
        rule.parameters.iter().zip(args).try_for_each(|(&parameter, ty)| self.define(parameter, ty))?;
        self.body(&rule.body)?;
        for (&gradient, input) in rule.gradients.iter().zip(&args[1..]) {
            ensure!(are_alike(self.get(gradient)?, input), "{gradient} is unlike its input");
        }
        self.defined.drain(outside..).for_each(|value| self.visible[value] = false);
        Ok(())
    }

    fn iteration(&mut self, looped: &Loop) -> Result<(), String> {
        let outside = self.defined.len();
        for &Elements { list, element } in &looped.reads {
            let ty = self.program.ty(element);
            ensure!(are_alike(self.get(list)?, &ty.list(looped.extent)), "{element} is no element of {list}");
            self.define(element, ty)?;
        }
        for carry in &looped.carries {
            self.define(carry.current, self.get(carry.initial)?)?;
        }
        self.body(&looped.body)?;
        let mut after = Vec::new();
        for carry in &looped.carries {
            ensure!(
                are_alike(self.get(carry.next)?, self.get(carry.current)?),
                "{} changes type",
                carry.current
            );
            after.push((carry.last, self.get(carry.next)?.clone()));
        }
        for result in &looped.results {
            after.push((result.list, self.get(result.element)?.list(looped.extent)));
        }
        self.defined.drain(outside..).for_each(|value| self.visible[value] = false);
        after.iter().try_for_each(|(value, ty)| self.define(*value, ty))
    }
}
