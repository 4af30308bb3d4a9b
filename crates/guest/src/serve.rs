//! The guest's loop: it waits until something is ready, and then advances everything.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;
use shutfast_meter::MemoryKills;
use shutfast_protocol::{EVERY_PROCESS, Exceeded, GuestMessage, HostMessage};
use shutfast_sys::signals::Signals;

use crate::calls::CallAnswerer;
use crate::channel::HostChannel;
use crate::context::GuestContext;
use crate::descendants::Descendants;
use crate::output_pacer::READ_PAUSE;
use crate::pause;
use crate::ports::PortForwarder;
use crate::process_set::ProcessSet;
use crate::proxy::ProxyForwarder;
use crate::warm::WarmFork;
use crate::watch_set::WatchSet;

/// How often to look for survivors of a process that is being killed, for gathered output, or for a FIFO's other end.
const SHORT_POLL_TIMEOUT: Duration = READ_PAUSE;
/// How often to look whether the kernel has killed a process for want of memory.
const MEMORY_POLL_TIMEOUT: Duration = Duration::from_millis(50);

/// Serves the host until it closes the channel, and then kills every workload. Returns the guest's exit status.
pub fn serve(channel: UnixStream, context: GuestContext) -> i32 {
    serve_on(channel.into(), None, context)
}

/// As [`serve`], for a channel that may have a descriptor for each direction.
pub fn serve_on(input: OwnedFd, output: Option<OwnedFd>, context: GuestContext) -> i32 {
    let mut guest = Guest {
        channel: HostChannel::new(input, output),
        memory_kills: context.memory_kills,
        processes: ProcessSet::new(
            Descendants::new(context.processes),
            WarmFork::new(context.warm_child),
            context.own_binary_exposed,
        ),
        watches: WatchSet::default(),
        calls: context.calls,
        proxy: context.proxy_listener.map(ProxyForwarder::new),
        ports: PortForwarder::default(),
    };
    let served = guest.run();
    let killed = guest.processes.kill_all();
    // The guest has nowhere to report an error. The host sees the channel close.
    if served.is_ok() && killed.is_ok() {
        0
    } else {
        1
    }
}

struct Guest {
    channel: HostChannel,
    memory_kills: Option<MemoryKills>,
    processes: ProcessSet,
    watches: WatchSet,
    calls: CallAnswerer,
    proxy: Option<ProxyForwarder>,
    ports: PortForwarder,
}

/// The state of the descriptors that may be read only when they are ready.
struct PollOutcome {
    is_channel_readable: bool,
    got_sigchld: bool,
    /// One entry for each of [`CallAnswerer::listeners`].
    listeners: Vec<PollFlags>,
}

impl Guest {
    fn run(&mut self) -> io::Result<()> {
        let sigchld = Signals::catch(&[Signal::CHILD])?;
        self.channel.set_nonblocking()?;
        if let Some(proxy) = &self.proxy {
            proxy.set_nonblocking()?;
        }
        loop {
            let ready = self.poll(&sigchld)?;
            if ready.is_channel_readable {
                let is_open = self.channel.read()?;
                if !is_open {
                    return Ok(());
                }
                self.handle_messages()?;
            }
            if ready.got_sigchld {
                sigchld.wait()?;
                self.processes.reap()?;
            }
            self.calls.advance(&ready.listeners)?;
            // A kill is reported before the end of any process, which it may explain.
            self.report_memory_kills()?;
            self.ports.advance(&mut self.channel)?;
            if let Some(proxy) = &mut self.proxy {
                proxy.advance(&mut self.channel)?;
            }
            // A change is reported before the end of the process that made it.
            self.watches.advance(&mut self.channel);
            self.processes.advance(&mut self.channel)?;
            self.channel.flush()?;
            if self.is_finished() {
                return Ok(());
            }
        }
    }

    /// Whether a one-shot instance has sent all that it ever will.
    fn is_finished(&self) -> bool {
        // A channel of two descriptors passes through a relay, which can lose what is on its way when the
        // guest exits. There the guest waits for the host to hang up, as it does if a port's last answer may
        // be on its way. It waits under a tracer too, which would otherwise remove the private folders before
        // the host has measured them.
        self.processes.has_one_shot_ended()
            && !self.channel.has_unsent()
            && !self.channel.has_separate_output()
            && !self.ports.was_used()
            && !self.processes.has_tracer()
    }

    fn poll(&self, sigchld: &Signals) -> io::Result<PollOutcome> {
        let now = Instant::now();
        let mut interests = vec![
            (self.channel.input(), PollFlags::IN),
            (sigchld.as_fd(), PollFlags::IN),
        ];
        let first_listener = interests.len();
        for listener in self.calls.listeners() {
            interests.push((listener, PollFlags::IN));
        }
        let listener_positions = first_listener..interests.len();
        if self.channel.has_unsent() {
            interests.push((self.channel.output(), PollFlags::OUT));
        }
        self.processes.add_interests(now, &mut interests);
        self.watches.add_interests(&mut interests);
        if let Some(proxy) = &self.proxy {
            proxy.add_interests(&mut interests);
        }
        self.ports.add_interests(&mut interests);

        let mut watched: Vec<_> = interests
            .into_iter()
            .map(|(descriptor, flags)| PollFd::from_borrowed_fd(descriptor, flags))
            .collect();
        let timeout = self.poll_timeout(now).map(Timespec::try_from);
        let timeout = timeout.transpose().map_err(io::Error::other)?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout.as_ref()))?;
        Ok(PollOutcome {
            is_channel_readable: !watched[0].revents().is_empty(),
            got_sigchld: !watched[1].revents().is_empty(),
            listeners: watched[listener_positions]
                .iter()
                .map(PollFd::revents)
                .collect(),
        })
    }

    fn poll_timeout(&self, now: Instant) -> Option<Duration> {
        let timeout = if self.processes.needs_timer(now)
            || self.calls.needs_timer()
            || self.watches.needs_timer()
        {
            Some(SHORT_POLL_TIMEOUT)
        } else if self.memory_kills.is_some() && !self.processes.is_empty() {
            Some(MEMORY_POLL_TIMEOUT)
        } else {
            None
        };
        let next_count = self.processes.next_cpu_count();
        let until_count = next_count.map(|due| due.saturating_duration_since(now));
        timeout.into_iter().chain(until_count).min()
    }

    fn handle_messages(&mut self) -> io::Result<()> {
        let mut deferred = VecDeque::new();
        while let Some((id, message)) = match deferred.pop_front() {
            None => self.channel.next_message()?,
            earlier => earlier,
        } {
            match message {
                HostMessage::Pause => {
                    deferred = pause::wait_for_resume(id, &self.processes, &mut self.channel)?;
                }
                HostMessage::Start(start) => self.processes.start(id, &start, &mut self.channel),
                HostMessage::Watch(command) => self.watches.handle(id, command, &mut self.channel),
                HostMessage::Ping => self.channel.send(id, GuestMessage::Pong),
                HostMessage::Tunnel(frame) => {
                    if let Some(proxy) = &mut self.proxy {
                        proxy.receive(id, frame)?;
                    }
                }
                HostMessage::Port(frame) => self.ports.receive(id, frame, &mut self.channel)?,
                message => self.processes.handle(id, message, &mut self.channel)?,
            }
        }
        Ok(())
    }

    fn report_memory_kills(&mut self) -> io::Result<()> {
        if let Some(kills) = &mut self.memory_kills
            && kills.any_new()?
        {
            self.channel
                .send(EVERY_PROCESS, GuestMessage::Exceeded(Exceeded::Memory));
        }
        Ok(())
    }
}
