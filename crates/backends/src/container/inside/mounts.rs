//! Accounts for every mount in a container.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::Access;
use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_launcher::error::SetupContext;
use shutfast_sys::mounts;
use shutfast_sys::mounts::MountEntry;

use crate::container::messages::{Bind, ContainerPlan, OWN_FOLDER, confirm};

/// Files that engines make for each container.
const ENGINE_FILES: [&str; 8] = [
    "/etc/hosts",
    "/etc/hostname",
    "/etc/resolv.conf",
    "/etc/passwd",
    "/etc/group",
    "/run/.containerenv",
    // Podman binds the image's own FIPS policy here, on a host that is in FIPS mode.
    "/etc/crypto-policies/back-ends",
    "/etc/crypto-policies/config",
];
/// On such a host, Podman may also make this empty file. It is all that its folder may hold.
const FIPS_MARKER: &str = "/run/secrets/system-fips";
const TERMINATION_LOG: &str = "/dev/termination-log";

/// Refuses a mount that was not asked for, and a missing one.
/// Returns the size of the scratch mounts together.
pub(super) fn check(
    plan: &ContainerPlan,
    is_host_kernel: bool,
    caveats: &mut Vec<String>,
) -> Result<u64, Error> {
    let table = mounts::open()
        .and_then(mounts::table)
        .context("read the table of mounts")?;
    // A later mount covers an earlier one at the same place.
    let mut seen = HashSet::new();
    for mount in table.iter().rev().filter(|mount| seen.insert(&mount.path)) {
        check_mount(mount, plan, caveats)?;
    }
    let is_mounted = |path: &Path| table.iter().any(|mount| mount.path == path);
    for path in plan
        .binds
        .iter()
        .map(|bind| &bind.target)
        .chain(&plan.scratch)
        .map(Path::new)
    {
        confirm(is_mounted(path), format_args!("{} is mounted", name(path)))?;
    }
    plan.binds
        .iter()
        .try_for_each(|bind| check_bind(bind, is_host_kernel))?;
    scratch_bytes(plan)
}

fn scratch_bytes(plan: &ContainerPlan) -> Result<u64, Error> {
    let mut devices = HashSet::new();
    let mut bytes = 0u64;
    for path in &plan.scratch {
        let size = rustix::fs::statvfs(path).context("measure a private folder")?;
        if devices.insert(
            fs::metadata(path)
                .context("inspect a private folder")?
                .dev(),
        ) {
            // A tmpfs with no limit has no blocks.
            let blocks = if size.f_blocks == 0 {
                u64::MAX
            } else {
                size.f_blocks
            };
            bytes = bytes.saturating_add(blocks.saturating_mul(size.f_frsize));
        }
    }
    Ok(bytes)
}

fn name(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

fn check_mount(
    mount: &MountEntry,
    plan: &ContainerPlan,
    caveats: &mut Vec<String>,
) -> Result<(), Error> {
    let path = &*mount.path;
    let is_read_only = mount.has("ro");
    let within = plan
        .binds
        .iter()
        .filter(|bind| path.starts_with(&bind.target))
        .max_by_key(|bind| bind.target.len());
    if plan.scratch.iter().any(|scratch| path == scratch)
        || within.is_some_and(|bind| bind.writable)
    {
        return Ok(());
    }
    if within.is_some() || path == Path::new("/") || path.starts_with(OWN_FOLDER) {
        return confirm(is_read_only, format_args!("{} is read-only", name(path)));
    }
    let found = fs::metadata(path);
    let is_unwritable = is_read_only || rustix::fs::access(path, Access::WRITE_OK).is_err();
    let is_the_kernels = ["/proc", "/sys", "/dev"]
        .iter()
        .any(|top| path.starts_with(top));
    let holds_no_data = ["proc", "sysfs", "devpts", "mqueue"].contains(&&*mount.kind)
        || found
            .as_ref()
            .is_ok_and(|found| !found.is_dir() && !found.is_file());
    let is_empty = || {
        fs::read_dir(path)
            .is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_fips_marker)))
    };
    if is_the_kernels && (is_unwritable || holds_no_data) {
        return Ok(());
    }
    if is_unwritable && ENGINE_FILES.iter().any(|file| path == Path::new(file)) {
        return Ok(());
    }
    let stays_empty = is_read_only || (is_unwritable && path == Path::new("/run/secrets"));
    if stays_empty && is_empty() {
        return Ok(());
    }
    if path == Path::new(TERMINATION_LOG) {
        caveats.push(format!(
            "{TERMINATION_LOG} is a file on the node, which may grow as large as the disk limit"
        ));
        return Ok(());
    }
    Err(Error::unavailable(
        format_args!(
            "the container has a mount that was not asked for, at {}",
            name(path)
        ),
        "use an image that declares no VOLUME there, and an engine or namespace that adds no mounts",
    ))
}

fn is_fips_marker(entry: fs::DirEntry) -> bool {
    entry.path() == Path::new(FIPS_MARKER)
        && entry
            .metadata()
            .is_ok_and(|found| found.is_file() && found.len() == 0)
}

fn check_bind(bind: &Bind, is_host_kernel: bool) -> Result<(), Error> {
    let path = Path::new(&bind.target);
    let found = fs::metadata(path).context(format_args!("inspect {}", name(path)))?;
    // The engine found it again by name. Another kernel numbers files in its own way.
    let is_the_same = !is_host_kernel || (found.dev(), found.ino()) == bind.identity;
    confirm(
        is_the_same,
        format_args!("{} is the path that was granted", name(path)),
    )?;
    let (rights, verb) = if bind.writable {
        (Access::WRITE_OK, "write")
    } else {
        (Access::READ_OK, "read")
    };
    rustix::fs::access(path, rights).map_err(|errno| {
        let cause = format!(
            "the container's user cannot {verb} {}: {}",
            name(path),
            std::io::Error::from(errno)
        );
        Error::unavailable(
            cause,
            "grant a path that you own, and use a rootful engine or rootless Podman",
        )
    })
}
