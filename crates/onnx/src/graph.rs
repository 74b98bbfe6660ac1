//! Evaluates the nodes of a graph, subgraph or function in order.

use std::collections::HashMap;

use wavefold_dsl::raw::{self, Outcome};

use crate::call::Call;
use crate::context::Context;
use crate::limits::{MOST_NESTING, MOST_OPERANDS};
use crate::value::Value;
use crate::{ops, proto, survey};

/// The values that a node can name.
struct Scope<'a> {
    values: HashMap<&'a str, Value>,
    outer: Option<&'a Scope<'a>>,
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
) -> Outcome<Vec<Value>> {
    let values = inputs.into_iter().collect();
    Scope { values, outer: None, attributes: HashMap::new(), opset, depth: 0 }.evaluate(context, graph)
}

impl<'a> Scope<'a> {
    fn get(&self, name: &str) -> Outcome<Value> {
        match (self.values.get(name), self.outer) {
            (Some(value), _) => Ok(value.clone()),
            (None, Some(outer)) => outer.get(name),
            (None, None) => {
                Err(format!("`{name}` is neither an input, a constant nor the result of an earlier node"))
            }
        }
    }

    fn inner_depth(&self) -> Outcome<usize> {
        if self.depth == MOST_NESTING {
            return Err(format!(
                "subgraphs and functions are nested beyond the limit of {MOST_NESTING} levels"
            ));
        }
        Ok(self.depth + 1)
    }

    /// The outputs of a subgraph, which can also name the values of this scope.
    fn enter(&self, context: &Context, graph: &proto::Graph, inputs: Vec<Value>) -> Outcome<Vec<Value>> {
        // Older files also list a subgraph's constants as its last inputs.
        let is_constant = |info: &proto::ValueInfo| graph.initializer.iter().any(|it| it.name == info.name);
        let rest = graph.input.get(inputs.len()..).filter(|rest| rest.len() <= MOST_OPERANDS);
        if !rest.is_some_and(|rest| rest.iter().all(is_constant)) {
            return Err(format!(
                "its subgraph takes {} inputs, but is given {}",
                graph.input.len(),
                inputs.len()
            ));
        }
        let values = graph.input.iter().map(|info| &*info.name).zip(inputs).collect();
        let (attributes, depth) = (self.attributes.clone(), self.inner_depth()?);
        let checked = context.checked_lengths.borrow().len();
        let outputs = Scope { values, outer: Some(self), attributes, opset: self.opset, depth }
            .evaluate(context, graph);
        // What a loop's body has computed ends with it.
        context.checked_lengths.borrow_mut().truncate(checked);
        outputs
    }

    fn evaluate(mut self, context: &Context, graph: &'a proto::Graph) -> Outcome<Vec<Value>> {
        if !graph.sparse_initializer.is_empty() {
            return Err("sparse initializers are not supported".into());
        }
        if graph.output.len() > MOST_OPERANDS {
            return Err(format!("a graph is beyond the limit of {MOST_OPERANDS} outputs"));
        }
        for tensor in &graph.initializer {
            let value = context.read(&tensor.name, tensor)?;
            self.values.entry(&tensor.name).or_insert(value.into());
        }
        self.run(context, &graph.node)?;
        graph.output.iter().map(|info| self.get(&info.name)).collect()
    }

    fn run(&mut self, context: &Context, nodes: &'a [proto::Node]) -> Outcome<()> {
        for node in nodes {
            context.count_node()?;
            let subject = subject(node);
            raw::set_subject(&subject);
            let outputs = self.apply(context, node);
            // A broken rule of the language comes first, and explains whatever went wrong after it.
            let outputs = raw::check().and(outputs).map_err(|problem| format!("{subject}: {problem}"))?;
            if let Some(name) = node.output.iter().skip(outputs.len()).find(|name| !name.is_empty()) {
                return Err(format!("{subject}: its output `{name}` is not supported"));
            }
            self.values.extend(node.output.iter().map(String::as_str).zip(outputs));
        }
        Ok(())
    }

    fn apply(&self, context: &Context, node: &'a proto::Node) -> Outcome<Vec<Value>> {
        if node.input.len().max(node.output.len()).max(node.attribute.len()) > MOST_OPERANDS {
            return Err(format!("it is beyond the limit of {MOST_OPERANDS} inputs, outputs or attributes"));
        }
        let inputs = node.input.iter().map(|name| (!name.is_empty()).then(|| self.get(name)).transpose());
        let call = Call {
            context,
            opset: self.opset,
            outer_attributes: &self.attributes,
            enter: &|graph, inputs| self.enter(context, graph, inputs),
            node,
            inputs: inputs.collect::<Outcome<_>>()?,
        };
        let outputs = match ops::find(&node.op_type).filter(|_| survey::is_standard(&node.domain)) {
            Some(operator) => operator.apply(&call)?,
            None => {
                self.inline(survey::callee(context.functions, node).ok_or("it is not supported")?, &call)?
            }
        };
        outputs.into_iter().map(Value::bounded).collect()
    }

    /// The outputs of one of the file's own functions.
    fn inline(&self, function: &proto::Function, call: &Call) -> Outcome<Vec<Value>> {
        if function.output.len().max(function.attribute_proto.len()) > MOST_OPERANDS {
            return Err(format!("its function is beyond the limit of {MOST_OPERANDS} outputs or attributes"));
        }
        let given = call.node.attribute.iter().filter_map(|it| Some((&*it.name, call.attribute(&it.name)?)));
        let defaults = function.attribute_proto.iter().map(|attribute| (&*attribute.name, attribute));
        let values = function.input.iter().zip(&call.inputs);
        let mut scope = Scope {
            values: values.filter_map(|(name, value)| Some((&**name, value.clone()?))).collect(),
            outer: None,
            attributes: defaults.chain(given).collect(),
            opset: survey::opset(&function.opset_import).unwrap_or(self.opset),
            depth: self.inner_depth()?,
        };
        scope.run(call.context, &function.node)?;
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
