//! The guest's end of the channel. Each job gets a thread that makes its calls.

use std::collections::HashMap;
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_api::Error;
use shutfast_protocol::{
    Decoder, ExitStatus, GuestMessage, HostMessage, MAX_ORDER_BYTES, ProcessId, Start, Task,
};

use super::job::{Job, ending, tell};
use super::{Lease, calls, runs};

const TEND_EVERY: Duration = Duration::from_secs(30);

pub(super) fn serve(lease: &Arc<Lease>, channel: UnixStream) {
    let mut jobs = HashMap::new();
    if let Err(error) = obey(lease, &channel, &mut jobs) {
        lease.fault.lock().get_or_insert(error.to_string());
    }
    drop(channel.shutdown(Shutdown::Both));
    jobs.values().for_each(|job| job.obey(HostMessage::Kill));
}

fn obey(
    lease: &Arc<Lease>,
    channel: &UnixStream,
    jobs: &mut HashMap<ProcessId, Arc<Job>>,
) -> io::Result<()> {
    let (mut orders, outlet) = (
        Decoder::new(MAX_ORDER_BYTES),
        Arc::new(Mutex::new(channel.try_clone()?)),
    );
    let lost = |refusal: Error| io::Error::other(refusal.reason().to_owned());
    channel.set_read_timeout(Some(TEND_EVERY))?;
    let mut renewed = Instant::now();
    loop {
        match orders.fill(channel.as_fd()) {
            Ok(false) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            filled => drop(filled?),
        }
        if renewed.elapsed() >= TEND_EVERY {
            lease.renew().map_err(lost)?;
            renewed = Instant::now();
        }
        while let Some((id, order)) = orders.next_frame::<(ProcessId, HostMessage)>()? {
            match (order, jobs.get(&id)) {
                (HostMessage::Start(start), _) => {
                    jobs.retain(|_, job| !job.has_ended());
                    let job = Arc::new(Job::new(lease.clone(), id, outlet.clone()));
                    jobs.insert(id, job.clone());
                    std::thread::Builder::new().spawn(move || perform(&job, *start))?;
                }
                (HostMessage::Ping, _) => {
                    if lease.server.promptly("GET", &lease.route).map_err(lost)?["enforcement"]
                        != lease.proved
                    {
                        return Err(io::Error::other(
                            "the remote sandbox has stopped, or its report has changed",
                        ));
                    }
                    tell(&outlet, id, GuestMessage::Pong);
                }
                (order, Some(job)) => job.obey(order),
                (_, None) => {}
            }
        }
    }
}

fn perform(job: &Arc<Job>, start: Start) {
    job.end(match start.task {
        Task::Request(body) => runs::perform(job, &body),
        Task::FileOp { call, .. } => {
            calls::perform(job, call).map(|()| ending(ExitStatus::Exited(0)))
        }
        _ => Err(Error::unavailable(
            "the `remote` back end cannot do that",
            "use another",
        )),
    });
}
