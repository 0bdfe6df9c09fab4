//! `--discover`: serves every guest that has a kubeconfig Secret in the management cluster.
//!
//! Each guest has a task, a client and a link of its own, so one that is dead delays no other.

mod kubeconfig;
mod layout;
mod secrets;

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
};

use decant_runtime::{
    Process,
    k8s::{self, Key},
};
use k8s_openapi::api::core::v1::Secret;
use kube::Client;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::secrets::Secrets;
use crate::{
    guest::Agent,
    metrics::{Counted, GuestState},
    service::Published,
};

/// A Secret that names a guest.
struct Source {
    /// Of the kubeconfig, to tell a rotation from any other change.
    hash: u64,
    rank: usize,
    /// A client connects only once it is used.
    client: Result<Client, String>,
}

enum Serving {
    Kubeconfig {
        hash: u64,
        _task: AbortOnDropHandle<()>,
    },
    Refused {
        _counted: Counted,
    },
}

#[derive(Default)]
struct Guest {
    /// By the name of the Secret.
    sources: BTreeMap<String, Source>,
    serving: Option<Serving>,
}

struct Fleet {
    agent: Agent,
    guests: HashMap<Key, Guest>,
    /// The guest that each Secret names.
    names: HashMap<Key, Key>,
    hasher: RandomState,
}

/// Adds the readiness conditions at once; the work is done by the result.
pub fn run(
    agent: Agent,
    client: Client,
    namespaces: &[String],
    process: &Process,
) -> impl Future<Output = ()> + use<> {
    let mut secrets = Secrets::watch(client, namespaces, &process.readiness);
    let mut fleet = Fleet {
        agent,
        guests: HashMap::new(),
        names: HashMap::new(),
        hasher: RandomState::new(),
    };
    async move {
        loop {
            let (key, secret) = secrets.next().await;
            fleet.update(key, secret).await;
        }
    }
}

impl Fleet {
    async fn update(&mut self, key: Key, secret: Option<Secret>) {
        let before = self.names.remove(&key);
        let guest = before.as_ref().and_then(|name| self.guests.get_mut(name));
        let earlier = guest.and_then(|guest| guest.sources.remove(&key.name));
        if let Some(found) = secret
            .as_ref()
            .and_then(|secret| layout::recognise(&key, secret))
        {
            let hash = self.hasher.hash_one(found.kubeconfig);
            let client = match earlier.filter(|earlier| earlier.hash == hash) {
                Some(earlier) => earlier.client,
                None => client(&key, found.kubeconfig).await,
            };
            let guest = self.guests.entry(found.guest.clone()).or_default();
            guest.sources.insert(
                key.name.clone(),
                Source {
                    hash,
                    rank: found.rank,
                    client,
                },
            );
            self.serve(&found.guest);
            self.names.insert(key, found.guest);
        }
        if let Some(name) = before {
            self.serve(&name);
        }
    }

    /// Serves a guest from the best of its Secrets that is usable.
    fn serve(&mut self, key: &Key) {
        let Some(guest) = self.guests.get_mut(key) else {
            return;
        };
        let name = key.to_string();
        let best = guest
            .sources
            .iter()
            .min_by_key(|(_, s)| (s.client.is_err(), s.rank));
        let Some((secret, source)) = best else {
            tracing::info!(guest = name, "the guest's kubeconfig has been removed");
            self.guests.remove(key);
            return self.agent.guests.forget(&name);
        };
        if matches!(guest.serving, Some(Serving::Kubeconfig { hash, .. }) if hash == source.hash) {
            return;
        }
        guest.serving = None;
        guest.serving = Some(match source.client.clone() {
            Ok(client) => {
                tracing::info!(guest = name, secret, "serving a guest");
                let task = tokio::spawn(self.agent.clone().serve(name, client, None));
                Serving::Kubeconfig {
                    hash: source.hash,
                    _task: AbortOnDropHandle::new(task),
                }
            }
            // No link is opened. The decider lets one agent act for a guest, so ours would keep one
            // that runs inside the guest on standby.
            Err(why) => {
                let published = Published {
                    partial: Some(why),
                    ..Published::default()
                };
                self.agent
                    .guests
                    .publish(&name, watch::channel(published).1);
                Serving::Refused {
                    _counted: self.agent.metrics.guest(GuestState::Refused),
                }
            }
        });
    }
}

async fn client(secret: &Key, yaml: &[u8]) -> Result<Client, String> {
    let client = match kubeconfig::load(yaml, &secret.namespace).await {
        Ok(config) => k8s::client_from(config).map_err(|error| k8s::describe(&error)),
        Err(refused) => Err(refused.to_string()),
    };
    client
        .map_err(|why| format!("the kubeconfig in the Secret {secret} is refused: {why}"))
        .inspect_err(|why| tracing::warn!("{why}"))
}
