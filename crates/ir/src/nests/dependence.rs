//! Dependences between nests, read off their index maps.

use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;
use petgraph::visit::Dfs;

use super::{BufferId, NestId, Nests, Pin};
use crate::Affine;

/// Each point of `consumer` may need one point of `producer`.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Dependence {
    pub producer: NestId,
    pub consumer: NestId,
    pub buffer: BufferId,
    /// The producer's point, as a function of the consumer's.
    pub point: Vec<Affine>,
    /// What is known of the consumer's points that do need it.
    pub pins: Vec<Pin>,
}

impl Dependence {
    /// The consumer's point minus the producer's, if that is the same everywhere.
    pub fn vector(&self) -> Option<Vec<i64>> {
        self.point
            .iter()
            .enumerate()
            .map(|(axis, index)| (Affine::axis(axis) - index.clone()).as_constant())
            .collect()
    }

    /// Whether the consumer takes the producer's points in their own order, rather than reversed or rearranged.
    pub fn is_in_step(&self) -> bool {
        self.point.iter().all(|index| index.is_uniform() || index.as_shifted_axis().is_some())
    }

    /// A function of the consumer's point, restricted to where the dependence exists.
    pub fn pinned(&self, function: &Affine) -> Affine {
        function.substitute(&|axis| {
            let pin = self.pins.iter().find(|(pinned, _)| *pinned == axis);
            pin.map_or_else(|| Affine::axis(axis), |(_, value)| value.clone())
        })
    }
}

impl Nests {
    /// Every dependence through a temporary.
    pub fn dependences(&self) -> Vec<Dependence> {
        let writers = self.writers();
        let mut found = Vec::new();
        for (consumer, nest) in self.nests.iter() {
            for (pins, access) in nest.sources().flat_map(|source| source.cases()) {
                if let Some((producer, _)) = writers[access.buffer] {
                    found.push(Dependence {
                        producer,
                        consumer,
                        buffer: access.buffer,
                        point: access.index.clone(),
                        pins,
                    });
                }
            }
        }
        found
    }
}

/// Which nests need which.
#[derive(Clone)]
pub struct Graph(DiGraphMap<NestId, ()>);

impl Graph {
    /// The graph of those dependences that have both ends among `nests`.
    pub fn new<'a>(
        nests: impl IntoIterator<Item = NestId>,
        dependences: impl IntoIterator<Item = &'a Dependence>,
    ) -> Self {
        let mut graph = DiGraphMap::new();
        for nest in nests {
            graph.add_node(nest);
        }
        for dependence in dependences {
            if graph.contains_node(dependence.producer) && graph.contains_node(dependence.consumer) {
                // Consumer to producer, because Tarjan's algorithm lists the targets of edges first.
                graph.add_edge(dependence.consumer, dependence.producer, ());
            }
        }
        Self(graph)
    }

    /// The graph as seen from outside the checkpointed loops, in each of which all nests need each other.
    #[must_use]
    pub fn with_chunks_tied(mut self, nests: &Nests) -> Self {
        for &chunks in &nests.chunks {
            let inside = Vec::from_iter(self.0.nodes().filter(|&nest| nests.chunks_of(nest) == Some(chunks)));
            for (&nest, &next) in inside.iter().zip(inside.iter().cycle().skip(1)) {
                self.0.add_edge(nest, next, ());
            }
        }
        self
    }

    /// The sets of nests that need each other, producers first.
    pub fn cycles(&self) -> Vec<Vec<NestId>> {
        let mut cycles = tarjan_scc(&self.0);
        cycles.iter_mut().for_each(|cycle| cycle.sort());
        cycles
    }

    /// The nests that `consumer` reads from directly.
    pub fn producers(&self, consumer: NestId) -> impl Iterator<Item = NestId> + '_ {
        self.0.neighbors(consumer)
    }

    /// Whether a nest reads what it wrote.
    pub fn is_recurrent(&self, nest: NestId) -> bool {
        self.0.contains_edge(nest, nest)
    }

    /// Whether `consumer` is `producer` or needs it through any chain.
    pub fn needs(&self, consumer: NestId, producer: NestId) -> bool {
        self.reaches(vec![consumer], &[producer])
    }

    /// Whether `consumer` needs one of `producers` by way of some other nest.
    pub fn needs_indirectly(&self, consumer: NestId, producers: &[NestId]) -> bool {
        let others =
            self.producers(consumer).filter(|other| *other != consumer && !producers.contains(other));
        self.reaches(others.collect(), producers)
    }

    fn reaches(&self, from: Vec<NestId>, targets: &[NestId]) -> bool {
        let mut search = Dfs::empty(&self.0);
        search.stack = from;
        std::iter::from_fn(|| search.next(&self.0)).any(|nest| targets.contains(&nest))
    }
}
