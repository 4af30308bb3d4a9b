//! How a server's sandboxes share the CPUs: through a cgroup for each tenant, or else under supervision.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::Pid;
use shutfast_api::{Error, Held, Mechanism, Strength};
use shutfast_launcher::cgroup::{CgroupVersion, HostCgroups, TenantCgroup};
use shutfast_launcher::error::SetupContext;
use shutfast_meter::{CpuBoard, CpuShare};

/// A tenant's cgroup is kept for the server's life, so that a launch does not have to make it.
#[derive(Default)]
pub(crate) struct TenantShares {
    cgroups: Mutex<HashMap<String, Arc<TenantCgroup>>>,
    board: Arc<CpuBoard>,
}

/// How one sandbox is to get its share.
pub(crate) enum CpuSharing {
    /// It is no tenant's, and so has no one to share with.
    Alone,
    Cgroup(Arc<TenantCgroup>),
    Supervised {
        board: Arc<CpuBoard>,
        tenant: Arc<str>,
    },
}

impl TenantShares {
    pub fn of(&self, tenant: &str, cgroups: &HostCgroups) -> Result<CpuSharing, Error> {
        let mut by_tenant = self.cgroups.lock();
        let known = by_tenant.get(tenant).cloned();
        let Some(cgroup) = known.or_else(|| TenantCgroup::with_unique_name(cgroups).map(Arc::new))
        else {
            return Ok(CpuSharing::Supervised {
                board: self.board.clone(),
                tenant: tenant.into(),
            });
        };
        cgroup.ensure().context("make the tenant's cgroup")?;
        by_tenant.insert(tenant.into(), cgroup.clone());
        Ok(CpuSharing::Cgroup(cgroup))
    }
}

impl CpuSharing {
    /// The cgroup that the sandbox's own is to be made beneath.
    pub fn tenant_cgroup(&self) -> Option<Arc<TenantCgroup>> {
        match self {
            Self::Cgroup(cgroup) => Some(cgroup.clone()),
            _ => None,
        }
    }

    /// For a verified sandbox: what its monitor is to keep, and what its report is to say.
    pub fn begin(&self, guest: Pid) -> (Option<CpuShare>, Option<Held>) {
        match self {
            Self::Alone => (None, None),
            Self::Cgroup(cgroup) => {
                let mechanism = match cgroup.version() {
                    CgroupVersion::V1 => Mechanism::CgroupV1,
                    CgroupVersion::V2 => Mechanism::CgroupV2,
                };
                (None, Some(Held::by_kernel([mechanism])))
            }
            Self::Supervised { board, tenant } => {
                let share = CpuShare::join(board, tenant, guest);
                let mechanisms = [Mechanism::Supervisor, Mechanism::CpuAffinity];
                let held = share
                    .is_some()
                    .then(|| Held::by(Strength::Supervised, mechanisms));
                (share, held)
            }
        }
    }
}
