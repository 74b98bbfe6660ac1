//! Evaluates the nodes of a graph, subgraph or function in order.

use std::collections::HashMap;

use wavefold_dsl::raw::{self, Outcome};

use crate::call::{Call, Surroundings};
use crate::context::Context;
use crate::item::{Item, Names};
use crate::limits::{MOST_NESTING, MOST_OPERANDS};
use crate::value::{Value, check_shape};
use crate::{ops, proto, survey};

/// The values that a node of a graph `'g` can name.
struct Scope<'a, 'g> {
    context: &'a Context<'a>,
    names: Names<'g>,
    outer: Option<&'a dyn Surroundings>,
    /// Inside a function, the attributes of its call.
    attributes: HashMap<&'a str, &'a proto::Attribute>,
    opset: i64,
    depth: usize,
}

pub(crate) fn evaluate_main<'a>(
    context: &Context,
    graph: &'a proto::Graph,
    opset: i64,
    inputs: Vec<(&'a str, Value)>,
) -> Outcome<Vec<Item>> {
    let mut names = constants(context, graph)?;
    names.extend(inputs.into_iter().map(|(name, value)| (name, value.into())));
    let mut scope = Scope { context, names, outer: None, attributes: HashMap::new(), opset, depth: 0 };
    scope.run(&graph.node)?;
    graph.output.iter().map(|info| scope.get(&info.name)).collect()
}

fn constants<'g>(context: &Context, graph: &'g proto::Graph) -> Outcome<Names<'g>> {
    if !graph.sparse_initializer.is_empty() {
        return Err("sparse initializers are not supported".into());
    }
    if graph.output.len() > MOST_OPERANDS {
        return Err(format!("a graph is beyond the limit of {MOST_OPERANDS} outputs"));
    }
    let mut names = Names::new();
    for tensor in &graph.initializer {
        names.entry(&tensor.name).or_insert(Value::from(context.read(&tensor.name, tensor)?).into());
    }
    Ok(names)
}

impl Surroundings for Scope<'_, '_> {
    fn get(&self, name: &str) -> Outcome<Item> {
        match (self.names.get(name), self.outer) {
            (Some(item), _) => Ok(item.clone()),
            (None, Some(outer)) => outer.get(name),
            (None, None) => {
                Err(format!("`{name}` is neither an input, a constant nor the result of an earlier node"))
            }
        }
    }

    fn constants<'g>(&self, graph: &'g proto::Graph, inputs: usize) -> Outcome<Names<'g>> {
        let names = constants(self.context, graph)?;
        // Older files also list a subgraph's constants as its last inputs.
        match graph.input.get(inputs..) {
            Some(rest) if rest.iter().all(|info| names.contains_key(&*info.name)) => Ok(names),
            _ => Err(format!("its subgraph takes {} inputs, but is given {inputs}", graph.input.len())),
        }
    }

    fn extended<'g>(&self, names: Names<'g>, nodes: &[&'g proto::Node]) -> Outcome<Names<'g>> {
        let (context, attributes, depth) = (self.context, self.attributes.clone(), self.inner_depth()?);
        let mut inner = Scope { context, names, outer: Some(self), attributes, opset: self.opset, depth };
        let checked = context.checked_lengths.borrow().len();
        inner.run(nodes.iter().copied())?;
        // What a loop's body has computed ends with it.
        context.checked_lengths.borrow_mut().truncate(checked);
        Ok(inner.names)
    }
}

impl<'g> Scope<'_, 'g> {
    fn inner_depth(&self) -> Outcome<usize> {
        if self.depth == MOST_NESTING {
            return Err(format!(
                "subgraphs and functions are nested beyond the limit of {MOST_NESTING} levels"
            ));
        }
        Ok(self.depth + 1)
    }

    fn run(&mut self, nodes: impl IntoIterator<Item = &'g proto::Node>) -> Outcome<()> {
        for node in nodes {
            self.context.count_node()?;
            let subject = subject(node);
            raw::set_subject(&subject);
            let outputs = self.apply(node);
            // A broken rule of the language comes first, and explains whatever went wrong after it.
            let outputs = raw::check().and(outputs).map_err(|problem| format!("{subject}: {problem}"))?;
            if let Some(name) = node.output.iter().skip(outputs.len()).find(|name| !name.is_empty()) {
                return Err(format!("{subject}: its output `{name}` is not supported"));
            }
            self.names.extend(node.output.iter().map(String::as_str).zip(outputs));
        }
        Ok(())
    }

    fn apply(&self, node: &proto::Node) -> Outcome<Vec<Item>> {
        if node.input.len().max(node.output.len()).max(node.attribute.len()) > MOST_OPERANDS {
            return Err(format!("it is beyond the limit of {MOST_OPERANDS} inputs, outputs or attributes"));
        }
        let inputs = node.input.iter().map(|name| (!name.is_empty()).then(|| self.get(name)).transpose());
        let call = Call {
            context: self.context,
            opset: self.opset,
            outer_attributes: &self.attributes,
            scope: self,
            node,
            items: inputs.collect::<Outcome<_>>()?,
        };
        let outputs = match ops::find(node) {
            Some(operator) => operator.apply(&call)?,
            None => self
                .inline(survey::callee(self.context.functions, node).ok_or("it is not supported")?, &call)?,
        };
        outputs
            .iter()
            .filter_map(|item| item.tensor().ok())
            .try_for_each(|value| check_shape(&value.shape()))?;
        Ok(outputs)
    }

    /// The outputs of one of the file's own functions.
    fn inline(&self, function: &proto::Function, call: &Call) -> Outcome<Vec<Item>> {
        if function.output.len().max(function.attribute_proto.len()) > MOST_OPERANDS {
            return Err(format!("its function is beyond the limit of {MOST_OPERANDS} outputs or attributes"));
        }
        let given = call.node.attribute.iter().filter_map(|it| Some((&*it.name, call.attribute(&it.name)?)));
        let defaults = function.attribute_proto.iter().map(|attribute| (&*attribute.name, attribute));
        let values = function.input.iter().zip(&call.items);
        let mut scope = Scope {
            context: self.context,
            names: values.filter_map(|(name, value)| Some((&**name, value.clone()?))).collect(),
            outer: None,
            attributes: defaults.chain(given).collect(),
            opset: survey::opset(&function.opset_import).unwrap_or(self.opset),
            depth: self.inner_depth()?,
        };
        scope.run(&function.node)?;
        function.output.iter().map(|name| scope.get(name)).collect()
    }
}

/// A node as a message names it.
fn subject(node: &proto::Node) -> String {
    match (&*node.name, node.output.iter().find(|name| !name.is_empty())) {
        ("", Some(output)) => format!("the {} node that makes `{output}`", node.op_type),
        (name, _) => format!("{} node `{name}`", node.op_type),
    }
}
