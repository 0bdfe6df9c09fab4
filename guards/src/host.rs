//! What a host's Node must be changed to for a maintenance.
//!
//! Each change is written together with a mark that says whose it is. A cordon that the mark does
//! not claim is someone else's, and is neither claimed nor lifted.

/// What a command asks for. Each removes whatever of ours it does not name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent<'a> {
    /// Have the scheduler prefer other hosts.
    Steer,
    Cordon,
    /// Cordon it, and say that it is empty for as long as that is true in this boot.
    Signal {
        boot_id: &'a str,
    },
    Release,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark<'a> {
    pub maintenance: &'a str,
    /// The cordon is ours.
    pub cordoned: bool,
}

/// The parts of a Node that a maintenance writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State<'a> {
    pub cordoned: bool,
    /// It has our PreferNoSchedule taint.
    pub steered: bool,
    /// The boot for which it is labelled as empty.
    pub signal: Option<&'a str>,
    pub mark: Option<Mark<'a>>,
}

/// A host, from a complete view.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host<'a> {
    pub state: State<'a>,
    /// Its mark is another installation's.
    pub foreign: bool,
    pub boot_id: &'a str,
    /// An unfinished VMI of anyone's is on it.
    pub has_vms: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("another installation of Decant has it in a maintenance")]
pub struct Foreign;

/// The state to write, or `None` if the host is as it should be.
pub fn change<'a>(
    intent: Intent<'a>,
    maintenance: &'a str,
    host: &Host<'a>,
) -> Result<Option<State<'a>>, Foreign> {
    if host.foreign {
        return Err(Foreign);
    }
    let claimed = host.state.mark.is_some_and(|mark| mark.cordoned);
    let by_another = host.state.cordoned && !claimed;
    let cordon = matches!(intent, Intent::Cordon | Intent::Signal { .. });
    let signal = match intent {
        Intent::Signal { boot_id } if boot_id == host.boot_id && !host.has_vms => Some(boot_id),
        _ => None,
    };
    let mark = Mark {
        maintenance,
        cordoned: cordon && !by_another,
    };
    let desired = State {
        cordoned: cordon || by_another,
        steered: intent == Intent::Steer,
        signal,
        mark: (intent != Intent::Release).then_some(mark),
    };
    Ok((desired != host.state).then_some(desired))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIGNAL: Intent = Intent::Signal { boot_id: "b1" };
    const INTENTS: [Intent; 4] = [Intent::Steer, Intent::Cordon, SIGNAL, Intent::Release];
    const IDLE: Host = Host {
        state: State {
            cordoned: false,
            steered: false,
            signal: None,
            mark: None,
        },
        foreign: false,
        boot_id: "b1",
        has_vms: false,
    };

    fn after<'a>(intent: Intent<'a>, mut host: Host<'a>) -> Host<'a> {
        host.state = change(intent, "m", &host).unwrap().unwrap_or(host.state);
        assert_eq!(change(intent, "m", &host), Ok(None), "{intent:?}");
        host
    }

    #[test]
    fn a_release_leaves_the_host_as_it_was_found_whatever_came_between() {
        for cordoned in [false, true] {
            let mut found = IDLE;
            found.state.cordoned = cordoned;
            for first in INTENTS {
                for second in INTENTS {
                    let host = after(second, after(first, found));
                    assert!(host.state.cordoned || !cordoned, "{first:?} {second:?}");
                    assert_eq!(after(Intent::Release, host).state, found.state);
                }
            }
        }
    }

    #[test]
    fn a_cordon_that_is_lifted_is_set_again_and_is_then_ours() {
        for cordoned in [false, true] {
            let mut host = IDLE;
            host.state.cordoned = cordoned;
            host = after(Intent::Cordon, host);
            host.state.cordoned = false;
            host = after(Intent::Cordon, host);
            assert!(host.state.cordoned);
            assert_eq!(after(Intent::Release, host).state, IDLE.state);
        }
    }

    #[test]
    fn the_signal_stands_only_without_vms_and_in_the_boot_that_it_names() {
        let signalled = after(SIGNAL, IDLE);
        assert_eq!(signalled.state.signal, Some("b1"));
        for host in [IDLE, signalled] {
            for host in [
                Host {
                    has_vms: true,
                    ..host
                },
                Host {
                    boot_id: "b2",
                    ..host
                },
            ] {
                let state = after(SIGNAL, host).state;
                assert_eq!((state.signal, state.cordoned), (None, true));
            }
        }
    }

    #[test]
    fn another_installations_host_is_refused() {
        let host = Host {
            foreign: true,
            ..after(SIGNAL, IDLE)
        };
        for intent in INTENTS {
            assert_eq!(change(intent, "m", &host), Err(Foreign));
        }
    }
}
