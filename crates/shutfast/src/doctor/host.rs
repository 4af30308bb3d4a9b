//! Facts about the host that explain why a trial failed. None of them decides anything.

use std::fmt;

use serde::Serialize;

use super::Gap;

/// Settings that deny user namespaces: the name, the value that denies, and one that allows.
const SWITCHES: [(&str, &str, &str); 3] = [
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "15000"),
];

#[derive(Serialize)]
pub struct Host {
    kernel: String,
    architecture: &'static str,
    uid: u32,
}

impl Host {
    pub fn inspect() -> Self {
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        Self { kernel, architecture: std::env::consts::ARCH, uid: rustix::process::geteuid().as_raw() }
    }

    pub(super) fn namespace_gaps(&self) -> Vec<Gap> {
        let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
        let mut gaps = Vec::new();
        for (name, denies, allows) in SWITCHES {
            if read(format!("/proc/sys/{}", name.replace('.', "/"))).trim() == denies {
                let fix = format!("sudo sysctl {name}={allows} (this applies to every program on the host)");
                gaps.push(Gap::new(format!("{name} is {denies}, which denies user namespaces"), fix));
            }
        }
        if read("/proc/self/status".into()).contains("\nSeccomp:\t2") {
            gaps.push(Gap::new(
                "shutfast runs under a seccomp filter, as in a container, which may deny namespaces or mounts",
                "run it on the host, or start the container with --security-opt seccomp=unconfined \
                 --security-opt apparmor=unconfined --security-opt systempaths=unconfined",
            ));
        }
        gaps
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Linux {} on {}, as uid {}", self.kernel, self.architecture, self.uid)
    }
}
