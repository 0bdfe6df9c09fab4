//! A VM that asks to be taken down, as the gates see it.

use std::{cell::OnceCell, sync::Arc};

use jiff::Timestamp;

use crate::{
    NodeName,
    evacuation::{
        budget::{DisruptionBudget, Holder},
        context::{Context, Interest, Running},
        record::NodeRef,
        state::{Facts, Forecast, TenantClocks},
    },
    view::{Node, Vm, Vmi},
};

pub(in crate::evacuation) struct Candidate<'a> {
    pub cx: &'a Context<'a>,
    pub facts: &'a Facts,
    pub vm: &'a Vm,
    pub vmi: &'a Vmi,
    pub node: Option<NodeRef>,
    /// A gate may start these clocks and make this forecast. The phase stores them.
    pub tenant: TenantClocks,
    pub stalled_since: Option<Timestamp>,
    pub forecast: Forecast,
    peers: OnceCell<Arc<DisruptionBudget>>,
}

impl<'a> Candidate<'a> {
    pub fn new(cx: &'a Context<'a>, facts: &'a Facts, Running { vm, vmi }: Running<'a>) -> Self {
        Self {
            cx,
            facts,
            vm,
            vmi,
            node: facts.node.clone(),
            tenant: facts.tenant,
            stalled_since: None,
            forecast: Forecast::default(),
            peers: OnceCell::new(),
        }
    }

    pub(super) fn node_name(&self) -> Option<&NodeName> {
        self.node.as_ref().map(|node| &node.name)
    }

    pub(super) fn seen_node(&self) -> Option<&Node> {
        Some(self.cx.node(&self.node)?.1)
    }

    /// By the VMI's labels or by its Node's.
    pub(super) fn is_member(&self) -> bool {
        self.vm.control_plane || self.node.as_ref().is_some_and(|node| node.control_plane)
    }

    /// The guest's budget with all its holders, earlier evacuations of this VM among them.
    pub(super) fn whole_budget(&self) -> Arc<DisruptionBudget> {
        self.cx
            .interest
            .update(|interest| interest.or(Some(Interest::Any)));
        self.cx.peers.budget(&self.cx.spec.guest)
    }

    /// The guest's budget as the other VMs use it.
    pub(super) fn peers(&self) -> &DisruptionBudget {
        self.peers.get_or_init(|| {
            let whole = self.whole_budget();
            if whole.vms.contains(&self.cx.vm_id) {
                Arc::new(whole.with_only(self.cx.guest, |it| it.vm != self.cx.vm_id))
            } else {
                whole
            }
        })
    }

    /// The first earlier evacuation of this VM that still holds a slot and that `is` picks.
    pub(super) fn predecessor(&self, is: impl Fn(&Holder) -> bool) -> Option<Holder> {
        let (whole, cx) = (self.whole_budget(), self.cx);
        if !whole.vms.contains(&cx.vm_id) {
            return None;
        }
        whole
            .holders
            .iter()
            .find(|it| it.vm == cx.vm_id && it.id != *cx.id && is(it))
            .cloned()
    }
}
