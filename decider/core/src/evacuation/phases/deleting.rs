//! Deleting: the delete of the VMI or the Machine is commanded, and has not been seen to happen.

use decant_guards::fault;
use jiff::SignedDuration;

use super::{Next, drained, draining, ended, waiting};
use crate::{
    clock::after,
    command::{NodeIntent, VmIntent},
    evacuation::{
        context::{Context, Interest, Running},
        desired::{self, Desired},
        gates::{self, Effect},
        record::{Method, Replacement},
        state::{Deleting, Facts, Returning, Stage, Takedown},
        wait::Wait,
        window::{self, Needs},
    },
    machine::MachineCommand,
    view::{Outcome, Owner, Report},
};

/// Well over the timeout of a call to the API server and the delay of its watch.
const DELETE_IN_FLIGHT: SignedDuration = SignedDuration::from_mins(2);

pub(super) fn enter(facts: &mut Facts, cx: &Context, it: Running, why: &str) -> Next {
    // The node may have rebooted or changed its address during the drain.
    match cx.node(&facts.node) {
        Some(node) => facts.node = Some(it.node_ref(node)),
        None if facts.node.is_none() => facts.node = cx.find_node(facts, it),
        None => {}
    }
    note_pinning(facts, cx, it);
    facts.tenant.held_since = None;
    let machine = facts.detached.clone().or_else(|| machine_of(cx));
    let budget = cx.budget(Interest::Holder);
    // Nothing brings a bare VMI back, which the operator who forced it knows.
    let nodes = match it.vm.owner {
        Owner::None => 0,
        Owner::Active | Owner::Stopping => {
            budget.size - budget.others_down_besides(cx.guest, &cx.vm_id)
        }
    };
    let takedown = Takedown {
        replacing: facts.detached.is_some()
            || (machine.is_some() && cx.method(it.vm) == Method::Replace),
        machine,
        nodes_before: nodes.try_into().unwrap_or(0),
        control_plane: cx.is_member(it.vm),
        deadline: Some(cx.deadline(cx.rules.r#return)),
        overdue: false,
    };
    let said = format!("{why}; deleting the {}", takedown.what());
    let stage = Deleting {
        takedown,
        calling_off: false,
        held_since: None,
        said: Some(said.clone()),
    };
    Next::Enter(Stage::Deleting(stage), Wait::Deleting(said))
}

pub(super) fn note_pinning(facts: &mut Facts, cx: &Context, it: Running) {
    if it.vm.preflight.is_some() {
        facts.pinned = cx.pinned(it.vm).is_some();
    }
}

/// The VM's Machine, and how to know a successor of it.
pub(super) fn machine_of(cx: &Context) -> Option<Replacement> {
    let machine = cx.machine()?;
    let pool = machine.pool.clone()?;
    // One that is detached, as this one may be, is no successor when it is put back.
    let detached = cx.guest.counts.detached_machines.iter();
    let newest = cx.guest.pools.get(&pool).next_back().map(|(_, id)| id);
    let known = detached.chain(newest).map(|id| &cx.guest.machines[id]);
    let newer_than = known
        .filter(|it| it.pool == machine.pool)
        .map(|it| it.created)
        .fold(machine.created, Ord::max);
    Some(Replacement {
        machine_uid: machine.uid.clone(),
        pool,
        newer_than,
        by: None,
    })
}

impl Deleting {
    pub(in crate::evacuation) fn is_held(&self) -> bool {
        self.held_since.is_some()
    }

    /// The delete of the Machine has been withdrawn for so long that one from before would have shown.
    pub(in crate::evacuation) fn has_let_go(&self, cx: &Context) -> bool {
        self.held_since
            .is_some_and(|since| cx.clock.passed(after(since, DELETE_IN_FLIGHT)))
    }

    /// The delete is held, and cannot be on its way.
    fn is_withdrawn(&self, cx: &Context) -> bool {
        if self.takedown.replacing {
            self.has_let_go(cx)
        } else {
            self.is_held() && is_confirmed(cx)
        }
    }

    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context) -> Next {
        let replacing = self.takedown.replacing;
        let machine_is_going = replacing && self.takedown.machine_is_deleted(cx);
        let Some(it) = cx
            .running()
            .filter(|it| !it.vmi.terminating && !machine_is_going)
        else {
            facts.tenant.stalled_since = None;
            if self.is_held() {
                self.takedown.deadline = None;
            }
            return Next::Become(Stage::Returning(Returning {
                takedown: self.takedown.clone(),
                new_vmi: None,
                back_at: None,
                steady_since: None,
                held_since: None,
                catching_up: false,
            }));
        };
        if cx.has_left(it.vmi) {
            return ended::migrated(facts, it.vmi);
        }
        if it.vm.owner == Owner::Stopping && !replacing {
            return ended::gone();
        }
        if it.vmi.post_copy {
            return Next::Stay(Wait::PostCopy);
        }
        // The delete may be in flight. Ending now could leave a VM down with nobody to start it, so
        // the actuator must first confirm that it has let go. No such promise can be had for a
        // Machine's delete, which is called off only once it cannot be on its way.
        let can_call_off = !replacing || it.vmi.mark.is_none() || self.has_let_go(cx);
        let called_off = can_call_off
            .then(|| ended::called_off(facts, cx, it))
            .flatten();
        self.calling_off = called_off.is_some();
        let wait = match called_off {
            Some((_, cause)) if replacing && !self.has_let_go(cx) => {
                let since = *self.held_since.get_or_insert(cx.now());
                self.takedown.stop_window();
                self.takedown.deadline = Some(after(since, DELETE_IN_FLIGHT));
                return Next::Stay(Wait::CallingOff(cause));
            }
            Some(why) if is_confirmed(cx) || fault!("call-off-unconfirmed") => {
                return ended::cancel(why, it.vmi);
            }
            Some((_, cause)) => Wait::CallingOff(cause),
            None if let Some(next) = self.hold(facts, cx, it) => return next,
            None => self.progress(cx),
        };
        if let Wait::DeleteRefused { .. } = wait {
            // The VM's time to return must not be used up while it runs.
            self.takedown.stop_window();
            return Next::Stay(wait);
        }
        self.takedown.wait(facts, cx, wait)
    }

    /// An outage or a refusal can come between the decision and the delete, so the gates are passed
    /// for as long as the VMI runs.
    fn hold(&mut self, facts: &mut Facts, cx: &Context, it: Running) -> Option<Next> {
        note_pinning(facts, cx, it);
        let shut;
        (shut, facts.tenant.stalled_since) =
            gates::at_commanded_delete(facts, cx, it, self.takedown.replacing);
        let shut = shut.filter(|_| !fault!("no-gates-after-decision"));
        if self.is_held() || shut.is_some() {
            self.takedown.stop_window();
        }
        if self.is_held() && shut.is_none() && facts.detached.is_none() {
            // A Machine that was made while the VM still ran is in another's place.
            self.takedown.machine = machine_of(cx).or(self.takedown.machine.take());
        }
        if self.is_withdrawn(cx)
            && drained::is_worth_trying(facts, false)
            && waiting::could_migrate(facts, cx, it)
        {
            let why = Wait::MigratingAgain("the VMI can migrate now".to_owned());
            return Some(draining::suspend(facts, cx, why));
        }
        let since = self.held_since.unwrap_or(cx.now());
        self.held_since = shut.is_some().then_some(since);
        let (wait, effect) = shut?;
        if effect == Effect::CallsOff && self.is_withdrawn(cx) {
            return Some(draining::suspend(facts, cx, wait));
        }
        self.takedown.deadline = wait.until();
        Some(Next::Stay(wait))
    }

    fn progress(&self, cx: &Context) -> Wait {
        let what = self.takedown.what();
        let trouble = self
            .takedown
            .replacing
            .then(|| cx.machine_trouble())
            .flatten();
        let report = trouble.or_else(|| cx.vm_report(|_| true));
        match report.map(|it| (it.outcome, it.message.clone())) {
            Some((Outcome::Refused, cause)) => Wait::DeleteRefused { what, cause },
            Some((Outcome::Retrying, cause)) => {
                Wait::Deleting(format!("the {what} could not be deleted yet: {cause}"))
            }
            _ => Wait::Deleting(
                self.said
                    .clone()
                    .unwrap_or_else(|| "the delete has not been seen yet".to_owned()),
            ),
        }
    }

    /// A record whose VM has no new VMI yet is stored as this stage too, and its command starts the VM.
    pub(super) fn desired(&self, facts: &Facts, cx: &Context) -> Desired {
        let mut desired = self.takedown.desired(facts, cx);
        let forced = facts.orders.forced;
        let replacing = self.takedown.replacing;
        if self.calling_off || self.is_held() {
            desired.vm = (self.calling_off || !replacing)
                .then_some(VmIntent::Confirm)
                .or_else(|| desired::withdraw(facts, cx, true));
            return desired;
        }
        desired.needs_room = !forced && !facts.pinned && facts.detached.is_none();
        if !replacing {
            desired.vm = Some(VmIntent::Restart { forced });
        } else if let Some(machine) = cx
            .named_machine
            .filter(|_| !self.takedown.machine_is_deleted(cx))
        {
            desired.vm = Some(VmIntent::Confirm);
            if is_confirmed(cx) || fault!("delete-machine-unconfirmed") {
                desired.machine = Some(MachineCommand::Delete {
                    uid: machine.uid.clone(),
                });
            }
        }
        desired
    }
}

/// The infra actuator has just read the VMI afresh, and found it still on its host (invariant 4).
fn is_confirmed(cx: &Context) -> bool {
    cx.vm_report(|intent| *intent == VmIntent::Confirm)
        .is_some_and(Report::is_done)
}

impl Takedown {
    fn what(&self) -> &'static str {
        if self.replacing { "Machine" } else { "VMI" }
    }

    /// By anyone. It looks at the Machine also without a grant, for lack of which nothing is deleted.
    pub(super) fn machine_is_deleted(&self, cx: &Context) -> bool {
        let is_gone = |uid: &String| {
            cx.named_machine
                .is_none_or(|it| it.deleting || it.uid != *uid)
        };
        self.machine
            .as_ref()
            .is_some_and(|it| is_gone(&it.machine_uid))
    }

    /// The return window starts afresh when the VM can return.
    pub(super) fn stop_window(&mut self) {
        self.deadline = None;
        self.overdue = false;
    }

    /// Waits inside the return window, or past it with an alert.
    pub(super) fn wait(&mut self, facts: &mut Facts, cx: &Context, wait: Wait) -> Next {
        let window = cx.rules.r#return;
        let deadline = self.deadline.get_or_insert(cx.deadline(window));
        self.overdue = match self.overdue {
            true => cx.clock.passed(*deadline),
            false => window::has_ended(
                cx,
                deadline,
                window,
                Needs::Infra,
                &mut facts.window_extended,
            ),
        };
        Next::Stay(if self.overdue {
            Wait::Overdue(wait.into())
        } else {
            wait
        })
    }

    /// What is asked for until the node is back.
    pub(super) fn desired(&self, facts: &Facts, cx: &Context) -> Desired {
        // A new Machine would find no host either, and the old one's disks would be gone.
        let vmi = cx.vm.and_then(|vm| vm.vmi.as_ref());
        // A new leader may hear of the Machine before it hears of the VM.
        let unplaced = !cx.infra.synced
            || vmi.is_some_and(|it| it.host.is_none() || it.uid == cx.spec.vmi.uid);
        Desired {
            node: desired::cordon(facts, cx).map(NodeIntent::Cordon),
            notice: desired::notice(facts, "It is being restarted now."),
            skips_remediation: !self.overdue || unplaced,
            ..Desired::default()
        }
    }
}
