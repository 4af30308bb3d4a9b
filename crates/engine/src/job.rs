//! A job in a sandbox: its output as it comes, a handle to steer it, and how it ended.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use shutfast_guest::protocol::{CHUNK, JobId, Order, Start, Stream, Task, TerminalSize, WINDOW};
use shutfast_policy::{Code, Refusal};

use crate::link::{Finish, Link, Stop, Tracked, Update};
use crate::sandbox::Sandbox;

/// Dropped before its end, it is killed.
pub(crate) struct Job {
    pub control: JobControl,
    updates: Receiver<Update>,
    /// Output that was handed out, but that the guest has not been told of.
    taken: usize,
    finish: Option<Finish>,
    pub sandbox: Arc<Sandbox>,
}

/// Steers a job from any thread. After the job has ended it does nothing.
#[derive(Clone)]
pub(crate) struct JobControl {
    link: Arc<Link>,
    job: JobId,
}

impl Job {
    pub fn start(sandbox: Arc<Sandbox>, id: JobId, start: Start, timeout: Duration) -> Result<Self, Refusal> {
        let control = JobControl { link: sandbox.link.clone(), job: id };
        let (sender, updates) = mpsc::channel();
        let tracked = Tracked {
            updates: sender,
            alarm: Instant::now() + timeout,
            kill_ordered: false,
            stop: None,
            sole: start.sole,
            is_call: matches!(start.task, Task::Call { .. }),
            may_fill_disk: !matches!(&start.task, Task::Call { call, .. } if !call.stores_content()),
            untaken_input: 0,
            untaken_output: 0,
        };
        let lost = || Refusal::unavailable("the sandbox ended before the work began", "try again");
        control.link.jobs.lock().as_mut().ok_or_else(lost)?.insert(id, tracked);
        control.link.send(id, &Order::Start(Box::new(start)));
        control.link.ring();
        Ok(Self { control, updates, taken: 0, finish: None, sandbox })
    }

    /// Waits for more output. `None` when the job has ended.
    pub fn next_output(&mut self) -> Option<(Stream, Vec<u8>)> {
        if self.taken >= WINDOW / 4 {
            let taken = std::mem::take(&mut self.taken);
            self.control.link.with_job(self.control.job, |job| job.untaken_output -= taken);
            self.control.send(&Order::Took(taken));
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
    pub fn take_finish(&mut self) -> Result<Finish, Refusal> {
        let mut finish = self.finish.take().ok_or_else(|| lost("its monitor failed"))?;
        finish.refusal.take().map_or(Ok(finish), |refusal| Err(*refusal))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.control.kill();
    }
}

pub(crate) fn lost(cause: &str) -> Refusal {
    let remedy = "the work may have been done in part: check its effects before you try again";
    Refusal::new(Code::SandboxLost, format!("the sandbox was lost: {cause}"), remedy)
}

impl JobControl {
    fn send(&self, order: &Order) {
        if self.link.with_job(self.job, |_| ()).is_some() {
            self.link.send(self.job, order);
        }
    }

    pub fn write_input(&self, bytes: &[u8]) -> bool {
        for chunk in bytes.chunks(CHUNK) {
            let mut jobs = self.link.jobs.lock();
            loop {
                let Some(job) = jobs.as_mut().and_then(|jobs| jobs.get_mut(&self.job)) else { return false };
                if job.untaken_input < WINDOW {
                    job.untaken_input += chunk.len();
                    break;
                }
                self.link.changed.wait(&mut jobs);
            }
            drop(jobs);
            self.send(&Order::Input(chunk.to_vec()));
        }
        true
    }

    pub fn close_input(&self) {
        self.send(&Order::CloseInput);
    }

    pub fn resize(&self, size: TerminalSize) {
        self.send(&Order::Resize(size));
    }

    pub fn interrupt(&self) {
        self.send(&Order::Interrupt);
    }

    pub fn kill(&self) {
        self.cancel(rustix::process::Signal::KILL.as_raw());
    }

    pub fn cancel(&self, signal: i32) {
        if self.link.with_job(self.job, |job| job.stop(Stop::Cancelled { signal }, Instant::now())).is_some()
        {
            self.link.ring();
        }
    }
}
