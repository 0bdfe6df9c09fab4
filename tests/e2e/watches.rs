//! The watch that every program builds its view with.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use decant_runtime::k8s::{self, Event, Gap, Watch};
use decant_tests::{
    Cluster, cluster::unique, harness::Proxy, kind, kubevirt::Infra, patience, run,
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Thing {
    size: u32,
}

/// A kind that only one test uses, so that it can install and change it.
struct Things {
    cluster: Cluster,
    group: String,
    kind: kind::Kind,
}

impl Things {
    async fn new() -> Result<Self> {
        let group = unique("test.decant.dev.g");
        let kind = kind::of(format!("{group}/v1").leak(), "Thing", "things");
        let cluster = Cluster::clone(&*Infra::shared().await?);
        Ok(Self {
            cluster,
            group,
            kind,
        })
    }

    async fn install(&self) -> Result<()> {
        let name = format!("things.{}", self.group);
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
        let spec = json!({
            "group": self.group, "scope": "Cluster", "versions": [version],
            "names": {"kind": "Thing", "plural": "things"},
        });
        self.cluster
            .create(
                kind::CRD,
                "",
                json!({"metadata": {"name": name}, "spec": spec}),
            )
            .await?;
        decant_tests::eventually("things are served", async || {
            self.cluster.list(self.kind, "").await
        })
        .await
        .map(drop)
    }

    async fn add(&self, name: &str, size: Value) -> Result<Value> {
        self.cluster
            .create(
                self.kind,
                "",
                json!({"metadata": {"name": name}, "size": size}),
            )
            .await
    }

    fn view(&self, client: kube::Client) -> View {
        let events = Watch::new(client, self.kind.api_version, "things", None).stream();
        View {
            events,
            things: BTreeMap::new(),
        }
    }
}

/// A view kept as a program keeps it. A malformed thing is `None`.
struct View {
    events: BoxStream<'static, Event<Thing>>,
    things: BTreeMap<String, Option<u32>>,
}

impl View {
    async fn until(&mut self, wanted: impl Fn(&Event<Thing>) -> bool) -> Result<()> {
        let follow = async {
            while let Some(event) = self.events.next().await {
                match event.clone() {
                    Event::Applied(key, thing) => {
                        _ = self.things.insert(key.name, Some(thing.size))
                    }
                    Event::Malformed(key, _) => _ = self.things.insert(key.name, None),
                    Event::Deleted(key) => _ = self.things.remove(&key.name),
                    Event::Partial(_) | Event::Complete => {}
                }
                if wanted(&event) {
                    break;
                }
            }
        };
        tokio::time::timeout(patience(), follow)
            .await
            .context("the event did not come")
    }

    async fn complete(&mut self) -> Result<()> {
        self.until(|event| *event == Event::Complete).await
    }
}

#[test]
fn a_malformed_object_stops_neither_a_list_of_several_pages_nor_a_watch() {
    run(async {
        let things = Things::new().await?;
        things.install().await?;
        things.add("bad", json!("large")).await?;
        futures::stream::iter(0..260)
            .map(async |n| things.add(&format!("good-{n}"), json!(n)).await.map(drop))
            .buffer_unordered(8)
            .try_collect::<()>()
            .await?;
        let mut view = things.view(things.cluster.client());
        view.complete().await?;
        assert_eq!((view.things.len(), view.things["bad"]), (261, None));

        things.add("worse", json!(-1)).await?;
        things.add("last", json!(7)).await?;
        view.until(|event| {
            assert!(!matches!(event, Event::Partial(_)), "{event:?}");
            matches!(event, Event::Applied(..))
        })
        .await?;
        assert_eq!((view.things["worse"], view.things["last"]), (None, Some(7)));
        Ok(())
    });
}

#[test]
fn a_missing_kind_is_told_from_a_missing_right_and_picked_up_when_it_appears() {
    run(async {
        let things = Things::new().await?;
        let mut view = things.view(things.cluster.client());
        view.until(|event| *event == Event::Partial(Gap::NotInstalled))
            .await?;
        things.install().await?;
        view.complete().await?;

        let nobody = things
            .cluster
            .kubeconfig_for("default", &unique("nobody-"))
            .await?;
        let mut view = things.view(k8s::client(Some(&nobody)).await?);
        view.until(|event| matches!(event, Event::Partial(Gap::Forbidden(_))))
            .await
    });
}

#[test]
fn an_expired_watch_is_partial_until_it_has_found_what_it_missed() {
    run(async {
        let things = Things::new().await?;
        things.install().await?;
        things.add("goes", json!(1)).await?;
        let mut view = things.view(things.cluster.client());
        view.complete().await?;

        things.cluster.expire_watches(things.kind).await?;
        things.cluster.delete(things.kind, "", "goes").await?;
        things.add("comes", json!(2)).await?;

        view.until(|event| *event == Event::Partial(Gap::Listing))
            .await?;
        view.complete().await?;
        assert_eq!(view.things, BTreeMap::from([("comes".to_owned(), Some(2))]));
        Ok(())
    });
}

#[test]
fn a_watch_that_was_cut_resumes_and_is_partial_until_it_has_caught_up() {
    run(async {
        let things = Things::new().await?;
        things.install().await?;
        things.add("stays", json!(1)).await?;
        things.add("goes", json!(1)).await?;
        let proxy = Proxy::to(things.cluster.addr()).await?;
        let kubeconfig = proxy.kubeconfig(&things.cluster.kubeconfig())?;
        let mut view = things.view(k8s::client(Some(&kubeconfig)).await?);
        view.complete().await?;

        // The second time, nothing is missed.
        for missed in [20, 0] {
            proxy.cut();
            view.until(|event| matches!(event, Event::Partial(Gap::Unreachable(_))))
                .await?;
            for n in 0..missed {
                things.add(&format!("comes-{n}"), json!(n)).await?;
            }
            if missed > 0 {
                things.cluster.delete(things.kind, "", "goes").await?;
            }
            proxy.restore();
            view.until(|event| {
                let listed = matches!(event, Event::Applied(key, _) if key.name == "stays");
                assert!(!listed, "it was listed again");
                *event == Event::Complete
            })
            .await?;
            assert_eq!(view.things.len(), 21);
            assert!(!view.things.contains_key("goes"));
        }
        things.add("last", json!(7)).await?;
        view.until(|event| matches!(event, Event::Applied(key, _) if key.name == "last"))
            .await
    });
}
