//! One attempt to make a command true. It looks at how things stand, so it may be repeated at will.

use decant_proto::v1::{Outcome, VmCommand, VmIntent};
use decant_runtime::k8s::{self, Key};
use tokio::time::Instant;

use super::guards::{self, Refusal};
use crate::{
    api::{Api, Failure},
    feed::Kind,
    objects::{Migration, Vm, Vmi},
    view::Entry,
    way_back::Reads,
};

/// What only this process knows about a VM. It outlasts commands and sessions.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    /// The VMIM that has existed. It is never made again.
    created: Option<String>,
    /// The VMIM that KubeVirt refused for good, and its words.
    refused: Option<(String, String)>,
    /// The deleted VMI that has had a successor. Its VM is not started a second time.
    replaced: Option<String>,
    /// Until when a delete that got no clear answer could still take effect.
    delete_in_doubt: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub outcome: Outcome,
    pub message: String,
    /// Try again after a while, since no watch may tell when the cause has passed.
    pub retry: bool,
}

impl Verdict {
    const WORKING: Self = Self::new(Outcome::Working, String::new());
    const DONE: Self = Self::new(Outcome::Done, String::new());

    const fn new(outcome: Outcome, message: String) -> Self {
        Self {
            outcome,
            message,
            retry: false,
        }
    }

    fn refused(why: impl Into<String>) -> Self {
        Self::new(Outcome::Refused, why.into())
    }

    fn retrying(why: impl Into<String>) -> Self {
        Self::new(Outcome::Retrying, why.into()).again()
    }

    fn again(self) -> Self {
        Self {
            retry: true,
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
    pub memory: Memory,
}

type Step = Result<Verdict, Failure>;

impl Attempt {
    pub async fn run(&mut self) -> Verdict {
        self.step()
            .await
            .unwrap_or_else(|failure| Verdict::retrying(failure.message()))
    }

    async fn step(&mut self) -> Step {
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
        // A VMIM that cannot be withdrawn must not hold up the rest.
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

    /// Goes by the watches alone, because this is on the way from a mark to its migration.
    async fn migrate(&mut self) -> Step {
        let name = &self.command.migration;
        let vmi = self.seen.vmi.as_deref();
        if name.is_empty() {
            return Ok(Verdict::refused("the command names no VMIM"));
        }
        if self.seen.migrations.contains_key(name) {
            self.memory.created = Some(name.clone());
            // A VMIM names its VMI by name alone, and would move the replacement.
            if vmi.is_some_and(|vmi| vmi.state.uid != self.command.vmi_uid) {
                self.withdraw().await?;
            }
            return Ok(Verdict::DONE);
        }
        if guards::moved_on(&self.command, vmi).is_some() || !self.seen.is_marked() {
            // No refusal, which would mean fallback: the decider sees the same and ends the command.
            return Ok(Verdict::WORKING);
        }
        if let Some((_, why)) = self
            .memory
            .refused
            .as_ref()
            .filter(|(refused, _)| refused == name)
        {
            return Ok(Verdict::refused(why));
        }
        if self.memory.created.as_ref() == Some(name) {
            return self.missing_migration().await;
        }
        if self
            .seen
            .migrations
            .values()
            .any(|other| !other.is_finished())
        {
            return Ok(Verdict::WORKING);
        }
        if let Err(failure) = self.api.create_migration(&self.key, name).await {
            match Refusal::of(&failure) {
                Refusal::Exists => {}
                Refusal::InFlight => return Ok(Verdict::WORKING.again()),
                Refusal::ForGood => {
                    self.memory.refused = Some((name.clone(), failure.message().to_owned()));
                    return Ok(Verdict::refused(failure.message()));
                }
                Refusal::Passing => return Err(failure),
            }
        }
        self.memory.created = Some(name.clone());
        Ok(Verdict::DONE)
    }

    /// Our VMIM has existed and the watch does not show it: either may be behind.
    async fn missing_migration(&self) -> Step {
        if self.our_migration().await?.is_some() {
            return Ok(Verdict::DONE);
        }
        // It may have been removed because it succeeded, or along with its VMI.
        let vmi: Option<Vmi> = self.api.get(Kind::Vmi, &self.key).await?;
        Ok(match guards::moved_on(&self.command, vmi.as_ref()) {
            Some(_) => Verdict::WORKING,
            None => Verdict::refused(format!(
                "someone removed the VMIM {}",
                self.command.migration
            )),
        })
    }

    async fn our_migration(&self) -> Result<Option<Migration>, Failure> {
        let found: Option<Migration> = self.api.get(Kind::Migration, &self.migration_key()).await?;
        Ok(found.filter(|migration| migration.vmi == self.key.name))
    }

    async fn withdraw(&self) -> Step {
        let over = |migration: &Migration| migration.is_finished() || migration.withdrawn;
        let name = &self.command.migration;
        if name.is_empty()
            || self
                .seen
                .migrations
                .get(name)
                .is_some_and(|seen| over(seen))
        {
            return Ok(Verdict::DONE);
        }
        // The watch may not show a VMIM that was made a moment ago.
        let Some(migration) = self.our_migration().await?.filter(|found| !over(found)) else {
            return Ok(Verdict::DONE);
        };
        let vmi: Option<Vmi> = self.api.get(Kind::Vmi, &self.key).await?;
        if vmi.is_some_and(|vmi| vmi.state.post_copy && vmi.migration == migration.uid) {
            return Ok(Verdict::refused("the migration is in post-copy"));
        }
        self.api
            .delete_migration(&self.migration_key(), &migration.uid)
            .await?;
        Ok(Verdict::DONE)
    }

    async fn restart(&mut self) -> Step {
        let uid = &self.command.vmi_uid;
        match self.seen.vmi.as_deref().map(|vmi| &vmi.state) {
            Some(vmi) if vmi.uid != *uid => {
                self.memory.replaced = Some(uid.clone());
                Ok(Verdict::DONE)
            }
            Some(vmi) if vmi.terminating => Ok(Verdict::WORKING),
            Some(_) => self.delete().await,
            None if self.memory.replaced.as_ref() == Some(uid) => Ok(Verdict::DONE),
            None => self.start().await,
        }
    }

    async fn delete(&mut self) -> Step {
        let (mut vm, mut storage) = (None::<Vm>, Reads::default());
        if !self.command.forced {
            vm = self.api.get(Kind::Vm, &self.key).await?;
            if let Some(vm) = &vm {
                storage = self.api.storage(&self.key, vm).await?;
            }
        }
        // Read last, so that its resourceVersion has the least time to move.
        let vmi: Option<Vmi> = self.api.get(Kind::Vmi, &self.key).await?;
        let alive = |vmi: &Vmi| vmi.state.uid == self.command.vmi_uid && !vmi.state.terminating;
        let Some(vmi) = vmi.filter(alive) else {
            return Ok(Verdict::WORKING);
        };
        if let Some(why) = guards::must_stay(&self.command, &vmi) {
            return Ok(Verdict::refused(why));
        }
        if !self.command.forced
            && let Some(why) = guards::no_way_back(&self.key, vm.as_ref(), &vmi, &storage)
        {
            // A golden image may lie in a namespace that is not watched.
            return Ok(Verdict::refused(why).again());
        }
        let sent = Instant::now();
        match self.api.delete_vmi(&self.key, &vmi).await {
            Ok(()) => Ok(Verdict::WORKING),
            Err(Failure::Revoked) => Err(Failure::Revoked),
            Err(failure) => match failure.code() {
                Some(409) => Ok(Verdict::WORKING.again()),
                Some(400 | 403 | 422) => Ok(Verdict::refused(failure.message()).again()),
                Some(..500) => Err(failure),
                _ => {
                    self.memory.delete_in_doubt = Some(sent + k8s::CALL_TIMEOUT);
                    Err(failure)
                }
            },
        }
    }

    /// Uses `start`, which KubeVirt refuses while a VMI runs. `restart` would stop whichever VMI
    /// there is when it arrives, the replacement included.
    async fn start(&self) -> Step {
        let waits = |vm: &Vm| vm.needs_start() && !vm.start_requested;
        let stopping = || Verdict::refused("the VM is being stopped or deleted");
        let Some(seen) = self
            .seen
            .vm
            .as_deref()
            .filter(|vm| !vm.is_stopping() && !self.seen.stopped)
        else {
            return Ok(stopping());
        };
        if !waits(seen) {
            return Ok(Verdict::WORKING);
        }
        // `start` would switch a VM that has just been halted to `Always`.
        let vm: Option<Vm> = self.api.get(Kind::Vm, &self.key).await?;
        let Some(vm) = vm.filter(|vm| vm.uid == seen.uid && !vm.is_stopping()) else {
            return Ok(stopping());
        };
        if !waits(&vm) {
            return Ok(Verdict::WORKING);
        }
        match self.api.start_vm(&self.key).await {
            // Someone else was quicker, or KubeVirt still sees the old VMI.
            Err(failure) if failure.code() == Some(409) => Ok(Verdict::WORKING.again()),
            result => result.map(|()| Verdict::WORKING),
        }
    }

    async fn confirm(&self) -> Step {
        let in_doubt = self
            .memory
            .delete_in_doubt
            .is_some_and(|until| Instant::now() < until);
        let vmi: Option<Vmi> = self.api.get(Kind::Vmi, &self.key).await?;
        Ok(match guards::untouchable(&self.command, vmi.as_ref()) {
            Some(why) => Verdict::refused(why),
            None if in_doubt => Verdict::retrying("an unanswered delete could still take effect"),
            None => Verdict::DONE,
        })
    }

    async fn clear_mark(&self) -> Step {
        let VmCommand { vmi_uid, mark, .. } = &self.command;
        let meant = |vmi: &Vmi| vmi.state.uid == *vmi_uid && vmi.state.mark == *mark;
        if mark.is_empty() || !self.seen.vmi.as_deref().is_some_and(meant) {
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
        Ok(Verdict::refused(format!("{}; {cause}", failure.message())))
    }
}
