//! `make demo` and `make sandbox`: two guests on three hosts, with a VM for each way off a host.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::{
    process::Command,
    time::{Instant, timeout},
};

use crate::{
    Guest, Object, Scenario,
    cluster::kubelet,
    kind,
    kubevirt::{Boot, Infra, Migration, Pool, Vm},
    log_dir, patience, secs,
    tools::Tool,
};

/// The host that is drained: the pool's first.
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
        vm("shop-3", shop).on(1),
        vm("lab-1", lab).not_migratable(),
        vm("lab-2", lab).migration(Migration::NEVER_STARTS),
        vm("lab-3", lab).on(2),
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
        .start()
        .await
}

/// Runs `decant` on our own terminal.
async fn show(s: &Scenario, args: &[&str]) -> Result<()> {
    println!("\n$ decant {}", args.join(" "));
    let mut decant = s.install.cli(s.decider.addr())?;
    // In the terminal's foreground group, Ctrl-C reaches it and it restores the screen.
    decant.process_group(rustix::process::getpgrp().as_raw_nonzero().get());
    let status = timeout(patience(), decant.args(args).status()).await??;
    ensure!(status.success(), "decant {} ended with {status}", args[0]);
    Ok(())
}

/// Drains the host. Fails unless it ends empty, with every guest node schedulable.
pub async fn play(svg: &Path) -> Result<()> {
    let s = start().await?;
    show(&s, &["plan", HOST]).await?;

    println!("\n$ kubectl drain {HOST} --ignore-daemonsets --delete-emptydir-data &");
    let begun = Instant::now();
    let mut drain = s.drain(0)?;
    let drained = async { drain.succeeds().await.map(|()| begun.elapsed()) };
    let watched = show(&s, &["watch", HOST, "--until", "finished"]);
    let (took, ()) = tokio::try_join!(drained, watched)?;
    let evacuations = s.evacuations().await?;

    show(&s, &["timeline", HOST]).await?;
    show(&s, &["timeline", HOST, "--svg", &svg.to_string_lossy()]).await?;

    s.wait_empty(0).await?;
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
        "\nkubectl drain ended after {} s. {HOST} is empty: {} migrated, {} drained and restarted.\n\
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
