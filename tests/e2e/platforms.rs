//! Whole evacuations with each platform's own labels, Secrets and Nodes, as read from its source.

use std::fs;

use anyhow::{Result, ensure};
use decant_proto::v1::{AgentKind, ListAgentsRequest};
use decant_tests::{
    Guest, Object, Scenario,
    capk::{Capk, Release, fenced_infra},
    cluster::unique,
    eventually,
    harness::Program,
    kind,
    kubevirt::{Boot, Pool, Vm, WhileDown},
    run, secs, stays,
};
use serde_json::{Value, json};

use crate::support::assert_drained_first;

/// A Secret's name, and its keys. Each holds the guest's kubeconfig.
type Secret<'a> = (&'a str, &'a [&'a str]);

const CLUSTER_API: &[&str] = &["value"];
const KAMAJI: &[&str] = &[
    "admin.conf",
    "admin.svc",
    "super-admin.conf",
    "super-admin.svc",
];

/// Decant with no guest actuator yet, and a cluster that is called `name` in Cluster API.
struct Platform {
    s: Scenario,
    guest: Guest,
}

impl Platform {
    async fn new(namespace: &str, name: &str) -> Result<Self> {
        let mut guest = Guest::lease().await?;
        guest.name = name.into();
        let hosts = (0..2).map(|n| format!("{namespace}-host-{n}")).collect();
        let pool = Pool::named(&fenced_infra().await?, namespace, hosts).await?;
        // A guest without VMs has its leftover cordons lifted after this grace.
        let setup = Scenario::setup().args(Program::Decider, &["--agent-grace=1s"]);
        let s = setup.guests(0).with_pool(pool).start().await?;
        Ok(Self { s, guest })
    }

    async fn publish(&self, namespace: &str, (name, keys): Secret<'_>) -> Result<()> {
        let kubeconfig = fs::read_to_string(self.guest.kubeconfig())?;
        let mut secret = json!({"metadata": {"name": name}});
        for key in keys {
            secret["stringData"][key] = kubeconfig.as_str().into();
        }
        if keys == CLUSTER_API {
            secret["metadata"]["labels"]["cluster.x-k8s.io/cluster-name"] =
                self.guest.name.as_str().into();
        }
        self.s
            .infra
            .create(kind::SECRET, namespace, secret)
            .await
            .map(drop)
    }

    async fn served(&self) -> Result<Vec<String>> {
        let agents = self
            .s
            .api()
            .await?
            .list_agents(ListAgentsRequest {})
            .await?;
        let agents = agents.into_inner().agents.into_iter();
        let served = agents.filter(|agent| agent.kind() == AgentKind::Guest && agent.objects > 0);
        Ok(served.map(|agent| agent.name).collect())
    }

    /// Evacuates `vm`, whose Node is `node`, with the Secrets of `namespaces` being discovered.
    async fn evacuates(
        &self,
        account: &str,
        vm: Vm,
        node: &str,
        namespaces: &[&str],
    ) -> Result<()> {
        let Self { s, guest } = self;
        let capk = Capk::with_account(s, guest, Release::Main, account).await?;
        capk.fence_off().await?;
        let name = vm.name.clone();
        capk.add(vm.not_migratable()).await?;
        let launch = s
            .install
            .discovering_actuator(&namespaces.join(","), s.decider.addr())
            .await?;
        let mut agent = launch.start()?;
        agent.ready().await?;
        let only = [format!("{}/{}", s.namespace, guest.name)];
        eventually("the cluster is served", async || {
            ensure!(self.served().await?.contains(&only[0]));
            Ok(())
        })
        .await?;

        guest.block_drain(node).await?;
        s.mark_host(0).await?;
        capk.beside(async {
            s.reaches(&name, "Draining/PodsBlocked").await?;
            let cordoned = |node: &Value| {
                node["spec"]["unschedulable"] == true && node.is("DecantRestartPending")
            };
            let before = guest.wait(kind::NODE, "", node, cordoned).await?;
            stays(
                "nobody touches the cordon or the notice",
                secs(3),
                async || {
                    assert_eq!(
                        guest.get(kind::NODE, "", node).await?["metadata"],
                        before["metadata"]
                    );
                    Ok(())
                },
            )
            .await?;
            assert_eq!(self.served().await?, only);
            guest.unblock_drain(node).await?;
            s.reaches(&name, "Restarted/Recovered").await
        })
        .await?;
        assert_drained_first(s, &name);
        guest.wait_in_service(node).await.map(drop)
    }
}

fn labelled(name: &str, labels: Value) -> Vm {
    Vm::new(name).with_vmi(json!({"metadata": {"labels": labels}}))
}

#[test]
fn plain_capk() {
    run(async {
        let namespace = unique("capk-");
        let platform = Platform::new(&namespace, "kv").await?;
        platform
            .publish(&namespace, ("kv-kubeconfig", CLUSTER_API))
            .await?;
        let name = "kv-md-0-x7k2p-9fj4c";
        platform
            .evacuates("capk-manager", Vm::new(name), name, &[&namespace])
            .await
    });
}

#[test]
fn cozystack_has_two_secrets_of_one_name() {
    run(async {
        let namespace = unique("tenant-");
        let platform = Platform::new(&namespace, "kubernetes-shop").await?;
        platform
            .publish(&namespace, ("kubernetes-shop-kubeconfig", CLUSTER_API))
            .await?;
        platform
            .publish(&namespace, ("kubernetes-shop-admin-kubeconfig", KAMAJI))
            .await?;
        let name = "kubernetes-shop-md0-5d8vq-kx2lw";
        let labels = json!({
            "apps.cozystack.io/application.kind": "Kubernetes",
            "apps.cozystack.io/application.name": "shop",
            "cluster.x-k8s.io/deployment-name": "kubernetes-shop-md0",
        });
        // Its cloud provider deletes a Node whose VMI is gone.
        let boot = Boot {
            while_down: WhileDown::Deleted,
            ..Boot::QUICK
        };
        platform
            .evacuates(
                "capk-manager",
                labelled(name, labels).boot(boot),
                name,
                &[&namespace],
            )
            .await
    });
}

#[test]
fn hypershift_is_served_under_its_infra_id() {
    run(async {
        let hosted = unique("clusters-");
        let namespace = format!("{hosted}-shop");
        let platform = Platform::new(&namespace, "shop-7h2kq").await?;
        platform.s.infra.add_namespace(&hosted).await?;
        platform
            .publish(&hosted, ("shop-admin-kubeconfig", &["kubeconfig"]))
            .await?;
        platform
            .publish(&namespace, ("shop-7h2kq-kubeconfig", CLUSTER_API))
            .await?;
        for secret in ["admin-kubeconfig", "service-network-admin-kubeconfig"] {
            platform
                .publish(&namespace, (secret, &["kubeconfig"]))
                .await?;
        }
        let labels = json!({
            "hypershift.openshift.io/infra-id": "shop-7h2kq",
            "hypershift.openshift.io/nodepool-name": "shop",
        });
        let name = "shop-4b9tz-w6mnd";
        platform
            .evacuates(
                "capi-provider",
                labelled(name, labels),
                name,
                &[&hosted, &namespace],
            )
            .await
    });
}

#[test]
fn kamaji_is_served_under_the_clusters_name_and_not_the_control_planes() {
    run(async {
        let namespace = unique("kamaji-");
        let platform = Platform::new(&namespace, "shop").await?;
        platform
            .publish(&namespace, ("kubevirt-plane-admin-kubeconfig", KAMAJI))
            .await?;
        platform
            .publish(&namespace, ("shop-kubeconfig", CLUSTER_API))
            .await?;
        let name = "shop-md-0-r4c8d-p2xvh";
        platform
            .evacuates("capk-manager", Vm::new(name), name, &[&namespace])
            .await
    });
}

#[test]
fn rke2_names_its_own_provider_and_has_nodes_that_only_hold_etcd() {
    run(async {
        let namespace = unique("rke2-");
        let platform = Platform::new(&namespace, "shop").await?;
        platform
            .publish(&namespace, ("shop-kubeconfig", CLUSTER_API))
            .await?;
        let node = |name: &str| {
            json!({
                "metadata": {"name": name, "labels": {"node-role.kubernetes.io/etcd": "true", "node.kubernetes.io/instance-type": "rke2"}},
                "spec": {"providerID": format!("rke2://{name}")},
            })
        };
        for peer in ["shop-etcd-1", "shop-etcd-2"] {
            platform.guest.boot_node(node(peer), "192.0.2.9").await?;
        }
        let name = "shop-etcd-0";
        platform
            .evacuates(
                "capk-manager",
                Vm::new(name).with_node(node(name)),
                name,
                &[&namespace],
            )
            .await
    });
}

/// The twin is an agent inside the cluster, which discovery cannot know of.
#[test]
fn another_guest_or_installation_on_the_same_cluster_undoes_nothing() {
    run(async {
        let eager = || Scenario::setup().args(Program::Decider, &["--agent-grace=1s"]);
        let s = eager().start().await?;
        let other = eager().guests(0).start().await?;
        let guest = s.guest();
        s.add([s.vm("a").not_migratable()]).await?;
        let mut twin = s
            .install
            .guest_actuator("twin", guest, s.decider.addr())
            .await?
            .start()?;
        let launch = other
            .install
            .guest_actuator(&s.namespace, guest, other.decider.addr());
        let mut stranger = launch.await?.start()?;
        tokio::try_join!(twin.ready(), stranger.ready())?;

        guest.block_drain("a").await?;
        s.mark_host(0).await?;
        s.rests_in("a", "Draining/PodsBlocked").await?;
        guest.unblock_drain("a").await?;
        s.reaches("a", "Restarted/Recovered").await?;
        guest.wait_in_service("a").await?;
        assert_drained_first(&s, "a");
        for agent in [&twin, &stranger] {
            assert_eq!(
                agent
                    .metric("decant_guest_views{state=\"complete\"")
                    .await?,
                1.0
            );
            assert_eq!(agent.metric("decant_guest_node_writes_total").await?, 0.0);
        }
        Ok(())
    });
}
