//! Readies a stack of layers for `native` to mount, and refuses one that would not hold.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Path, PathBuf};

use rustix::fs::XattrFlags;
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::{Grant, Overlay, ResolvedGrants, SCRIPTS};
use shutfast_layers::{LayerStack, MAX_LAYERS, UpperLayer};
use shutfast_meter::tree;
use shutfast_sys::mounts;

use crate::grant_access::GrantAccess;
use crate::spec::{FolderOwner, SandboxSpec, Workspace};

/// The overlay of the spec's workspace, if it needs one.
pub(crate) fn workspace_overlay(
    spec: &SandboxSpec,
    grants: &ResolvedGrants,
    access: GrantAccess,
) -> Result<Option<Overlay>, Error> {
    let Workspace::Layered { layers, owner } = spec.workspace else {
        return Ok(None);
    };
    ready_upper(&layers.upper)?;
    let (replaces, volatile) = match owner {
        FolderOwner::Server if layers.lower.is_empty() => return Ok(None),
        FolderOwner::Server => (layers.upper.files(), spec.volatile_layers),
        // To unmount a durable overlay, the kernel flushes the whole disk that it is on.
        FolderOwner::Operator => (reviewed_folder(spec, layers, grants)?, true),
    };
    let overlay = overlay(&[&layers.lower], &layers.upper, grants, access)?;
    Ok(Some(Overlay {
        replaces: replaces.into(),
        volatile,
        ..overlay
    }))
}

/// A durable overlay that replaces no path. Each of `groups` is a run of lower layers that are kept together.
pub(crate) fn overlay(
    groups: &[&[PathBuf]],
    upper: &UpperLayer,
    grants: &ResolvedGrants,
    access: GrantAccess,
) -> Result<Overlay, Error> {
    if !matches!(access, GrantAccess::AsCaller | GrantAccess::Idmapped) {
        return Err(Error::unavailable(
            "root cannot make idmapped mounts here, so it cannot mount layers",
            "run shutfast as an ordinary user, or give it CAP_SYS_ADMIN",
        ));
    }
    let mut folders = Vec::new();
    let mut stage = |source: &Path| {
        let target = Path::new(SCRIPTS).join(format!("layers-{}", folders.len()));
        folders.push(Grant {
            source: source.into(),
            target: target.clone().into(),
            // Overlayfs never writes to a lower layer, but copies up from it only if it can be idmapped as such a grant is.
            writable: true,
        });
        target
    };
    let mut lower: Vec<OsString> = Vec::new();
    for group in groups.iter().filter(|group| !group.is_empty()) {
        if group.len() > MAX_LAYERS {
            return Err(Error::unavailable(
                format_args!("{} layers are more than {MAX_LAYERS}", group.len()),
                "merge some of them",
            ));
        }
        let holds_all = |folder: &&Path| group.iter().all(|layer| layer.starts_with(folder));
        let parent = group[0].ancestors().find(holds_all).unwrap_or(&group[0]);
        let staged = stage(parent);
        let rests = group
            .iter()
            .filter_map(|layer| layer.strip_prefix(parent).ok());
        lower.extend(rests.map(|rest| staged.join(rest).into()));
    }
    check_not_granted(upper.folder(), grants)?;
    let staged = UpperLayer(stage(upper.folder()));
    Ok(Overlay {
        replaces: OsString::new(),
        folders,
        lower,
        upper: staged.files().into(),
        work: staged.work().into(),
        volatile: false,
    })
}

/// Through a grant, a workload could change a layer while it is mounted, and plant overlayfs's own marks in it.
pub(crate) fn check_not_granted(layer: &Path, grants: &ResolvedGrants) -> Result<(), Error> {
    let overlaps = |path: &&PathBuf| path.starts_with(layer) || layer.starts_with(path);
    match grants.writable.iter().find(overlaps) {
        None => Ok(()),
        Some(path) => Err(Error::invalid(
            format!(
                "the writable path {} overlaps {}, where shutfast keeps layers",
                name(path),
                name(layer)
            ),
            "grant a narrower folder",
        )),
    }
}

/// Checks that the one lower layer is the workspace, and that nothing writable leads to it.
fn reviewed_folder(
    spec: &SandboxSpec,
    layers: &LayerStack,
    grants: &ResolvedGrants,
) -> Result<PathBuf, Error> {
    // The workspace is the first of the writable grants.
    let workspace = spec.policy.workspace.as_ref().and(grants.writable.first());
    let Some(folder) = workspace.filter(|folder| layers.lower == [folder.as_path()]) else {
        return Err(Error::invalid(
            "nothing ran: the folder under review is no longer the workspace",
            "check whether a link on the way to the workspace has changed",
        ));
    };
    let is_around = |path: &&PathBuf| folder.starts_with(path) && *path != folder;
    if let Some(path) = grants.writable.iter().find(is_around) {
        return Err(Error::invalid(
            format!(
                "the writable path {} holds the workspace, so code could change that with no review",
                name(path)
            ),
            "grant only folders beside the workspace",
        ));
    }
    check_lower(folder)?;
    Ok(folder.clone())
}

/// Refuses a folder that an overlay would not show as it is, or could not copy files up from.
pub(crate) fn check_lower(folder: &Path) -> Result<(), Error> {
    let table = mounts::open().and_then(mounts::table);
    let table = table.context("read the host's mounts")?;
    let mut places = table.iter().map(|mount| &mount.path);
    if let Some(place) = places.find(|place| place.starts_with(folder) && *place != folder) {
        return Err(Error::unavailable(
            format_args!(
                "an overlay would not show what is mounted at {}",
                name(place)
            ),
            "choose a folder with no mount beneath it",
        ));
    }
    let found = fs::metadata(folder).context(format_args!("inspect {}", name(folder)))?;
    let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
    if !uid.is_root() && (found.uid(), found.gid()) != (uid.as_raw(), gid.as_raw()) {
        return Err(Error::unavailable(
            format_args!(
                "{} has another user or group than yours, and an overlay cannot copy such files",
                name(folder)
            ),
            "give the folder to your own user and group",
        ));
    }
    Ok(())
}

/// Makes what is missing of an upper layer, and gives it an empty work folder.
pub(crate) fn ready_upper(upper: &UpperLayer) -> Result<(), Error> {
    make_folders(upper).context(format_args!("make the layer {}", name(upper.folder())))?;
    // Without these, overlayfs mounts all the same, and later fails to remove a folder.
    let marked = rustix::fs::setxattr(upper.work(), "user.shutfast", b"", XattrFlags::empty());
    marked.map_err(|errno| {
        Error::unavailable(
            format_args!(
                "{} takes no extended attributes, which an upper layer needs: {errno}",
                name(upper.folder())
            ),
            "keep it on ext4, XFS or Btrfs",
        )
    })
}

fn make_folders(upper: &UpperLayer) -> io::Result<()> {
    let make = |folder: &Path, mode| match DirBuilder::new().mode(mode).create(folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        made => made.map(|()| true),
    };
    make(upper.folder(), 0o700)?;
    make(&upper.files(), 0o755)?;
    // A volatile overlay leaves a mark there that stops the next mount.
    if !make(&upper.work(), 0o700)? {
        tree::remove_tree(&upper.work())?;
        make(&upper.work(), 0o700)?;
    }
    // The folder's owner is the one that an idmapped mount turns into the workload.
    if rustix::process::geteuid().is_root() {
        let files = fs::symlink_metadata(upper.files())?;
        for folder in [upper.folder(), &upper.work()] {
            lchown(folder, Some(files.uid()), Some(files.gid()))?;
        }
    }
    Ok(())
}

fn name(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}
