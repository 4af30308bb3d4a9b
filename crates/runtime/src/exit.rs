//! How a process ended, and why an instance was lost.

use std::time::{Duration, Instant};
use std::{fmt, io};

use shutfast_api::{Code, Error};
use shutfast_backends::{CpuDemand, LimitStatus};
use shutfast_protocol::{Ending, ExitStatus};

#[derive(Clone)]
pub struct ProcessExit {
    /// The guest's account of the process, or why there is none.
    pub ending: Result<Ending, InstanceLoss>,
    /// Present if the host ended the process.
    pub stop: Option<StopReason>,
    pub refused_forks: u64,
    /// What it wrote where the host's folder seems to be, and is not.
    pub unsaved_files: Vec<std::path::PathBuf>,
    /// Which disk limit was reached, if `stop` is [`StopReason::OutOfDisk`].
    pub disk_shortage: LimitStatus,
    /// How long the process waited for its interpreter to start.
    pub start_delay: Duration,
    /// The CPU time that the instance wanted and got while the process ran, if that was sampled.
    pub cpu_demand: Option<CpuDemand>,
    pub at: Instant,
}

impl ProcessExit {
    pub fn status(&self) -> Result<ExitStatus, &InstanceLoss> {
        self.ending.as_ref().map(|ending| ending.status)
    }
}

/// Why the host ended a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    Timeout,
    OutOfCpuTime,
    OutOfMemory,
    OutOfDisk,
    Cancelled { signal: i32 },
}

/// The end of an instance, as the processes that were still in it are told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InstanceLoss {
    pub cause: InstanceLossCause,
    /// What else failed while the instance was being killed.
    pub cleanup_failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InstanceLossCause {
    /// The instance was one-shot, and its run had ended.
    Closed,
    /// The guest's channel closed: the host hung up, or the guest died.
    GuestEnded,
    ProtocolViolation,
    /// The guest did not end a process that it was told to kill.
    KillIgnored,
    /// A detached process passed the disk limit while no run was in progress.
    DiskLimitPassed,
    /// Killing the runs did not bring the instance back within its limits.
    StayedOverLimit,
    /// The server's sandboxes together passed its memory budget.
    Evicted,
    /// What held its processes in a pause has ended.
    PauseBroken,
    MonitorPanicked,
    /// A system call failed on the host, or a frame could not be decoded. This holds the error's text.
    Io(String),
}

impl From<io::Error> for InstanceLossCause {
    fn from(error: io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

impl fmt::Display for InstanceLossCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed => "it was closed",
            Self::GuestEnded => "its first process ended",
            Self::ProtocolViolation => "its first process broke the protocol",
            Self::KillIgnored => "a run's processes would not end",
            Self::DiskLimitPassed => "it passed its disk limit",
            Self::StayedOverLimit => "it stayed over its memory or disk limit",
            Self::Evicted => {
                "the server ran out of memory, and this was the largest sandbox of the tenant that used most"
            }
            Self::PauseBroken => "the process that kept it paused was killed",
            Self::MonitorPanicked => "its monitor failed",
            Self::Io(error) => error,
        })
    }
}

impl fmt::Display for InstanceLoss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cleanup_failure {
            Some(failure) => write!(f, "{} ({failure})", self.cause),
            None => self.cause.fmt(f),
        }
    }
}

/// The error for work whose sandbox went away while the work was in progress.
pub fn lost(cause: impl fmt::Display) -> Error {
    Error::new(
        Code::SandboxLost,
        format!("the sandbox was lost: {cause}"),
        "the work may have been done in part: check its effects before you try again",
    )
}
