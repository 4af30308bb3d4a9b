//! Puts a run to a person, and keeps its request unchanged until they decide.

use serde_json::{Value, json};
use shutfast_api::{Code, Error, Size, Time};
use shutfast_policy::ApprovalStatus;
use shutfast_runtime::Judged;
use shutfast_store::{Approval, Question, digest, new_id};

use crate::approvals::{Approvals, VoidReason, profile_binding};
use crate::handle::RunHandle;
use crate::placement::Placement;
use crate::request::RunRequest;

const MAX_REQUEST_BYTES: usize = 8 << 20;

impl Approvals {
    /// Stores the request, with all that the person is shown of it.
    pub(crate) fn request(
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
        let is_persistent = placement.sandbox.is_some();
        let id = new_id("apr")?;
        let approval = Approval {
            run: handle.id().into(),
            status: ApprovalStatus::Pending,
            tenant: handle.who.tenant.clone(),
            asked_by: handle.who.id.clone(),
            created_at: now,
            expires_at: now.plus(self.settings.get().config.server.approval_timeout),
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
                image: placement.policy.image.clone(),
                limits: placement.limits,
                enforcement: profile.info.enforcement_of(is_persistent).clone(),
                policy_digest: placement.policy.digest(),
                request_digest: request_digest(handle, &stored_request),
            },
            request: Some(stored_request),
            binding: profile_binding(&id, profile),
            settled: false,
            id,
        };
        self.add(&approval)?;
        Ok(approval)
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
            "upload the data to a persistent sandbox first",
        ));
    }
    Ok(stored)
}

/// Fails unless the stored request is still the one that the person was asked about.
pub(crate) fn approved_request(
    stored: Option<Value>,
    question: &Question,
    handle: &RunHandle,
) -> Result<RunRequest, VoidReason> {
    let changed = || VoidReason::Refused(Code::Conflict);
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
