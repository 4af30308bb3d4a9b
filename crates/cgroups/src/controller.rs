//! The kinds of cgroup that shutfast uses.

use shutfast_api::Guarantee;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CgroupVersion {
    V1,
    V2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Memory,
    Pids,
    Cpu,
}

impl Controller {
    pub(crate) const ALL: [Self; 3] = [Self::Memory, Self::Pids, Self::Cpu];

    /// The guarantee that this controller holds.
    pub fn guarantee(self) -> Guarantee {
        match self {
            Self::Memory => Guarantee::Memory,
            Self::Pids => Guarantee::Pids,
            Self::Cpu => Guarantee::Cpu,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Pids => "pids",
            Self::Cpu => "cpu",
        }
    }
}

/// A sandbox's cgroup is this, the launcher's process id, a dash and a count.
pub const PREFIX: &str = "shutfast-";
