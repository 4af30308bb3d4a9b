//! A job in a sandbox: its output as it comes, a handle to steer it, and how it ended.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_protocol::{
    CHUNK, FileOp, HostMessage, ProcessId, Start, Stream, Task, TerminalSize, WINDOW,
};

use crate::instance::Instance;
use crate::link::{Finish, Link, Stop, Tracked, Update};

/// Dropped before its end, it is killed.
pub struct Job {
    pub control: JobControl,
    updates: Receiver<Update>,
    /// Output that was handed out, but that the guest has not been told of.
    taken: usize,
    finish: Option<Finish>,
    /// Present until what it did to the granted folders has been checked.
    unchecked: Option<Kind>,
    pub sandbox: Arc<Instance>,
}

#[derive(PartialEq)]
enum Kind {
    /// The sandbox ends with it.
    OneShot,
    Run,
    /// A file call, with the host paths that it names.
    FileOp(Vec<PathBuf>),
}

impl Kind {
    /// `None` for a call that changes no file.
    fn of(start: &Start) -> Option<Self> {
        let Task::FileOp { call, folder } = &start.task else {
            return Some(if start.sole { Self::OneShot } else { Self::Run });
        };
        let named = match call {
            FileOp::Read(_)
            | FileOp::Stat(_)
            | FileOp::List(_)
            | FileOp::Pack(_)
            | FileOp::Processes => {
                return None;
            }
            FileOp::Kill { .. } => Vec::new(),
            FileOp::Move { from, to } => vec![from, to],
            FileOp::MakeFolder(path)
            | FileOp::Unpack(path)
            | FileOp::Write { path, .. }
            | FileOp::Delete { path, .. } => vec![path],
        };
        let on_host = |path: &OsString| {
            Path::new(folder).join(
                Path::new(path)
                    .strip_prefix("/workspace")
                    .unwrap_or(path.as_ref()),
            )
        };
        Some(Self::FileOp(named.into_iter().map(on_host).collect()))
    }
}

/// Steers a job from any thread. After the job has ended it does nothing.
#[derive(Clone)]
pub struct JobControl {
    link: Arc<Link>,
    job: ProcessId,
}

impl Job {
    pub fn start(
        sandbox: Arc<Instance>,
        id: ProcessId,
        start: Start,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let mut unchecked = None;
        if let Some(kind) = Kind::of(&start)
            && let Some(mut guard) = sandbox.guard()
        {
            guard.begin_job()?;
            unchecked = Some(kind);
        }
        let control = JobControl {
            link: sandbox.link.clone(),
            job: id,
        };
        let (sender, updates) = mpsc::channel();
        let tracked = Tracked {
            updates: sender,
            alarm: Instant::now() + timeout,
            kill_ordered: false,
            stop: None,
            sole: start.sole,
            is_call: matches!(start.task, Task::FileOp { .. }),
            may_fill_disk: !matches!(&start.task, Task::FileOp { call, .. } if !call.stores_content()),
            untaken_input: 0,
            untaken_output: 0,
        };
        let job = Self {
            control,
            updates,
            taken: 0,
            finish: None,
            unchecked,
            sandbox,
        };
        let link = &job.control.link;
        let is_tracked = link
            .jobs
            .lock()
            .as_mut()
            .map(move |jobs| jobs.insert(id, tracked))
            .is_some();
        if !is_tracked {
            return Err(Error::unavailable(
                "the sandbox ended before the work began",
                "try again",
            ));
        }
        link.send(id, &HostMessage::Start(Box::new(start)));
        link.ring();
        Ok(job)
    }

    /// Waits for more output. `None` when the job has ended.
    pub fn next_output(&mut self) -> Option<(Stream, Vec<u8>)> {
        if self.taken >= WINDOW / 4 {
            let taken = std::mem::take(&mut self.taken);
            self.control
                .link
                .with_job(self.control.job, |job| job.untaken_output -= taken);
            self.control.send(&HostMessage::Ack(taken));
        }
        match self.updates.recv() {
            Ok(Update::Output(stream, bytes)) => {
                self.taken += bytes.len();
                return Some((stream, bytes));
            }
            Ok(Update::Finished(finish)) => self.finish = Some(finish),
            Err(mpsc::RecvError) => {}
        }
        None
    }

    /// Once [`Self::next_output`] has returned `None`.
    pub fn take_finish(&mut self) -> Result<Finish, Error> {
        self.check_grants()?;
        let mut finish = self
            .finish
            .take()
            .ok_or_else(|| lost("its monitor failed"))?;
        finish
            .refusal
            .take()
            .map_or(Ok(finish), |refusal| Err(*refusal))
    }

    /// Undoes what the job left in the granted folders that would run on the host.
    fn check_grants(&mut self) -> Result<(), Error> {
        let Some(kind) = self.unchecked.take() else {
            return Ok(());
        };
        // A sandbox that was lost may still have processes that are being killed.
        if kind == Kind::OneShot || !self.sandbox.is_alive() {
            return self.sandbox.close_and_undo();
        }
        let Some(mut guard) = self.sandbox.guard() else {
            return Ok(());
        };
        let undone = guard.end_job()?;
        let Kind::FileOp(named) = kind else {
            return Ok(());
        };
        let is_the_calls = |undone: &Path| {
            named
                .iter()
                .any(|path| path.starts_with(undone) || undone.starts_with(path))
        };
        match undone.iter().find(|each| is_the_calls(each.path.as_ref())) {
            None => Ok(()),
            Some(first) => Err(Error::new(
                Code::Denied,
                format!(
                    "{} could run on the host unasked, so the change to it was undone",
                    quoted(&first.path)
                ),
                "the operator can allow it by naming that path in a writable grant",
            )),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.control.kill();
        if self.unchecked.is_some() {
            while self.next_output().is_some() {}
            if let Err(refusal) = self.check_grants() {
                tracing::warn!("{refusal}");
            }
        }
    }
}

pub fn lost(cause: &str) -> Error {
    let remedy = "the work may have been done in part: check its effects before you try again";
    Error::new(
        Code::SandboxLost,
        format!("the sandbox was lost: {cause}"),
        remedy,
    )
}

impl JobControl {
    fn send(&self, order: &HostMessage) {
        if self.link.with_job(self.job, |_| ()).is_some() {
            self.link.send(self.job, order);
        }
    }

    pub fn write_input(&self, bytes: &[u8]) -> bool {
        for chunk in bytes.chunks(CHUNK) {
            let mut jobs = self.link.jobs.lock();
            loop {
                let Some(job) = jobs.as_mut().and_then(|jobs| jobs.get_mut(&self.job)) else {
                    return false;
                };
                if job.untaken_input < WINDOW {
                    job.untaken_input += chunk.len();
                    break;
                }
                self.link.changed.wait(&mut jobs);
            }
            drop(jobs);
            self.send(&HostMessage::Input(chunk.to_vec()));
        }
        true
    }

    pub fn close_input(&self) {
        self.send(&HostMessage::CloseInput);
    }

    pub fn resize(&self, size: TerminalSize) {
        self.send(&HostMessage::Resize(size));
    }

    pub fn interrupt(&self) {
        self.send(&HostMessage::Interrupt);
    }

    pub fn kill(&self) {
        self.cancel(rustix::process::Signal::KILL.as_raw());
    }

    pub fn cancel(&self, signal: i32) {
        if self
            .link
            .with_job(self.job, |job| {
                job.stop(Stop::Cancelled { signal }, Instant::now())
            })
            .is_some()
        {
            self.link.ring();
        }
    }
}
