//! What one version of a record asks of its VM, its node and its Machine. Each phase fills it in.

use super::{context::Context, record::FallbackCause, state::Facts};
use crate::{
    command::{NodeIntent, VmIntent},
    machine::MachineCommand,
    view::{Cordon, MigrationState},
};

#[derive(Debug, Default)]
pub(crate) struct Desired {
    pub vm: Option<VmIntent>,
    /// The actuator must find room for the VM before it deletes or confirms.
    pub needs_room: bool,
    /// How the node is to be kept cordoned. A cordon that no record asks for is lifted.
    pub node: Option<NodeIntent>,
    pub notice: Option<String>,
    pub machine: Option<MachineCommand>,
    /// The Machine is to stay out of its pool. One that no record wants so is put back.
    pub detached: bool,
    /// A MachineHealthCheck must not take the node's absence for a fault.
    pub skips_remediation: bool,
}

/// The signature for the node's cordon.
pub(super) fn cordon(facts: &Facts, cx: &Context) -> Option<Cordon> {
    Some(Cordon {
        evacuation: cx.id.clone(),
        vmi: cx.spec.vmi.uid.clone(),
        boot_id: facts.node.as_ref()?.boot_id.clone(),
    })
}

/// Withdraws our VMIM if it could still start or, with `even_started`, is running.
pub(super) fn withdraw(facts: &Facts, cx: &Context, even_started: bool) -> Option<VmIntent> {
    let own = cx.vm?.migration(facts.migration.as_ref()?)?;
    let live = match own.state {
        MigrationState::Pending => true,
        MigrationState::Started => even_started,
        MigrationState::Succeeded | MigrationState::Failed => false,
    };
    (live && !own.withdrawn).then_some(VmIntent::Withdraw)
}

/// What the tenant is told. It names neither the host nor KubeVirt's words, which are not theirs.
pub(super) fn notice(facts: &Facts, when: &str) -> Option<String> {
    let why = match facts.fallback_cause() {
        Some(FallbackCause::NotMigratable) => "cannot be live-migrated",
        Some(FallbackCause::Forced) => "must leave it at once",
        _ => "could not be live-migrated",
    };
    Some(format!(
        "The machine that hosts this node is being emptied, and the node's VM {why}. {when}"
    ))
}

/// For a VM that has gone back to migrating after its tenant was told of a restart.
pub(super) fn notice_while_migrating(facts: &Facts) -> Option<String> {
    facts.tenant.announced_at?;
    notice(
        facts,
        "That is being tried again, and the node is drained if it fails.",
    )
}
