//! `make demo` and `make sandbox`: two guests on three hosts, with a VM for each way off a host.

use std::path::Path;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use serde_json::json;
use tokio::{
    process::Command,
    time::{Instant, timeout},
};

use crate::{
    Guest, Object, Scenario,
    cluster::kubelet,
    harness::Program,
    kind,
    kubevirt::{Boot, Infra, Migration, Pool, Vm},
    log_dir, patience, secs,
    tools::Tool,
};

/// The fullest host, whose timeline is drawn.
const HOST: &str = "host-1";

async fn start() -> Result<Scenario> {
    for tool in [
        Tool::Etcd,
        Tool::KubeApiserver,
        Tool::KubeControllerManager,
        Tool::KubeScheduler,
        Tool::Kubectl,
        Tool::Helm,
    ] {
        tool.path()?;
    }
    println!(
        "Starting three Kubernetes clusters on loopback. KubeVirt and the kubelets are stand-ins."
    );
    let (infra, mut guests) = tokio::try_join!(Infra::start(), Guest::lease_many(2))?;
    let pool = Pool::named(
        &infra,
        "tenants",
        [HOST, "host-2", "host-3"].map(String::from).into(),
    )
    .await?;
    guests[0].name = "shop".into();
    guests[1].name = "lab".into();

    let (shop, lab) = (&guests[0], &guests[1]);
    let vm = |name, guest| Vm::new(name).of(guest).boot(Boot::taking(secs(4)));
    pool.add_vms([
        vm("shop-1", shop).migration(Migration::taking(secs(6))),
        vm("shop-2", shop).migration(Migration {
            fails: true,
            ..Migration::taking(secs(3))
        }),
        vm("shop-3", shop)
            .on(1)
            .migration(Migration::taking(secs(3))),
        vm("lab-1", lab).not_migratable(),
        vm("lab-2", lab).migration(Migration::NEVER_STARTS),
        vm("lab-3", lab).on(2).migration(Migration::taking(secs(3))),
    ])
    .await?;
    for guest in &guests {
        let slow_to_exit = json!({"metadata": {"annotations": {kubelet::EXIT: "2"}}});
        guest.add_deployment_with("web", 6, slow_to_exit).await?;
        guest.add_pdb("web", 5).await?;
    }

    println!("Starting the decider, an infra actuator and two guest actuators, with mutual TLS.");
    let policy = json!({"timeouts": {"submission": "10s", "migration": "30s", "drain": "30s", "return": "1m"}});
    let otel = std::env::vars().filter(|(name, _)| name.starts_with("OTEL_"));
    Scenario::setup()
        .env(otel.collect())
        .with_pool(pool)
        .with_guests(guests)
        .policy(policy)
        .args(Program::Decider, &["--lease-duration=6s"])
        .start()
        .await
}

/// Runs `decant` on our own terminal.
async fn show(mut decant: Command, args: &[&str]) -> Result<()> {
    println!("\n$ decant {}", args.join(" "));
    // In the terminal's foreground group, Ctrl-C reaches it and it restores the screen.
    decant.process_group(rustix::process::getpgrp().as_raw_nonzero().get());
    let status = timeout(patience(), decant.args(args).status()).await??;
    ensure!(status.success(), "decant {} ended with {status}", args[0]);
    Ok(())
}

/// Reboots every host, and kills the decider on the way. Fails unless each is rebooted once, and every
/// guest node ends schedulable.
pub async fn play(svg: &Path) -> Result<()> {
    let mut s = start().await?;
    let (install, address) = (&s.install, s.decider.addr());
    let decant = async |args: &[&str]| show(install.cli(address)?, args).await;
    decant(&["plan", "--all"]).await?;
    decant(&[
        "maintenance",
        "start",
        "kernel",
        "--all",
        "--reason",
        "kernel update",
    ])
    .await?;

    let begun = Instant::now();
    let (pool, decider) = (&s.pool, &mut s.decider);
    let crash = async {
        pool.wait_vmi("lab-1", |vmi| {
            vmi.text("/status/evacuationNodeName") == HOST
        })
        .await?;
        decider.signal(Signal::KILL)?;
        decider.wait().await?;
        decider.restart().await
    };
    println!(
        "\nA stand-in reboots each host that is empty. The decider is killed when {HOST} begins."
    );
    let watched = async {
        tokio::try_join!(
            decant(&["maintenance", "status", "kernel", "--watch"]),
            crash
        )
        .map(drop)
    };
    let rebooted = pool.rebooting(secs(3), watched).await?;
    let took = begun.elapsed();
    ensure!(rebooted.len() == pool.hosts.len(), "rebooted: {rebooted:?}");

    decant(&["timeline", HOST]).await?;
    decant(&["timeline", HOST, "--svg", &svg.to_string_lossy()]).await?;

    let evacuations = s.evacuations().await?;
    let mut nodes = 0;
    for guest in &s.guests {
        for node in guest.list(kind::NODE, "").await? {
            guest.wait_in_service(node.name()).await?;
            nodes += 1;
        }
    }
    let count = |phase| {
        evacuations
            .iter()
            .filter(|evacuation| evacuation.phase() == phase)
            .count()
    };
    println!(
        "\nAll hosts were rebooted in {} s, through a killed decider: {} migrations, {} drains and restarts.\n\
         All {nodes} guest nodes are Ready and schedulable.",
        took.as_secs(),
        count("Migrated"),
        count("Restarted"),
    );
    Ok(())
}

/// Starts the same set-up, says what to try, and waits for Ctrl-C.
pub async fn leave_running() -> Result<()> {
    let s = start().await?;
    let line = |command: Command| {
        let command = command.as_std();
        let words = [command.get_program()]
            .into_iter()
            .chain(command.get_args());
        words
            .map(|word| format!("'{}'", word.display()))
            .collect::<Vec<_>>()
            .join(" ")
    };
    let mut setup = format!(
        "decant() {{ {} \"$@\"; }}\ngrpcurl() {{ {} \"$@\"; }}\nkubectl() {{ '{}' \"$@\"; }}\nexport KUBECONFIG={} DECANT_NAMESPACE={}\n",
        line(s.install.cli(s.decider.addr())?),
        line(s.install.grpcurl()?),
        Tool::Kubectl.path()?.display(),
        s.infra.kubeconfig().display(),
        s.install.namespace,
    );
    println!(
        "\nKubeconfigs:\n  infra  {}",
        s.infra.kubeconfig().display()
    );
    for guest in &s.guests {
        println!("  {:6} {}", guest.name, guest.kubeconfig().display());
        setup += &format!("{}={}\n", guest.name, guest.kubeconfig().display());
    }
    let script = s.infra.kubeconfig().with_file_name("env.sh");
    std::fs::write(&script, setup)?;
    println!(
        "
In another terminal, this gives kubectl, decant and grpcurl their addresses and certificates:
  . {script}

Then try:
  kubectl get vmi -A
  decant plan {HOST}
  kubectl drain {HOST} --ignore-daemonsets --delete-emptydir-data &
  decant watch {HOST}
  kubectl uncordon {HOST}
  decant maintenance start firmware --all --reason firmware --until released
  decant maintenance status
  kubectl get evacuations -A
  kubectl --kubeconfig \"$shop\" get nodes
  grpcurl {decider} describe decant.v1.DeciderService
  grpcurl {decider} decant.v1.DeciderService/ListEvacuations
  grpcurl {infra} decant.v1.InfraActuatorService/GetInfraState
  grpcurl {guest} decant.v1.GuestActuatorService/GetGuestState

The logs are in {logs}. Ctrl-C stops and removes everything else.",
        script = script.display(),
        decider = s.decider.addr(),
        infra = s.infra_agent.addr(),
        guest = s.guest_agents[0].addr(),
        logs = log_dir().display(),
    );
    Ok(tokio::signal::ctrl_c().await?)
}
