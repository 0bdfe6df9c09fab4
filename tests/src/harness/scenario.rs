//! The usual set-up: a pool of hosts, some guests, and Decant's three programs.

use std::{net::SocketAddr, ops::Deref};

use anyhow::{Context, Result, bail, ensure};
use decant_proto::v1::{
    AgentState, ListAgentsRequest, decider_service_client::DeciderServiceClient,
};
use serde_json::{Value, json};
use tonic::transport::Channel;

use super::{INFRA, Install, Launch, Program, Proxy, Service};
use crate::{
    Cluster, Guest, Object,
    cluster::object::merge,
    eventually, kind,
    kubevirt::{Infra, Pool, Vm},
    process::Output,
};

/// Builds a [`Scenario`]. By default: two hosts on the shared infra cluster, which is also the
/// management cluster, one leased guest, and the default policy.
pub struct Setup {
    hosts: usize,
    leased: usize,
    guests: Vec<Guest>,
    pool: Option<Pool>,
    management: Option<Cluster>,
    policy: Value,
    args: Vec<(Program, String)>,
    collector: Option<SocketAddr>,
    env: Vec<(String, String)>,
    plaintext: bool,
    released: bool,
}

impl Setup {
    pub fn hosts(self, hosts: usize) -> Self {
        Self { hosts, ..self }
    }

    /// How many guests to lease. A test in which no node is touched needs none.
    pub fn guests(self, leased: usize) -> Self {
        Self { leased, ..self }
    }

    /// Uses these guests, and leases none.
    pub fn with_guests(self, guests: Vec<Guest>) -> Self {
        Self {
            guests,
            leased: 0,
            ..self
        }
    }

    /// Uses this pool: one with VMs or more namespaces already, or on a cluster of its own.
    pub fn with_pool(self, pool: Pool) -> Self {
        Self {
            pool: Some(pool),
            ..self
        }
    }

    pub fn with_management(self, cluster: &Cluster) -> Self {
        Self {
            management: Some(cluster.clone()),
            ..self
        }
    }

    /// The `spec` of a policy for the guests of this pool's namespaces.
    pub fn policy(self, policy: Value) -> Self {
        Self { policy, ..self }
    }

    pub fn args(mut self, program: Program, args: &[&str]) -> Self {
        self.args
            .extend(args.iter().map(|arg| (program, (*arg).to_owned())));
        self
    }

    pub fn tracing_to(self, collector: SocketAddr) -> Self {
        Self {
            collector: Some(collector),
            ..self
        }
    }

    /// Variables for every service.
    pub fn env(self, env: Vec<(String, String)>) -> Self {
        Self { env, ..self }
    }

    pub fn plaintext(self) -> Self {
        Self {
            plaintext: true,
            ..self
        }
    }

    /// Runs the last release's services: see `make released`.
    pub fn released(self) -> Self {
        Self {
            released: true,
            ..self
        }
    }

    /// Starts everything, and waits until every agent is synced.
    pub async fn start(self) -> Result<Scenario> {
        let pool = async {
            match self.pool {
                Some(pool) => Ok(pool),
                None => Pool::new(&Infra::shared().await?, self.hosts).await,
            }
        };
        let (pool, mut guests) = tokio::try_join!(pool, Guest::lease_many(self.leased))?;
        guests.extend(self.guests);
        let management = self.management.as_ref().unwrap_or(&pool.infra);
        let mut install = Install::new(management, &format!("{}-decant", pool.namespace)).await?;
        install.plaintext = self.plaintext;

        let patterns: Vec<_> = pool
            .namespaces()
            .iter()
            .map(|namespace| format!("{namespace}/*"))
            .collect();
        let mut spec = json!({"guests": patterns});
        merge(&mut spec, &self.policy);
        management
            .create(
                kind::POLICY,
                "",
                json!({"metadata": {"name": pool.namespace}, "spec": spec}),
            )
            .await?;

        let start = |program, mut launch: Launch| {
            if self.released {
                launch = launch.released(program)?;
            }
            for (name, value) in &self.env {
                launch = launch.env(name, value);
            }
            if let Some(collector) = self.collector {
                launch = launch.tracing_to(collector);
            }
            launch
                .args(
                    self.args
                        .iter()
                        .filter(|(of, _)| *of == program)
                        .map(|(_, arg)| arg),
                )
                .start()
        };
        let mut decider = start(Program::Decider, install.decider().await?)?;
        decider.ready().await?;
        let infra_link = Proxy::to(decider.addr()).await?;
        let launch = install
            .infra_actuator(INFRA, &pool, infra_link.addr)
            .await?;
        let mut infra_agent = start(Program::InfraActuator, launch)?;
        let (mut guest_agents, mut guest_links) = (vec![], vec![]);
        for guest in &guests {
            let link = Proxy::to(decider.addr()).await?;
            let launch = install
                .guest_actuator(&pool.namespace, guest, link.addr)
                .await?;
            guest_agents.push(start(Program::GuestActuator, launch)?);
            guest_links.push(link);
        }
        for agent in guest_agents.iter_mut().chain([&mut infra_agent]) {
            agent.ready().await?;
        }
        let scenario = Scenario {
            decider,
            infra_agent,
            guest_agents,
            infra_link,
            guest_links,
            install,
            pool,
            guests,
        };
        scenario.synced().await?;
        Ok(scenario)
    }
}

/// Decant at work on a [`Pool`], which it derefs to. Evacuations are read from the management
/// cluster, as JSON, and named by their VM.
pub struct Scenario {
    // Fields drop in order: the programs must end before their guests go to another test.
    pub decider: Service,
    pub infra_agent: Service,
    /// One for each of `guests`.
    pub guest_agents: Vec<Service>,
    /// The proxies through which the agents reach the decider.
    pub infra_link: Proxy,
    pub guest_links: Vec<Proxy>,
    pub install: Install,
    pub pool: Pool,
    pub guests: Vec<Guest>,
}

impl Scenario {
    pub fn setup() -> Setup {
        Setup {
            hosts: 2,
            leased: 1,
            guests: vec![],
            pool: None,
            management: None,
            policy: json!({}),
            // A starved machine must not depose the leader. Tests of failover set their own.
            args: vec![(Program::Decider, "--lease-duration=30s".into())],
            collector: None,
            env: vec![],
            plaintext: false,
            released: false,
        }
    }

    /// The first guest.
    pub fn guest(&self) -> &Guest {
        &self.guests[0]
    }

    /// A VM of the first guest, or if there is none, of a guest that has no cluster and no agent.
    pub fn vm(&self, name: &str) -> Vm {
        match self.guests.first() {
            Some(guest) => Vm::new(name).of(guest),
            None => Vm::new(name).labelled("absent"),
        }
    }

    /// Adds VMs, and waits until the decider knows their nodes. Returns the VMIs.
    pub async fn add(&self, vms: impl IntoIterator<Item = Vm>) -> Result<Vec<Value>> {
        let vmis = self.pool.add_vms(vms).await?;
        self.synced().await.map(|()| vmis)
    }

    /// Waits until every agent is synced, and the decider counts every Node.
    pub async fn synced(&self) -> Result<()> {
        eventually("the agents are synced", async || {
            let agents = self
                .api()
                .await?
                .list_agents(ListAgentsRequest {})
                .await?
                .into_inner()
                .agents;
            let synced = |name: &str| {
                let agent = agents
                    .iter()
                    .find(|agent| agent.name == name && agent.state() == AgentState::Synced);
                agent.with_context(|| format!("{name} is not among {agents:?}"))
            };
            synced(INFRA)?;
            for guest in &self.guests {
                let agent = synced(&format!("{}/{}", self.namespace, guest.name))?;
                ensure!(
                    agent.objects as usize == guest.list(kind::NODE, "").await?.len(),
                    "{agent:?}"
                );
            }
            Ok(())
        })
        .await
    }

    /// A new connection to the decider's API, as an operator.
    pub async fn api(&self) -> Result<DeciderServiceClient<Channel>> {
        self.install.api(self.decider.addr()).await
    }

    /// Runs `decant` to its end.
    pub async fn decant(&self, args: &[&str]) -> Result<Output> {
        Output::of(self.install.cli(self.decider.addr())?.args(args)).await
    }

    /// Merges into the `spec` of the scenario's policy.
    pub async fn change_policy(&self, spec: Value) -> Result<()> {
        self.install
            .management
            .patch(kind::POLICY, "", &self.namespace, json!({"spec": spec}))
            .await
            .map(drop)
    }

    /// All the evacuations, oldest first.
    pub async fn evacuations(&self) -> Result<Vec<Value>> {
        let mut all = self
            .install
            .management
            .list(kind::EVACUATION, &self.install.namespace)
            .await?;
        all.sort_by_cached_key(|e| e.time("/status/startedAt").ok());
        Ok(all)
    }

    pub async fn evacuations_of(&self, vm: &str) -> Result<Vec<Value>> {
        let mut all = self.evacuations().await?;
        all.retain(|evacuation| evacuation.text("/spec/vmi/name") == vm);
        Ok(all)
    }

    /// A VM's latest evacuation.
    pub async fn evacuation(&self, vm: &str) -> Result<Value> {
        self.evacuations_of(vm)
            .await?
            .pop()
            .with_context(|| format!("{vm} has no evacuation"))
    }

    /// Waits until a VM has had `count` evacuations.
    pub async fn wait_count(&self, vm: &str, count: usize) -> Result<()> {
        eventually(&format!("{vm} has {count} evacuations"), async || {
            ensure!(self.evacuations_of(vm).await?.len() == count);
            Ok(())
        })
        .await
    }

    /// Waits until a VM's latest evacuation passes `check`, and fails at once if it ends otherwise.
    /// Before waiting on a second evacuation, call [`Scenario::wait_count`].
    pub async fn wait_for(&self, vm: &str, check: impl Fn(&Value) -> bool) -> Result<Value> {
        let evacuation = eventually(&format!("the evacuation of {vm} gets there"), async || {
            let evacuation = self.evacuation(vm).await?;
            let ended = !evacuation.text("/status/finishedAt").is_empty();
            ensure!(ended || check(&evacuation), "{}", evacuation["status"]);
            Ok(evacuation)
        })
        .await?;
        if !check(&evacuation) {
            bail!(
                "the evacuation of {vm} ended otherwise: {}",
                evacuation["status"]
            );
        }
        Ok(evacuation)
    }

    /// Waits for a `PHASE` or a `PHASE/REASON`.
    pub async fn reaches(&self, vm: &str, state: &str) -> Result<Value> {
        self.wait_for(vm, |evacuation| in_state(evacuation, state))
            .await
            .with_context(|| format!("awaiting {state}"))
    }

    /// Waits for a `PHASE` or a `PHASE/REASON`, and checks that it lasts a moment.
    pub async fn rests_in(&self, vm: &str, state: &str) -> Result<Value> {
        let evacuation = self.reaches(vm, state).await?;
        crate::stays(&format!("{vm} is {state}"), crate::secs(2), async || {
            let evacuation = self.evacuation(vm).await?;
            ensure!(in_state(&evacuation, state), "{}", evacuation["status"]);
            Ok(())
        })
        .await?;
        Ok(evacuation)
    }

    /// Waits until one of `vms` is in a `PHASE` or a `PHASE/REASON`, and returns which.
    pub async fn first_to_reach<'a>(&self, vms: &[&'a str], state: &str) -> Result<&'a str> {
        eventually(&format!("one of {vms:?} is {state}"), async || {
            let all = self.evacuations().await?;
            let there = |vm: &&str| {
                all.iter()
                    .any(|e| e.text("/spec/vmi/name") == *vm && in_state(e, state))
            };
            vms.iter().copied().find(there).with_context(|| json!(all))
        })
        .await
    }

    /// Checks for a moment that a VM has no evacuation.
    pub async fn leaves_alone(&self, vm: &str) -> Result<()> {
        crate::stays(
            &format!("{vm} has no evacuation"),
            crate::secs(2),
            async || {
                let all = self.evacuations_of(vm).await?;
                ensure!(all.is_empty(), "{}", json!(all));
                Ok(())
            },
        )
        .await
    }

    /// The VMs whose VMIs have been deleted, in order.
    pub fn deleted(&self) -> Vec<String> {
        self.journal()
            .deletions
            .into_iter()
            .map(|deletion| deletion.vm)
            .collect()
    }
}

fn in_state(evacuation: &Value, state: &str) -> bool {
    match state.split_once('/') {
        Some(wanted) => wanted == (evacuation.phase(), evacuation.text("/status/reason")),
        None => state == evacuation.phase(),
    }
}

impl Deref for Scenario {
    type Target = Pool;

    fn deref(&self) -> &Pool {
        &self.pool
    }
}

impl Drop for Scenario {
    /// Every decider on the cluster watches every policy.
    fn drop(&mut self) {
        let (cluster, name) = (self.install.management.weak(), self.namespace.clone());
        self.install
            .management
            .spawn(async move { cluster.delete(kind::POLICY, "", &name).await });
    }
}
