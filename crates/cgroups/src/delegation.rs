//! Decides whether a cgroup v2 folder is ours to manage.
//!
//! systemd rewrites the cgroups of its units whenever it reloads. In a unit without `Delegate=yes` that turns
//! the controllers off again, and every limit beneath the unit goes with them.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::systemd_tools;

const UNIT_SUFFIXES: [&str; 6] = [".service", ".scope", ".slice", ".socket", ".mount", ".swap"];

/// The systemd instance that a unit belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SystemdManager {
    System,
    User,
}

/// What the decision needs to know about the host.
trait SystemdHost {
    fn runs_systemd(&self) -> bool;
    fn has_delegation_attribute(&self, folder: &Path) -> bool;
    fn owner(&self, folder: &Path) -> Option<u32>;
    fn reports_delegation(&self, manager: SystemdManager, unit: &str) -> bool;
}

/// `cgroup` is the folder's path in the hierarchy, as /proc/self/cgroup gives it.
pub(crate) fn is_delegated(folder: &Path, cgroup: &Path) -> bool {
    decide(&RealSystemdHost, folder, cgroup)
}

fn decide(host: &impl SystemdHost, folder: &Path, cgroup: &Path) -> bool {
    // Only the nearest unit counts: `user@1000.service` is delegated, but to another systemd.
    for (folder, cgroup) in folder.ancestors().zip(cgroup.ancestors()) {
        if let Some(unit) = unit_name(cgroup) {
            return is_unit_delegated(host, folder, cgroup, unit);
        }
    }
    // Outside its units, systemd manages only the top of the hierarchy. The top of a container that has no
    // systemd was handed over by the container's runtime.
    let is_top = cgroup.parent().is_none();
    !is_top || !host.runs_systemd() || host.has_delegation_attribute(folder)
}

fn is_unit_delegated(host: &impl SystemdHost, folder: &Path, cgroup: &Path, unit: &str) -> bool {
    if unit.ends_with(".slice") {
        return false;
    }
    if host.has_delegation_attribute(folder) {
        return true;
    }
    // Before version 251 only root can read the attribute, and a user's own systemd never sets it.
    let parent_owner = folder.parent().and_then(|parent| host.owner(parent));
    let is_in_user_service = cgroup
        .ancestors()
        .skip(1)
        .filter_map(unit_name)
        .any(|unit| unit.starts_with("user@"));
    if is_in_user_service || parent_owner.is_some_and(|owner| owner != 0) {
        return host.reports_delegation(SystemdManager::User, unit);
    }
    // The system's manager gives a cgroup to the unit's user only to delegate it.
    host.owner(folder).is_some_and(|owner| owner != 0)
        || host.reports_delegation(SystemdManager::System, unit)
}

pub(crate) fn unit_name(cgroup: &Path) -> Option<&str> {
    let name = cgroup.file_name()?.to_str()?;
    // systemd puts an underscore before a name that could clash with a control file.
    let name = name.strip_prefix('_').unwrap_or(name);
    UNIT_SUFFIXES
        .iter()
        .any(|suffix| name.ends_with(suffix))
        .then_some(name)
}

/// What cannot be read or asked is no evidence of delegation.
struct RealSystemdHost;

impl SystemdHost for RealSystemdHost {
    fn runs_systemd(&self) -> bool {
        Path::new("/run/systemd/system").exists()
    }

    fn has_delegation_attribute(&self, folder: &Path) -> bool {
        ["trusted.delegate", "user.delegate"]
            .into_iter()
            .any(|name| {
                let mut value = [0; 1];
                rustix::fs::getxattr(folder, name, &mut value[..]) == Ok(1) && value == *b"1"
            })
    }

    fn owner(&self, folder: &Path) -> Option<u32> {
        folder.metadata().ok().map(|metadata| metadata.uid())
    }

    fn reports_delegation(&self, manager: SystemdManager, unit: &str) -> bool {
        let Some(mut systemctl) = systemd_tools::command("systemctl") else {
            return false;
        };
        let manager = match manager {
            SystemdManager::System => "--system",
            SystemdManager::User => "--user",
        };
        let answer = systemctl
            .args([manager, "show", "--property=Delegate", "--", unit])
            .output();
        answer.is_ok_and(|answer| answer.stdout.trim_ascii() == b"Delegate=yes")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOP: &str = "/sys/fs/cgroup";
    const SERVICE: &str = "/system.slice/app.service";
    const USER_MANAGER: &str = "/user.slice/user-1000.slice/user@1000.service";

    #[derive(Default)]
    struct Described {
        without_systemd: bool,
        marked: Option<&'static str>,
        /// This cgroup and all beneath it belong to an ordinary user.
        given_away: Option<&'static str>,
        reported: Option<(SystemdManager, &'static str)>,
    }

    fn folder_of(cgroup: &str) -> std::path::PathBuf {
        format!("{TOP}{cgroup}").into()
    }

    impl SystemdHost for Described {
        fn runs_systemd(&self) -> bool {
            !self.without_systemd
        }

        fn has_delegation_attribute(&self, folder: &Path) -> bool {
            self.marked
                .is_some_and(|cgroup| folder == folder_of(cgroup))
        }

        fn owner(&self, folder: &Path) -> Option<u32> {
            let is_users = self
                .given_away
                .is_some_and(|cgroup| folder.starts_with(folder_of(cgroup)));
            Some(if is_users { 1000 } else { 0 })
        }

        fn reports_delegation(&self, manager: SystemdManager, unit: &str) -> bool {
            self.reported == Some((manager, unit))
        }
    }

    impl Described {
        fn delegates(&self, cgroup: &str) -> bool {
            decide(self, &folder_of(cgroup), Path::new(cgroup))
        }
    }

    #[test]
    fn test_a_system_unit_is_used_only_when_delegated() {
        assert!(!Described::default().delegates(SERVICE));
        assert!(!Described::default().delegates("/system.slice/app.service/inner"));
        assert!(!Described::default().delegates("/system.slice/made-by-hand"));
        let marked = Described {
            marked: Some(SERVICE),
            ..Described::default()
        };
        assert!(marked.delegates(SERVICE));
        assert!(marked.delegates("/system.slice/app.service/inner"));
        assert!(
            Described {
                given_away: Some(SERVICE),
                ..Described::default()
            }
            .delegates(SERVICE)
        );
        let reported = Described {
            reported: Some((SystemdManager::System, "app.service")),
            ..Described::default()
        };
        assert!(reported.delegates(SERVICE));
    }

    #[test]
    fn test_a_users_unit_does_not_inherit_the_delegation_of_its_manager() {
        let scope = format!("{USER_MANAGER}/app.slice/run-1.scope");
        let mut host = Described {
            marked: Some(USER_MANAGER),
            given_away: Some(USER_MANAGER),
            ..Described::default()
        };
        assert!(!host.delegates(&scope));
        host.reported = Some((SystemdManager::System, "run-1.scope"));
        assert!(!host.delegates(&scope));
        host.reported = Some((SystemdManager::User, "run-1.scope"));
        assert!(host.delegates(&scope));
    }

    #[test]
    fn test_the_top_cgroup_is_used_only_without_systemd_or_when_marked() {
        assert!(!Described::default().delegates("/"));
        assert!(
            Described {
                marked: Some("/"),
                ..Described::default()
            }
            .delegates("/")
        );
        let container = Described {
            without_systemd: true,
            ..Described::default()
        };
        assert!(container.delegates("/"));
        // It shares the cgroup namespace of a host that does run systemd.
        assert!(!container.delegates("/system.slice/docker-1.scope"));
    }

    #[test]
    fn test_a_cgroup_outside_every_unit_is_used() {
        assert!(Described::default().delegates("/jobs/one"));
    }
}
