//! Policies: reading them, and merging those that match a guest into its rules.
//!
//! A field that cannot be read is never replaced by a default and acted on. The policy is invalid,
//! and until it is mended its guests' VMs may migrate but none is restarted.

mod calendar;
mod duration;
mod effective;
mod pattern;
mod read;
mod review;
mod spec;

use jiff::{SignedDuration, Timestamp};
use wildmatch::WildMatch;

pub(crate) use self::duration::parse_duration;
use self::pattern::{GuestPattern, Specificity, is_name};
pub use self::{
    calendar::{Freeze, Schedule},
    effective::{Effective, Field},
    review::{Review, review, review_alone},
    spec::*,
};
use crate::{GuestId, InfraName, VmId, view::Vmi};

/// One `EvacuationPolicy`.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub name: String,
    /// What is wrong with it, each naming its field. Empty if it is valid.
    pub problems: Vec<String>,
    /// What is allowed, and may not mean what its author thinks.
    pub warnings: Vec<String>,
    guests: Vec<GuestPattern>,
    spec: PolicySpec,
}

impl Policy {
    pub fn new(name: String, spec: PolicySpec) -> Self {
        let mut problems = Rules::default().overlay(&spec);
        let guests = match &spec.guests {
            None => Ok(vec![GuestPattern::any()]),
            Some(guests) if guests.is_empty() => {
                Err("is empty: name one, or leave it out".to_owned())
            }
            Some(guests) => each(guests, MOST_GUESTS, |text| GuestPattern::parse(text)),
        };
        let doubts = spec.freezes.iter().flatten().flat_map(Freeze::doubts);
        let warnings = doubts.map(|doubt| format!("freezes: {doubt}")).collect();
        match guests {
            Ok(guests) => Self {
                name,
                problems,
                warnings,
                guests,
                spec,
            },
            Err(problem) => {
                problems.push(format!("guests: {problem}"));
                Self::unreadable(name, problems.join("; "))
            }
        }
    }

    /// A policy of which not even the guests are known. It may be meant to protect any of them.
    pub fn unreadable(name: String, problem: String) -> Self {
        Self {
            name,
            problems: vec![problem],
            warnings: Vec::new(),
            guests: vec![GuestPattern::any()],
            spec: PolicySpec::default(),
        }
    }

    /// How closely it names `guest`, if it matches.
    fn specificity(&self, guest: &GuestId) -> Option<Specificity> {
        let patterns = self.guests.iter();
        patterns.filter_map(|pattern| pattern.matches(guest)).max()
    }

    pub fn covers_all(&self) -> bool {
        self.guests.contains(&GuestPattern::any())
    }

    /// What follows from its problems, if it has any.
    pub fn consequence(&self) -> &'static str {
        if self.guests.is_empty() {
            "it applies to no guest"
        } else {
            "its guests' VMs are not restarted"
        }
    }

    pub(crate) fn grants(&self, infra: &InfraName) -> bool {
        let mut grants = self.spec.allow_vms_from.iter().flatten();
        grants.any(|grant| grant.infra.as_deref() == Some(infra.as_str()))
    }
}

/// The policies that match `guest`, the one that counts most first. Of two that are equally
/// specific, that is the one whose name sorts first.
fn matching<'a>(policies: &'a [Policy], guest: &GuestId) -> Vec<(Specificity, &'a Policy)> {
    let with_specificity = |policy: &'a Policy| Some((policy.specificity(guest)?, policy));
    let mut matching: Vec<_> = policies.iter().filter_map(with_specificity).collect();
    matching.sort_by(|(a, first), (b, second)| b.cmp(a).then(first.name.cmp(&second.name)));
    matching
}

/// What holds for one guest.
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub mode: Mode,
    pub submission: SignedDuration,
    pub migration: SignedDuration,
    pub migration_per_gib: SignedDuration,
    /// A policy has set one of those two.
    pub migration_window_is_set: bool,
    pub migration_attempts: u32,
    pub on_no_room: OnNoRoom,
    pub replace_first: bool,
    pub drain: SignedDuration,
    pub r#return: SignedDuration,
    pub stall: SignedDuration,
    pub on_drain_timeout: OnDrainTimeout,
    pub max_unavailable: Budget,
    pub fallback: FallbackMode,
    pub unfenced: Mode,
    pub notice: SignedDuration,
    pub settle: SignedDuration,
    pub max_hold: SignedDuration,
    pub schedules: Vec<Schedule>,
    pub freezes: Vec<Freeze>,
    grants: Vec<GrantSpec>,
    /// The names of the matching policies, the one that counts most first.
    pub policies: Vec<String>,
    /// Names a matching policy that is invalid, and why.
    pub invalid: Option<String>,
}

impl Default for Rules {
    fn default() -> Self {
        let minutes = SignedDuration::from_mins;
        Self {
            mode: Mode::Act,
            submission: minutes(10),
            migration: minutes(10),
            migration_per_gib: SignedDuration::ZERO,
            migration_window_is_set: false,
            migration_attempts: 2,
            on_no_room: OnNoRoom::Wait,
            replace_first: false,
            drain: minutes(10),
            r#return: minutes(15),
            stall: minutes(30),
            on_drain_timeout: OnDrainTimeout::Force,
            max_unavailable: Budget::Percent(10),
            fallback: FallbackMode::Auto,
            unfenced: Mode::Observe,
            notice: SignedDuration::ZERO,
            settle: SignedDuration::ZERO,
            max_hold: minutes(30),
            schedules: Vec::new(),
            freezes: Vec::new(),
            grants: Vec::new(),
            policies: Vec::new(),
            invalid: None,
        }
    }
}

impl Rules {
    pub fn resolve(policies: &[Policy], guest: &GuestId) -> Self {
        let mut rules = Self::default();
        for (_, policy) in matching(policies, guest).into_iter().rev() {
            rules.policies.insert(0, policy.name.clone());
            rules.overlay(&policy.spec);
            if !policy.problems.is_empty() {
                rules.invalid = Some(format!(
                    "policy {} is invalid: {}",
                    policy.name,
                    policy.problems.join("; ")
                ));
            }
        }
        rules
    }

    /// Takes over the fields that `spec` sets, and returns the problems of those it cannot read.
    fn overlay(&mut self, spec: &PolicySpec) -> Vec<String> {
        // No `..` in these patterns: a new field does not compile until it is read here.
        let PolicySpec {
            guests: _,
            mode,
            timeouts,
            on_drain_timeout,
            max_unavailable,
            fallback,
            migration_attempts,
            on_no_room,
            replace_first,
            unfenced,
            notice,
            settle,
            max_hold,
            restart_schedules,
            freezes,
            allow_vms_from,
        } = spec;
        let TimeoutsSpec {
            submission,
            migration,
            migration_per_gib,
            drain,
            r#return,
            stall,
        } = &timeouts.clone().unwrap_or_default();
        self.mode = mode.unwrap_or(self.mode);
        self.on_drain_timeout = on_drain_timeout.unwrap_or(self.on_drain_timeout);
        self.fallback = fallback.unwrap_or(self.fallback);
        self.on_no_room = on_no_room.unwrap_or(self.on_no_room);
        self.migration_window_is_set |= migration.is_some() || migration_per_gib.is_some();
        self.replace_first = replace_first.unwrap_or(self.replace_first);
        self.unfenced = unfenced.unwrap_or(self.unfenced);
        let schedules = |all: &Vec<_>| each(all, MOST_SCHEDULES, Schedule::parse);
        let all_freezes = |all: &Vec<_>| each(all, MOST_FREEZES, Freeze::parse);
        let grants = |all: &Vec<_>| each(all, MOST_GRANTS, grant);
        let budget = |text: &BudgetText| Budget::parse(&text.0.to_string());
        let per_gib = &mut self.migration_per_gib;
        let problems = [
            set(
                "timeouts.submission",
                &mut self.submission,
                submission,
                window,
            ),
            set("timeouts.migration", &mut self.migration, migration, window),
            set("timeouts.migrationPerGiB", per_gib, migration_per_gib, span),
            set("timeouts.drain", &mut self.drain, drain, window),
            set("timeouts.return", &mut self.r#return, r#return, window),
            set("timeouts.stall", &mut self.stall, stall, window),
            set(
                "migrationAttempts",
                &mut self.migration_attempts,
                migration_attempts,
                attempts,
            ),
            set("notice", &mut self.notice, notice, span),
            set("settle", &mut self.settle, settle, span),
            set("maxHold", &mut self.max_hold, max_hold, span),
            set(
                "maxUnavailable",
                &mut self.max_unavailable,
                max_unavailable,
                budget,
            ),
            set(
                "restartSchedules",
                &mut self.schedules,
                restart_schedules,
                schedules,
            ),
            set("freezes", &mut self.freezes, freezes, all_freezes),
            set("allowVmsFrom", &mut self.grants, allow_vms_from, grants),
        ];
        problems.into_iter().flatten().collect()
    }

    /// Whether `vm` may be a node of `guest`, whose rules these are (invariant 8).
    pub fn admits(&self, guest: &GuestId, vm: &VmId, home: &InfraName) -> bool {
        let fits = |infra: Option<&str>, namespace: Option<&str>| {
            infra.unwrap_or(home.as_str()) == vm.infra.as_str()
                && namespace.map_or(vm.namespace == guest.namespace, |pattern| {
                    WildMatch::new(pattern).matches(&vm.namespace)
                })
        };
        fits(None, None)
            || self
                .grants
                .iter()
                .any(|grant| fits(grant.infra.as_deref(), grant.namespace.as_deref()))
    }

    /// The infra clusters that grants name.
    pub(crate) fn granted_infras(&self) -> impl Iterator<Item = InfraName> {
        self.grants
            .iter()
            .filter_map(|grant| grant.infra.as_ref().map(InfraName::from))
    }

    /// The first moment from `time` on at which schedules and freezes let a drain begin.
    pub fn earliest(&self, time: Timestamp) -> Timestamp {
        calendar::earliest(&self.schedules, &self.freezes, time)
    }

    /// KubeVirt switches to post-copy, or pauses the VM, only when its own timeout ends. A default
    /// that ended first would abort migrations that were about to be made to succeed.
    pub(crate) fn migration_window(&self, vmi: &Vmi) -> SignedDuration {
        let gib = i32::try_from(vmi.memory_bytes.div_ceil(1 << 30)).unwrap_or(i32::MAX);
        if self.migration_window_is_set {
            return self
                .migration
                .saturating_add(self.migration_per_gib.saturating_mul(gib));
        }
        self.migration.max(
            vmi.migration_timeout()
                .saturating_add(SignedDuration::from_mins(1)),
        )
    }
}

/// Sets `value` if the field is there, and returns the problem if it cannot be read.
fn set<S, T>(
    field: &str,
    value: &mut T,
    text: &Option<S>,
    parse: impl Fn(&S) -> Result<T, String>,
) -> Option<String> {
    let problem = parse(text.as_ref()?).map(|parsed| *value = parsed).err()?;
    Some(format!("{field}: {problem}"))
}

fn each<S, T>(
    list: &[S],
    most: usize,
    parse: impl Fn(&S) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    if list.len() > most {
        return Err(format!("it has more than {most} entries"));
    }
    list.iter().map(parse).collect()
}

fn grant(spec: &GrantSpec) -> Result<GrantSpec, String> {
    match (&spec.infra, &spec.namespace) {
        (Some(infra), _) if !is_name(infra, ".-") => {
            Err(format!("{infra:?} is not one infra cluster's name"))
        }
        (_, Some(namespace)) if !is_name(namespace, "*-") => Err(format!(
            "{namespace:?} is not a namespace: write it in lower case, with * for any text"
        )),
        _ => Ok(spec.clone()),
    }
}

fn attempts(count: &i64) -> Result<u32, String> {
    match u32::try_from(*count) {
        Ok(count @ 1..=10) => Ok(count),
        _ => Err(format!("{count} is not a count from 1 to 10")),
    }
}

fn span(text: &DurationText) -> Result<SignedDuration, String> {
    parse_duration(&text.0.to_string()).map_err(|error| error.to_string())
}

fn window(text: &DurationText) -> Result<SignedDuration, String> {
    match span(text)? {
        SignedDuration::ZERO => {
            Err("a window cannot be zero, and zero does not mean unlimited".to_owned())
        }
        window => Ok(window),
    }
}

/// How many of a guest's nodes may be down at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    Count(usize),
    Percent(usize),
}

impl Budget {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let number = |text: &str, most| {
            let number = text.parse::<usize>().ok()?;
            // Not `+5` or `05`, which the CRD refuses.
            ((1..=most).contains(&number) && number.to_string() == text).then_some(number)
        };
        let budget = match text.strip_suffix('%') {
            Some(share) => number(share.strip_suffix(' ').unwrap_or(share), 100).map(Self::Percent),
            None => number(text, usize::MAX).map(Self::Count),
        };
        budget.ok_or_else(|| {
            format!("{text:?} is neither a count of 1 or more nor a share from 1% to 100%")
        })
    }

    pub fn of(self, nodes: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(share) => (nodes * share).div_ceil(100).max(1),
        }
    }
}
