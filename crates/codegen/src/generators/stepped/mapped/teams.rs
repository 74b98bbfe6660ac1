//! Writes a task in which a team of threads reduces the terms of each element.

use wavefold_ir::nests::NodeId;

use super::kernel::Writer;
use super::pieces::{ELEMENT, totals};
use super::scatters;
use super::tasks::Teams;
use crate::cell::lanes;
use crate::cuda::{Expr, exprs, number_type, wf};
use crate::emit::KernelBuilder;
use crate::mapped::{Cursor, Domain, Index, Printer, TermId, Terms, Total, reduction};

/// What a thread has of one reduction.
struct Partial<'p> {
    total: &'p Total,
    how: Expr,
    lanes: Expr,
}

/// Where a thread works.
struct Member<'m> {
    teams: Teams,
    cursor: Cursor<'m>,
    /// Its team's number in the block, and its own in that team.
    team: Index,
    own: Index,
}

impl Writer<'_> {
    pub(super) fn reduce(&self, code: &mut KernelBuilder, teams: Teams) {
        let (height, nest, thread) = (self.task.height(), &self.cell.nest, Expr::from("threadIdx.x"));
        let (apart, team) =
            if teams.are_neighbours { (1, &thread / teams.threads) } else { (height, &thread % height) };
        let member = Member {
            teams,
            cursor: self.cursor(code, self.task.rows(), self.block.part.clone(), height),
            team: Index::named(code, "team", team, height),
            own: Index::named(code, "member", thread / apart % teams.threads, teams.threads),
        };
        let totals = totals(&self.task.terms, &self.task.outputs);
        let partials = Vec::from_iter(totals.iter().map(|&(_, total)| {
            let node = &nest.cell[total.node];
            let (how, ty) =
                (lanes::reduction(reduction(node.op().expect("a total has terms"))), number_type(node.dtype));
            let nothing = how.scoped("nothing").of(exprs![&ty]).call(Vec::new());
            Partial {
                total,
                how,
                lanes: code.variable("partial", wf("Lanes").of(exprs![teams.lanes, ty]).call(vec![nothing])),
            }
        }));
        if teams.is_listed {
            self.include_listed(code, &member, &partials)
        } else {
            self.include_all(code, &member, &partials)
        }
        let (element, domain) = member.cursor.row(member.team, 1);
        let homes = |code: &mut KernelBuilder, node, point: &[Expr]| self.home(code, node, point);
        let mut printer = Printer::new(code, &self.task.terms, &homes, domain);
        printer.bind(ELEMENT, element);
        for (&(term, _), Partial { total, how, lanes }) in totals.iter().zip(partials) {
            let all = wf("across_team").of(exprs![how, teams.threads, apart]).call(vec![lanes]);
            printer.set(term, code.constant("total", printer.filled(nest.cell[total.node].dtype, all)));
        }
        self.finish(code, &mut printer, &member.own.as_name().equals(0));
    }

    fn include_all(&self, code: &mut KernelBuilder, member: &Member, partials: &[Partial]) {
        let teams = member.teams;
        code.repeat("int".into(), "turn", [0.into(), teams.turns().into(), 1.into()], |code, turn| {
            let (element, mut domain) = member.cursor.row(member.team.clone(), teams.lanes);
            let round = Index::of_name(&turn, teams.turns()) * teams.lanes + Index::lane(teams.lanes);
            let along = (round * teams.threads + member.own.clone()).below(teams.terms, &mut domain.guards);
            self.include(code, domain, partials, |terms, total| {
                terms.summand(total.node, &total.index.substituted(&|_| Some(element.clone())), &along, &[])
            });
        });
    }

    /// The terms that a table lists for the column of a scatter.
    fn include_listed(&self, code: &mut KernelBuilder, member: &Member, partials: &[Partial]) {
        let (nest, total) = (&self.cell.nest, partials[0].total);
        let source: NodeId = nest.cell[total.node].args()[0];
        let [columns, terms] = [total.node, source].map(|node| nest.cell[node].shape.width());
        let (element, domain) = member.cursor.row(member.team.clone(), 1);
        let (row, column) = total.index.substituted(&|_| Some(element.clone())).divided(columns);
        let table = scatters::sort(code.plan, nest, total.node);
        let homes = |code: &mut KernelBuilder, node, point: &[Expr]| self.home(code, node, point);
        let mut printer = Printer::new(code, &self.task.terms, &homes, domain);
        let (table, column) = (code.storage(table), printer.index(code, &column));
        let [first, end] = [0, 1].map(|side| {
            code.typed("int", "bound", printer.exists.clone().select(table.at(&column + side), 0.into()))
        });
        code.repeat(
            "int".into(),
            "place",
            [first + member.own.as_name(), end, member.teams.threads.into()],
            |code, place| {
                let index = row * terms + Index::named(code, "term", table.at(place + (columns + 1)), terms);
                self.include(code, member.cursor.row(member.team.clone(), 1).1, partials, |terms, _| {
                    terms.value(source, &index, &[])
                });
            },
        );
    }

    fn include(
        &self,
        code: &mut KernelBuilder,
        domain: Domain,
        partials: &[Partial],
        summand: impl Fn(&mut Terms, &Total) -> TermId,
    ) {
        let mut terms = Terms::clone(&self.task.terms);
        let summands = Vec::from_iter(partials.iter().map(|partial| summand(&mut terms, partial.total)));
        let homes = |code: &mut KernelBuilder, node, point: &[Expr]| self.home(code, node, point);
        let mut printer = Printer::new(code, &terms, &homes, domain);
        printer.load_for(code, summands.iter().copied());
        for (summand, Partial { how, lanes, .. }) in summands.into_iter().zip(partials) {
            let args = vec![lanes.clone(), printer.value(code, summand), printer.exists_in_lane()];
            code.assign(lanes, wf("include_each").of(exprs![how]).call(args));
        }
    }
}
