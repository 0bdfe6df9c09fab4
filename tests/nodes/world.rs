//! Two hosts, one of them IPv6-first, with Decant installed by the README's own lines.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use decant_tests::{
    Cluster, Object, eventually,
    harness::Program,
    kind,
    kubevirt::{Infra, Pool},
    log_dir,
    nodes::{self, Family, Node, REGISTRY, Registry},
    process::{Output, Process, command},
    repository,
    tools::Tool,
};
use serde_json::Value;
use tokio::{
    process::Command,
    sync::{Mutex, MutexGuard, OnceCell},
};

pub const NAMESPACE: &str = "decant-system";
pub const TENANT: &str = "tenant";
pub const HOSTS: [&str; 2] = ["host-1", "host-2"];

pub struct World {
    pub pool: Pool,
    pub hosts: [Node; 2],
    /// What the README's lines printed.
    pub installation: String,
    registry: Registry,
    /// The operator's home, with a copy of the checkout in `decant` and the programs in `bin`.
    home: PathBuf,
    _dns: Process,
}

impl World {
    pub async fn get() -> Result<MutexGuard<'static, Self>> {
        static WORLD: OnceCell<Result<Mutex<World>>> = OnceCell::const_new();
        match WORLD
            .get_or_init(async || Self::start().await.map(Mutex::new))
            .await
        {
            Ok(world) => Ok(world.lock().await),
            Err(error) => anyhow::bail!("the set-up failed: {error:#}"),
        }
    }

    async fn start() -> Result<Self> {
        let home = nodes::work_folder()?.join("home");
        let (registry, cluster) =
            tokio::try_join!(Registry::start(), Cluster::start_for_kubelets("infra"))?;
        let dns = nodes::start_dns(&cluster)?;
        let mut first = Node::new(&cluster, HOSTS[0], 1, Family::Ipv4)?;
        let mut second = Node::new(&cluster, HOSTS[1], 2, Family::Ipv6)?;
        let (infra, ..) = tokio::try_join!(Infra::on(cluster), first.boot(), second.boot())?;
        let pool = Pool::of_hosts(&infra, TENANT, HOSTS.map(Into::into).into()).await?;
        pool.publish_limits().await?;
        infra
            .wait(kind::SERVICE_ACCOUNT, TENANT, "default", |_| true)
            .await?;
        furnish(&home).await?;
        let mut world = Self {
            pool,
            hosts: [first, second],
            installation: String::new(),
            registry,
            home,
            _dns: dns,
        };
        let lines = script("README.md", "## Install")?
            .replace("REGISTRY", REGISTRY)
            .replace("TENANT", TENANT)
            .replace("YOUR-NAME", "ann");
        let mut paste = world.start_script("install", &lines)?;
        paste.succeeds().await?;
        world.installation = paste.log();
        Ok(world)
    }

    pub fn cluster(&self) -> &Cluster {
        &self.pool.infra
    }

    pub fn checkout(&self) -> PathBuf {
        self.home.join("decant")
    }

    /// The operator's terminal, in the checkout. It stops at the first line that fails.
    fn shell(&self, lines: &str) -> Result<Command> {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = [self.home.join("bin")]
            .into_iter()
            .chain(env::split_paths(&inherited));
        let mut shell = self.registry.command("sh");
        shell
            .args(["-ec", lines])
            .current_dir(self.checkout())
            .env_remove("MAKEFLAGS")
            .env_remove("CARGO_TARGET_DIR")
            .env("HOME", &self.home)
            .env("PATH", env::join_paths(path)?)
            .env("KUBECONFIG", self.cluster().kubeconfig());
        Ok(shell)
    }

    /// Runs lines to their end, and returns what they printed.
    pub async fn run(&self, lines: &str) -> Result<String> {
        let output = Output::of(&mut self.shell(lines)?).await?;
        output.success().with_context(|| lines.to_owned())
    }

    pub fn start_script(&self, name: &str, lines: &str) -> Result<Process> {
        Process::start(self.shell(lines)?, log_dir().join(format!("{name}.log")))
    }

    /// Decant's pods, but for those on their way out.
    pub async fn pods(&self) -> Result<Vec<Value>> {
        let mut pods = self.cluster().list(kind::POD, NAMESPACE).await?;
        pods.retain(|pod| !pod.terminating());
        Ok(pods)
    }

    /// The pod that holds the Lease.
    pub async fn leader(&self) -> Result<Value> {
        let lease = self
            .cluster()
            .get(kind::LEASE, NAMESPACE, "decant-decider")
            .await?;
        let holder = lease.text("/spec/holderIdentity");
        let mut pods = self.pods().await?.into_iter();
        pods.find(|pod| holder.starts_with(pod.name()))
            .with_context(|| format!("no pod is the leader {holder:?}"))
    }

    /// The index of the host that the leader runs on.
    pub async fn leaders_host(&self) -> Result<usize> {
        let leader = eventually("a pod leads", async || self.leader().await).await?;
        let host = leader.text("/spec/nodeName");
        HOSTS
            .iter()
            .position(|it| *it == host)
            .context("no such host")
    }

    /// Waits until each host has one Ready replica of each program, and no other.
    pub async fn wait_spread(&self) -> Result<()> {
        eventually("each host has one replica of each program", async || {
            let pods = self.cluster().list(kind::POD, NAMESPACE).await?;
            for host in HOSTS {
                let here = pods.iter().filter(|pod| pod.text("/spec/nodeName") == host);
                let mut programs: Vec<_> = here
                    .map(|pod| {
                        (
                            pod.text("/spec/containers/0/name"),
                            pod.is("Ready") && !pod.terminating(),
                        )
                    })
                    .collect();
                programs.sort_unstable();
                let wanted = ["actuator-guest", "actuator-infra", "decider"].map(|it| (it, true));
                ensure!(programs == wanted, "{host} has {programs:?}");
            }
            Ok(())
        })
        .await
    }

    /// So that the next test's drains do not meet it.
    pub async fn remove_vm(&self, vm: &str) -> Result<()> {
        self.cluster().delete(kind::VM, TENANT, vm).await?;
        self.cluster().wait_gone(kind::VM, TENANT, vm).await
    }

    /// Waits until the one evacuation of a VM is in a `PHASE` or a `PHASE/REASON`.
    pub async fn reaches(&self, vm: &str, state: &str) -> Result<Value> {
        eventually(&format!("{vm} is {state}"), async || {
            let mut all = self.cluster().list(kind::EVACUATION, NAMESPACE).await?;
            all.retain(|evacuation| evacuation.text("/spec/vmi/name") == vm);
            let evacuation = all.pop().context("it has no evacuation")?;
            let now = format!(
                "{}/{}",
                evacuation.phase(),
                evacuation.text("/status/reason")
            );
            ensure!(now.starts_with(state), "{}", evacuation["status"]);
            Ok(evacuation)
        })
        .await
    }
}

/// The first shell block after `heading` in one of the project's pages.
pub fn script(page: &str, heading: &str) -> Result<String> {
    let text = fs::read_to_string(repository().join(page))?;
    let block = text
        .split_once(heading)
        .and_then(|(_, section)| section.split_once("```sh\n")?.1.split_once("```"));
    Ok(block
        .with_context(|| format!("{page} has no script after {heading:?}"))?
        .0
        .into())
}

/// `make image` writes its pin into the checkout, so it gets a copy.
async fn furnish(home: &Path) -> Result<()> {
    let (checkout, bin) = (home.join("decant"), home.join("bin"));
    fs::create_dir_all(&checkout)?;
    let mut copy = command("cp");
    copy.current_dir(repository())
        .args([
            "-R",
            ".dockerignore",
            "Cargo.toml",
            "LICENSE",
            "Makefile",
            "deploy",
        ])
        .arg(checkout);
    Output::of(&mut copy).await?.success()?;
    fs::create_dir(&bin)?;
    symlink(Program::Cli.path()?, bin.join("decant"))?;
    for tool in [Tool::Helm, Tool::Kubectl] {
        symlink(tool.path()?, bin.join(tool.name()))?;
    }
    Ok(())
}
