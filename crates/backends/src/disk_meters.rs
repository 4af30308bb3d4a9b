//! Chooses the host folders in which a `native` sandbox's use of the disk is measured.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::AtFlags;
use shutfast_api::Guarantee;
use shutfast_launcher::{LaunchPlan, ResolvedGrants};
use shutfast_layers::UpperLayer;
use shutfast_meter::{DiskMeter, GrantMeter, LayerUse, Meter};

use crate::spec::SandboxSpec;

/// The device numbers of a sandbox's overlays.
#[derive(Clone, Copy)]
pub(crate) struct OverlayDevices {
    root: Option<u64>,
    workspace: Option<u64>,
}

impl OverlayDevices {
    /// `root` is the root of a sandbox in which no workload has run yet.
    pub fn of(root: BorrowedFd, plan: &LaunchPlan, grants: &ResolvedGrants) -> io::Result<Self> {
        let device = |inside: &Path| {
            let relative = PathBuf::from_iter(inside.iter().skip(1));
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
            rustix::fs::statat(root, relative, flags).map(|found| found.st_dev)
        };
        let of_root = plan.root_layers.as_ref().map(|_| device(Path::new("/")));
        let of_workspace = plan
            .workspace_layers
            .as_ref()
            .map(|_| device(&grants.workspace_inside));
        Ok(Self {
            root: of_root.transpose()?,
            workspace: of_workspace.transpose()?,
        })
    }
}

/// The meter of the workspace that a server keeps, and of `root`, the upper layer of an image.
pub(crate) fn private(
    spec: &SandboxSpec,
    grants: &ResolvedGrants,
    root: Option<&UpperLayer>,
    overlays: OverlayDevices,
    inside: &Meter,
) -> io::Result<Option<DiskMeter>> {
    let mut folders = Vec::from_iter(root.map(UpperLayer::files));
    let mut overlay_devices = Vec::from_iter(overlays.root);
    if let Some(folder) = &grants.persistent_workspace {
        folders.push(folder.into());
        overlay_devices.extend(overlays.workspace);
    }
    if folders.is_empty() || !spec.policy.requires(Guarantee::Disk) {
        return Ok(None);
    }
    let layers = LayerUse {
        lower_bytes: spec.lower_bytes,
        stacks: spec.stored_stacks(),
        overlay_devices,
    };
    let limit = spec.policy.limits.disk.0;
    DiskMeter::with_layers(folders, layers, &grants.writable, limit, Some(inside)).map(Some)
}

/// The meter of the operator's folders. What is written to a workspace under review is in its upper layer.
pub(crate) fn granted(
    spec: &SandboxSpec,
    grants: &ResolvedGrants,
    overlays: OverlayDevices,
) -> io::Result<Option<GrantMeter>> {
    let Some(layers) = spec.workspace.under_review() else {
        return GrantMeter::new(spec.policy, grants);
    };
    let mut measured = grants.clone();
    let is_reviewed = |path: &PathBuf| layers.lower.iter().any(|lower| path.starts_with(lower));
    measured.writable.retain(|path| !is_reviewed(path));
    measured.writable.push(layers.upper.files());
    let meter = GrantMeter::new(spec.policy, &measured)?;
    Ok(meter.map(|meter| meter.with_overlay(overlays.workspace)))
}
