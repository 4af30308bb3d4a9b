//! Starts a run that a person has approved.

use shutfast_api::{Code, Error};
use shutfast_runtime::RunPlan;

use crate::approval_requests::approved_request;
use crate::approvals::{DueRun, VoidReason, profile_binding};
use crate::errors::log_error;
use crate::handle::RunHandle;
use crate::placement::Placement;
use crate::runs::{Ended, Runs};

/// Why an approved run did not start.
enum NotStarted {
    /// Someone withdrew or voided the approval first.
    AlreadySettled,
    /// The store failed. The approval stands, and the run is tried again later.
    StoreFailed(Error),
    Void(VoidReason),
}

impl From<Error> for NotStarted {
    fn from(error: Error) -> Self {
        match error.code {
            Code::AuditUnavailable => Self::StoreFailed(error),
            code => Self::Void(VoidReason::Refused(code)),
        }
    }
}

impl Runs {
    /// Returns `None` if the run gave no result. Its caller hears why from [`Self::find`].
    ///
    /// The future must be polled as that of [`Self::run`] is.
    pub async fn run_approved(&self, due: DueRun) -> Option<Ended> {
        let DueRun {
            approval,
            handle,
            permit,
        } = due;
        handle.note_approval();
        match self.start_approved(&approval, &handle) {
            Ok((placement, plan)) => {
                let ended = self
                    .run_and_record(&handle, placement, plan, permit, &mut ())
                    .await;
                let ending = ended.as_ref().map(|ended| (&ended.result).into());
                handle.feed.end(ending.map_err(Error::clone));
                // An error has been recorded as the run's answer.
                return ended.ok();
            }
            Err(NotStarted::AlreadySettled) => {}
            Err(NotStarted::StoreFailed(error)) => log_error(&error),
            Err(NotStarted::Void(reason)) => self.approvals.void(&approval, reason),
        }
        self.table.lock().remove(handle.id());
        handle.feed.end(Err(Error::new(
            Code::Conflict,
            "the approved run did not start",
            "get the run by its id, which says why",
        )));
        None
    }

    /// The stored request takes the whole path again, and must come to just what was approved.
    fn start_approved(
        &self,
        id: &str,
        handle: &RunHandle,
    ) -> Result<(Placement, RunPlan), NotStarted> {
        let approval = self.store.approval(id, None)?;
        let request = approved_request(approval.request, &approval.question, handle)
            .map_err(NotStarted::Void)?;
        let (mut placement, judged) = self.place(handle, &request)?;
        if profile_binding(id, &placement.profile) != approval.binding {
            return Err(NotStarted::Void(VoidReason::PolicyChanged));
        }
        // The person saw all of the run's input, so no more may be sent.
        placement.input.open_stdin = false;
        if let Some(details) = placement.details.as_object_mut() {
            details.remove("open_stdin");
        }
        placement.details["approval"] = id.into();
        let plan = placement.plan(judged.admit(|_| Ok(()))?)?;
        if !self
            .store
            .start_approved_run(id, handle.who.actor(), &placement.details)?
        {
            return Err(NotStarted::AlreadySettled);
        }
        Ok((placement, plan))
    }
}
