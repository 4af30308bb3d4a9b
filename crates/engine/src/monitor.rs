//! One thread for each sandbox, which reads the guest and keeps its deadlines and memory limit.
//!
//! It never waits for a run's reader, and it takes nothing that the guest says on trust.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;
use shutfast_backends::{Keeper, MemoryCheck};
use shutfast_guest::protocol::{
    CHUNK, Decoder, Ending, Event, JobId, MOST_EVENT_BYTES, MOST_IN_A_PIPE, Order, WINDOW,
};

use crate::link::{Finish, Job, Link, Stop, Update};

/// How long the guest has to end a job before the whole sandbox is killed instead.
const KILL_GRACE: Duration = Duration::from_secs(2);
/// How long a sandbox may stay over its memory limit while its jobs are being killed.
const MEMORY_GRACE: Duration = Duration::from_millis(250);
/// How long a program has to tidy up after Ctrl-C.
const INTERRUPT_GRACE: Duration = Duration::from_secs(1);
/// Nothing can fill the least memory limit sooner.
const FIRST_MEMORY_CHECK: Duration = Duration::from_millis(4);
const MOST_UNTAKEN_OUTPUT: usize = WINDOW + 2 * (MOST_IN_A_PIPE + 2 * CHUNK);

pub(crate) struct Monitor {
    link: Arc<Link>,
    keeper: Box<dyn Keeper>,
    next_memory_check: Option<Instant>,
    over_limit_since: Option<Instant>,
    refused_forks: u64,
    spent: bool,
}

impl Monitor {
    pub fn new(link: Arc<Link>, keeper: Box<dyn Keeper>) -> Self {
        let next_memory_check = Some(Instant::now() + FIRST_MEMORY_CHECK);
        Self { link, keeper, next_memory_check, over_limit_since: None, refused_forks: 0, spent: false }
    }

    /// Returns when the sandbox has ended and nothing of it is left.
    pub fn run(mut self) {
        let cause = self.watch().err().map_or("it was closed".into(), |error| error.to_string());
        let running = self.link.jobs.lock().as_ref().is_some_and(|jobs| !jobs.is_empty());
        // The kernel may have chosen the guest itself to kill.
        let cause = match self.keeper.kill().and_then(|()| if running { self.check_memory() } else { Ok(()) })
        {
            Err(error) => format!("{cause} ({error})"),
            Ok(()) => cause,
        };
        self.link.close(Shutdown::Both);
        let jobs = self.link.jobs.lock().take();
        for job in jobs.into_iter().flat_map(|jobs| jobs.into_values()) {
            self.finish(job, Err(cause.clone()), 0);
        }
    }

    fn watch(&mut self) -> io::Result<()> {
        let mut events = Decoder::new(MOST_EVENT_BYTES);
        while !self.spent {
            let next_alarm = self.sound_alarms()?;
            if self.wait(next_alarm.into_iter().chain(self.next_memory_check).min())? {
                if !events.fill(self.link.channel.as_fd())? {
                    return Err(io::Error::other("its first process ended"));
                }
                while let Some((id, event)) = events.next_frame()? {
                    self.handle(id, event)?;
                }
            }
            if !self.spent && self.next_memory_check.is_some_and(|due| due <= Instant::now()) {
                self.check_memory()?;
            }
        }
        Ok(())
    }

    /// Says whether the channel has something.
    fn wait(&self, until: Option<Instant>) -> io::Result<bool> {
        let left = until.map(|until| Timespec::try_from(until.saturating_duration_since(Instant::now())));
        let left = left.transpose().map_err(io::Error::other)?;
        let mut watched =
            [PollFd::new(&self.link.channel, PollFlags::IN), PollFd::new(&self.link.bell, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, left.as_ref()))?;
        if !watched[1].revents().is_empty() {
            rustix::io::read(&self.link.bell, &mut [0; 8])?;
        }
        Ok(!watched[0].revents().is_empty())
    }

    /// Orders overdue jobs killed, and returns the next alarm.
    fn sound_alarms(&self) -> io::Result<Option<Instant>> {
        let (now, mut overdue, mut alarms) = (Instant::now(), Vec::new(), Vec::new());
        for (id, job) in self.link.jobs.lock().iter_mut().flatten() {
            if job.alarm <= now {
                if job.kill_ordered {
                    return Err(io::Error::other("a run's processes would not end"));
                }
                job.stop.get_or_insert(Stop::Timeout);
                (job.kill_ordered, job.alarm) = (true, now + KILL_GRACE);
                overdue.push(*id);
            }
            alarms.push(job.alarm);
        }
        overdue.into_iter().for_each(|id| self.link.send(id, &Order::Kill));
        Ok(alarms.into_iter().min())
    }

    fn check_memory(&mut self) -> io::Result<()> {
        let check = self.keeper.check_memory()?;
        let now = Instant::now();
        self.next_memory_check = match check {
            None => None,
            Some(MemoryCheck::Within(pause)) => {
                self.over_limit_since = None;
                Some(now + pause)
            }
            Some(MemoryCheck::Exceeded) => {
                self.link
                    .jobs
                    .lock()
                    .iter_mut()
                    .flatten()
                    .for_each(|(_, job)| job.stop(Stop::OutOfMemory, now));
                if now - *self.over_limit_since.get_or_insert(now) > MEMORY_GRACE {
                    return Err(io::Error::other("it stayed over its memory limit"));
                }
                Some(now + MEMORY_GRACE / 10)
            }
        };
        Ok(())
    }

    fn handle(&mut self, id: JobId, event: Event) -> io::Result<()> {
        let broken = || io::Error::other("its first process broke the protocol");
        match event {
            Event::Output(stream, bytes) => {
                let deliver = |job: &mut Job| {
                    job.untaken_output += bytes.len();
                    let fits = !bytes.is_empty() && job.untaken_output <= MOST_UNTAKEN_OUTPUT;
                    // With no reader left, the window closes and the job waits for its alarm.
                    fits.then(|| drop(job.updates.send(Update::Output(stream, bytes))))
                };
                self.link.with_job(id, deliver).flatten().ok_or_else(broken)
            }
            Event::Took(bytes) => {
                self.link.with_job(id, |job| job.untaken_input = job.untaken_input.saturating_sub(bytes));
                self.link.input_taken.notify_all();
                Ok(())
            }
            Event::Interrupted => {
                let reason = Stop::Cancelled { signal: Signal::INT.as_raw() };
                self.link.with_job(id, |job| job.stop(reason, Instant::now() + INTERRUPT_GRACE));
                Ok(())
            }
            Event::Ended(ending) => {
                self.check_memory()?;
                let before = std::mem::replace(&mut self.refused_forks, self.keeper.refused_forks()?);
                let job =
                    self.link.jobs.lock().as_mut().and_then(|jobs| jobs.remove(&id)).ok_or_else(broken)?;
                self.spent |= job.sole;
                self.finish(job, Ok(ending), self.refused_forks - before);
                Ok(())
            }
        }
    }

    fn finish(&self, job: Job, ending: Result<Ending, String>, refused_forks: u64) {
        let finish = Finish { ending, stop: job.stop, refused_forks, at: Instant::now() };
        // No one may be waiting for it.
        drop(job.updates.send(Update::Finished(finish)));
        self.link.input_taken.notify_all();
    }
}
