//! A check of an instance's limits: why it is made, and what it found.

use std::time::Duration;

/// Why the limits are being checked, which decides what is worth the time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CheckReason {
    Timer,
    RunEnded,
    FilesChanged,
    /// As `Timer`, when no process has been in progress since the last check.
    Idle,
    /// A process is about to start after an idle time. This check only takes note, and finds no excess.
    Resuming,
}

impl CheckReason {
    pub fn is_periodic(self) -> bool {
        matches!(self, Self::Timer | Self::Idle)
    }
}

/// What a check found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LimitStatus {
    /// No limit is passed. The next check is due after this long.
    Within(Duration),
    /// The largest process has been killed for it, by the kernel or by the meter.
    OutOfMemory,
    OutOfDisk,
    /// No disk limit is set, and the granted host folders have used up their default allowance.
    OutOfGrantAllowance,
    /// The sandbox is writing into the space that is kept free on the host's file system.
    HostDiskLow,
}

impl LimitStatus {
    pub fn is_disk_shortage(self) -> bool {
        matches!(
            self,
            Self::OutOfDisk | Self::OutOfGrantAllowance | Self::HostDiskLow
        )
    }

    /// The first excess, or else the shorter pause.
    pub fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Within(one), Self::Within(other)) => Self::Within(one.min(other)),
            (Self::Within(_), excess) | (excess, _) => excess,
        }
    }
}
