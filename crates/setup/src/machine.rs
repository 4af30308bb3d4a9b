//! The machine as a workload is to see it. The caller works this out, and no guarantee rests on it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MachineView {
    /// The bytes of memory that `sysinfo` reports, if not the host's.
    pub memory: Option<u64>,
    /// The CPUs to pin the sandbox to. It keeps the caller's if this is empty.
    pub cpus: Vec<usize>,
    /// A system folder that is left out, but for `shown` and `files`.
    pub replaced: Option<PathBuf>,
    /// Paths in that folder that are shown as they are.
    pub shown: Vec<PathBuf>,
    /// Paths in /proc, /sys and /etc, each with its text.
    pub files: Vec<(PathBuf, String)>,
    /// An image's working folder, which the guest makes if it is missing.
    pub working_folder: Option<PathBuf>,
}
