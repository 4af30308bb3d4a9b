//! Facts about the host that explain why a trial failed. None of them decides anything.

use std::fmt;
use std::path::Path;

use serde::Serialize;
use shutfast_api::text::shell_word;

const APPARMOR_SWITCH: &str = "kernel.apparmor_restrict_unprivileged_userns";
/// Settings that deny user namespaces when they are 0, each with a value that allows them.
const SWITCHES: [(&str, &str); 2] = [
    ("kernel.unprivileged_userns_clone", "1"),
    ("user.max_user_namespaces", "15000"),
];
const OPEN_CONTAINER: &str = "start the container with --security-opt seccomp=unconfined \
    --security-opt apparmor=unconfined --security-opt systempaths=unconfined, which weakens the container itself";

/// Something that the host lacks, and how to supply it.
#[derive(PartialEq, Serialize)]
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

    /// Why `native` may have failed.
    pub(super) fn namespace_gaps(&self) -> Vec<Gap> {
        let mut gaps = Vec::new();
        if setting(APPARMOR_SWITCH) == "1" {
            let what = format!(
                "AppArmor restricts user namespaces, as on Ubuntu 24.04: {APPARMOR_SWITCH} is 1"
            );
            gaps.push(Gap::new(what, apparmor_fix()));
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
            gaps.push(Gap::new(what, OPEN_CONTAINER));
        }
        let mut places = mounts().into_iter().map(|(place, _)| place);
        if let Some(path) =
            places.find(|path| path.starts_with("/proc/") && !path.contains("binfmt_misc"))
        {
            gaps.push(Gap::new(
                format!("{path} is covered by a mount, as in a container, so no fresh /proc can be mounted"),
                "start the container with --security-opt systempaths=unconfined",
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

/// A command that installs the profile in deploy/apparmor/shutfast for this very binary.
fn apparmor_fix() -> String {
    let binary = std::env::current_exe().unwrap_or("/usr/local/bin/shutfast".into());
    let profile = format!(
        "abi <abi/4.0>, profile shutfast \"{}\" flags=(unconfined) {{ userns, }}",
        binary.display()
    );
    let file = "/etc/apparmor.d/shutfast";
    format!(
        "echo {} | sudo tee {file} && sudo apparmor_parser -r {file}",
        shell_word(&profile)
    )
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
