//! Calls to a cluster's API server, as its administrator. They ride out a restart of the server.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream::BoxStream};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::watcher,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{Cluster, Object, kind, kind::Kind};
use crate::{eventually, patience};

/// The API server's answer, if that is what the error is.
pub fn refusal(error: &anyhow::Error) -> Option<&kube::core::Status> {
    match error.downcast_ref()? {
        kube::Error::Api(status) => Some(status),
        _ => None,
    }
}

fn has_code(error: &anyhow::Error, code: u16) -> bool {
    refusal(error).is_some_and(|status| status.code == code)
}

fn found(result: Result<Value>) -> Result<Option<Value>> {
    match result {
        Err(error) if has_code(&error, 404) => Ok(None),
        other => other.map(Some),
    }
}

impl Cluster {
    /// Any request. A PATCH is a merge patch, and a `Null` body is no body.
    pub async fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let content = match method {
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        let body = if body.is_null() {
            vec![]
        } else {
            serde_json::to_vec(body)?
        };
        let start = Instant::now();
        loop {
            let request = http::Request::builder()
                .method(method)
                .uri(path)
                .header("content-type", content)
                .body(body.clone())?;
            let answer = timeout(patience(), self.client.request_text(request)).await;
            let error = match answer.with_context(|| format!("{method} {path}"))? {
                Ok(text) => return Ok(serde_json::from_str(&text).unwrap_or(Value::String(text))),
                Err(error) => error,
            };
            let passing = match &error {
                kube::Error::Api(s) => s.code == 503 || (s.code == 429 && method == "GET"),
                _ => true,
            };
            if !passing || start.elapsed() > patience() {
                return Err(error).with_context(|| format!("{method} {path}"));
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    pub async fn find(&self, kind: Kind, namespace: &str, name: &str) -> Result<Option<Value>> {
        found(self.get(kind, namespace, name).await)
    }

    pub async fn get(&self, kind: Kind, namespace: &str, name: &str) -> Result<Value> {
        self.call("GET", &kind.path(namespace, name), &Value::Null)
            .await
    }

    pub async fn list(&self, kind: Kind, namespace: &str) -> Result<Vec<Value>> {
        self.select(kind, namespace, "").await
    }

    /// Lists with a query such as `labelSelector=app=web`.
    pub async fn select(&self, kind: Kind, namespace: &str, query: &str) -> Result<Vec<Value>> {
        let path = format!("{}?{query}", kind.path(namespace, ""));
        Ok(self
            .call("GET", &path, &Value::Null)
            .await?
            .items("/items")
            .to_vec())
    }

    /// Creates an object, filling in its `apiVersion` and `kind`.
    pub async fn create(&self, kind: Kind, namespace: &str, mut object: Value) -> Result<Value> {
        object["apiVersion"] = kind.api_version.into();
        object["kind"] = kind.kind.into();
        self.call("POST", &kind.path(namespace, ""), &object).await
    }

    /// Creates an object unless one of its name exists.
    pub async fn ensure(&self, kind: Kind, namespace: &str, object: Value) -> Result<()> {
        match self.create(kind, namespace, object).await {
            Err(error) if !has_code(&error, 409) => Err(error),
            _ => Ok(()),
        }
    }

    /// A merge patch. `name` may be `NAME/status`.
    pub async fn patch(
        &self,
        kind: Kind,
        namespace: &str,
        name: &str,
        patch: Value,
    ) -> Result<Value> {
        self.call("PATCH", &kind.path(namespace, name), &patch)
            .await
    }

    /// Reads, changes and writes back, again after a conflict. Does nothing if the object is gone
    /// or `change` leaves it as it was. `name` may be `NAME/status`.
    pub async fn update(
        &self,
        kind: Kind,
        namespace: &str,
        name: &str,
        change: impl Fn(&mut Value),
    ) -> Result<()> {
        while let Some(old) = self.find(kind, namespace, name).await? {
            let mut new = old.clone();
            change(&mut new);
            if new == old {
                break;
            }
            match found(self.call("PUT", &kind.path(namespace, name), &new).await) {
                Err(error) if has_code(&error, 409) => {}
                other => return other.map(drop),
            }
        }
        Ok(())
    }

    /// Deletes an object, if it exists.
    pub async fn delete(&self, kind: Kind, namespace: &str, name: &str) -> Result<()> {
        found(
            self.call("DELETE", &kind.path(namespace, name), &Value::Null)
                .await,
        )
        .map(drop)
    }

    /// Deletes this very object with no grace period, unless it has gone or been replaced.
    pub async fn remove(&self, kind: Kind, object: &Value) -> Result<()> {
        let options = json!({
            "gracePeriodSeconds": 0,
            "propagationPolicy": "Background",
            "preconditions": {"uid": object.uid()},
        });
        let path = kind.path(object.namespace(), object.name());
        match found(self.call("DELETE", &path, &options).await) {
            Err(error) if !has_code(&error, 409) => Err(error),
            _ => Ok(()),
        }
    }

    /// Removes every object of a kind, finalizers or not, and says how many there were.
    pub async fn purge(&self, kind: Kind, namespace: &str) -> Result<usize> {
        let objects = self.list(kind, namespace).await?;
        for object in &objects {
            if !object.items("/metadata/finalizers").is_empty() {
                let strip = |o: &mut Value| o["metadata"]["finalizers"] = json!([]);
                self.update(kind, object.namespace(), object.name(), strip)
                    .await?;
            }
            self.remove(kind, object).await?;
        }
        Ok(objects.len())
    }

    /// Answers the `spec` of a SubjectAccessReview.
    pub async fn allows(&self, spec: &Value) -> Result<bool> {
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        let review = self.call("POST", path, &json!({"spec": spec})).await?;
        Ok(review["status"]["allowed"] == true)
    }

    /// Waits until the object exists and passes `check`.
    pub async fn wait(
        &self,
        kind: Kind,
        namespace: &str,
        name: &str,
        check: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        let start = Instant::now();
        loop {
            match self.find(kind, namespace, name).await? {
                Some(object) if check(&object) => return Ok(object),
                last if start.elapsed() > patience() => {
                    bail!("gave up waiting for {} {name}: {}", kind.kind, json!(last))
                }
                _ => sleep(crate::runner::pause(start)).await,
            }
        }
    }

    /// Waits until no object has that name.
    pub async fn wait_gone(&self, kind: Kind, namespace: &str, name: &str) -> Result<()> {
        eventually(&format!("{} {name} is gone", kind.kind), async || {
            let object = self.find(kind, namespace, name).await?;
            ensure!(object.is_none(), "{}", json!(object));
            Ok(())
        })
        .await
    }

    /// Lists, then watches for ever.
    pub fn watch(&self, kind: Kind, namespace: &str) -> BoxStream<'static, watcher::Event<Value>> {
        let (group, version) = kind.api_version.split_once('/').unwrap_or(("", "v1"));
        let gvk = GroupVersionKind::gvk(group, version, kind.kind);
        let resource = ApiResource::from_gvk_with_plural(&gvk, kind.plural);
        let api: Api<DynamicObject> = match namespace {
            "" => Api::all_with(self.client(), &resource),
            _ => Api::namespaced_with(self.client(), namespace, &resource),
        };
        let value = |mut object: DynamicObject| {
            object.metadata.managed_fields = None;
            object.data["metadata"] = json!(object.metadata);
            object.data
        };
        let events = watcher(api, watcher::Config::default());
        events
            .filter_map(move |event| async move {
                let Ok(event) = event else {
                    sleep(Duration::from_millis(200)).await;
                    return None;
                };
                Some(match event {
                    watcher::Event::Apply(o) => watcher::Event::Apply(value(o)),
                    watcher::Event::Delete(o) => watcher::Event::Delete(value(o)),
                    watcher::Event::InitApply(o) => watcher::Event::InitApply(value(o)),
                    watcher::Event::Init => watcher::Event::Init,
                    watcher::Event::InitDone => watcher::Event::InitDone,
                })
            })
            .boxed()
    }

    /// Ends every watch of a custom kind, and makes the API server forget the kind's history, as it
    /// does whenever a CRD changes. A watch that resumes after the next change gets a 410.
    pub async fn expire_watches(&self, kind: Kind) -> Result<()> {
        let watch = http::Request::get(kind.path("", "") + "?watch=1&resourceVersion=0");
        let mut witness = self.client.request_stream(watch.body(vec![])?).await?;
        let group = kind.api_version.split('/').next().unwrap_or_default();
        let change = json!({"spec": {"names": {"categories": [super::unique("c")]}}});
        self.patch(kind::CRD, "", &format!("{}.{group}", kind.plural), change)
            .await?;
        let mut nowhere = futures::io::sink();
        timeout(
            patience(),
            futures::io::copy_buf(&mut witness, &mut nowhere),
        )
        .await??;
        Ok(())
    }

    /// Installs the CRDs in the YAML files of these folders, and waits until they are served. Of
    /// two with one name, the first wins.
    pub async fn install_crds(&self, folders: &[&Path]) -> Result<()> {
        let mut names = vec![];
        for folder in folders {
            let files = std::fs::read_dir(folder)
                .with_context(|| format!("cannot read CRDs from {}", folder.display()))?;
            for file in files {
                let file = file?.path();
                if file.extension().is_none_or(|extension| extension != "yaml") {
                    continue;
                }
                // kubectl parses a large schema far sooner than a debug build does.
                let args = [
                    "create",
                    "--validate=false",
                    "-oname",
                    "-f",
                    &file.to_string_lossy(),
                ];
                let output = self.kubectl(&args).await?;
                let mut errors = output
                    .stderr
                    .lines()
                    .filter(|line| !line.starts_with("Warning"));
                ensure!(
                    errors.all(|line| line.contains("AlreadyExists")),
                    "{}",
                    output.stderr
                );
                let created = output
                    .stdout
                    .lines()
                    .filter_map(|line| line.split_once('/'));
                names.extend(created.map(|(_, name)| name.to_owned()));
            }
        }
        for name in names {
            self.wait(kind::CRD, "", &name, |crd| crd.is("Established"))
                .await?;
        }
        Ok(())
    }
}
