//! The guest's loop.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::Signal;
use shutfast_jail::MemfdRequests;
use shutfast_jail::process::{self, Surroundings};
use shutfast_jail::signals::Signals;
use shutfast_jail::wire::{self, Decoder};

use crate::family::Families;
use crate::job::{Job, disk_is_full};
use crate::pace::REST;
use crate::protocol::{Ending, Event, JobId, MOST_ORDER_BYTES, Order, Start, Status};
use crate::start::start;

/// How often to look for survivors of a job that is being killed, or for gathered output.
const SOON: Timespec = Timespec { tv_sec: 0, tv_nsec: REST.subsec_nanos() as _ };

struct Guest {
    channel: UnixStream,
    orders: Decoder,
    unsent: Vec<u8>,
    jobs: BTreeMap<JobId, Job>,
    families: Families,
    memfd_requests: Option<MemfdRequests>,
    through_shell: bool,
    /// The job that the sandbox was for has ended.
    spent: bool,
}

/// Obeys the host until it closes the channel, and then ends every workload.
pub fn serve(channel: UnixStream, surroundings: Surroundings) -> i32 {
    let mut guest = Guest {
        channel,
        orders: Decoder::new(MOST_ORDER_BYTES),
        unsent: Vec::new(),
        jobs: BTreeMap::new(),
        families: Families::new(surroundings.processes),
        memfd_requests: surroundings.memfd_requests,
        through_shell: surroundings.own_binary_exposed,
        spent: false,
    };
    let served = guest.run();
    i32::from(guest.end_everything().and(served).is_err())
}

impl Guest {
    fn run(&mut self) -> io::Result<()> {
        let children = Signals::catch(&[Signal::CHILD])?;
        self.channel.set_nonblocking(true)?;
        loop {
            let [ordered, bereaved, asked] = self.wait(&children)?;
            if ordered && !self.take_orders()? {
                return Ok(());
            }
            if bereaved {
                children.wait()?;
                self.reap()?;
            }
            if let Some(requests) = self.memfd_requests.as_ref().filter(|_| asked) {
                requests.answer()?;
            }
            self.advance_jobs()?;
            self.send()?;
            if self.spent && self.unsent.is_empty() {
                return Ok(());
            }
        }
    }

    /// Says whether the channel, a child's end and a memfd request are waiting.
    fn wait(&self, children: &Signals) -> io::Result<[bool; 3]> {
        let sending = if self.unsent.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        let mut watched =
            vec![PollFd::new(&self.channel, PollFlags::IN | sending), PollFd::new(children, PollFlags::IN)];
        watched.extend(self.memfd_requests.iter().map(|requests| PollFd::new(requests, PollFlags::IN)));
        let (own, now) = (watched.len(), Instant::now());
        let interests = self.jobs.values().flat_map(|job| job.interests(now));
        watched.extend(interests.map(|(pipe, flags)| PollFd::from_borrowed_fd(pipe, flags)));
        let patience = self.jobs.values().any(|job| job.is_impatient(now)).then_some(&SOON);
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, patience))?;
        Ok([0, 1, 2].map(|index| index < own && !(watched[index].revents() - PollFlags::OUT).is_empty()))
    }

    /// False once the host has gone.
    fn take_orders(&mut self) -> io::Result<bool> {
        if !self.orders.fill(self.channel.as_fd())? {
            return Ok(false);
        }
        while let Some((id, order)) = self.orders.next_frame::<(JobId, Order)>()? {
            match (order, self.jobs.get_mut(&id)) {
                (Order::Start(job), _) => self.start(id, &job),
                (order, Some(job)) => {
                    job.obey(order, &mut |event| wire::encode(&(id, event), &mut self.unsent))?
                }
                (_, None) => {}
            }
        }
        Ok(true)
    }

    fn start(&mut self, id: JobId, job: &Start) {
        let status = match self.families.tag(id).and_then(|tag| start(job, tag, self.through_shell)) {
            Ok(Some(started)) => return drop(self.jobs.insert(id, Job::new(job, started))),
            Ok(None) => Status::NotFound,
            Err(error) => {
                Status::NotStarted { errno: error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error()) }
            }
        };
        let ending = Ending { status, cpu_ms: 0, peak_memory_bytes: 0, disk_full: disk_is_full() };
        wire::encode(&(id, Event::Ended(ending)), &mut self.unsent);
    }

    fn reap(&mut self) -> io::Result<()> {
        while let Some(child) = process::reap()? {
            let main = self.jobs.iter().find(|(_, job)| job.pid == child.pid && job.is_running());
            let id = main.map(|(id, _)| *id).or(self.families.job(child.tag));
            if let Some(job) = id.and_then(|id| self.jobs.get_mut(&id)) {
                job.count(&child);
            }
        }
        Ok(())
    }

    fn advance_jobs(&mut self) -> io::Result<()> {
        for (id, job) in &mut self.jobs {
            if job.dying {
                // It may have changed its tag, but it is our child, so its id is still its own.
                let main = job.is_running() && rustix::process::kill_process(job.pid, Signal::KILL).is_ok();
                job.dying =
                    if job.sole { self.families.kill_all()? } else { self.families.kill(*id)? } || main;
            }
            job.advance(&mut |event| wire::encode(&(id, event), &mut self.unsent));
            self.spent |= job.sole && job.is_over();
        }
        self.jobs.retain(|_, job| !job.is_over());
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        if !self.unsent.is_empty() {
            match rustix::io::write(&self.channel, &self.unsent) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                sent => drop(self.unsent.drain(..sent?)),
            }
        }
        Ok(())
    }

    fn end_everything(&mut self) -> io::Result<()> {
        while self.families.kill_all()? {
            std::thread::sleep(Duration::from_millis(1));
            self.reap()?;
        }
        Ok(())
    }
}
