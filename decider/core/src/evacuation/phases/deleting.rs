//! Deleting: the delete of the VMI or the Machine is commanded, and has not been seen to happen.

use decant_guards::fault;

use super::{Next, ended};
use crate::{
    command::{NodeIntent, VmIntent},
    evacuation::{
        context::{Context, Running},
        desired::{self, Desired},
        record::{Method, Replacement},
        state::{Deleting, Facts, Returning, Stage, Takedown},
        wait::Wait,
    },
    machine::MachineCommand,
    view::{Outcome, Owner, Report},
};

pub(super) fn enter(facts: &mut Facts, cx: &Context, it: Running, why: &str) -> Next {
    // The node may have rebooted or changed its address during the drain.
    match cx.node(&facts.node) {
        Some(node) => facts.node = Some(it.node_ref(node)),
        None if facts.node.is_none() => facts.node = cx.find_node(facts, it),
        None => {}
    }
    note_pinning(facts, it);
    facts.tenant.held_since = None;
    let takedown = Takedown {
        replacement: replacement(cx, it),
        control_plane: it.vm.control_plane,
        deadline: Some(cx.deadline(cx.rules.r#return)),
        overdue: false,
    };
    let said = format!("{why}; deleting the {}", takedown.what());
    let stage = Deleting {
        takedown,
        calling_off: false,
        said: Some(said.clone()),
    };
    Next::Enter(Stage::Deleting(stage), Wait::Deleting(said))
}

pub(super) fn note_pinning(facts: &mut Facts, it: Running) {
    if let Some(preflight) = &it.vm.preflight {
        facts.pinned = preflight.pinned.is_some();
    }
}

fn replacement(cx: &Context, it: Running) -> Option<Replacement> {
    let machine = cx.machine()?;
    let pool = machine.pool.clone()?;
    let (newer_than, _) = *cx.guest.pools.get(&pool).next_back()?;
    let machine_uid = machine.uid.clone();
    (cx.method(it.vm) == Method::Replace).then_some(Replacement {
        machine_uid,
        pool,
        newer_than,
        by: None,
    })
}

impl Deleting {
    pub(super) fn step(&mut self, facts: &mut Facts, cx: &Context) -> Next {
        let Some(it) = cx
            .running()
            .filter(|it| !it.vmi.terminating && !self.takedown.machine_is_deleted(cx))
        else {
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
        if it.vm.owner == Owner::Stopping {
            return ended::gone();
        }
        if it.vmi.post_copy {
            return Next::Stay(Wait::PostCopy);
        }
        // The delete may be in flight. Ending now could leave a VM down with nobody to start it, so
        // the actuator must first confirm that it has let go. No such promise can be had for a
        // Machine's delete, which is called off only where it cannot have been sent.
        let replacing = self.takedown.replacement.is_some();
        let can_call_off = !replacing || it.vmi.mark.is_none();
        let called_off = can_call_off
            .then(|| ended::called_off(facts, cx, it))
            .flatten();
        self.calling_off = called_off.is_some();
        let what = self.takedown.what();
        let trouble = replacing.then(|| cx.machine_trouble()).flatten();
        let wait = match (called_off, trouble.or_else(|| cx.vm_report(|_| true))) {
            (Some(why), _) if is_confirmed(cx) || fault!("call-off-unconfirmed") => {
                return ended::cancel(why, it.vmi);
            }
            (Some((_, cause)), _) => Wait::CallingOff(cause),
            (
                None,
                Some(Report {
                    outcome: Outcome::Refused,
                    message,
                    ..
                }),
            ) => {
                return Next::Stay(Wait::DeleteRefused {
                    what,
                    cause: message.clone(),
                });
            }
            (
                None,
                Some(Report {
                    outcome: Outcome::Retrying,
                    message,
                    ..
                }),
            ) => Wait::Deleting(format!("the {what} could not be deleted yet: {message}")),
            (None, _) => Wait::Deleting(
                self.said
                    .clone()
                    .unwrap_or_else(|| "the delete has not been seen yet".to_owned()),
            ),
        };
        self.takedown.wait(cx, wait)
    }

    /// A record whose VM has no new VMI yet is stored as this stage too, and its command starts the VM.
    pub(super) fn desired(&self, facts: &Facts, cx: &Context) -> Desired {
        let mut desired = self.takedown.desired(facts, cx);
        let machine = cx.named_machine.filter(|machine| !machine.deleting);
        match &self.takedown.replacement {
            _ if self.calling_off => desired.vm = Some(VmIntent::Confirm),
            None => {
                desired.vm = Some(VmIntent::Restart {
                    forced: facts.orders.forced,
                })
            }
            Some(Replacement {
                machine_uid: uid, ..
            }) => {
                desired.vm = machine.map(|_| VmIntent::Confirm);
                if machine.is_some_and(|it| it.uid == *uid)
                    && (is_confirmed(cx) || fault!("delete-machine-unconfirmed"))
                {
                    desired.machine = Some(MachineCommand::Delete { uid: uid.clone() });
                }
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
        if self.replacement.is_some() {
            "Machine"
        } else {
            "VMI"
        }
    }

    /// It looks at the Machine also without a grant, for lack of which nothing is deleted.
    pub(super) fn machine_is_deleted(&self, cx: &Context) -> bool {
        let is_gone = |uid: &String| {
            cx.named_machine
                .is_none_or(|it| it.deleting || it.uid != *uid)
        };
        self.replacement
            .as_ref()
            .is_some_and(|it| is_gone(&it.machine_uid))
    }

    pub(super) fn window_has_ended(&mut self, cx: &Context) -> bool {
        cx.clock
            .passed(*self.deadline.get_or_insert(cx.deadline(cx.rules.r#return)))
    }

    /// Waits inside the return window, or past it with an alert.
    pub(super) fn wait(&mut self, cx: &Context, wait: Wait) -> Next {
        self.overdue = self.window_has_ended(cx);
        Next::Stay(if self.overdue {
            Wait::Overdue(wait.into())
        } else {
            wait
        })
    }

    /// What is asked for until the node is back.
    pub(super) fn desired(&self, facts: &Facts, cx: &Context) -> Desired {
        Desired {
            node: desired::cordon(facts, cx).map(NodeIntent::Cordon),
            notice: desired::notice(facts, "It is being restarted now."),
            skips_remediation: !self.overdue,
            ..Desired::default()
        }
    }
}
