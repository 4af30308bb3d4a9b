//! The rules by which a sandbox changes state.
//!
//! ```text
//!            Start              Started             Pause
//! Stopped ----------> Starting ----------> Running --------> Paused
//!  |   ^                 |                   |  ^              | |
//!  |   |                 |                   |  +--- Resume ---+ |
//!  |   +------ Stop -----+-------------------+-------------------+
//!  |
//!  +-- Remove --> Removed
//! ```

use shutfast_store::{SandboxState, StopReason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    /// An instance is wanted, and the caller will build it.
    Start,
    /// The instance has been built, verified and recorded.
    Started,
    Pause,
    Resume,
    /// The instance is to be ended, or the start given up.
    Stop(StopReason),
    Remove,
}

impl Transition {
    /// The state that this leads to from `state`, or `None` if it is not allowed there.
    pub fn apply(self, state: SandboxState) -> Option<SandboxState> {
        use SandboxState::{Paused, Removed, Running, Starting, Stopped};
        match (state, self) {
            (Stopped(_), Self::Start) => Some(Starting),
            (Starting, Self::Started) => Some(Running),
            (Running, Self::Pause) => Some(Paused),
            (Paused, Self::Resume) => Some(Running),
            (Starting | Running | Paused, Self::Stop(reason)) => Some(Stopped(reason)),
            // Only a stopped sandbox is removed, so that its files never go while it has processes.
            (Stopped(_), Self::Remove) => Some(Removed),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use SandboxState::{Paused, Removed, Running, Starting, Stopped};
    use StopReason::{Deleted, Idle};
    use Transition::{Pause, Remove, Resume, Start, Started, Stop};

    use super::*;

    /// Tries every transition from `state`. Those that `allowed` leaves out must be refused.
    fn assert_allows_only(state: SandboxState, allowed: &[(Transition, SandboxState)]) {
        for transition in [Start, Started, Pause, Resume, Stop(Deleted), Remove] {
            let expected = allowed.iter().find(|(listed, _)| *listed == transition);
            let expected = expected.map(|(_, next)| *next);
            assert_eq!(
                transition.apply(state),
                expected,
                "{transition:?} from {state:?}"
            );
        }
    }

    #[test]
    fn a_start_ends_in_running_or_is_given_up() {
        assert_allows_only(
            Starting,
            &[(Started, Running), (Stop(Deleted), Stopped(Deleted))],
        );
    }

    #[test]
    fn a_running_sandbox_is_paused_or_stopped() {
        assert_allows_only(
            Running,
            &[(Pause, Paused), (Stop(Deleted), Stopped(Deleted))],
        );
    }

    #[test]
    fn a_paused_sandbox_is_resumed_or_stopped() {
        assert_allows_only(
            Paused,
            &[(Resume, Running), (Stop(Deleted), Stopped(Deleted))],
        );
    }

    #[test]
    fn a_stopped_sandbox_is_started_or_removed_whatever_stopped_it() {
        for reason in StopReason::ALL {
            assert_allows_only(Stopped(*reason), &[(Start, Starting), (Remove, Removed)]);
        }
    }

    #[test]
    fn a_removed_sandbox_never_changes() {
        assert_allows_only(Removed, &[]);
    }

    #[test]
    fn a_stop_keeps_its_reason_and_the_first_reason_stands() {
        for reason in StopReason::ALL {
            assert_eq!(Stop(*reason).apply(Running), Some(Stopped(*reason)));
            assert_eq!(Stop(Idle).apply(Stopped(*reason)), None);
        }
    }
}
