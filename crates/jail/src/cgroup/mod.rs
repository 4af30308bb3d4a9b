//! Cgroups for sandboxes, only ever beneath the one that shutfast was started in.

mod delegation;
mod group;
mod home;

pub(crate) use group::Group;
pub use home::Cgroups;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Controller {
    Memory,
    Pids,
    Cpu,
}

impl Controller {
    const ALL: [Self; 3] = [Self::Memory, Self::Pids, Self::Cpu];

    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Pids => "pids",
            Self::Cpu => "cpu",
        }
    }
}

/// A sandbox's cgroup is this, the launcher's process id, a dash and a count.
const PREFIX: &str = "shutfast-";
