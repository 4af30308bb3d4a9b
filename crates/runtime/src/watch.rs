//! A watch of a folder in an instance. It holds no thread, and does not keep the instance alive or busy.

use std::future::poll_fn;
use std::sync::Arc;

use rustix::io::Errno;
use shutfast_api::text::quoted;
use shutfast_api::{Cause, Code, Error};
use shutfast_protocol::{
    HostMessage, MAX_WATCHED_FOLDERS, MAX_WATCHES, WatchCommand, WatchEvent, WatchId, WatchTarget,
    WatchedChange,
};

use crate::instance::Instance;
use crate::link::GuestLink;

/// The watch ends when this is dropped.
pub struct Watch {
    id: WatchId,
    link: Arc<GuestLink>,
    subject: String,
}

pub enum WatchReport {
    Change(Box<WatchedChange>),
    /// Some changes were lost here.
    Overflow,
}

impl Watch {
    /// A relative path is taken from the workspace. Await [`Self::started`] next.
    pub fn begin(instance: &Instance, mut target: WatchTarget) -> Result<Self, Error> {
        let link = instance.link.clone();
        let Some(id) = link.watches.lock().add() else {
            let message = format!("the sandbox is at its limit of {MAX_WATCHES} watches");
            return Err(Error::new(
                Code::QuotaExceeded,
                message,
                "end one, or watch a folder above them",
            ));
        };
        let subject = quoted(&target.path.to_string_lossy());
        target.path = instance.layout.workspace.join(&target.path).into();
        link.send(id, &HostMessage::Watch(WatchCommand::Begin(target)));
        Ok(Self { id, link, subject })
    }

    /// Waits until every later change will be reported.
    pub async fn started(&mut self) -> Result<(), Error> {
        self.next_event().await.map(drop)
    }

    /// Waits for the next report. An error ends the watch. Nothing is lost if the wait is given up.
    pub async fn next(&mut self) -> Result<WatchReport, Error> {
        match self.next_event().await {
            Ok(WatchEvent::Changed(change)) => Ok(WatchReport::Change(change)),
            Ok(_) => Ok(WatchReport::Overflow),
            Err(error) if error.code == Code::NotFound => {
                let message = format!(
                    "{} was removed or moved, which ended its watch",
                    self.subject
                );
                Err(Error { message, ..error })
            }
            Err(error) => Err(error),
        }
    }

    pub fn has_instance_ended(&self) -> bool {
        self.link.watches.lock().is_closed()
    }

    async fn next_event(&self) -> Result<WatchEvent, Error> {
        let event = poll_fn(|context| {
            self.link
                .watches
                .lock()
                .poll_event(self.id, context.waker())
        });
        match event.await {
            Some(WatchEvent::Failed { errno }) => Err(self.failure(errno)),
            Some(event) => Ok(event),
            None => Err(Error::new(
                Code::SandboxLost,
                "the sandbox was stopped or removed, which ended the watch",
                "watch again, if the sandbox still exists",
            )),
        }
    }

    /// The number comes from the guest, and so may be anything.
    fn failure(&self, errno: i32) -> Error {
        let error = std::io::Error::from_raw_os_error(errno);
        let mut cause = error.to_string();
        let (code, remedy) = match Errno::from_io_error(&error) {
            Some(Errno::NOENT) => (Code::NotFound, "create the folder, and watch it then"),
            Some(Errno::ACCESS | Errno::PERM) => (
                Code::Denied,
                "name a folder that the sandbox's own code can list",
            ),
            Some(Errno::NOSPC) => {
                cause = format!(
                    "a sandbox's watches cover at most {MAX_WATCHED_FOLDERS} folders, and no more than the host's fs.inotify.max_user_watches"
                );
                (Code::TooLarge, "watch a smaller folder")
            }
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => (
                Code::QuotaExceeded,
                "end another watch, or have the operator raise fs.inotify.max_user_instances",
            ),
            _ => (Code::InvalidRequest, "name a folder"),
        };
        Error::new(
            code,
            format!("{} cannot be watched: {cause}", self.subject),
            remedy,
        )
        .caused_by(Cause::FileOperation { errno })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.link.watches.lock().remove(self.id);
        self.link
            .send(self.id, &HostMessage::Watch(WatchCommand::End));
    }
}
