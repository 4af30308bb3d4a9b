//! Asks a user's own systemd to move this process into a new scope, whose cgroup it delegates.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io};

use crate::delegation::unit_name;
use crate::systemd_tools;

const MEMBERSHIP: &str = "/proc/self/cgroup";
const HIERARCHY: &str = "/sys/fs/cgroup";
/// systemd answers when it has queued the job, and moves the process a moment later.
const MOVE_TIMEOUT: Duration = Duration::from_secs(2);
const MOVE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Returns whether the process has moved. It starts no program unless the user has a systemd to ask.
pub(crate) fn enter_delegated_scope() -> io::Result<bool> {
    let is_root = rustix::process::geteuid().is_root();
    // systemd delegates controllers to a user only where v2 is the one hierarchy.
    let is_unified = Path::new(HIERARCHY).join("cgroup.controllers").exists();
    if is_root || !is_unified || !systemd_tools::runtime_folder().join("bus").exists() {
        return Ok(false);
    }
    match systemd_tools::command("busctl") {
        Some(busctl) => enter(busctl, MEMBERSHIP.as_ref(), HIERARCHY.as_ref()),
        None => Ok(false),
    }
}

fn enter(mut busctl: Command, membership: &Path, hierarchy: &Path) -> io::Result<bool> {
    let own_cgroup = || -> io::Result<String> {
        let lines = fs::read_to_string(membership)?;
        let path = lines.lines().find_map(|line| line.strip_prefix("0::/"));
        Ok(path.unwrap_or_default().to_owned())
    };
    if !may_leave(own_cgroup()?.as_ref(), hierarchy) {
        return Ok(false);
    }
    let pid = std::process::id().to_string();
    let scope = format!("shutfast_server_{pid}.scope");
    // The arguments are the unit's name, the job's mode, three properties, and no auxiliary unit.
    let answer = busctl
        .args(["--user", "--timeout=2", "call", "org.freedesktop.systemd1"])
        .args([
            "/org/freedesktop/systemd1",
            "org.freedesktop.systemd1.Manager",
        ])
        .args([
            "StartTransientUnit",
            "ssa(sv)a(sa(sv))",
            &scope,
            "fail",
            "3",
        ])
        .args(["PIDs", "au", "1", &pid])
        .args(["Delegate", "b", "true"])
        .args(["CollectMode", "s", "inactive-or-failed"])
        .arg("0")
        .output()?;
    if !answer.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(
            answer.stderr.trim_ascii(),
        )));
    }
    let deadline = Instant::now() + MOVE_TIMEOUT;
    while !own_cgroup()?.ends_with(&scope) {
        if Instant::now() > deadline {
            return Err(io::Error::other(format!(
                "the server was not moved to {scope}"
            )));
        }
        std::thread::sleep(MOVE_POLL_INTERVAL);
    }
    Ok(true)
}

/// A service is supervised through its cgroup, and a scope may have been given limits. Neither is left.
fn may_leave(cgroup: &Path, hierarchy: &Path) -> bool {
    let has_limit = |file| {
        let text = fs::read_to_string(hierarchy.join(cgroup).join(file));
        text.is_ok_and(|text| !text.starts_with("max"))
    };
    unit_name(cgroup).is_some_and(|unit| unit.ends_with(".scope"))
        && !["memory.max", "memory.high", "cpu.max"]
            .into_iter()
            .any(has_limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SESSION: &str = "user.slice/user-1000.slice/session-2.scope";
    /// It saves its arguments, and later names the ninth as the caller's cgroup.
    const MOVES: &str =
        r#"echo "$@" > asked; (sleep 0.05; echo "0::/app.slice/$9" > membership) >&- 2>&- &"#;

    /// Calls a script that stands in for busctl. Also returns the arguments that the script saved.
    fn ask(script: &str, cgroup: &str, memory_max: &str) -> (io::Result<bool>, Option<String>) {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path();
        fs::create_dir_all(top.join(cgroup)).unwrap();
        fs::write(top.join(cgroup).join("memory.max"), memory_max).unwrap();
        fs::write(top.join("membership"), format!("0::/{cgroup}\n")).unwrap();
        let mut busctl = Command::new("sh");
        busctl.args(["-c", script, "busctl"]).current_dir(top);
        let entered = enter(busctl, &top.join("membership"), top);
        (entered, fs::read_to_string(top.join("asked")).ok())
    }

    #[test]
    fn a_session_asks_for_a_delegated_scope_and_waits_to_be_moved() {
        let (entered, asked) = ask(MOVES, SESSION, "max");
        assert!(entered.unwrap());
        let pid = std::process::id();
        let call = format!(
            "StartTransientUnit ssa(sv)a(sa(sv)) shutfast_server_{pid}.scope fail 3 PIDs au 1 {pid} \
             Delegate b true CollectMode s inactive-or-failed 0\n"
        );
        assert!(asked.unwrap().ends_with(&call));
    }

    #[test]
    fn a_service_or_a_scope_with_a_limit_is_not_left() {
        for (cgroup, memory_max) in [("system.slice/app.service", "max"), (SESSION, "4096")] {
            let (entered, asked) = ask(MOVES, cgroup, memory_max);
            assert_eq!((entered.unwrap(), asked), (false, None));
        }
    }

    #[test]
    fn a_refusal_gives_its_reason() {
        let (entered, _) = ask("echo Access denied >&2; exit 1", SESSION, "max");
        assert_eq!(entered.unwrap_err().to_string(), "Access denied");
    }
}
