//! Facts about the host that explain why a trial failed. None of them decides anything.

use std::fmt;
use std::path::Path;

use serde::Serialize;

const APPARMOR_SWITCH: &str = "kernel.apparmor_restrict_unprivileged_userns";
/// Settings that deny user namespaces when they are 0, each with a value that allows them.
const SWITCHES: [(&str, &str); 2] = [
    ("kernel.unprivileged_userns_clone", "1"),
    ("user.max_user_namespaces", "15000"),
];
pub(super) const USE_COMPOSE_FILE: &str = "start the container with the `security_opt` lines of \
    shutfast's deploy/compose.yaml; docs/containers.md says what they open";

/// Something that the host lacks, and how to supply it.
#[derive(Clone, PartialEq, Serialize)]
pub struct Gap {
    pub what: String,
    pub fix: String,
}

impl Gap {
    pub fn new(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            what: what.into(),
            fix: fix.into(),
        }
    }
}

#[derive(Serialize)]
pub struct HostFacts {
    kernel: String,
    architecture: &'static str,
    uid: u32,
}

/// The file's text, which is empty where the host has no such file, or hides it.
fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path)
        .unwrap_or_default()
        .trim()
        .into()
}

fn setting(name: &str) -> String {
    read(format!("/proc/sys/{}", name.replace('.', "/")))
}

fn is_filtered() -> bool {
    read("/proc/self/status").contains("\nSeccomp:\t2")
}

/// The place and the options of each mount.
fn mounts() -> Vec<(String, String)> {
    let parse = |line: &str| {
        let mut words = line.split(' ').skip(4).map(String::from);
        words.next().zip(words.next())
    };
    read("/proc/self/mountinfo")
        .lines()
        .filter_map(parse)
        .collect()
}

pub(super) fn apparmor_restricts_namespaces() -> bool {
    setting(APPARMOR_SWITCH) == "1"
}

/// An engine's mark is not enough, since a virtual machine that was made from an image has it too.
pub(super) fn is_in_container() -> bool {
    let marks = ["/.dockerenv", "/run/.containerenv"];
    let is_marked = marks.iter().any(|mark| Path::new(mark).exists())
        || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    let sys = mounts().into_iter().rfind(|(place, _)| place == "/sys");
    is_marked && sys.is_some_and(|(_, options)| options.starts_with("ro"))
}

impl HostFacts {
    pub fn inspect() -> Self {
        let kernel = rustix::system::uname()
            .release()
            .to_string_lossy()
            .into_owned();
        Self {
            kernel,
            architecture: std::env::consts::ARCH,
            uid: rustix::process::geteuid().as_raw(),
        }
    }

    /// Why namespaces may have been denied.
    pub(super) fn namespace_gaps(&self) -> Vec<Gap> {
        let mut gaps = Vec::new();
        if apparmor_restricts_namespaces() {
            let what = format!(
                "AppArmor restricts user namespaces, as on Ubuntu 24.04: {APPARMOR_SWITCH} is 1"
            );
            let fix = if is_in_container() {
                "beside the options of deploy/compose.yaml, load deploy/apparmor/shutfast on the host, \
                 as docs/containers.md shows"
            } else {
                "run `shutfast doctor --fix`, which shows an AppArmor profile and asks before installing it"
            };
            gaps.push(Gap::new(what, fix));
        }
        if read("/proc/self/attr/current").starts_with("docker-default") {
            let what = "Docker's default AppArmor profile denies mounts";
            gaps.push(Gap::new(what, USE_COMPOSE_FILE));
        }
        for (name, allows) in SWITCHES
            .into_iter()
            .filter(|(name, _)| setting(name) == "0")
        {
            let fix =
                format!("sudo sysctl {name}={allows} (this applies to every program on the host)");
            gaps.push(Gap::new(
                format!("{name} is 0, which denies user namespaces"),
                fix,
            ));
        }
        if is_filtered() {
            let what = "shutfast runs under a seccomp filter; Docker's default profile denies namespaces and mounts";
            gaps.push(Gap::new(what, USE_COMPOSE_FILE));
        }
        let mut places = mounts().into_iter().map(|(place, _)| place);
        if let Some(path) =
            places.find(|path| path.starts_with("/proc/") && !path.contains("binfmt_misc"))
        {
            gaps.push(Gap::new(
                format!("{path} is covered by a mount, as in a container, so no fresh /proc can be mounted"),
                USE_COMPOSE_FILE,
            ));
        }
        gaps
    }

    /// What it would take to have Landlock.
    pub(super) fn landlock_fix(&self) -> String {
        let modules = read("/sys/kernel/security/lsm");
        if !modules.is_empty() && !modules.split(',').any(|module| module == "landlock") {
            return format!(
                "add lsm=landlock,{modules} to GRUB_CMDLINE_LINUX in /etc/default/grub, run `sudo update-grub` \
                 and reboot (the kernel needs CONFIG_SECURITY_LANDLOCK)"
            );
        }
        let hidden = if is_filtered() {
            ", and let the seccomp filter pass the three landlock_* calls"
        } else {
            ""
        };
        format!("use Linux 5.19 or later with `landlock` in its `lsm=` boot option{hidden}")
    }

    /// What it would take to have a cgroup with this controller.
    pub(super) fn cgroup_fix(&self, controller: &str) -> String {
        let scope = "systemd-run --user --scope -p Delegate=yes shutfast ...";
        let manager = format!(
            "/sys/fs/cgroup/user.slice/user-{0}.slice/user@{0}.service/cgroup.controllers",
            self.uid
        );
        let delegated = read(manager);
        let controls = ["/sys/fs/cgroup", "/sys/fs/cgroup/memory"];
        let innermost = mounts()
            .into_iter()
            .rfind(|(place, _)| controls.contains(&&**place));
        if innermost.is_some_and(|(_, options)| options.starts_with("ro")) {
            "cgroups are read-only here, as in a container, so limit that too: docker run --memory --pids-limit --cpus".into()
        } else if read("/proc/self/cgroup").contains(":memory:") {
            format!(
                "cgroup v1 is not delegated: run as root, or boot with systemd.unified_cgroup_hierarchy=1 and use {scope}"
            )
        } else if self.uid == 0 {
            format!(
                "start shutfast in a delegated cgroup of its own: {}",
                scope.replace(" --user", "")
            )
        } else if !delegated.is_empty() && !delegated.split(' ').any(|name| name == controller) {
            format!(
                "`sudo systemctl edit user@.service`, add [Service] Delegate=cpu memory pids, log in again, and use {scope}"
            )
        } else {
            format!("start shutfast in a delegated cgroup of its own: {scope}")
        }
    }
}

impl fmt::Display for HostFacts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Linux {} on {}, as uid {}",
            self.kernel, self.architecture, self.uid
        )
    }
}
