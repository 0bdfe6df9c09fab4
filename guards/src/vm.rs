//! The checks before a VM is migrated, deleted or started.
//!
//! A command was decided on a view that may be seconds old. Each function says whether its input
//! must come from a fresh read or may come from the watch.

use crate::fault;

/// The VMI that a command means, and the host that it is to leave.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub vmi_uid: &'a str,
    pub host: &'a str,
}

/// The VMI that has the VM's name now.
#[derive(Clone, Copy, Debug)]
pub struct Vmi<'a> {
    pub uid: &'a str,
    pub host: &'a str,
    /// The host that KubeVirt has marked it to leave.
    pub mark: Option<&'a str>,
    pub terminating: bool,
    pub post_copy: bool,
}

/// The state of the VirtualMachine that would make the next VMI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Active,
    Stopping,
    None,
}

/// Why a call must not be made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Objection {
    #[error("the VMI is gone")]
    Gone,
    #[error("the VMI is terminating")]
    Terminating,
    #[error("the VMI has left {from} for {to}")]
    Left { from: String, to: String },
    #[error("the VMI is migrating in post-copy")]
    PostCopy,
    #[error("the migration is in post-copy")]
    MigrationInPostCopy,
    #[error("the VMI is no longer marked")]
    Unmarked,
    #[error("no VirtualMachine owns the VMI, so a delete would be for good")]
    NoOwner,
    #[error("the VM is being stopped or deleted")]
    Stopping,
    #[error("{0}")]
    Disk(String),
    #[error("{0}")]
    CannotStart(String),
    #[error("{0}")]
    NoRoom(String),
    #[error("{0}")]
    RoomUncertain(String),
    #[error("an unanswered delete could still take effect")]
    DeleteInDoubt,
}

/// The VMI, if it is the one that the command means and still runs on the host that it is to leave.
pub fn in_place<'a>(target: Target, vmi: Option<Vmi<'a>>) -> Result<Vmi<'a>, Objection> {
    let vmi = vmi.ok_or(Objection::Gone)?;
    if vmi.uid != target.vmi_uid {
        Err(Objection::Gone)
    } else if vmi.terminating {
        Err(Objection::Terminating)
    } else if vmi.host != target.host {
        Err(Objection::Left {
            from: target.host.into(),
            to: vmi.host.into(),
        })
    } else {
        Ok(vmi)
    }
}

/// What is known of the VMIM that a command names.
#[derive(Clone, Copy, Debug, Default)]
pub struct Vmim<'a> {
    /// The watch shows it.
    pub seen: bool,
    /// This process has created or seen it before.
    pub existed: bool,
    /// KubeVirt's words, if it refused to create it for good.
    pub refused: Option<&'a str>,
    /// The watch shows some unfinished VMIM of this VM.
    pub any_unfinished: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Migrate<'a> {
    Create,
    Exists,
    /// It exists, but a VMIM names its VMI by name alone, so it would move the replacement.
    Withdraw,
    /// Not a refusal, which would mean fallback: the decider sees the same and ends the command.
    Wait,
    Refused(&'a str),
    /// It has existed and the watch does not show it. Read it afresh, and never create it again.
    Missing,
}

/// Goes by the watch alone, because a read would delay every migration.
pub fn before_migrating<'a>(target: Target, vmi: Option<Vmi>, vmim: Vmim<'a>) -> Migrate<'a> {
    if vmim.seen {
        let replaced = vmi.is_some_and(|vmi| vmi.uid != target.vmi_uid);
        if replaced && !fault!("migrate-replacement") {
            return Migrate::Withdraw;
        }
        return Migrate::Exists;
    }
    let due = in_place(target, vmi).is_ok_and(|vmi| vmi.mark.is_some());
    if !due && !fault!("migrate-when-not-due") {
        Migrate::Wait
    } else if let Some(why) = vmim.refused {
        Migrate::Refused(why)
    } else if vmim.existed && !fault!("create-vmim-again") {
        Migrate::Missing
    } else if vmim.any_unfinished {
        Migrate::Wait
    } else {
        Migrate::Create
    }
}

/// In post-copy the VM's memory is split between two hosts, and an abort would lose the VM.
/// `vmi` is read afresh, and `runs_this_vmim` says that its migration state is about our VMIM.
pub fn before_withdrawing(vmi: Option<Vmi>, runs_this_vmim: bool) -> Result<(), Objection> {
    if runs_this_vmim && vmi.is_some_and(|vmi| vmi.post_copy) && !fault!("withdraw-in-post-copy") {
        return Err(Objection::MigrationInPostCopy);
    }
    Ok(())
}

/// Whether another host would take the VM, by the watches, counting the VMs that are on their way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room<'a> {
    /// Also when the command needs none, or when there is no right to see hosts or pods.
    Enough,
    Lacking(&'a str),
    /// Pods are being listed, or the scheduler could give its only place to another.
    Uncertain(&'a str),
}

impl Room<'_> {
    fn check(self) -> Result<(), Objection> {
        match self {
            Self::Enough => Ok(()),
            Self::Lacking(what) => Err(Objection::NoRoom(what.into())),
            Self::Uncertain(why) => Err(Objection::RoomUncertain(why.into())),
        }
    }
}

/// Whether the decider may rely on the VMI, read afresh, staying where it is, and on its successor
/// finding a host.
pub fn before_confirming(
    target: Target,
    vmi: Option<Vmi>,
    delete_in_doubt: bool,
    room: Room,
) -> Result<(), Objection> {
    if fault!("confirm-unchecked") {
        Ok(())
    } else if in_place(target, vmi)?.post_copy {
        Err(Objection::PostCopy)
    } else if delete_in_doubt && !fault!("confirm-with-delete-in-doubt") {
        Err(Objection::DeleteInDoubt)
    } else if fault!("confirm-without-room") {
        Ok(())
    } else {
        room.check()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restart {
    /// Go on to [`before_deleting`].
    Delete,
    Wait,
    /// Go on to [`before_starting`].
    Start,
    /// The VMI has had a successor, which the caller must remember.
    Replaced,
}

/// How far a restart has come, by the watch. Once the VMI was `replaced`, a VM without one has
/// been stopped by its owner, and is not started a second time.
pub fn restart_stage(target: Target, vmi: Option<Vmi>, replaced: bool) -> Restart {
    match vmi {
        Some(vmi) if vmi.uid != target.vmi_uid => Restart::Replaced,
        Some(vmi) if vmi.terminating => Restart::Wait,
        Some(_) => Restart::Delete,
        None if replaced && !fault!("start-twice") => Restart::Replaced,
        None => Restart::Start,
    }
}

/// What decides whether a VM would come back.
#[derive(Clone, Copy, Debug)]
pub struct Preflight<'a> {
    pub owner: Owner,
    /// What would keep the next VMI from getting its disks.
    pub disk_problem: Option<&'a str>,
    /// Why KubeVirt would not make the next VMI.
    pub cannot_start: Option<&'a str>,
    pub room: Room<'a>,
}

/// All but the room is read afresh. An operator's force waives the preflight and nothing else.
pub fn before_deleting(
    target: Target,
    vmi: Option<Vmi>,
    preflight: Preflight,
    forced: bool,
) -> Result<(), Objection> {
    let vmi = match in_place(target, vmi) {
        // A migration that succeeds also clears the mark, which would hide this fault.
        Err(Objection::Left { .. }) if fault!("delete-after-it-left") => return Ok(()),
        checked => checked?,
    };
    if vmi.post_copy && !fault!("delete-in-post-copy") {
        return Err(Objection::PostCopy);
    }
    if vmi.mark.is_none() && !fault!("delete-unmarked") {
        return Err(Objection::Unmarked);
    }
    if forced {
        return Ok(());
    }
    match preflight {
        Preflight {
            owner: Owner::None, ..
        } if !fault!("delete-without-owner") => Err(Objection::NoOwner),
        Preflight {
            owner: Owner::Stopping,
            ..
        } if !fault!("delete-while-stopping") => Err(Objection::Stopping),
        Preflight {
            disk_problem: Some(why),
            ..
        } if !fault!("delete-without-disks") => Err(Objection::Disk(why.into())),
        Preflight {
            cannot_start: Some(why),
            ..
        } if !fault!("delete-what-cannot-start") => Err(Objection::CannotStart(why.into())),
        _ if fault!("delete-without-room") => Ok(()),
        _ => preflight.room.check(),
    }
}

/// A VirtualMachine that has no VMI.
#[derive(Clone, Copy, Debug)]
pub struct Vm {
    /// Someone wants it down.
    pub stopping: bool,
    /// By its run strategy, KubeVirt makes no VMI until it is asked to.
    pub needs_start: bool,
    pub start_requested: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Call,
    /// KubeVirt will make the VMI unasked.
    Wait,
}

/// Ask by the watch and then by a fresh read: KubeVirt's `start` would switch a VM that has just
/// been halted back to `Always`.
pub fn before_starting(vm: Option<Vm>) -> Result<Start, Objection> {
    let vm = vm.ok_or(Objection::Stopping)?;
    if vm.stopping && !fault!("start-stopped-vm") {
        Err(Objection::Stopping)
    } else if vm.needs_start && !vm.start_requested {
        Ok(Start::Call)
    } else {
        Ok(Start::Wait)
    }
}

/// Whether the watch shows the very mark that is to be cleared. Any other is a new eviction.
pub fn has_mark(target: Target, vmi: Option<Vmi>, mark: &str) -> bool {
    vmi.is_some_and(|vmi| vmi.uid == target.vmi_uid && vmi.mark == Some(mark))
}
