//! One node with its inputs: what an operator's translation has to work with.

use std::collections::HashMap;
use std::ops::Deref;

use wavefold_dsl::raw::Outcome;
use wavefold_ir::DType;

use crate::context::Context;
use crate::item::{Item, Names};
use crate::limits::MOST_OPERANDS;
use crate::proto;
use crate::size::{Size, show};
use crate::value::{Value, common_dtype};

/// The numbers of `AttributeProto.AttributeType`.
#[derive(Clone, Copy, Debug)]
enum Field {
    Float = 1,
    Int = 2,
    String = 3,
    Floats = 6,
    Ints = 7,
    Strings = 8,
}

/// The names around a node, which its subgraphs can use too.
pub(crate) trait Surroundings {
    fn get(&self, name: &str) -> Outcome<Item>;

    /// The initializers of a subgraph that is to be given so many inputs.
    fn constants<'g>(&self, graph: &'g proto::Graph, inputs: usize) -> Outcome<Names<'g>>;

    /// These names of a subgraph, and the results of some of its nodes.
    fn extended<'g>(&self, names: Names<'g>, nodes: &[&'g proto::Node]) -> Outcome<Names<'g>>;

    /// The outputs of a subgraph.
    fn enter(&self, graph: &proto::Graph, inputs: Vec<Item>) -> Outcome<Vec<Item>> {
        let mut names = self.constants(graph, inputs.len())?;
        names.extend(graph.input.iter().map(|info| &*info.name).zip(inputs));
        let names = self.extended(names, &Vec::from_iter(&graph.node))?;
        let find = |name: &str| names.get(name).cloned().map_or_else(|| self.get(name), Ok);
        graph.output.iter().map(|info| find(&info.name)).collect()
    }
}

pub(crate) struct Call<'a> {
    pub context: &'a Context<'a>,
    pub opset: i64,
    /// Inside a function, the attributes of its call.
    pub outer_attributes: &'a HashMap<&'a str, &'a proto::Attribute>,
    pub scope: &'a dyn Surroundings,
    pub node: &'a proto::Node,
    /// None for one that is skipped by an empty name.
    pub items: Vec<Option<Item>>,
}

impl<'a> Deref for Call<'a> {
    type Target = Context<'a>;

    fn deref(&self) -> &Context<'a> {
        self.context
    }
}

impl<'a> Call<'a> {
    /// The same node with other inputs.
    pub fn with_inputs(&self, inputs: Vec<Option<Value>>) -> Self {
        Self { items: inputs.into_iter().map(|input| input.map(Item::from)).collect(), ..*self }
    }

    /// An input that need not be a tensor.
    pub fn item(&self, index: usize) -> Outcome<&Item> {
        self.items.get(index).and_then(Option::as_ref).ok_or_else(|| format!("its input {index} is missing"))
    }

    pub fn optional(&self, index: usize) -> Option<&Value> {
        if let Some(Item::Tensor(value)) = self.items.get(index)? { Some(value) } else { None }
    }

    pub fn input(&self, index: usize) -> Outcome<&Value> {
        self.item(index)?.tensor()
    }

    /// The inputs from this one on, of which there must be at least one.
    pub fn inputs_from(&self, first: usize) -> Outcome<Vec<Value>> {
        (first..self.items.len().max(first + 1)).map(|index| self.input(index).cloned()).collect()
    }

    /// The one dtype of those of these inputs that it has.
    pub fn dtype_of(&self, indices: &[usize]) -> Outcome<DType> {
        common_dtype(indices.iter().filter_map(|&index| self.optional(index)))
    }

    /// The first input, which must have at least this rank.
    pub fn ranked(&self, least: usize) -> Outcome<&Value> {
        let value = self.input(0)?;
        if value.rank() < least {
            return Err(format!(
                "its input has shape {}, but needs a rank of at least {least}",
                show(&value.shape())
            ));
        }
        Ok(value)
    }

    pub fn attribute(&self, name: &str) -> Option<&'a proto::Attribute> {
        let own = self.node.attribute.iter().find(|attribute| attribute.name == name)?;
        if own.ref_attr_name.is_empty() {
            Some(own)
        } else {
            self.outer_attributes.get(&*own.ref_attr_name).copied()
        }
    }

    fn typed(&self, name: &str, field: Field) -> Outcome<Option<&'a proto::Attribute>> {
        match self.attribute(name) {
            Some(attribute) if ![0, field as i32].contains(&attribute.field) => {
                Err(format!("its attribute `{name}` must be of type {field:?}"))
            }
            found => Ok(found),
        }
    }

    pub fn int(&self, name: &str) -> Outcome<Option<i64>> {
        Ok(self.typed(name, Field::Int)?.map(|attribute| attribute.i))
    }

    pub fn int_or(&self, name: &str, default: i64) -> Outcome<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    pub fn required_int(&self, name: &str) -> Outcome<i64> {
        self.int(name)?.ok_or_else(|| missing(name))
    }

    /// An integer attribute that is 0 by default.
    pub fn flag(&self, name: &str) -> Outcome<bool> {
        Ok(self.int_or(name, 0)? != 0)
    }

    pub fn float(&self, name: &str) -> Outcome<Option<f64>> {
        Ok(self.typed(name, Field::Float)?.map(|attribute| attribute.f.into()))
    }

    pub fn float_or(&self, name: &str, default: f32) -> Outcome<f64> {
        Ok(self.float(name)?.unwrap_or(default.into()))
    }

    pub fn ints(&self, name: &str) -> Outcome<Option<&'a [i64]>> {
        Ok(self.typed(name, Field::Ints)?.map(|attribute| &attribute.ints[..]))
    }

    pub fn floats(&self, name: &str) -> Outcome<&'a [f32]> {
        Ok(self.typed(name, Field::Floats)?.map_or(&[], |attribute| &attribute.floats))
    }

    pub fn text_or(&self, name: &str, default: &'a str) -> Outcome<&'a str> {
        self.typed(name, Field::String)?.map_or(Ok(default), |attribute| text(name, &attribute.s))
    }

    pub fn texts(&self, name: &str) -> Outcome<Vec<&'a str>> {
        let texts = self.typed(name, Field::Strings)?.into_iter().flat_map(|attribute| &attribute.strings);
        texts.map(|bytes| text(name, bytes)).collect()
    }

    pub fn graph(&self, name: &str) -> Outcome<&'a proto::Graph> {
        self.attribute(name).and_then(|attribute| attribute.g.as_deref()).ok_or_else(|| missing(name))
    }

    /// Integers that follow from constants and shapes: the input `index`, or in older opsets the attribute `name`.
    pub fn sizes(&self, index: usize, name: &str) -> Outcome<Option<Vec<Size>>> {
        let too_many = || format!("its `{name}` has more than the limit of {MOST_OPERANDS} elements");
        let Some(value) = self.item(index).ok().map(Item::tensor).transpose()? else {
            return match self.ints(name)? {
                Some(values) if values.len() > MOST_OPERANDS => Err(too_many()),
                values => Ok(values.map(|values| values.iter().map(|&value| value.into()).collect())),
            };
        };
        let known = value.as_known().ok_or_else(|| {
            format!(
                "its `{name}` depends on the values of the inputs, but must follow from constants and shapes; \
                 return the whole tensor and that value, and use it outside the graph"
            )
        })?;
        if known.count() > MOST_OPERANDS {
            return Err(too_many());
        }
        known.sizes().map(Some).ok_or_else(|| format!("its `{name}` must hold integers"))
    }

    pub fn required_sizes(&self, index: usize, name: &str) -> Outcome<Vec<Size>> {
        self.sizes(index, name)?.ok_or_else(|| missing(name))
    }

    /// The same where they may not depend on the run-time sizes.
    pub fn constants(&self, index: usize, name: &str) -> Outcome<Option<Vec<i64>>> {
        let fixed =
            |size: &Size| size.fixed().ok_or_else(|| format!("its `{name}` must be fixed, but has {size}"));
        self.sizes(index, name)?.map(|sizes| sizes.iter().map(fixed).collect()).transpose()
    }

    /// The same for a single integer.
    pub fn constant(&self, index: usize, name: &str) -> Outcome<Option<i64>> {
        match self.item(index).ok().map(|_| self.constants(index, name)).transpose()?.flatten().as_deref() {
            None => self.int(name),
            Some(&[value]) => Ok(Some(value)),
            Some(_) => Err(format!("its `{name}` must be one integer")),
        }
    }

    /// The attribute `axis`, counted from the front.
    pub fn axis_or(&self, default: i64, rank: usize) -> Outcome<usize> {
        axis(self.int_or("axis", default)?, rank)
    }

    /// Distinct axes from the input `index` or the attribute `axes`, counted from the front.
    pub fn axes(&self, index: usize, rank: usize) -> Outcome<Option<Vec<usize>>> {
        self.constants(index, "axes")?.map(|given| axes(&given, rank)).transpose()
    }
}

pub(crate) fn missing(name: &str) -> String {
    format!("its `{name}` is missing")
}

fn text<'a>(name: &str, bytes: &'a [u8]) -> Outcome<&'a str> {
    str::from_utf8(bytes).map_err(|_| format!("its attribute `{name}` is not text"))
}

/// An axis counted from the front.
pub(crate) fn axis(given: i64, rank: usize) -> Outcome<usize> {
    let axis = usize::try_from(if given < 0 { given + rank as i64 } else { given }).ok();
    axis.filter(|&axis| axis < rank).ok_or_else(|| format!("axis {given} is out of range for rank {rank}"))
}

pub(crate) fn axes(given: &[i64], rank: usize) -> Outcome<Vec<usize>> {
    let mut axes = Vec::new();
    for &one in given {
        match axis(one, rank)? {
            axis if axes.contains(&axis) => return Err(format!("axis {one} is named twice")),
            axis => axes.push(axis),
        }
    }
    Ok(axes)
}
