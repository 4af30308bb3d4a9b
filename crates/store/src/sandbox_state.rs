//! The states of a sandbox. The service decides the transitions between them.

use shutfast_api::named_enum;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SandboxState {
    /// An instance is being built and verified.
    Starting,
    /// It has a verified instance.
    Running,
    /// It has an instance whose processes are frozen.
    Paused,
    /// It has files and no instance. Its next use starts one.
    Stopped(StopReason),
    /// It is gone for good, and the store has no record of it but the audit log.
    Removed,
}

named_enum! {
    /// Why a sandbox has no instance. The names are stored, so they never change.
    StopReason, "stop reason" {
        /// Its tenant asked for it to be stopped.
        Requested = "requested",
        /// Its tenant asked for it to be removed.
        Deleted = "deleted",
        /// Its lifetime ran out.
        Expired = "expired",
        /// It was unused for longer than it may be.
        Idle = "idle",
        /// The config no longer gives it the policy that its instance was verified under.
        ProfileChanged = "profile_changed",
        /// A secret appeared in a granted folder, and only a new instance can hide it.
        SecretAppeared = "secret_appeared",
        /// Its instance died, or did not answer.
        Unhealthy = "unhealthy",
        /// A new instance could not be built, verified or recorded.
        StartFailed = "start_failed",
        /// Its tenant gave it the files of a snapshot.
        RolledBack = "rolled_back",
        /// It was paused without its processes.
        Paused = "paused",
        /// It is a fork, and has not been used yet.
        NeverStarted = "never_started",
        /// Its server shut down.
        ServerStopped = "server_stopped",
        /// A server took it over from an earlier one.
        ServerRestarted = "server_restarted",
    }
}

named_enum! {
    /// What happens to a sandbox when its time runs out.
    ExpiryAction, "action" {
        Remove = "remove",
        /// It is paused, with its processes where they can be held.
        Pause = "pause",
        /// Its processes end, and it is paused.
        PauseFiles = "pause_files",
    }
}

impl SandboxState {
    /// The stored name, without the reason for a stop.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Stopped(_) => "stopped",
            Self::Removed => "removed",
        }
    }

    pub fn stop_reason(self) -> Option<StopReason> {
        match self {
            Self::Stopped(reason) => Some(reason),
            _ => None,
        }
    }

    pub(crate) fn from_names(state: &str, stop_reason: Option<&str>) -> Result<Self, String> {
        match (state, stop_reason) {
            ("starting", None) => Ok(Self::Starting),
            ("running", None) => Ok(Self::Running),
            ("paused", None) => Ok(Self::Paused),
            ("stopped", Some(reason)) => reason.parse().map(Self::Stopped),
            _ => Err(format!(
                "no state is {state:?} with the reason {stop_reason:?}"
            )),
        }
    }
}
