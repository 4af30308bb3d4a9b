//! A run that needs approval: how it is put to a person, and how it starts once it is approved.

use serde_json::{Value, json};
use shutfast_api::{Code, Error, Size, Time};
use shutfast_policy::ApprovalStatus;
use shutfast_runtime::Judged;
use shutfast_runtime::run::Plan;
use shutfast_store::{Approval, Question, Token, digest, new_id};

use crate::approvals::{Due, VoidReason, profile_binding};
use crate::errors::log_error;
use crate::handle::RunHandle;
use crate::planning::Placement;
use crate::request::RunRequest;
use crate::runs::Ended;
use crate::service::Service;

const MAX_REQUEST_BYTES: usize = 8 << 20;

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

impl Service {
    pub(crate) fn request_approval(
        &self,
        handle: &RunHandle,
        request: &RunRequest,
        placement: &Placement,
        judged: Judged,
    ) -> Result<Approval, Error> {
        let now = Time::now();
        let decision = judged.decision.clone();
        let outline = judged.outline();
        // No one is asked about a request that could not run. The plan itself is thrown away.
        placement.plan(judged.admit(|_| Ok(()))?)?;
        let stored_request = to_stored(request)?;
        let profile = &placement.profile;
        let is_persistent = placement.lasting.is_some();
        let id = new_id("apr")?;
        let approval = Approval {
            run: handle.id().into(),
            status: ApprovalStatus::Pending,
            tenant: handle.who.tenant.clone(),
            asked_by: handle.who.id.clone(),
            created_at: now,
            expires_at: now.plus(self.settings().config.server.approval_timeout),
            decided_at: None,
            decided_by: None,
            note: None,
            question: Question {
                source: request.source.clone(),
                reason: decision.reason,
                outline,
                findings: json!(decision.findings),
                sandbox: handle.summary.sandbox.clone(),
                profile: profile.name.clone(),
                limits: placement.limits,
                enforcement: profile.proved.enforcement_of(is_persistent).clone(),
                policy_digest: placement.policy.digest(),
                request_digest: request_digest(handle, &stored_request),
            },
            request: Some(stored_request),
            binding: profile_binding(&id, profile),
            settled: false,
            id,
        };
        self.approvals.add(&approval)?;
        Ok(approval)
    }

    /// Ends a run, or withdraws one that is waiting for approval.
    pub fn cancel(&self, who: &Token, run: &str) -> Result<(), Error> {
        self.approvals.withdraw(who, run)?;
        if let Some(run) = self.running(who, run) {
            run.cancel();
        }
        Ok(())
    }

    /// Returns `None` if the run gave no result. Its caller hears why from [`Self::find_run`].
    pub fn execute_approved(&self, due: Due) -> Option<Ended> {
        let Due {
            approval,
            handle,
            permit,
        } = due;
        match self.start_approved(&approval, &handle) {
            // An error has been recorded as the run's answer.
            Ok((placement, plan)) => {
                return self
                    .complete(&handle, placement, plan, permit, &mut ())
                    .ok();
            }
            Err(NotStarted::AlreadySettled) => {}
            Err(NotStarted::StoreFailed(error)) => log_error(&error),
            Err(NotStarted::Void(reason)) => self.approvals.void(&approval, reason),
        }
        self.runs.lock().remove(handle.id());
        None
    }

    /// The stored request takes the whole path again, and must come to just what was approved.
    fn start_approved(
        &self,
        id: &str,
        handle: &RunHandle,
    ) -> Result<(Placement, Plan), NotStarted> {
        let approval = self.store.approval(id, None)?;
        let request = approved_request(approval.request, &approval.question, handle)?;
        let (mut placement, judged) = self.place(handle, &request)?;
        if profile_binding(id, &placement.profile) != approval.binding {
            return Err(NotStarted::Void(VoidReason::PolicyChanged));
        }
        // The person saw all of the run's input, so no more may be sent.
        placement.open_stdin = false;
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

fn to_stored(request: &RunRequest) -> Result<Value, Error> {
    let mut stored = json!(request);
    remove_null_fields(&mut stored);
    if stored.to_string().len() > MAX_REQUEST_BYTES {
        return Err(Error::new(
            Code::TooLarge,
            format!(
                "a request that needs approval is over {}",
                Size(MAX_REQUEST_BYTES as u64)
            ),
            "upload the data to a lasting sandbox first",
        ));
    }
    Ok(stored)
}

/// Fails unless the stored request is still the one that the person was asked about.
fn approved_request(
    stored: Option<Value>,
    question: &Question,
    handle: &RunHandle,
) -> Result<RunRequest, NotStarted> {
    let changed = || NotStarted::Void(VoidReason::Refused(Code::Conflict));
    let stored = stored.ok_or_else(changed)?;
    if request_digest(handle, &stored) != question.request_digest {
        return Err(changed());
    }
    // The parser's message is dropped, since it may quote the request.
    serde_json::from_value(stored).map_err(|_| changed())
}

fn request_digest(handle: &RunHandle, request: &Value) -> String {
    digest(json!([handle.who.tenant, handle.summary.sandbox, request]).to_string())
}

fn remove_null_fields(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_null_fields);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_null_fields),
        _ => {}
    }
}
