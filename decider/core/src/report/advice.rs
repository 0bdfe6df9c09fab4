//! What happens next to an evacuation, and what an operator can do about it, in words.

use crate::{
    Core,
    policy::OnDrainTimeout,
    record::{Phase, Reason, Record},
};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Advice {
    pub next: &'static str,
    pub options: Vec<String>,
}

impl Core {
    pub fn advice(&self, record: &Record) -> Advice {
        let status = &record.status;
        let forces = status.is_forced()
            || status.emergency.is_some()
            || self.rules(&record.spec.guest).on_drain_timeout == OnDrainTimeout::Force;
        let next = match (status.phase, status.reason) {
            (Phase::Cancelled, _) if status.left_mark.is_some() => {
                "The mark is being cleared. If KubeVirt cannot do that, nothing starts until the host is cordoned anew."
            }
            (phase, _) if phase.is_final() => return Advice::default(),
            (_, Reason::InfraAway) => {
                "Nothing is decided until the infra actuator is back. The deadline does not move."
            }
            (_, Reason::NewerRelease) => {
                "Nothing is done about its VM, and its budget slot stays taken."
            }
            (_, Reason::PostCopy) => "The migration is awaited, however long it takes.",
            (_, Reason::Paused) => "It goes on when the infra cluster is resumed.",
            (_, Reason::Observing | Reason::Unfenced) => {
                "Nothing is done. Its windows start when acting does."
            }
            (_, Reason::VmStopping) => "It ends when KubeVirt has stopped the VMI.",
            (_, Reason::AwaitingHost) => {
                "The VM starts, and its return window with it, when the host is uncordoned."
            }
            (Phase::Restarting, Reason::NoRoom) if !status.delete_held => {
                "The VM starts when a host has room. Its Machine is kept from being remediated, and its budget slot stays taken."
            }
            (_, Reason::NoRoom) => {
                "The VM keeps running, and goes on by itself when a host has room."
            }
            (_, Reason::AwaitingSuccessor) => {
                "The node is drained when the successor is Ready. At the deadline the Machine is put back."
            }
            (_, Reason::RetryingMigration) => {
                "The next migration is submitted after the pause, when a slot is free."
            }
            (Phase::Submitted | Phase::Draining, Reason::MigrationSlot) => {
                "Its window starts afresh when one of KubeVirt's slots is free."
            }
            (_, Reason::Overdue) => "It keeps waiting, and keeps its budget slot.",
            _ if status.alert => "It waits until the cause is gone or an operator steps in.",
            (Phase::Queued, _) => {
                "A migration is submitted when a slot is free, or at the deadline if the line has not moved."
            }
            (Phase::Submitted, _) => {
                "If the migration has not started by the deadline, it is withdrawn and the node is drained."
            }
            (Phase::Migrating, _) => {
                "If the migration has not ended by the deadline, it is withdrawn and the node is drained."
            }
            (Phase::Waiting, Reason::Notice | Reason::Held | Reason::Schedule) => {
                "The node is drained once notice, holds, schedules and freezes allow it, and nothing else is in the way."
            }
            (Phase::Waiting, _) if status.deadline.is_some() => {
                "This wait ends by the deadline. The node is drained once nothing else is in the way."
            }
            (Phase::Waiting, _) => "The node is drained once nothing is in the way.",
            (Phase::Draining, _) if status.last_migration.is_some() => {
                "If it migrates, the node is uncordoned with no reboot. If not, the VM is restarted."
            }
            (Phase::Draining | Phase::Restarting, Reason::Budget | Reason::Quorum) => {
                "The VM keeps running until nothing is in the way."
            }
            (Phase::Draining, _) if forces => {
                "The VMI is deleted when the node is drained, and at the deadline at the latest."
            }
            (Phase::Draining, _) => {
                "The VMI is deleted when the node is drained. At the deadline it keeps waiting, with an alert."
            }
            _ => "It ends when the node is back. At the deadline it is overdue, and keeps waiting.",
        };
        Advice {
            next,
            options: options(record),
        }
    }
}

fn options(record: &Record) -> Vec<String> {
    let (id, spec, status) = (&record.id, &record.spec, &record.status);
    if !record.is_active() {
        return Vec::new();
    }
    let remedy = match status.reason {
        Reason::InfraAway => Some(format!(
            "Look at the log and /readyz of the actuator of {}.",
            spec.infra
        )),
        Reason::Paused => Some(format!("Resume, which lets every waiting drain there begin: decant resume {}", spec.infra)),
        Reason::BreakerOpen => Some(format!(
            "Mend KubeVirt's migrations, or accept that every VM that waits for them is restarted: decant resume {}",
            spec.infra
        )),
        Reason::Observing => Some(format!("Set mode: Act in a policy for {}, which lets Decant restart its marked VMs.", spec.guest)),
        Reason::Unfenced => Some(format!(
            "Fence CAPK off: kubectl label namespace {} decant.dev/managed=true",
            spec.guest.namespace
        )),
        Reason::NotGranted => Some(format!(
            "If the VM is a node of {}, add {{infra: {}, namespace: {}}} to allowVmsFrom in that guest's policy.",
            spec.guest, spec.infra, spec.vmi.namespace
        )),
        Reason::PolicyInvalid => {
            Some("Mend the policy; kubectl get evacuationpolicies shows its problems.".to_owned())
        }
        Reason::HostNotCordoned => Some(format!(
            "If the host is to be emptied, which restarts its marked VMs that cannot migrate: kubectl cordon {}",
            spec.host
        )),
        Reason::NoRoom => {
            Some("Make room: uncordon or add a host, or move or stop workloads that are no guest's nodes.".to_owned())
        }
        Reason::NoSuccessor => Some("Mend what keeps new Machines from starting. Then cancel this, and drain the host again.".to_owned()),
        Reason::CannotStart => {
            Some("Let the change of the VM finish, or end the pause.".to_owned())
        }
        Reason::LastMember => Some(format!(
            "Grow the control plane of {} to three members, or make this VM migratable.",
            spec.guest
        )),
        Reason::MigrationHeldUp => Some(format!(
            "Mend what holds it up: make room in the quota of namespace {}, let the backup end, or look at the target pod there.",
            spec.vmi.namespace
        )),
        Reason::DisksMissing => Some("Restore the disk or its source image.".to_owned()),
        Reason::Budget | Reason::Deadlock => Some(format!(
            "Raise maxUnavailable in the policy for {}, which takes more of its nodes down at once.",
            spec.guest
        )),
        Reason::Quorum if status.alert => {
            Some("Bring the other control-plane members, or the guest's agent, back.".to_owned())
        }
        Reason::GuestAway | Reason::AwaitingGuest => Some(format!(
            "Look at the agent of {}: decant agents",
            spec.guest
        )),
        Reason::NodeNotFound | Reason::NodeAmbiguous => {
            Some("Name the node in the VMI's annotation decant.dev/node-name.".to_owned())
        }
        Reason::PodsBlocked | Reason::DrainTimeout => Some(
            "Ask the tenant to make room in the PodDisruptionBudget, or to move the pod."
                .to_owned(),
        ),
        Reason::AwaitingHost => Some(match &status.maintenance {
            Some(name) => format!("See what the host waits for: decant maintenance status {name}"),
            None => format!("When the work on the host is done: kubectl uncordon {}", spec.host),
        }),
        Reason::Notice | Reason::Schedule => status.node.as_ref().map(|node| {
            format!("Ask the tenant to allow the restart now, in its own cluster: kubectl annotate node {} decant.dev/ready=true", node.name)
        }),
        Reason::NewerRelease => {
            return vec![format!(
                "Run the later release again, or give the record up: kubectl delete evacuation {id}"
            )];
        }
        // These end by themselves, or by one of the orders below.
        Reason::PostCopy
        | Reason::MigrationSlot
        | Reason::MigrationPending
        | Reason::MigrationRunning
        | Reason::OtherMigration
        | Reason::RetryingMigration
        | Reason::AwaitingSuccessor
        | Reason::FallingBack
        | Reason::CheckingWayBack
        | Reason::NoVm
        | Reason::VmStopping
        | Reason::Held
        | Reason::Quorum
        | Reason::Evicting
        | Reason::VolumesAttached
        | Reason::HoldingRemediation
        | Reason::Deleting
        | Reason::DeleteRefused
        | Reason::CallingOff
        | Reason::AwaitingVm
        | Reason::AwaitingNode
        | Reason::Uncordoning
        | Reason::Settling
        | Reason::Overdue
        | Reason::Unknown => None,
        Reason::Migrated
        | Reason::LateSuccess
        | Reason::Recovered
        | Reason::Unverified
        | Reason::Released
        | Reason::Superseded
        | Reason::HostUncordoned
        | Reason::MaintenanceEnded
        | Reason::Operator
        | Reason::MarkCleared
        | Reason::NotOurs
        | Reason::VmRemoved => None,
    };
    let undeleted = status.phase != Phase::Restarting
        || status.reason == Reason::DeleteRefused
        || status.delete_held;
    let cancel = undeleted.then(|| match &status.maintenance {
        // The maintenance would evict the VM again.
        Some(name) => {
            format!("Call it off, with the whole maintenance: decant maintenance cancel {name}")
        }
        None => format!("Call it off: stop the host's drain, then decant cancel {id}"),
    });
    remedy
        .into_iter()
        .chain(override_option(record))
        .chain(cancel)
        .collect()
}

/// The order that would end the wait.
pub(crate) fn override_option(Record { id, status, .. }: &Record) -> Option<String> {
    let force =
        |effect: &str, flag: &str| format!("{effect}: decant force {id}{flag} --reason TEXT");
    match (status.phase, status.reason) {
        (
            _,
            Reason::Observing
            | Reason::Unfenced
            | Reason::PostCopy
            | Reason::VmStopping
            | Reason::CallingOff,
        ) => None,
        (_, Reason::NoVm) => Some(force("Drain the node and delete the VMI for good", "")),
        (Phase::Restarting, Reason::NoRoom) if !status.delete_held => None,
        (_, Reason::NoRoom | Reason::CannotStart) if status.fallback.is_some() => {
            Some(force("Stop the VM, which then stays down", ""))
        }
        (_, Reason::Quorum) if status.fallback.is_some() => Some(force(
            "Take it down although etcd may lose its majority",
            "",
        )),
        (_, Reason::LastMember) => Some(force("Restart it, which may destroy the cluster", "")),
        (_, Reason::AwaitingSuccessor) => {
            Some(force("Drain the node now, without a successor", ""))
        }
        (Phase::Waiting, _) => Some(force(
            "Drain and restart it, whatever else of its guest is down",
            "",
        )),
        _ if status.phase == Phase::Draining
            || status.reason == Reason::DeleteRefused
            || status.delete_held =>
        {
            Some(force(
                "Delete the VMI now, whatever else of its guest is down",
                "",
            ))
        }
        (Phase::Restarting, Reason::Deleting) => None,
        (Phase::Restarting, _) => Some(format!(
            "Stop waiting for the node and free its slot, after which another node of the guest may be taken down: decant release {id}"
        )),
        _ => Some(force(
            "Delete the VMI now, undrained, whatever else of its guest is down",
            " --skip-drain",
        )),
    }
}
