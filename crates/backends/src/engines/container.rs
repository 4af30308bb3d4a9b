//! The host's handle on a running container.

use std::ffi::OsString;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use rustix::event::PollFlags;
use shutfast_api::BackendName;
use shutfast_meter::{CheckReason, ContainerGrantMeter, DiskMeter, LimitStatus};
use shutfast_sys::is_ready;

use super::client::EngineClient;
use super::command::RunningCommand;
use crate::container::{HandshakeError, await_greeting};
use crate::verified::InstanceHandle;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the engine has to end and remove the container before it is told to.
const END_TIMEOUT: Duration = Duration::from_secs(5);
const KILLED: i32 = 137;

pub(super) struct Container {
    pub channel: UnixStream,
    /// The meter of a stored workspace, and the part of the disk limit that the other folders have.
    pub disk: Option<(DiskMeter, u64)>,
    pub grants: Option<ContainerGrantMeter>,
    client: EngineClient,
    name: String,
    attached: RunningCommand,
    began: SystemTime,
}

impl Container {
    /// Returns once the guest has sent its greeting.
    pub fn start(
        client: &EngineClient,
        name: &str,
        words: &[OsString],
    ) -> Result<Self, HandshakeError> {
        let start = || {
            let (channel, theirs) = UnixStream::pair()?;
            let began = SystemTime::now();
            let attached = client.start(
                words,
                OwnedFd::from(theirs.try_clone()?).into(),
                OwnedFd::from(theirs).into(),
            )?;
            Ok(Self {
                channel,
                disk: None,
                grants: None,
                client: client.clone(),
                name: name.into(),
                attached,
                began,
            })
        };
        let mut container = start().map_err(HandshakeError::NoAnswer)?;
        match await_greeting(&container.channel, START_TIMEOUT) {
            Err(HandshakeError::NoAnswer(_))
                if container
                    .attached
                    .wait(END_TIMEOUT)
                    .is_ok_and(|ended| ended.is_some()) =>
            {
                Err(HandshakeError::NoAnswer(container.attached.error_text()))
            }
            greeted => greeted.map(|()| container),
        }
    }

    fn has_hung_up(&self) -> io::Result<bool> {
        is_ready(&self.channel, PollFlags::RDHUP, Duration::ZERO)
    }

    /// Under gVisor the memory limit kills the guest with everything else, and only the engine knows why.
    fn ran_out_of_memory(&mut self) -> io::Result<bool> {
        let status = self.attached.wait(END_TIMEOUT)?;
        match status.map(|status| status.code()) {
            None | Some(Some(0)) => return Ok(false),
            Some(Some(KILLED)) if self.client.engine == BackendName::Docker => {}
            Some(Some(KILLED)) => {
                return Err(io::Error::other("it was killed, perhaps for its memory"));
            }
            Some(_) => {
                return Err(io::Error::other(format!(
                    "{} stopped: {}",
                    self.client.engine,
                    self.attached.error_text()
                )));
            }
        }
        let time =
            |flag, time: SystemTime| format!("--{flag}={}", humantime::format_rfc3339_nanos(time));
        let since = time("since", self.began);
        let until = time("until", SystemTime::now());
        let own = format!("--filter=container={}", self.name);
        let events = self
            .client
            .ask(&["events", &since, &until, &own, "--filter=event=oom"])?;
        Ok(!events.trim().is_empty())
    }
}

impl InstanceHandle for Container {
    fn check_limits(&mut self, check_reason: CheckReason) -> io::Result<LimitStatus> {
        if check_reason == CheckReason::RunEnded
            && self.has_hung_up()?
            && self.ran_out_of_memory()?
        {
            return Ok(LimitStatus::OutOfMemory);
        }
        let mut check = LimitStatus::Within(Duration::from_secs(1));
        if let Some((disk, _)) = &mut self.disk {
            check = check.or(disk.check_from_outside(check_reason)?);
        }
        if let Some(grants) = &mut self.grants {
            let workspace_bytes = self.disk.as_ref().map(|(disk, _)| disk.used);
            check = check.or(grants.check(check_reason, workspace_bytes)?);
        }
        Ok(check)
    }

    fn disk_used(&self) -> Option<u64> {
        let workspace = self
            .disk
            .as_ref()
            .map(|(disk, elsewhere)| disk.used + elsewhere);
        let granted = self
            .grants
            .as_ref()
            .and_then(ContainerGrantMeter::shared_use);
        match (workspace, granted) {
            (Some(workspace), Some(granted)) => Some(workspace.saturating_add(granted)),
            _ => workspace.or(granted),
        }
    }

    fn needs_watching(&self) -> io::Result<bool> {
        if self.disk.is_some() {
            return Ok(true);
        }
        self.grants
            .as_ref()
            .map_or(Ok(false), ContainerGrantMeter::may_have_workloads)
    }

    /// The engine's command stays attached until the container has ended.
    fn process_id(&self) -> Option<u32> {
        Some(self.attached.id())
    }

    /// The guest ends when its input does, and the container with it.
    fn kill(&self) -> io::Result<()> {
        self.channel.shutdown(Shutdown::Write)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let ended = self.kill().and_then(|()| self.attached.wait(END_TIMEOUT));
        if !ended.is_ok_and(|status| status.is_some_and(|status| status.success()))
            && let Err(error) = self.client.remove(&self.name)
        {
            eprintln!(
                "shutfast: could not remove the container {}: {error}",
                self.name
            );
        }
    }
}
