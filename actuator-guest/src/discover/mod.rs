//! `--discover`: serves every guest that has a kubeconfig Secret in the management cluster.
//!
//! Each guest has a task, a client and a link of its own, so one that is dead delays no other.

mod kubeconfig;
mod layout;
mod secrets;
mod twin;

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

use self::{
    layout::Found,
    secrets::{Secrets, Update},
    twin::Endpoint,
};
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
    /// Of each usable kubeconfig in the Secret.
    endpoints: Vec<Endpoint>,
}

enum Serving {
    Kubeconfig {
        hash: u64,
        _task: AbortOnDropHandle<()>,
    },
    Refused {
        _counted: Counted,
    },
    /// The cluster is served under this other name.
    Twin(Key),
}

#[derive(Default)]
struct Guest {
    /// By the name of the Secret.
    sources: BTreeMap<String, Source>,
    serving: Option<Serving>,
}

impl Guest {
    fn best(&self) -> Option<(&String, &Source)> {
        self.sources
            .iter()
            .min_by_key(|(_, source)| (source.client.is_err(), source.rank))
    }

    fn cluster_api(&self) -> Option<&Source> {
        self.sources
            .values()
            .find(|source| source.rank == layout::CLUSTER_API)
    }
}

struct Fleet {
    agent: Agent,
    guests: BTreeMap<Key, Guest>,
    /// The guest that each Secret names.
    names: HashMap<Key, Key>,
    hasher: RandomState,
    /// The Secrets that were there at the start have been read, so a twin can be told.
    listed: bool,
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
        guests: BTreeMap::new(),
        names: HashMap::new(),
        hasher: RandomState::new(),
        listed: false,
    };
    async move {
        loop {
            match secrets.next().await {
                Update::Secret(key, secret) => fleet.update(key, secret.as_deref()).await,
                Update::Listed => {
                    fleet.listed = true;
                    fleet.serve_possible_twins(|_| true);
                }
            }
        }
    }
}

impl Fleet {
    async fn update(&mut self, key: Key, secret: Option<&Secret>) {
        let before = self.names.remove(&key);
        if let Some(guest) = before.as_ref().and_then(|name| self.guests.get_mut(name)) {
            guest.sources.remove(&key.name);
        }
        if let Some(found) = secret.and_then(|secret| layout::recognise(&key, secret)) {
            let source = self.source(&key, &found).await;
            let guest = self.guests.entry(found.guest.clone()).or_default();
            guest.sources.insert(key.name.clone(), source);
            self.serve(&found.guest);
            self.names.insert(key.clone(), found.guest);
        }
        if let Some(name) = before {
            self.serve(&name);
        }
        self.serve_possible_twins(|guest| {
            guest.namespace == key.namespace
                || twin::control_plane_namespace(guest) == key.namespace
        });
    }

    async fn source(&self, secret: &Key, found: &Found<'_>) -> Source {
        let mut endpoints = Vec::new();
        let client = match kubeconfig::load(found.kubeconfig, &secret.namespace).await {
            Ok(config) => {
                endpoints.push(Endpoint::from(&config));
                k8s::client_from(config).map_err(|error| k8s::describe(&error))
            }
            Err(refused) => Err(refused.to_string()),
        };
        for other in &found.others {
            let config = kubeconfig::load(other, &secret.namespace).await;
            endpoints.extend(config.as_ref().map(Endpoint::from));
        }
        let client = client
            .map_err(|why| format!("the kubeconfig in the Secret {secret} is refused: {why}"))
            .inspect_err(|why| tracing::warn!("{why}"));
        Source {
            hash: self.hasher.hash_one(found.kubeconfig),
            rank: found.rank,
            client,
            endpoints,
        }
    }

    /// Looks again at those of the guests without a Secret of Cluster API's that pass `filter`.
    fn serve_possible_twins(&mut self, filter: impl Fn(&Key) -> bool) {
        let guests = self.guests.iter();
        let guests = guests.filter(|(key, guest)| guest.cluster_api().is_none() && filter(key));
        for key in guests.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.serve(&key);
        }
    }

    /// The name that Cluster API has for the cluster of this admin Secret, if it has another.
    fn twin_of(&self, key: &Key, admin: &Source) -> Option<Key> {
        let find = |namespace: String, same: fn(&[Endpoint], &[Endpoint]) -> bool| {
            let first = Key {
                namespace,
                name: String::new(),
            };
            let nearby = self.guests.range(&first..);
            let mut nearby = nearby.take_while(|(other, _)| other.namespace == first.namespace);
            let found = nearby.find(|(_, guest)| {
                guest
                    .cluster_api()
                    .is_some_and(|source| same(&admin.endpoints, &source.endpoints))
            });
            found.map(|(other, _)| other.clone())
        };
        match find(key.namespace.clone(), twin::is_copy) {
            None if admin.rank == layout::HYPERSHIFT => {
                find(twin::control_plane_namespace(key), twin::shares_a_root)
            }
            found => found,
        }
    }

    /// Serves a guest from the best of its Secrets that is usable, unless it is a twin.
    fn serve(&mut self, key: &Key) {
        let Some(guest) = self.guests.get(key) else {
            return;
        };
        let name = key.to_string();
        let Some((secret, source)) = guest.best() else {
            tracing::info!(guest = name, "the guest's kubeconfig has been removed");
            self.guests.remove(key);
            return self.agent.guests.forget(&name);
        };
        let twin = match guest.cluster_api() {
            Some(_) => None,
            None if self.listed => self.twin_of(key, source),
            None => return,
        };
        // No link is opened for a guest that is not served. The decider lets one agent act for a
        // guest, so ours would keep one that runs inside the guest on standby.
        let unserved = |why| {
            let published = Published {
                partial: Some(why),
                ..Published::default()
            };
            self.agent
                .guests
                .publish(&name, watch::channel(published).1);
        };
        let serving = match (twin, &guest.serving, &source.client) {
            (Some(twin), Some(Serving::Twin(known)), _) if twin == *known => return,
            (Some(twin), ..) => {
                tracing::info!(guest = name, secret, served_as = %twin, "a cluster has a second name");
                unserved(format!("this cluster is served as {twin}"));
                Serving::Twin(twin)
            }
            (None, Some(Serving::Kubeconfig { hash, .. }), _) if *hash == source.hash => return,
            (None, _, Ok(client)) => {
                tracing::info!(guest = name, secret, "serving a guest");
                let (agent, client, hash) = (self.agent.clone(), client.clone(), source.hash);
                // The old link must end first, or the decider could take it for the newer of the two.
                self.set_serving(key, None);
                let task = tokio::spawn(agent.serve(name, client, None));
                Serving::Kubeconfig {
                    hash,
                    _task: AbortOnDropHandle::new(task),
                }
            }
            (None, _, Err(why)) => {
                unserved(why.clone());
                Serving::Refused {
                    _counted: self.agent.metrics.guest(GuestState::Refused),
                }
            }
        };
        self.set_serving(key, Some(serving));
    }

    fn set_serving(&mut self, key: &Key, serving: Option<Serving>) {
        if let Some(guest) = self.guests.get_mut(key) {
            guest.serving = serving;
        }
    }
}
