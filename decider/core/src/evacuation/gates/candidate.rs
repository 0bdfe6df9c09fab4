//! A VM that asks to be taken down, as the gates see it.

use std::{cell::OnceCell, sync::Arc};

use crate::{
    evacuation::{
        budget::{DisruptionBudget, Slots},
        context::{Context, Interest, Running},
        record::{NodeRef, Override},
        state::{Facts, Forecast, TenantClocks},
        wait::Wait,
    },
    view::{Node, Vm, Vmi},
};

pub(in crate::evacuation) struct Candidate<'a> {
    pub cx: &'a Context<'a>,
    pub facts: &'a Facts,
    pub vm: &'a Vm,
    pub vmi: &'a Vmi,
    pub node: Option<NodeRef>,
    /// It has its slot, and asks for the delete.
    pub at_delete: bool,
    /// Its delete has been decided.
    pub commanded: bool,
    /// That is the delete of its Machine.
    pub replacing: bool,
    /// What an emergency has let it pass.
    pub overridden: Vec<Override>,
    /// The tenant's times that lie behind the first.
    pub later: Vec<Wait>,
    /// A gate may start or extend these clocks and make this forecast. The phase stores them.
    pub tenant: TenantClocks,
    pub window_extended: bool,
    pub forecast: Forecast,
    budget: OnceCell<Arc<DisruptionBudget>>,
}

impl<'a> Candidate<'a> {
    pub fn new(cx: &'a Context<'a>, facts: &'a Facts, Running { vm, vmi }: Running<'a>) -> Self {
        Self {
            cx,
            facts,
            vm,
            vmi,
            node: facts.node.clone(),
            at_delete: false,
            commanded: false,
            replacing: false,
            overridden: Vec::new(),
            later: Vec::new(),
            tenant: facts.tenant,
            window_extended: facts.window_extended,
            forecast: Forecast::default(),
            budget: OnceCell::new(),
        }
    }

    pub(super) fn seen_node(&self) -> Option<&Node> {
        Some(self.cx.node(&self.node)?.1)
    }

    /// The record remembers the roles of a Node that can no longer be seen.
    pub(super) fn is_member(&self) -> bool {
        self.cx.is_member(self.vm) || self.node.as_ref().is_some_and(|node| node.control_plane)
    }

    pub(super) fn budget(&self) -> &DisruptionBudget {
        self.budget.get_or_init(|| {
            let ordinary_holder = self.at_delete && !self.is_member();
            self.cx.budget(if ordinary_holder {
                Interest::Holder
            } else {
                Interest::Any
            })
        })
    }

    /// The nodes that are down or cordoned without Decant's doing, and are not among its rivals.
    pub(super) fn others_down(&self) -> usize {
        let (budget, vm) = (self.budget(), &self.cx.vm_id);
        let cordoned = budget
            .holders_down_anyway()
            .filter(|it| self.at_delete && *it != vm);
        budget.others_down_besides(self.cx.guest, vm) + cordoned.count()
    }

    /// The holders that count against it. At the delete, one that is still draining does not: its VM
    /// runs, and it passes these gates itself before it goes.
    pub(super) fn rivals(&self) -> &Slots {
        let budget = self.budget();
        if self.at_delete {
            &budget.taken_down
        } else {
            &budget.held
        }
    }
}
