//! One attempt to make a command true. It looks at how things stand, so it may be repeated at will.

use decant_guards::vm::{self as guards, Migrate, Objection, Restart, Start};
use decant_proto::v1::{Outcome, VmCommand, VmIntent};
use decant_runtime::k8s::{self, Key};
use tokio::time::Instant;

use super::create_error::CreateError;
use crate::{
    api::{Api, Failure},
    feed::Kind,
    objects::{Migration, Vm, Vmi},
    preflight::{self, Reads},
    view::{self, Admission, Entry},
};

/// What only this process knows about a VM. It outlasts commands and sessions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    /// The VMIM that has existed. It is never made again.
    created: Option<String>,
    /// The VMIM that KubeVirt refused for good, and its words.
    refused: Option<(String, String)>,
    /// The deleted VMI that has had a successor. Its VM is not started a second time.
    replaced: Option<String>,
    /// Until when a delete that got no clear answer could still take effect.
    delete_in_doubt: Option<Instant>,
}

impl History {
    /// Whether no create of this VMIM will be sent any more.
    pub fn has_tried(&self, vmim: &str) -> bool {
        let refused = self.refused.iter().map(|(name, _)| name);
        self.created.iter().chain(refused).any(|name| name == vmim)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    Soon,
    Rarely,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub outcome: Outcome,
    pub message: String,
    /// Try again after a while, since no watch may tell when the cause has passed.
    pub retry: Option<Retry>,
}

impl Verdict {
    const WORKING: Self = Self::new(Outcome::Working, String::new());
    const DONE: Self = Self::new(Outcome::Done, String::new());

    const fn new(outcome: Outcome, message: String) -> Self {
        Self {
            outcome,
            message,
            retry: None,
        }
    }

    fn refused(why: impl ToString) -> Self {
        Self::new(Outcome::Refused, why.to_string())
    }

    fn retrying(why: impl ToString) -> Self {
        Self::new(Outcome::Retrying, why.to_string()).again()
    }

    fn again(self) -> Self {
        self.with(Retry::Soon)
    }

    fn with(self, retry: Retry) -> Self {
        Self {
            retry: Some(retry),
            ..self
        }
    }
}

pub struct Attempt {
    pub api: Api,
    pub key: Key,
    pub command: VmCommand,
    /// What the watches showed when the attempt began.
    pub seen: Entry,
    pub history: History,
    /// What the view said of room, at that moment.
    pub admission: Admission,
    /// The VM has been sent off, or may have been, so its reservation stands.
    pub departed: bool,
}

type Attempted = Result<Verdict, Failure>;

impl Attempt {
    pub async fn run(&mut self) -> Verdict {
        self.try_run()
            .await
            .unwrap_or_else(|failure| Verdict::retrying(failure.message()))
    }

    async fn try_run(&mut self) -> Attempted {
        let intent = self.command.intent();
        match intent {
            VmIntent::Unspecified => {
                return Ok(Verdict::refused(
                    "unknown intent; upgrade the infra actuator",
                ));
            }
            VmIntent::Migrate => return self.migrate().await,
            _ => {}
        }
        // A failed withdrawal is reported only afterwards: deleting the VMI ends its VMIM anyway.
        let withdrawal = self.withdraw().await;
        let verdict = match intent {
            VmIntent::Restart => self.restart().await?,
            VmIntent::Confirm => self.confirm().await?,
            VmIntent::ClearMark => self.clear_mark().await?,
            _ => return withdrawal,
        };
        match withdrawal {
            Err(failure) if verdict.outcome == Outcome::Done => Err(failure),
            Err(_) => Ok(verdict.again()),
            Ok(_) => Ok(verdict),
        }
    }

    fn migration_key(&self) -> Key {
        Key {
            namespace: self.key.namespace.clone(),
            name: self.command.migration.clone(),
        }
    }

    fn target(&self) -> guards::Target<'_> {
        guards::Target {
            vmi_uid: &self.command.vmi_uid,
            host: &self.command.host,
        }
    }

    fn room(&self) -> guards::Room<'_> {
        match &self.admission {
            Admission::Granted { .. } => guards::Room::Enough,
            Admission::NoRoom(lack) => guards::Room::Lacking(lack),
            Admission::Wait(why) => guards::Room::Uncertain(why),
        }
    }

    async fn read_vmi(&self) -> Result<Option<Vmi>, Failure> {
        self.api.get(Kind::Vmi, &self.key).await
    }

    async fn migrate(&mut self) -> Attempted {
        let name = &self.command.migration;
        if name.is_empty() {
            return Ok(Verdict::refused("the command names no VMIM"));
        }
        let refused = self.history.refused.as_ref();
        let vmim = guards::Vmim {
            seen: self.seen.migrations.contains_key(name),
            existed: self.history.created.as_ref() == Some(name),
            refused: refused
                .filter(|(vmim, _)| vmim == name)
                .map(|(_, why)| &**why),
            any_unfinished: self.seen.migrations.values().any(|m| !m.is_finished()),
        };
        let vmi = self.seen.vmi.as_deref().map(Vmi::for_guards);
        match guards::before_migrating(self.target(), vmi, vmim) {
            Migrate::Create => self.create_migration().await,
            Migrate::Wait => Ok(Verdict::WORKING),
            Migrate::Refused(why) => Ok(Verdict::refused(why)),
            Migrate::Missing => self.missing_migration().await,
            Migrate::Exists => {
                self.history.created = Some(name.clone());
                Ok(Verdict::DONE)
            }
            Migrate::Withdraw => {
                self.history.created = Some(name.clone());
                self.withdraw().await.map(|_| Verdict::DONE)
            }
        }
    }

    async fn create_migration(&mut self) -> Attempted {
        // Its target pod could take the only place of a VM that is down.
        if let Admission::Wait(why) = &self.admission {
            return Ok(Verdict::retrying(why));
        }
        let name = &self.command.migration;
        if let Err(failure) = self.api.create_migration(&self.key, name).await {
            match CreateError::of(&failure) {
                CreateError::Exists => {}
                CreateError::InFlight => return Ok(Verdict::WORKING.again()),
                CreateError::ForGood => {
                    self.history.refused = Some((name.clone(), failure.message().to_owned()));
                    return Ok(Verdict::refused(failure.message()));
                }
                CreateError::Passing => return Err(failure),
            }
        }
        self.history.created = Some(name.clone());
        self.departed = true;
        Ok(Verdict::DONE)
    }

    /// Our VMIM has existed and the watch does not show it: either may be behind.
    async fn missing_migration(&self) -> Attempted {
        if self.our_migration().await?.is_some() {
            return Ok(Verdict::DONE);
        }
        // It may have been removed because it succeeded, or along with its VMI.
        let vmi = self.read_vmi().await?;
        if guards::in_place(self.target(), vmi.as_ref().map(Vmi::for_guards)).is_err() {
            return Ok(Verdict::WORKING);
        }
        let name = &self.command.migration;
        Ok(Verdict::refused(format!("someone removed the VMIM {name}")))
    }

    async fn our_migration(&self) -> Result<Option<Migration>, Failure> {
        let found: Option<Migration> = self.api.get(Kind::Migration, &self.migration_key()).await?;
        Ok(found.filter(|migration| migration.vmi == self.key.name))
    }

    async fn withdraw(&self) -> Attempted {
        let over = |migration: &Migration| migration.is_finished() || migration.withdrawn;
        let name = &self.command.migration;
        let seen = self.seen.migrations.get(name);
        if name.is_empty() || seen.is_some_and(|seen| over(seen)) {
            return Ok(Verdict::DONE);
        }
        // The watch may not show a VMIM that was made a moment ago.
        let Some(migration) = self.our_migration().await?.filter(|found| !over(found)) else {
            return Ok(Verdict::DONE);
        };
        let vmi = self.read_vmi().await?;
        let runs = vmi
            .as_ref()
            .is_some_and(|vmi| vmi.migration == migration.uid);
        if let Err(why) = guards::before_withdrawing(vmi.as_ref().map(Vmi::for_guards), runs) {
            return Ok(Verdict::refused(why));
        }
        self.api
            .delete_migration(&self.migration_key(), &migration.uid)
            .await?;
        Ok(Verdict::DONE)
    }

    async fn restart(&mut self) -> Attempted {
        let uid = &self.command.vmi_uid;
        let vmi = self.seen.vmi.as_deref().map(Vmi::for_guards);
        let replaced = self.history.replaced.as_ref() == Some(uid);
        match guards::restart_stage(self.target(), vmi, replaced) {
            Restart::Delete => self.delete().await,
            Restart::Wait => Ok(Verdict::WORKING),
            Restart::Start => self.start().await,
            Restart::Replaced => {
                self.history.replaced = Some(uid.clone());
                Ok(Verdict::DONE)
            }
        }
    }

    async fn delete(&mut self) -> Attempted {
        let (mut vm, mut storage) = (None::<Vm>, Reads::default());
        if !self.command.forced {
            vm = self.api.get(Kind::Vm, &self.key).await?;
            if let Some(vm) = &vm {
                storage = self.api.storage(&self.key, vm).await?;
            }
        }
        // Read last, so that its resourceVersion has the least time to move.
        let Some(vmi) = self.read_vmi().await? else {
            return Ok(Verdict::WORKING);
        };
        let problem = (vm.iter())
            .flat_map(|vm| preflight::disk_problems(&self.key, vm, &storage))
            .find(|problem| problem.on_restart && !problem.plan_only);
        let cannot_start = (vm.as_ref())
            .and_then(|vm| preflight::cannot_start(&self.key, vm, Some(&vmi), &storage));
        let preflight = guards::Preflight {
            cannot_start: cannot_start.as_deref(),
            room: self.room(),
            owner: view::owner(vm.as_ref(), Some(&vmi)),
            disk_problem: problem.as_ref().map(|problem| &*problem.message),
        };
        let (target, forced) = (self.target(), self.command.forced);
        match guards::before_deleting(target, Some(vmi.for_guards()), preflight, forced) {
            Ok(()) => {}
            Err(Objection::Gone | Objection::Terminating) => return Ok(Verdict::WORKING),
            Err(why @ (Objection::Left { .. } | Objection::PostCopy | Objection::Unmarked)) => {
                return Ok(Verdict::refused(why));
            }
            Err(why @ Objection::RoomUncertain(_)) => return Ok(Verdict::retrying(why)),
            // No watch may wake us: a golden image can lie in a namespace that is not watched.
            Err(why) => return Ok(Verdict::refused(why).again()),
        }
        let sent = Instant::now();
        match self.api.delete_vmi(&self.key, &vmi).await {
            Ok(()) => {
                self.departed = true;
                Ok(Verdict::WORKING)
            }
            Err(Failure::Revoked) => Err(Failure::Revoked),
            Err(failure) => match failure.code() {
                Some(409) => Ok(Verdict::WORKING.again()),
                Some(400 | 403 | 422) => Ok(Verdict::refused(failure.message()).again()),
                Some(..500) => Err(failure),
                _ => {
                    self.departed = true;
                    self.history.delete_in_doubt = Some(sent + k8s::CALL_TIMEOUT);
                    Err(failure)
                }
            },
        }
    }

    /// Uses `start`, which KubeVirt refuses while a VMI runs. `restart` would stop whichever VMI
    /// there is when it arrives, the replacement included.
    async fn start(&self) -> Attempted {
        if self.seen.stopped {
            return Ok(Verdict::refused(Objection::Stopping));
        }
        let seen = self.seen.vm.as_deref();
        let mut start = guards::before_starting(seen.map(Vm::for_guards));
        if start == Ok(Start::Call) {
            let fresh: Option<Vm> = self.api.get(Kind::Vm, &self.key).await?;
            let same = fresh.filter(|fresh| seen.is_some_and(|seen| seen.uid == fresh.uid));
            start = guards::before_starting(same.as_ref().map(Vm::for_guards));
        }
        match start {
            Ok(Start::Call) => {}
            Ok(Start::Wait) => return Ok(Verdict::WORKING),
            Err(why) => return Ok(Verdict::refused(why)),
        }
        match self.api.start_vm(&self.key).await {
            // Someone else was quicker, or KubeVirt still sees the old VMI.
            Err(failure) if failure.code() == Some(409) => Ok(Verdict::WORKING.again()),
            result => result.map(|()| Verdict::WORKING),
        }
    }

    async fn confirm(&mut self) -> Attempted {
        let in_doubt = self
            .history
            .delete_in_doubt
            .is_some_and(|until| Instant::now() < until);
        let vmi = self.read_vmi().await?;
        let vmi = vmi.as_ref().map(Vmi::for_guards);
        let confirmed = guards::before_confirming(self.target(), vmi, in_doubt, self.room());
        self.departed = confirmed.is_ok();
        Ok(match confirmed {
            Ok(()) => Verdict::DONE,
            Err(why @ (Objection::DeleteInDoubt | Objection::RoomUncertain(_))) => {
                Verdict::retrying(why)
            }
            Err(why @ Objection::NoRoom(_)) => Verdict::refused(why).again(),
            Err(why) => Verdict::refused(why),
        })
    }

    async fn clear_mark(&self) -> Attempted {
        let mark = &self.command.mark;
        let vmi = self.seen.vmi.as_deref().map(Vmi::for_guards);
        if !guards::has_mark(self.target(), vmi, mark) {
            return Ok(Verdict::DONE);
        }
        let Err(failure) = self.api.clear_mark(&self.key, mark).await else {
            return Ok(Verdict::DONE);
        };
        let cause = match failure.code() {
            Some(404 | 405) => "this needs KubeVirt 1.7 or later",
            // virt-api answers 401 to a caller who lacks the second of the two rights.
            Some(401 | 403) => {
                "this needs KubeVirt 1.7 or later, and update on virtualmachineinstances/evacuate \
                 and virtualmachineinstances/evacuate/cancel"
            }
            Some(400) => "KubeVirt keeps the mark while the host has its drain taint",
            _ => return Err(failure),
        };
        // The agent also wakes us when a host or KubeVirt changes, but it may not see either.
        let retry = if failure.code() == Some(400) {
            Retry::Soon
        } else {
            Retry::Rarely
        };
        Ok(Verdict::refused(format!("{}; {cause}", failure.message())).with(retry))
    }
}
