//! An engine's command.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::{Pid, PidfdFlags};
use serde_json::Value;
use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Error};
use shutfast_sys::is_ready;

use crate::contained::Failure;

const LABEL: &str = "shutfast.owner";
const TIMEOUT: Duration = Duration::from_secs(30);
const PULL_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_ANSWER_BYTES: u64 = 4 << 20;

#[derive(Clone)]
pub(super) struct Client {
    pub engine: BackendName,
    program: PathBuf,
}

/// A command that has been started. It is killed if it is dropped.
pub(super) struct Started {
    child: Child,
    errors: File,
}

/// For a command's output. It cannot grow, so a command that never stops printing fails instead.
fn memory_file() -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create(
        c"engine",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?);
    file.set_len(MAX_ANSWER_BYTES)?;
    Ok(rustix::fs::fcntl_add_seals(&file, SealFlags::GROW).map(|()| file)?)
}

fn contents(mut file: &File) -> io::Result<String> {
    let mut bytes = vec![0; file.stream_position()?.min(MAX_ANSWER_BYTES) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A process, in words that no other has had on any machine.
fn identity(pid: &str) -> io::Result<String> {
    let (boot, namespace) = (
        fs::read_to_string("/proc/sys/kernel/random/boot_id")?,
        fs::read_link("/proc/self/ns/pid")?,
    );
    let namespace: String = namespace
        .to_string_lossy()
        .matches(char::is_numeric)
        .collect();
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let started = status
        .rsplit(')')
        .next()
        .and_then(|rest| rest.split(' ').nth(20))
        .unwrap_or("never");
    Ok(format!("{}_{namespace}_{pid}_{started}", boot.trim()))
}

pub(super) fn owner_label() -> String {
    format!(
        "{LABEL}={}",
        identity(&std::process::id().to_string()).unwrap_or_default()
    )
}

/// Only of a process that this one could see, were it alive.
fn has_ended(owner: &str) -> bool {
    let Some((process, _)) = owner.rsplit_once('_') else {
        return false;
    };
    let pid = process
        .rsplit('_')
        .next()
        .filter(|pid| pid.parse::<u32>().is_ok());
    pid.is_some_and(|pid| identity(pid).is_ok_and(|now| now.starts_with(process) && now != owner))
}

impl Started {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// `None` if it is still running.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<Option<ExitStatus>> {
        if self.child.try_wait()?.is_none() {
            let handle =
                rustix::process::pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
            is_ready(handle, PollFlags::IN, timeout)?;
        }
        self.child.try_wait()
    }

    /// The last of what it said on standard error.
    pub fn complaint(&self) -> io::Error {
        let said = contents(&self.errors).unwrap_or_default();
        let last = said
            .lines()
            .map(str::trim)
            .rfind(|line| !line.is_empty() && !line.contains("--help"));
        io::Error::other(last.map_or("it gave no reason".into(), quoted))
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        if let Err(error) = self.child.kill().and_then(|()| self.child.wait()) {
            eprintln!(
                "shutfast: could not end process {}: {error}",
                self.child.id()
            );
        }
    }
}

impl Client {
    pub fn find(engine: BackendName) -> Result<Self, Error> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        // A relative entry could lead into a folder that a workload has written.
        let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute());
        let program = folders
            .map(|folder| folder.join(engine.name()))
            .find(|program| program.is_file());
        let missing = || {
            Error::unavailable(
                format_args!("`{engine}` is not on the PATH"),
                "install it, or choose another back end",
            )
        };
        Ok(Self {
            engine,
            program: program.ok_or_else(missing)?,
        })
    }

    pub fn start(
        &self,
        words: &[impl AsRef<OsStr>],
        input: Stdio,
        output: Stdio,
    ) -> io::Result<Started> {
        let errors = memory_file()?;
        let mut command = Command::new(&self.program);
        // In a group of its own, so that Ctrl-C reaches shutfast alone.
        command
            .args(words)
            .stdin(input)
            .stdout(output)
            .stderr(errors.try_clone()?)
            .process_group(0);
        Ok(Started {
            child: command.spawn()?,
            errors,
        })
    }

    /// Starts a short command. Calling what is returned waits for its output.
    fn begin(&self, words: &[&str]) -> io::Result<impl FnOnce() -> io::Result<String> + use<>> {
        let output = memory_file()?;
        let mut started = self.start(words, Stdio::null(), output.try_clone()?.into())?;
        Ok(move || match started.wait(TIMEOUT)? {
            Some(status) if status.success() => contents(&output),
            Some(_) => Err(started.complaint()),
            None => Err(io::Error::other("it did not answer in 30 seconds")),
        })
    }

    pub fn ask(&self, words: &[&str]) -> io::Result<String> {
        self.begin(words)?()
    }

    fn failed(&self, action: &str, error: io::Error) -> Error {
        let remedy = format!(
            "check that `{} run --rm IMAGE true` works for this user, with your image and runtime",
            self.engine
        );
        Error::unavailable(
            format_args!("{} could not {action}: {error}", self.engine),
            remedy,
        )
    }

    pub fn explain(&self, failure: Failure) -> Error {
        match failure {
            Failure::Silent(error) => self.failed("start the container", error),
            Failure::Refused(refusal) => refusal,
        }
    }

    /// Starts to ask for a container's record. Calling what is returned waits for it.
    pub fn inspect(&self, name: &str) -> Result<impl FnOnce() -> Result<Value, Error>, Error> {
        // nerdctl's imitation of Docker's record leaves out most of what matters.
        let native = (self.engine == BackendName::Nerdctl).then_some("--mode=native");
        let words: Vec<_> = ["container", "inspect"]
            .into_iter()
            .chain(native)
            .chain([name])
            .collect();
        let fail = |error| self.failed("show the container's record", error);
        let answer = self.begin(&words).map_err(fail)?;
        Ok(move || {
            answer()
                .and_then(|text| Ok(serde_json::from_str::<Value>(&text)?[0].take()))
                .map_err(fail)
        })
    }

    pub fn reach(&self) -> Result<(), Error> {
        self.ask(&["ps", "--quiet"])
            .map(drop)
            .map_err(|error| self.failed("be reached", error))
    }

    pub fn lacks(&self, image: &str) -> Result<bool, Error> {
        self.reach()
            .map(|()| self.ask(&["image", "inspect", image]).is_err())
    }

    /// The engine shows its own progress, on standard error.
    pub fn pull(&self, image: &str, allowed: bool) -> Result<(), Error> {
        let missing = |why: &str| {
            let remedy = format!("check its name, or fetch it with `{} pull`", self.engine);
            Error::unavailable(
                format_args!(
                    "{} does not have the image {}{why}",
                    self.engine,
                    quoted(image)
                ),
                remedy,
            )
        };
        if !allowed {
            return Err(missing(", and `pull` is false"));
        }
        let pull = || {
            let mut command = Command::new(&self.program);
            command
                .args(["pull", image])
                .stdin(Stdio::null())
                .stdout(io::stderr());
            Started {
                child: command.spawn()?,
                errors: memory_file()?,
            }
            .wait(PULL_TIMEOUT)
        };
        match pull().map_err(|error| self.failed("pull", error))? {
            Some(status) if status.success() => Ok(()),
            _ => Err(missing(", and could not pull it")),
        }
    }

    /// A container removes itself when its channel closes. These are the ones that never started.
    pub fn remove_orphans(&self) -> Result<(), Error> {
        let sweep = || {
            let listed =
                self.ask(&["ps", "--all", "--quiet", &format!("--filter=label={LABEL}")])?;
            for id in listed.split_whitespace() {
                let format = format!("--format={{{{index .Config.Labels \"{LABEL}\"}}}}");
                // It may go by itself at any moment.
                if self
                    .ask(&["container", "inspect", &format, id])
                    .is_ok_and(|owner| has_ended(owner.trim()))
                {
                    self.remove(id)?;
                }
            }
            Ok(())
        };
        sweep().map_err(|error| self.failed("be reached", error))
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        let at_once = (self.engine == BackendName::Podman).then_some("--time=0");
        let words: Vec<_> = ["rm", "--force", "--volumes"]
            .into_iter()
            .chain(at_once)
            .chain([name])
            .collect();
        self.ask(&words).map(drop).or_else(|error| {
            let is_going = error.to_string().contains("already in progress")
                || self.ask(&["container", "inspect", name]).is_err();
            if is_going { Ok(()) } else { Err(error) }
        })
    }
}
