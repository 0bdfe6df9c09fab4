//! `NAMESPACE/NAME` patterns, and which of two is the more specific.

use wildmatch::WildMatch;

use crate::GuestId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct GuestPattern {
    namespace: String,
    name: String,
}

/// Compares in this order: an exact namespace, an exact name, the length of the fixed text.
pub(super) type Specificity = (bool, bool, usize);

impl GuestPattern {
    pub fn any() -> Self {
        Self {
            namespace: "*".to_owned(),
            name: "*".to_owned(),
        }
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "*._-".contains(c);
        match text.parse::<GuestId>() {
            Ok(GuestId { namespace, name })
                if is_name(&namespace, "*-") && name.chars().all(allowed) =>
            {
                Ok(Self {
                    namespace: namespace.to_string(),
                    name: name.to_string(),
                })
            }
            _ => Err(format!(
                "{text:?} is not a pattern: write NAMESPACE/NAME, such as team-a/*"
            )),
        }
    }

    /// A guest that it matches.
    pub fn example(&self) -> GuestId {
        GuestId {
            namespace: self.namespace.as_str().into(),
            name: self.name.as_str().into(),
        }
    }

    pub fn matches(&self, guest: &GuestId) -> Option<Specificity> {
        let Self { namespace, name } = self;
        (WildMatch::new(namespace).matches(&guest.namespace)
            && WildMatch::new(name).matches(&guest.name))
        .then(|| {
            let fixed = namespace
                .chars()
                .chain(name.chars())
                .filter(|c| *c != '*')
                .count();
            (!namespace.contains('*'), !name.contains('*'), fixed)
        })
    }
}

/// Whether `text` is made of lower-case letters, digits and `others`.
pub(super) fn is_name(text: &str, others: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || others.contains(c);
    !text.is_empty() && text.chars().all(allowed)
}
