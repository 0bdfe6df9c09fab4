//! Who a certificate speaks for.
//!
//! An identity is written `decider`, `infra/NAME`, `guest/NAMESPACE/NAME`, `guests/PATTERN/PATTERN`,
//! `operator/NAME` or `viewer/NAME`. A certificate carries it as its one URI SAN under
//! `spiffe://decant/`. In a pattern, `*` stands for any run of characters.

use std::{fmt, str::FromStr};

use wildmatch::WildMatch;

const URI_PREFIX: &str = "spiffe://decant/";
/// The longest name of a Kubernetes object.
const NAME_LIMIT: usize = 253;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Identity {
    Decider,
    Infra(String),
    Guest {
        namespace: String,
        name: String,
    },
    /// Every guest whose namespace and name match these patterns.
    Guests {
        namespace: String,
        name: String,
    },
    Operator(String),
    Viewer(String),
}

/// The kind of an [`Identity`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Decider,
    Infra,
    Guest,
    Guests,
    Operator,
    Viewer,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not an identity; write decider, infra/NAME, guest/NAMESPACE/NAME, \
     guests/PATTERN/PATTERN, operator/NAME or viewer/NAME, with letters, digits and .-_@ in names"
)]
pub struct InvalidIdentity(String);

impl Identity {
    pub fn role(&self) -> Role {
        match self {
            Self::Decider => Role::Decider,
            Self::Infra(_) => Role::Infra,
            Self::Guest { .. } => Role::Guest,
            Self::Guests { .. } => Role::Guests,
            Self::Operator(_) => Role::Operator,
            Self::Viewer(_) => Role::Viewer,
        }
    }

    pub fn uri(&self) -> String {
        format!("{URI_PREFIX}{self}")
    }

    /// Reads a URI SAN. One from outside `spiffe://decant/` is none of ours.
    pub fn from_uri(uri: &str) -> Option<Result<Self, InvalidIdentity>> {
        // Some issuers escape the star.
        Some(uri.strip_prefix(URI_PREFIX)?.replace("%2A", "*").parse())
    }

    pub fn speaks_for_infra(&self, infra: &str) -> bool {
        matches!(self, Self::Infra(name) if name == infra)
    }

    pub fn speaks_for_guest(&self, guest_namespace: &str, guest_name: &str) -> bool {
        match self {
            Self::Guest { namespace, name } => namespace == guest_namespace && name == guest_name,
            Self::Guests { namespace, name } => {
                WildMatch::new(namespace).matches(guest_namespace)
                    && WildMatch::new(name).matches(guest_name)
            }
            _ => false,
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decider => f.write_str("decider"),
            Self::Infra(name) => write!(f, "infra/{name}"),
            Self::Guest { namespace, name } => write!(f, "guest/{namespace}/{name}"),
            Self::Guests { namespace, name } => write!(f, "guests/{namespace}/{name}"),
            Self::Operator(name) => write!(f, "operator/{name}"),
            Self::Viewer(name) => write!(f, "viewer/{name}"),
        }
    }
}

impl FromStr for Identity {
    type Err = InvalidIdentity;

    fn from_str(text: &str) -> Result<Self, InvalidIdentity> {
        let invalid = || InvalidIdentity(crate::text::clean(text, 128));
        let parts: Vec<_> = text.split('/').collect();
        let wild = text.starts_with("guests/");
        let allowed = |c: char| c.is_ascii_alphanumeric() || ".-_@".contains(c) || wild && c == '*';
        let valid =
            |part: &&str| (1..=NAME_LIMIT).contains(&part.len()) && part.chars().all(allowed);
        if !parts.iter().all(valid) {
            return Err(invalid());
        }
        Ok(match *parts {
            ["decider"] => Self::Decider,
            ["infra", name] => Self::Infra(name.into()),
            ["guest", ns, name] => Self::Guest {
                namespace: ns.into(),
                name: name.into(),
            },
            ["guests", ns, name] => Self::Guests {
                namespace: ns.into(),
                name: name.into(),
            },
            ["operator", name] => Self::Operator(name.into()),
            ["viewer", name] => Self::Viewer(name.into()),
            _ => return Err(invalid()),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_identity_speaks_only_for_what_it_names() {
        let speaks = |identity: &str| {
            identity
                .parse::<Identity>()
                .unwrap()
                .speaks_for_guest("team-a", "web")
        };
        for identity in ["guest/team-a/web", "guests/*/*", "guests/team-*/web"] {
            assert!(speaks(identity), "{identity}");
        }
        for identity in [
            "guest/team-b/web",
            "guest/team-a/we",
            "guests/team-b*/*",
            "operator/web",
            "decider",
        ] {
            assert!(!speaks(identity), "{identity}");
        }
        assert!(Identity::Infra("a".into()).speaks_for_infra("a"));
        assert!(!Identity::Infra("a".into()).speaks_for_infra("b"));
        assert!(!Identity::Operator("a".into()).speaks_for_infra("a"));
    }

    #[test]
    fn only_a_set_of_guests_may_hold_a_star() {
        for wrong in [
            "guest/*/*",
            "infra/*",
            "guest/a",
            "guest/a/b/c",
            "viewer/",
            "viewer/a\nb",
            "",
        ] {
            assert!(wrong.parse::<Identity>().is_err(), "{wrong}");
        }
        assert_eq!(Identity::from_uri("spiffe://decant.evil/decider"), None);
    }

    fn matches_by_trial(pattern: &str, text: &str) -> bool {
        match pattern.split_at_checked(1) {
            None => text.is_empty(),
            Some(("*", rest)) => (0..=text.len()).any(|at| matches_by_trial(rest, &text[at..])),
            Some((first, rest)) => text
                .strip_prefix(first)
                .is_some_and(|t| matches_by_trial(rest, t)),
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_parses_has_one_spelling(
            text in "(decider|infra|guests?|operator|viewer|.)(/([a-c*@]{0,3}|.)){0,3}",
        ) {
            if let Ok(identity) = text.parse::<Identity>() {
                prop_assert_eq!(identity.to_string(), text);
                prop_assert_eq!(Identity::from_uri(&identity.uri()), Some(Ok(identity)));
            }
        }

        #[test]
        fn a_pattern_matches_as_trying_every_split_would(pattern in "[ab*]{0,6}", text in "[ab]{0,6}") {
            let agent = Identity::Guests { namespace: "*".into(), name: pattern.clone() };
            prop_assert_eq!(agent.speaks_for_guest("ns", &text), matches_by_trial(&pattern, &text));
        }
    }
}
