//! One thread for each sandbox, which reads the guest and keeps its deadlines and limits.
//!
//! It never waits for a run's reader, and it takes nothing that the guest says on trust.

use std::collections::HashMap;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;
use shutfast_api::Error;
use shutfast_backends::{Check, InstanceHandle, Occasion};
use shutfast_protocol::{
    CHUNK, Decoder, EVERY_PROCESS, Ending, Exceeded, GuestMessage, HostMessage, MAX_EVENT_BYTES,
    MAX_IN_A_PIPE, ProcessId, WINDOW,
};

use crate::link::{Finish, Link, Stop, Tracked, Update};
use crate::tunnels::ProxyTunnels;

/// How long the guest has to end a job before the whole sandbox is killed instead.
const KILL_GRACE: Duration = Duration::from_secs(3);
/// How long a sandbox may stay over a limit while its jobs are being killed.
const LIMIT_GRACE: Duration = Duration::from_millis(250);
/// How long a program has to tidy up after Ctrl-C.
const INTERRUPT_GRACE: Duration = Duration::from_secs(1);
/// Nothing can fill the least memory limit sooner.
const FIRST_CHECK: Duration = Duration::from_millis(4);
/// The longest between two checks during a run, so that it ends soon after the kernel has killed for it.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
const MAX_UNTAKEN_OUTPUT: usize = WINDOW + 3 * (MAX_IN_A_PIPE + 2 * CHUNK);

pub struct Monitor {
    link: Arc<Link>,
    handle: Box<dyn InstanceHandle>,
    passages: Option<ProxyTunnels>,
    next_check: Option<Instant>,
    over_limit_since: Option<Instant>,
    /// When a job last ended, something else was still running.
    has_leftovers: bool,
    refused_forks: u64,
    disk_shortage: Check,
    spent: bool,
}

impl Monitor {
    pub fn new(
        link: Arc<Link>,
        handle: Box<dyn InstanceHandle>,
        passages: Option<ProxyTunnels>,
    ) -> Self {
        *link.disk_used.lock() = handle.disk_used();
        Self {
            link,
            handle,
            passages,
            next_check: None,
            over_limit_since: None,
            has_leftovers: false,
            refused_forks: 0,
            disk_shortage: Check::OutOfDisk,
            spent: false,
        }
    }

    /// Returns when the sandbox has ended and nothing of it is left.
    pub fn run(mut self) {
        let cause = self
            .watch()
            .err()
            .map_or("it was closed".into(), |error| error.to_string());
        let running = self.has_jobs();
        // The kernel may have chosen the guest itself to kill.
        let cause = match self.handle.kill().and_then(|()| {
            if running {
                self.check_limits(Occasion::RunEnded)
            } else {
                Ok(())
            }
        }) {
            Err(error) => format!("{cause} ({error})"),
            Ok(()) => cause,
        };
        self.link.close(Shutdown::Both);
        let jobs = self.link.jobs.lock().take();
        self.link.changed.notify_all();
        *self.link.resting_since.lock() = None;
        self.link.rest_ended.notify_all();
        for job in jobs.into_iter().flat_map(|jobs| jobs.into_values()) {
            self.finish(job, Err(cause.clone()), None, 0);
        }
    }

    fn watch(&mut self) -> io::Result<()> {
        let mut events = Decoder::new(MAX_EVENT_BYTES);
        while !self.spent {
            self.end_rest_for_job()?;
            let next_alarm = self.sound_alarms()?;
            if next_alarm.is_some() {
                self.check_within(if self.next_check.is_none() {
                    FIRST_CHECK
                } else {
                    BUSY_PAUSE
                });
            }
            if self.wait(next_alarm.into_iter().chain(self.next_check).min())? {
                if !events.fill(self.link.channel.as_fd())? {
                    return Err(io::Error::other("its first process ended"));
                }
                while let Some((id, event)) = events.next_frame()? {
                    self.handle(id, event)?;
                }
            }
            self.passages.iter_mut().for_each(ProxyTunnels::advance);
            if !self.spent && self.next_check.is_some_and(|due| due <= Instant::now()) {
                self.check_periodically()?;
            }
        }
        Ok(())
    }

    /// Tells the keeper that a rest is over, and lets the job that waits for that start.
    fn end_rest_for_job(&mut self) -> io::Result<()> {
        let mut resting_since = self.link.resting_since.lock();
        if resting_since.is_some() && self.has_jobs() {
            self.handle.check_limits(Occasion::Waking)?;
            *resting_since = None;
            self.link.rest_ended.notify_all();
        }
        Ok(())
    }

    fn check_periodically(&mut self) -> io::Result<()> {
        let link = self.link.clone();
        let resting_since = link.resting_since.lock();
        if resting_since.is_some() {
            return self.check_limits(Occasion::Resting);
        }
        drop(resting_since);
        self.check_limits(Occasion::Timer)
    }

    fn begin_rest_if_jobless(&self) {
        let mut resting_since = self.link.resting_since.lock();
        if !self.has_jobs() {
            *resting_since = Some(Instant::now());
        }
    }

    fn check_within(&mut self, pause: Duration) {
        self.next_check = self
            .next_check
            .into_iter()
            .chain([Instant::now() + pause])
            .min();
    }

    /// Says whether the channel has something.
    fn wait(&self, until: Option<Instant>) -> io::Result<bool> {
        let left =
            until.map(|until| Timespec::try_from(until.saturating_duration_since(Instant::now())));
        let left = left.transpose().map_err(io::Error::other)?;
        let mut watched = vec![
            PollFd::new(&self.link.channel, PollFlags::IN),
            PollFd::new(&self.link.bell, PollFlags::IN),
        ];
        watched.extend(
            self.passages
                .iter()
                .flat_map(ProxyTunnels::interests)
                .map(|(socket, flags)| PollFd::from_borrowed_fd(socket, flags)),
        );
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
        overdue.into_iter().for_each(|id| match &self.passages {
            Some(passages) => passages.send(id, HostMessage::Kill),
            None => self.link.send(id, &HostMessage::Kill),
        });
        Ok(alarms.into_iter().min())
    }

    fn check_limits(&mut self, occasion: Occasion) -> io::Result<()> {
        let check = match self.handle.check_limits(occasion)? {
            // The meter takes a call's helper for a workload, and a call is the only way to make room.
            check if check.is_disk_shortage() && self.has_only_harmless_calls() => {
                Check::Within(BUSY_PAUSE)
            }
            check => check,
        };
        *self.link.disk_used.lock() = self.handle.disk_used();
        let (now, busy) = (Instant::now(), self.has_jobs());
        let reason = match check {
            Check::Within(pause) if occasion.is_periodic() => {
                self.over_limit_since = None;
                let watched = busy || self.handle.needs_watching()?;
                self.next_check =
                    watched.then(|| now + if busy { pause.min(BUSY_PAUSE) } else { pause });
                return Ok(());
            }
            Check::Within(_) => return Ok(()),
            Check::OutOfMemory => Stop::OutOfMemory,
            // With no run to end, it is a detached process that is writing.
            _ if !busy && self.handle.needs_watching()? => {
                return Err(io::Error::other("it passed its disk limit"));
            }
            shortage => {
                self.disk_shortage = shortage;
                Stop::OutOfDisk
            }
        };
        self.stop_jobs(EVERY_PROCESS, reason);
        if now - *self.over_limit_since.get_or_insert(now) > LIMIT_GRACE {
            return Err(io::Error::other("it stayed over its memory or disk limit"));
        }
        self.next_check = Some(now + LIMIT_GRACE / 10);
        Ok(())
    }

    fn stop_jobs(&self, which: ProcessId, reason: Stop) {
        let mut jobs = self.link.jobs.lock();
        for (_, job) in jobs
            .iter_mut()
            .flatten()
            .filter(|(id, _)| [**id, EVERY_PROCESS].contains(&which))
        {
            // A file call takes little memory, so it is left to finish if it can.
            job.stop(
                reason,
                if job.is_call && reason == Stop::OutOfMemory {
                    job.alarm
                } else {
                    Instant::now()
                },
            );
        }
    }

    fn has_only_harmless_calls(&self) -> bool {
        let jobs = self.link.jobs.lock();
        let harmless = |jobs: &HashMap<_, Tracked>| {
            !jobs.is_empty() && !jobs.values().any(|job| job.may_fill_disk)
        };
        !self.has_leftovers && jobs.as_ref().is_some_and(harmless)
    }

    fn has_jobs(&self) -> bool {
        self.link
            .jobs
            .lock()
            .as_ref()
            .is_some_and(|jobs| !jobs.is_empty())
    }

    fn handle(&mut self, id: ProcessId, event: GuestMessage) -> io::Result<()> {
        let broken = || io::Error::other("its first process broke the protocol");
        match event {
            GuestMessage::Output(stream, bytes) => {
                let deliver = |job: &mut Tracked| {
                    job.untaken_output += bytes.len();
                    let fits = !bytes.is_empty() && job.untaken_output <= MAX_UNTAKEN_OUTPUT;
                    // With no reader left, the window closes and the job waits for its alarm.
                    fits.then(|| drop(job.updates.send(Update::Output(stream, bytes))))
                };
                self.link.with_job(id, deliver).flatten().ok_or_else(broken)
            }
            GuestMessage::Ack(bytes) => {
                self.link.with_job(id, |job| {
                    job.untaken_input = job.untaken_input.saturating_sub(bytes)
                });
                self.link.changed.notify_all();
                Ok(())
            }
            GuestMessage::Tunnel(passage) => self
                .passages
                .as_mut()
                .ok_or_else(broken)?
                .receive(id, passage),
            GuestMessage::Pong => {
                let _waiters = self.link.jobs.lock();
                self.link.pongs.fetch_add(1, Ordering::Relaxed);
                self.link.changed.notify_all();
                Ok(())
            }
            GuestMessage::Interrupted => {
                let reason = Stop::Cancelled {
                    signal: Signal::INT.as_raw(),
                };
                self.link
                    .with_job(id, |job| job.stop(reason, Instant::now() + INTERRUPT_GRACE));
                Ok(())
            }
            GuestMessage::Exceeded(limit) => {
                let reason = match limit {
                    Exceeded::Memory => Stop::OutOfMemory,
                    Exceeded::Disk => Stop::OutOfDisk,
                    Exceeded::Time => Stop::Timeout,
                };
                self.stop_jobs(id, reason);
                Ok(())
            }
            GuestMessage::Refused(refusal) => {
                let job = self
                    .link
                    .jobs
                    .lock()
                    .as_mut()
                    .and_then(|jobs| jobs.remove(&id))
                    .ok_or_else(broken)?;
                self.finish(job, Err(String::new()), Some(refusal), 0);
                Ok(())
            }
            GuestMessage::Ended(ending) => {
                let is_call = self
                    .link
                    .with_job(id, |job| job.is_call)
                    .ok_or_else(broken)?;
                self.check_limits(if is_call {
                    Occasion::FilesChanged
                } else {
                    Occasion::RunEnded
                })?;
                // However short the job was, it may have left something running.
                self.has_leftovers =
                    self.handle.disk_used().is_none() || self.handle.needs_watching()?;
                self.check_within(BUSY_PAUSE);
                let before =
                    std::mem::replace(&mut self.refused_forks, self.handle.refused_forks()?);
                let job = self
                    .link
                    .jobs
                    .lock()
                    .as_mut()
                    .and_then(|jobs| jobs.remove(&id))
                    .ok_or_else(broken)?;
                self.spent |= job.sole;
                self.begin_rest_if_jobless();
                self.finish(job, Ok(ending), None, self.refused_forks - before);
                Ok(())
            }
        }
    }

    fn finish(
        &self,
        job: Tracked,
        ending: Result<Ending, String>,
        refusal: Option<Box<Error>>,
        refused_forks: u64,
    ) {
        let finish = Finish {
            ending,
            stop: job.stop,
            refusal,
            refused_forks,
            disk_shortage: self.disk_shortage,
            at: Instant::now(),
        };
        // No one may be waiting for it.
        drop(job.updates.send(Update::Finished(finish)));
        self.link.changed.notify_all();
    }
}
