//! What an eviction does to a VM that is not Decant's.

use crate::view::Vm;

/// A VMI's eviction strategy, with the cluster's default applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString)]
pub enum EvictionStrategy {
    /// The actuator does not say.
    #[default]
    Unknown,
    None,
    LiveMigrate,
    LiveMigrateIfPossible,
    External,
}

/// How a drain goes wrong for a VM that nobody handles well.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unhandled {
    ExternalWithoutGuest,
    MustMigrateAndCannot,
    KilledUndrained,
}

impl Unhandled {
    pub fn of(vm: &Vm) -> Option<Self> {
        let vmi = vm.vmi.as_ref().filter(|vmi| vmi.is_live())?;
        let migratable = vmi.not_migratable.is_none();
        match (vm.eviction_strategy, migratable) {
            _ if vm.guest.is_some() => None,
            (EvictionStrategy::External, _) => Some(Self::ExternalWithoutGuest),
            (EvictionStrategy::LiveMigrate, false) => Some(Self::MustMigrateAndCannot),
            (EvictionStrategy::None, _) | (EvictionStrategy::LiveMigrateIfPossible, false) => {
                vm.names_guest.then_some(Self::KilledUndrained)
            }
            _ => None,
        }
    }

    pub fn message(self) -> &'static str {
        match self {
            Self::ExternalWithoutGuest => {
                "its eviction strategy is External and it names no guest, so nobody moves it and the drain hangs"
            }
            Self::MustMigrateAndCannot => {
                "its eviction strategy is LiveMigrate and it cannot migrate, so the drain hangs"
            }
            Self::KilledUndrained => {
                "it is a guest's node and its eviction strategy is not External, so a drain stops it undrained"
            }
        }
    }

    pub fn fix(self) -> &'static str {
        match self {
            Self::ExternalWithoutGuest => {
                "label it with its guest, give it another eviction strategy, or stop it first"
            }
            Self::MustMigrateAndCannot => "make it migratable, or stop it first",
            Self::KilledUndrained => {
                "set evictionStrategy: External in its template, which counts from its next start"
            }
        }
    }
}
