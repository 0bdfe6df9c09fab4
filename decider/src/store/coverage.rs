//! Keeps `status.coverage` of each policy up to date: whom it matches, and what looks like a mistake.

use std::time::Duration;

use decant_core::{
    GuestId,
    policy::{Policy, review},
};
use decant_runtime::text;
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;

use super::{
    crd::Coverage,
    policies::{Found, write_status},
};

/// Guests come and go in bursts, and each review goes through all of them.
const PAUSE: Duration = Duration::from_secs(2);

/// What a review is made of.
#[derive(Clone, Default)]
pub struct Subjects {
    /// `None` while some may be out of view.
    pub guests: Option<Vec<GuestId>>,
    policies: Vec<Policy>,
    /// Each policy's generation, and the coverage in its status.
    stored: Vec<(Option<i64>, Option<Coverage>)>,
}

impl Subjects {
    pub fn set_policies(&mut self, found: &[Found]) {
        let parts = |it: &Found| (it.policy.clone(), (it.generation, it.coverage.clone()));
        (self.policies, self.stored) = found.iter().map(parts).unzip();
    }

    fn into_writes(self, installation: &str) -> Vec<(String, Coverage)> {
        let Some(guests) = &self.guests else {
            return Vec::new();
        };
        let reviews = review(&self.policies, guests);
        let all = self.policies.into_iter().zip(self.stored).zip(reviews);
        let changed = all.filter_map(|((policy, (generation, stored)), review)| {
            let ours = Coverage {
                guests: review.guests,
                summary: review.covers,
                warnings: review.warnings.iter().map(|it| text::line(it)).collect(),
                installation: installation.to_owned(),
                observed_generation: generation?,
            };
            let is_news = stored.is_none_or(|stored| replaces(&ours, &stored));
            is_news.then_some((policy.name, ours))
        });
        changed.collect()
    }
}

/// Installations that split the guests between them share the policies. The count of the one that
/// has the most stands, so that they do not take turns, and none says "no guest" of another's.
fn replaces(ours: &Coverage, stored: &Coverage) -> bool {
    if ours.installation == stored.installation
        || ours.observed_generation != stored.observed_generation
    {
        ours != stored
    } else {
        ours.guests > stored.guests
    }
}

pub async fn keep(client: Client, installation: String, mut subjects: watch::Receiver<Subjects>) {
    let api = Api::all(client);
    while subjects.changed().await.is_ok() {
        let (latest, installation) = (subjects.borrow_and_update().clone(), installation.clone());
        let reviewed = tokio::task::spawn_blocking(move || latest.into_writes(&installation));
        for (name, coverage) in reviewed.await.unwrap_or_default() {
            write_status(&api, &name, json!({"coverage": coverage})).await;
        }
        tokio::time::sleep(PAUSE).await;
    }
}
