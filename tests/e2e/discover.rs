//! `decant-actuator-guest --discover`. One real cluster is the management cluster and, under many
//! names, the guests.

use std::{fs, ops::Deref, path::Path};

use anyhow::{Result, ensure};
use decant_proto::v1::{
    GetGuestStateRequest, NodeCommand, NodeIntent, Outcome,
    guest_actuator_service_client::GuestActuatorServiceClient,
};
use decant_tests::{
    Guest, Scenario, eventually,
    harness::{FakeDecider, Program, Proxy, Service},
    kind,
    kubevirt::Vm,
    process::scratch,
    run,
};
use serde_json::{Value, json};

struct Rig {
    agent: Service,
    decider: FakeDecider,
    /// Leads to the cluster, as its administrator.
    kubeconfig: String,
    cluster: Guest,
}

impl Rig {
    /// Discovers in the namespace of the leased cluster.
    async fn start() -> Result<Self> {
        let cluster = Guest::lease().await?;
        let own = cluster
            .audited_kubeconfig(&cluster.namespace, Program::GuestActuator.name())
            .await?;
        Self::with(cluster, &own).await
    }

    async fn with(cluster: Guest, own: &Path) -> Result<Self> {
        let decider = FakeDecider::start().await?;
        cluster.add_node("node").await?;
        let launch = decider.actuator(own)?.args(["--discover"]);
        let mut agent = launch
            .flag("--discover-namespace", &cluster.namespace)
            .start()?;
        agent.ready().await?;
        Ok(Self {
            agent,
            decider,
            kubeconfig: fs::read_to_string(cluster.kubeconfig())?,
            cluster,
        })
    }

    fn id(&self, name: &str) -> String {
        format!("{}/{name}", self.namespace)
    }

    async fn secret(&self, name: &str, key: &str, text: &str) -> Result<()> {
        self.ensure(
            kind::SECRET,
            &self.namespace,
            json!({"metadata": {"name": name}}),
        )
        .await?;
        let data = json!({"stringData": {key: text}});
        self.patch(kind::SECRET, &self.namespace, name, data)
            .await
            .map(drop)
    }

    async fn serves(&self, name: &str) -> Result<usize> {
        let sees_node = |received: &decant_tests::harness::Received| {
            received.open == 1 && received.synced && received.nodes.contains_key("node")
        };
        Ok(self.decider.until(&self.id(name), sees_node).await?.links)
    }

    fn edited(&self, edit: impl FnOnce(&mut Value)) -> Result<String> {
        let mut kubeconfig = serde_json::from_str(&self.kubeconfig)?;
        edit(&mut kubeconfig);
        Ok(kubeconfig.to_string())
    }
}

impl Deref for Rig {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.cluster
    }
}

/// A kubeconfig that passes for another cluster's, by another name for the server.
fn apart(rig: &Rig) -> Result<String> {
    rig.edited(|config| config["clusters"][0]["cluster"]["tls-server-name"] = "localhost".into())
}

#[test]
fn a_second_name_of_a_cluster_is_served_only_while_cluster_api_has_none_for_it() {
    run(async {
        let mut rig = Rig::start().await?;
        let twin = rig.id("plane");
        rig.secret("plane-admin-kubeconfig", "admin.svc", &apart(&rig)?)
            .await?;
        rig.secret("plane-admin-kubeconfig", "admin.conf", &rig.kubeconfig)
            .await?;
        rig.serves("plane").await?;
        rig.secret("cluster-kubeconfig", "value", &rig.kubeconfig)
            .await?;
        rig.serves("cluster").await?;
        let links = rig
            .decider
            .until(&twin, |received| received.open == 0)
            .await?
            .links;

        // The twin's Secret sorts last here, so give it a sibling that is read first.
        rig.secret("a-admin-kubeconfig", "admin.conf", &rig.kubeconfig)
            .await?;
        let before = rig.serves("cluster").await?;
        rig.agent.restart().await?;
        rig.decider
            .until(&rig.id("cluster"), |received| {
                received.links > before && received.synced
            })
            .await?;
        assert_eq!(rig.decider.guests(), [rig.id("cluster"), twin.clone()]);
        assert_eq!(rig.decider.received(&twin).links, links);

        rig.delete(kind::SECRET, &rig.namespace, "cluster-kubeconfig")
            .await?;
        rig.serves("plane").await.map(drop)
    });
}

#[test]
fn guests_are_found_in_each_layout_and_no_other_secret_is_read() {
    run(async {
        let rig = Rig::start().await?;
        let elsewhere = json!({"metadata": {"name": "far-kubeconfig"}, "stringData": {"value": rig.kubeconfig}});
        rig.ensure(kind::SECRET, "default", elsewhere).await?;
        rig.secret("capi-ca", "value", &rig.kubeconfig).await?;
        rig.secret(
            "kamaji-scheduler-kubeconfig",
            "scheduler.conf",
            &rig.kubeconfig,
        )
        .await?;
        let layouts = [
            ("capi", "capi-kubeconfig", "value"),
            ("cozystack", "cozystack-admin-kubeconfig", "super-admin.svc"),
            ("hypershift", "hypershift-admin-kubeconfig", "kubeconfig"),
            ("kamaji", "kamaji-admin-kubeconfig", "admin.conf"),
        ];
        for (guest, secret, key) in layouts {
            let own = if guest == "capi" {
                apart(&rig)?
            } else {
                rig.kubeconfig.clone()
            };
            rig.secret(secret, key, &own).await?;
            rig.serves(guest).await?;
        }
        assert_eq!(
            rig.decider.guests(),
            layouts.map(|(guest, ..)| rig.id(guest))
        );
        let mut reads = rig.requests(&rig.namespace)?;
        reads.retain(|request| request.verb == "get");
        assert!(!reads.is_empty() && reads.iter().all(|read| read.name.ends_with("-kubeconfig")));
        Ok(())
    });
}

#[test]
fn a_rotation_is_followed_and_a_removal_ends_the_link() {
    run(async {
        let rig = Rig::start().await?;
        let expired =
            rig.edited(|config| config["users"][0]["user"]["token"] = "expired".into())?;
        rig.secret("a-kubeconfig", "value", &expired).await?;
        rig.decider
            .until(&rig.id("a"), |received| received.partial.contains("401"))
            .await?;
        rig.secret("a-kubeconfig", "value", &rig.kubeconfig).await?;
        let links = rig.serves("a").await?;

        // Neither another key nor a second Secret is a rotation.
        rig.secret("a-kubeconfig", "note", "changed").await?;
        let other = rig.edited(|config| config["preferences"] = json!({}))?;
        rig.secret("a-admin-kubeconfig", "admin.conf", &other)
            .await?;
        rig.secret("b-kubeconfig", "value", &apart(&rig)?).await?;
        rig.serves("b").await?;
        assert_eq!(rig.serves("a").await?, links);

        rig.delete(kind::SECRET, &rig.namespace, "a-kubeconfig")
            .await?;
        rig.decider
            .until(&rig.id("a"), |received| received.links > links)
            .await?;
        rig.serves("a").await?;
        rig.delete(kind::SECRET, &rig.namespace, "a-admin-kubeconfig")
            .await?;
        rig.decider
            .until(&rig.id("a"), |received| received.open == 0)
            .await?;
        eventually("one guest is counted", async || {
            ensure!(rig.agent.metric("decant_guest_views{").await? == 1.0);
            Ok(())
        })
        .await
    });
}

#[test]
fn a_secret_that_cannot_be_read_delays_no_other_and_is_read_once_it_can_be() {
    run(async {
        let cluster = Guest::lease().await?;
        let namespace = cluster.namespace.clone();
        let role = |readable: &[&str]| {
            json!({"metadata": {"name": "agent"}, "rules": [
                {"apiGroups": [""], "resources": ["secrets"], "verbs": ["list", "watch"]},
                {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"], "resourceNames": readable},
            ]})
        };
        let binding = json!({
            "metadata": {"name": "agent"},
            "roleRef": {"kind": "Role", "name": "agent"},
            "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": "agent"}],
        });
        cluster
            .create(kind::ROLE, &namespace, role(&["b-kubeconfig"]))
            .await?;
        cluster
            .create(kind::ROLE_BINDING, &namespace, binding)
            .await?;
        let own = cluster.kubeconfig_for(&namespace, "agent").await?;
        let mut rig = Rig::with(cluster, &own).await?;
        rig.secret("a-kubeconfig", "value", &rig.kubeconfig).await?;
        rig.secret("b-kubeconfig", "value", &rig.kubeconfig).await?;
        rig.serves("b").await?;
        assert!(rig.agent.unready().await?.contains("a-kubeconfig"));

        let both = role(&["a-kubeconfig", "b-kubeconfig"]);
        rig.patch(kind::ROLE, &namespace, "agent", both).await?;
        rig.serves("a").await?;
        rig.agent.ready().await.map(drop)
    });
}

#[test]
fn a_kubeconfig_that_names_a_program_or_a_file_is_refused_with_the_reason() {
    run(async {
        let (rig, folder) = (Rig::start().await?, scratch()?);
        let (trace, token) = (folder.path().join("ran"), folder.path().join("token"));
        let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [trace]});
        let program = rig.edited(|config| config["users"][0]["user"] = json!({"exec": exec}))?;
        let file = rig.edited(|config| {
            fs::write(
                &token,
                config["users"][0]["user"]["token"].as_str().unwrap(),
            )
            .unwrap();
            config["users"][0]["user"] = json!({"tokenFile": token});
        })?;
        rig.secret("program-kubeconfig", "value", &program).await?;
        rig.secret("file-kubeconfig", "value", &file).await?;
        rig.secret("garbage-kubeconfig", "value", "users: {hunter2")
            .await?;
        rig.secret("good-kubeconfig", "value", &rig.kubeconfig)
            .await?;
        rig.serves("good").await?;

        assert_eq!(rig.decider.guests(), [rig.id("good")]);
        assert!(!trace.exists() && !rig.agent.log().contains("hunter2"));
        assert_eq!(
            rig.agent
                .metric("decant_guest_views{state=\"refused\"")
                .await?,
            3.0
        );
        let mut api =
            GuestActuatorServiceClient::connect(format!("http://{}", rig.agent.addr())).await?;
        for (guest, reason) in [
            ("program", "(exec)"),
            ("file", "(tokenFile)"),
            ("garbage", "not a kubeconfig"),
        ] {
            let state = api
                .get_guest_state(GetGuestStateRequest {
                    guest: rig.id(guest),
                })
                .await?;
            assert!(
                state.get_ref().guests[0].partial.contains(reason),
                "{state:?}"
            );
        }
        let unknown = api
            .get_guest_state(GetGuestStateRequest {
                guest: rig.id("unknown"),
            })
            .await;
        assert_eq!(unknown.unwrap_err().code(), tonic::Code::NotFound);
        Ok(())
    });
}

#[test]
fn dead_guests_delay_no_other_and_leave_the_actuator_ready() {
    run(async {
        let mut rig = Rig::start().await?;
        let silent = Proxy::to(rig.addr()).await?;
        silent.black_hole();
        let dead = fs::read_to_string(silent.kubeconfig(&rig.cluster.kubeconfig())?)?;
        for n in 0..20 {
            rig.secret(&format!("dead-{n}-kubeconfig"), "value", &dead)
                .await?;
        }
        rig.secret("live-kubeconfig", "value", &rig.kubeconfig)
            .await?;
        rig.serves("live").await?;
        rig.add_pod("web", "node", json!({})).await?;
        let drain = NodeCommand {
            node: "node".into(),
            intent: NodeIntent::Drain.into(),
            ..<_>::default()
        };
        rig.decider.command(&rig.id("live"), "node", Some(drain));
        rig.decider
            .report(&rig.id("live"), "node", |report| {
                report.outcome() == Outcome::Done
            })
            .await?;
        assert!(rig.pods_on("node").await?.is_empty());
        assert_eq!(
            rig.agent
                .metric("decant_guest_views{state=\"partial\"")
                .await?,
            20.0
        );
        rig.agent.ready().await?;

        silent.restore();
        rig.serves("dead-0").await.map(drop)
    });
}

#[test]
fn a_new_tenant_is_evacuated_with_nothing_but_its_kubeconfig_secret() {
    run(async {
        let guest = Guest::lease().await?;
        let s = Scenario::setup().guests(0).start().await?;
        let launch = s
            .install
            .discovering_actuator(&s.namespace, s.decider.addr())
            .await?;
        let mut agent = launch.start()?;
        agent.ready().await?;
        let (name, value) = (
            format!("{}-kubeconfig", guest.name),
            fs::read_to_string(guest.kubeconfig())?,
        );
        let secret = json!({"metadata": {"name": name}, "stringData": {"value": value}});
        s.install
            .management
            .create(kind::SECRET, &s.namespace, secret)
            .await?;
        s.add([Vm::new("a").of(&guest).not_migratable()]).await?;
        guest.add_pod("web", "a", json!({})).await?;
        s.mark_host(0).await?;
        s.reaches("a", "Restarted/Recovered").await?;
        let deletion = &s.journal().deletions[0];
        assert!(deletion.cordoned && deletion.pods.is_empty());
        guest.wait_in_service("a").await.map(drop)
    });
}
