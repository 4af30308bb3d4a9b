//! `shutfast doctor --fix`: installs the AppArmor profile, where that is what stands in the way of `native`.

use std::io::{self, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_launcher::identity::NOBODY;

use super::apparmor::{AppArmorProfile, check_replaceable};
use super::host::{HostFacts, USE_COMPOSE_FILE, apparmor_restricts_namespaces, is_in_container};
use crate::output::{self, print_line};

/// The exit status when `native` still does not work.
const NOT_FIXED: u8 = 1;

pub fn fix(yes: bool) -> Result<u8, Error> {
    let binary = std::env::current_exe().map_err(|error| failed("find this binary", error))?;
    let Err(reason) = try_native(&binary) else {
        print_line("Nothing to fix: `native` works here.")?;
        return Ok(0);
    };
    if is_in_container() {
        print_line(&format!(
            "Nothing was changed: a container cannot fix this from inside.\n  fix: {USE_COMPOSE_FILE}"
        ))?;
        return Ok(NOT_FIXED);
    }
    if !apparmor_restricts_namespaces() {
        print_line(&format!(
            "Nothing was changed: AppArmor is not what stops `native` here.\n{reason}"
        ))?;
        for gap in HostFacts::inspect().namespace_gaps() {
            print_line(&format!("  gap: {}\n  fix: {}", gap.what, gap.fix))?;
        }
        return Ok(NOT_FIXED);
    }

    let profile = AppArmorProfile::for_binary(&binary)?;
    show(&profile, check_replaceable(&binary, person())?)?;
    if !yes && !is_agreed()? {
        print_line("Nothing was changed.")?;
        return Ok(NOT_FIXED);
    }
    install(&profile)?;
    let file = &profile.file;
    print_line(&format!(
        "Installed. To undo it: sudo apparmor_parser -R {file} && sudo rm {file}"
    ))?;
    if let Err(reason) = try_native(&binary) {
        print_line(&format!("But `native` still does not work.\n{reason}"))?;
        return Ok(NOT_FIXED);
    }
    print_line("Fixed: `native` works now. Restart any shutfast that is already running.")?;
    Ok(0)
}

/// The uid and gid of whoever typed the command, even through sudo.
fn person() -> (u32, u32) {
    let number = |name| std::env::var(name).ok()?.parse().ok();
    let own = (
        rustix::process::geteuid().as_raw(),
        rustix::process::getegid().as_raw(),
    );
    match own {
        (0, _) => number("SUDO_UID").zip(number("SUDO_GID")).unwrap_or(own),
        _ => own,
    }
}

/// Runs a sandbox in a new process, since a profile is attached when a program starts. The error is its message.
fn try_native(binary: &Path) -> Result<(), String> {
    let trial = || {
        let mut command = Command::new(binary);
        command.args(["run", "--backend", "native", "--", "true"]);
        command.env_clear().current_dir("/");
        command
    };
    // AppArmor does not restrict root, so root's own success would say nothing of other users.
    let is_exempt = rustix::process::geteuid().is_root()
        && apparmor_restricts_namespaces()
        && !is_in_container();
    let ran = if is_exempt {
        let (uid, gid) = match person() {
            (0, _) => (NOBODY, NOBODY),
            ids => ids,
        };
        // If only root can run this binary, only root matters.
        let as_user = trial().uid(uid).gid(gid).output();
        as_user.or_else(|_| trial().output())
    } else {
        trial().output()
    };
    match ran {
        Ok(ran) if ran.status.success() => Ok(()),
        Ok(ran) => Err(String::from_utf8_lossy(&ran.stderr).trim_end().into()),
        Err(error) => Err(format!("shutfast could not be started again: {error}")),
    }
}

/// `replaceable` is the part of the binary's path that the user can change without being root.
fn show(profile: &AppArmorProfile, replaceable: Option<&Path>) -> Result<(), Error> {
    let AppArmorProfile { file, text } = profile;
    let verb = match Path::new(file).exists() {
        true => "replace",
        false => "be saved as",
    };
    print_line(&format!(
        "AppArmor denies user namespaces to shutfast. This profile will be loaded, and will {verb} {file}:\n\n\
         {text}\n\
         Any user who can run this binary can then make user namespaces through it. Sandboxed code cannot."
    ))?;
    if let Some(path) = replaceable {
        print_line(&format!(
            "You can write {} without being root, so any program of yours could take this binary's place under \
             the profile. To avoid that, install shutfast in /usr/local/bin and fix that copy.",
            quoted(&path.to_string_lossy())
        ))?;
    }
    Ok(())
}

fn is_agreed() -> Result<bool, Error> {
    if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        return Err(Error::invalid(
            "nothing was changed: there is no terminal to ask at",
            "run it at a terminal, or add --yes",
        ));
    }
    output::print(b"\nInstall it? [y/N] ")?;
    let mut answer = String::new();
    let read = io::stdin().read_line(&mut answer);
    let answer = answer.trim().to_ascii_lowercase();
    Ok(read.is_ok() && ["y", "yes"].contains(&&*answer))
}

/// The profile is loaded first, so that one which the parser rejects is not left to fail at the next boot.
fn install(profile: &AppArmorProfile) -> Result<(), Error> {
    feed_as_root(&["apparmor_parser", "--replace"], &profile.text)
        .map_err(|error| failed("load the profile, so nothing was changed", error))?;
    feed_as_root(&["tee", &profile.file], &profile.text)
        .map_err(|error| failed("save the profile, which stays loaded until a reboot", error))
}

/// Runs a command with `input` on its standard input, through sudo unless this is root.
fn feed_as_root(words: &[&str], input: &str) -> io::Result<()> {
    let mut words = words.to_vec();
    if !rustix::process::geteuid().is_root() {
        words.insert(0, "sudo");
    }
    // After a plain `su`, root's PATH lacks the parser's folder.
    let mut path = std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    let (reader, mut writer) = io::pipe()?;
    // A profile is far smaller than a pipe's buffer.
    writer.write_all(input.as_bytes())?;
    drop(writer);
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).env("PATH", path);
    let ended = command.stdin(reader).stdout(Stdio::null()).status();
    match ended {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(io::Error::other(format!(
            "`{}` ended with {status}",
            words.join(" ")
        ))),
        Err(error) => Err(io::Error::other(format!("`{}`: {error}", words[0]))),
    }
}

fn failed(action: &str, error: io::Error) -> Error {
    Error::new(
        Code::Internal,
        format!("could not {action}: {error}"),
        "check that the `apparmor` package is installed, and run `shutfast doctor --fix` as root",
    )
}
