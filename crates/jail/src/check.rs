//! A look at a sandbox's limits: why it is taken, and what it found.

use std::time::Duration;

/// Why the limits are being checked, which decides what is worth the time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Timer,
    RunEnded,
    FilesChanged,
}

pub enum Check {
    /// Look again after this long.
    Within(Duration),
    /// The largest process has been killed for it, by the kernel or by the meter.
    OutOfMemory,
    OutOfDisk,
}
