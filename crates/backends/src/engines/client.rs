//! What shutfast asks of an engine, through the engine's command.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;
use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Error};

use super::command::{RunningCommand, contents, memory_file};
use super::owner::{LABEL, has_ended};
use crate::container::HandshakeError;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const PULL_TIMEOUT: Duration = Duration::from_secs(3600);
/// The engine would run an image's HEALTHCHECK beside the guest, outside its filter.
pub(super) const NO_HEALTH_CHECK: &str = "--no-healthcheck";
/// Stands in for Podman's mounts.conf, by which RHEL and SLES put the host's subscription keys in every container.
pub(super) const NO_DEFAULT_MOUNTS: &str = "--default-mounts-file=/dev/null";

#[derive(Clone)]
pub(super) struct EngineClient {
    pub engine: BackendName,
    program: PathBuf,
}

impl EngineClient {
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
    ) -> io::Result<RunningCommand> {
        let errors = memory_file()?;
        let mut command = Command::new(&self.program);
        // In a group of its own, so that Ctrl-C reaches shutfast alone.
        command
            .args(words)
            .stdin(input)
            .stdout(output)
            .stderr(errors.try_clone()?)
            .process_group(0);
        Ok(RunningCommand {
            child: command.spawn()?,
            errors,
        })
    }

    /// Starts a short command. Calling what is returned waits for its output.
    fn begin(&self, words: &[&str]) -> io::Result<impl FnOnce() -> io::Result<String> + use<>> {
        let output = memory_file()?;
        let mut started = self.start(words, Stdio::null(), output.try_clone()?.into())?;
        Ok(move || match started.wait(COMMAND_TIMEOUT)? {
            Some(status) if status.success() => contents(&output),
            Some(_) => Err(started.error_text()),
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

    pub fn explain(&self, failure: HandshakeError) -> Error {
        match failure {
            HandshakeError::NoAnswer(error) => self.failed("start the container", error),
            HandshakeError::Refused(error) => error,
        }
    }

    /// Starts to ask for a container's record. Calling what is returned waits for it.
    pub fn inspect(&self, name: &str) -> Result<impl FnOnce() -> Result<Value, Error>, Error> {
        // nerdctl's imitation of Docker's record leaves out most of what matters.
        let mut words = vec!["container", "inspect"];
        if self.engine == BackendName::Nerdctl {
            words.push("--mode=native");
        }
        words.push(name);
        let fail = |error| self.failed("show the container's record", error);
        let answer = self.begin(&words).map_err(fail)?;
        Ok(move || {
            let text = answer().map_err(fail)?;
            let mut records: Value =
                serde_json::from_str(&text).map_err(|error| fail(error.into()))?;
            Ok(records[0].take())
        })
    }

    pub fn reach(&self) -> Result<(), Error> {
        self.ask(&["ps", "--quiet"])
            .map(drop)
            .map_err(|error| self.failed("be reached", error))
    }

    /// An option of ours that this engine does not know. nerdctl has had health checks only since 2.1.3, and a
    /// remote Podman cannot be given a file. The container is verified in the same way without the option.
    pub fn unknown_option(&self) -> Option<&'static str> {
        let option = match self.engine {
            BackendName::Nerdctl => NO_HEALTH_CHECK,
            BackendName::Podman => NO_DEFAULT_MOUNTS,
            _ => return None,
        };
        self.ask(&["run", option, "--help"])
            .is_err()
            .then_some(option)
    }

    pub fn lacks(&self, image: &str) -> Result<bool, Error> {
        // Once the engine is known to answer, a failure to inspect means that the image is missing.
        self.reach()?;
        Ok(self.ask(&["image", "inspect", image]).is_err())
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
            RunningCommand {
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

    /// Removes the containers of processes that have ended. A container removes itself when its channel
    /// closes, so these are the ones that never started.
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
        let mut words = vec!["rm", "--force", "--volumes"];
        if self.engine == BackendName::Podman {
            words.push("--time=0");
        }
        words.push(name);
        match self.ask(&words) {
            Ok(_) => Ok(()),
            Err(_) if self.is_gone_or_going(name) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// An engine refuses to remove a container that is removing itself, with the exit status of any other failure.
    fn is_gone_or_going(&self, name: &str) -> bool {
        match self.ask(&["container", "inspect", "--format={{.State.Status}}", name]) {
            Ok(status) => status.trim() == "removing",
            // The engine no longer has a record of it.
            Err(_) => true,
        }
    }
}
