//! An engine gives each folder a tmpfs of its own, so the disk limit is divided among them.

use shutfast_api::{Guarantee, Size};
use shutfast_launcher::WORKSPACE;
use shutfast_policy::Policy;

/// The largest page size, so that no kernel rounds a share up.
const PAGE: u64 = 64 << 10;
/// The total where the disk limit is waived. The memory limit still counts what is written.
const UNLIMITED: u64 = 1 << 40;

pub(super) struct DiskShares {
    /// Each tmpfs, with its size in bytes.
    pub scratch: Vec<(&'static str, u64)>,
    /// The share of a stored workspace, which is a host folder and so has to be measured.
    pub measured: u64,
    is_limited: bool,
}

impl DiskShares {
    pub fn of(policy: &Policy, has_stored_workspace: bool) -> Self {
        let is_limited = policy.requires(Guarantee::Disk);
        let total = if is_limited {
            policy.limits.disk.0
        } else {
            UNLIMITED
        };
        let eighth = total / 8 / PAGE * PAGE;
        let workspace = if policy.workspace.is_some() {
            0
        } else {
            4 * eighth
        };
        let mut scratch = vec![("/tmp", 7 * eighth - workspace), ("/dev/shm", eighth)];
        if workspace > 0 && !has_stored_workspace {
            scratch.push((WORKSPACE, workspace));
        }
        let measured = if has_stored_workspace && is_limited {
            workspace
        } else {
            0
        };
        Self {
            scratch,
            measured,
            is_limited,
        }
    }

    pub fn caveat(&self) -> Option<String> {
        if !self.is_limited {
            return None;
        }
        let mut shares = self.scratch.clone();
        if self.measured > 0 {
            shares.push((WORKSPACE, self.measured));
        }
        let each: Vec<_> = shares
            .iter()
            .map(|(path, bytes)| format!("{path} {}", Size(*bytes)))
            .collect();
        Some(format!("the disk limit is divided: {}", each.join(", ")))
    }
}
