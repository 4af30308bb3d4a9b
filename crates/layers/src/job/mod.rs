//! Runs a piece of shutfast's own work on hostile files in a process that can reach only the paths named for it.
//!
//! The process is a fresh copy of the binary. It reads its request from standard input, confines itself, and
//! writes its answer to standard output.

mod confinement;

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shutfast_api::{Cause, Code, Error};

pub use confinement::JobAccess;

/// The first argument with which the binary must call [`job_main`].
pub const JOB_COMMAND: &str = "__job";

/// Work to do while confined. serde takes only UTF-8 in a `PathBuf`, so a job holds paths as `OsString`.
pub trait Job: Serialize + DeserializeOwned {
    const NAME: &str;
    type Output: Serialize + DeserializeOwned;

    /// Paths have their usual names. Where namespaces can be made there is no /proc, each path is a mount of its
    /// own, and permission bits do not hold for the caller's own files.
    fn run(self) -> Result<Self::Output, Error>;
}

/// How the new process finds a job again by its name.
pub struct JobEntry {
    name: &'static str,
    serve: fn(&[u8]) -> io::Result<Vec<u8>>,
}

impl JobEntry {
    pub const fn of<J: Job>() -> Self {
        Self {
            name: J::NAME,
            serve: serve::<J>,
        }
    }
}

#[derive(Serialize, Deserialize)]
enum JobReply<T> {
    Done(T),
    /// An [`Error`] is serialised without its cause, so the cause travels beside it.
    Failed(Error, Cause),
}

/// Runs a job to its end. It is killed if the calling thread ends first.
pub fn run_confined<J: Job>(job: &J, access: &JobAccess) -> Result<J::Output, Error> {
    match exchange(job, access) {
        Ok(JobReply::Done(output)) => Ok(output),
        Ok(JobReply::Failed(error, cause)) => Err(error.caused_by(cause)),
        Err(error) => Err(Error::new(
            Code::Internal,
            format!("the `{}` job did not finish: {error}", J::NAME),
            "check that the host has memory and processes to spare, and try again",
        )),
    }
}

fn exchange<J: Job>(job: &J, access: &JobAccess) -> io::Result<JobReply<J::Output>> {
    let request = (std::process::id(), access, job);
    let request = postcard::to_stdvec(&request).map_err(io::Error::other)?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("shutfast").args([JOB_COMMAND, J::NAME]);
    command.env_clear();
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut process = command.spawn()?;
    let mut input = process.stdin.take().expect("it was piped");
    let sent = input.write_all(&request);
    drop(input);
    let ended = process.wait_with_output()?;
    sent?;
    if !ended.status.success() {
        return Err(io::Error::other(ended.status.to_string()));
    }
    postcard::from_bytes(&ended.stdout).map_err(io::Error::other)
}

/// The new process's main function.
pub fn job_main(jobs: &[JobEntry]) -> io::Result<()> {
    let name = std::env::args_os().nth(2).unwrap_or_default();
    let entry = jobs.iter().find(|entry| name == entry.name);
    let entry = entry.ok_or(io::ErrorKind::InvalidInput)?;
    let mut request = Vec::new();
    io::stdin().read_to_end(&mut request)?;
    let reply = (entry.serve)(&request)?;
    io::stdout().write_all(&reply)?;
    io::stdout().flush()
}

fn serve<J: Job>(request: &[u8]) -> io::Result<Vec<u8>> {
    let (caller, access, job): (u32, JobAccess, J) =
        postcard::from_bytes(request).map_err(io::Error::other)?;
    let confined = access.confine();
    // A change of capabilities can clear this, so it comes after.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if std::os::unix::process::parent_id() != caller {
        return Err(io::ErrorKind::BrokenPipe.into());
    }
    let reply = match confined.and_then(|()| job.run()) {
        Ok(output) => JobReply::Done(output),
        Err(error) => {
            let cause = error.cause;
            JobReply::Failed(error, cause)
        }
    };
    postcard::to_stdvec(&reply).map_err(io::Error::other)
}
