//! From a tenant's request to a run that is ready to be recorded: its policy, and the gate's decision.

use std::sync::Arc;

use serde_json::{Value, json};
use shutfast_api::{Error, HumanDuration};
use shutfast_policy::{LimitChanges, Limits, Policy};
use shutfast_protocol::FileOp;
use shutfast_runtime::outcome::Audience;
use shutfast_runtime::prepare::{Manner, Prepared};
use shutfast_runtime::run::Plan;
use shutfast_runtime::{Admitted, Judged};

use crate::Service;
use crate::handle::RunHandle;
use crate::lasting::Sandbox;
use crate::profiles::Profile;
use crate::request::{Checked, RunRequest};

/// Where a run would go, under what, and what it brings.
pub(crate) struct Placement {
    pub lasting: Option<Arc<Sandbox>>,
    pub profile: Arc<Profile>,
    pub policy: Policy,
    pub limits: Limits,
    manner: Manner,
    pub stdin: Vec<u8>,
    pub open_stdin: bool,
    pub files: Vec<(FileOp, Vec<u8>)>,
    /// For the audit log.
    pub details: Value,
}

impl Placement {
    pub fn plan(&self, admitted: Admitted) -> Result<Plan, Error> {
        let prepare = |step| Prepared::with_tools(&self.profile.tools, &self.policy, step);
        Plan::new(
            admitted,
            prepare,
            self.policy.clone(),
            self.limits,
            self.manner,
            Audience::Tenant,
        )
    }
}

impl Service {
    pub(crate) fn place(
        &self,
        handle: &RunHandle,
        request: &RunRequest,
    ) -> Result<(Placement, Judged), Error> {
        let (who, settings, asked) = (
            &handle.who,
            self.settings(),
            request.limits.unwrap_or_default(),
        );
        let lasting = handle
            .summary
            .sandbox
            .as_deref()
            .map(|id| self.find(who, id))
            .transpose()?;
        let (profile, policy, mut limits, manner);
        if let Some(lasting) = &lasting {
            (profile, policy) = lasting.policy(&settings)?;
            limits = policy.limits.narrowed(asked)?;
            let fixed = LimitChanges {
                timeout: None,
                output: None,
                ..asked
            };
            // Repeating the default disk limit changes nothing, unless there are grants for it to cover.
            let has_write_grants = policy.workspace.is_some() || !policy.write.is_empty();
            let mut changed = policy.limits.clamped(fixed);
            changed.is_disk_set &= has_write_grants || policy.limits.is_disk_set;
            if changed != policy.limits
                || request
                    .profile
                    .as_ref()
                    .is_some_and(|name| *name != profile.name)
            {
                let message = "a run cannot change its sandbox's profile, or its limits other than timeout and output";
                return Err(Error::invalid(
                    message,
                    "set them when you create the sandbox",
                ));
            }
            if handle.is_background() && asked.timeout.is_none() {
                limits.timeout = HumanDuration::MAX;
            }
            manner = if request.is_cell() {
                Manner::Cell
            } else {
                Manner::Shared
            };
        } else {
            profile = settings.profile(&who.tenant, request.profile.as_deref())?;
            limits = profile.policy.limits.narrowed(asked)?;
            (policy, manner) = (profile.with(limits), Manner::Sole);
        }
        let Checked {
            request: checked,
            stdin,
            files,
        } = request.check(&policy)?;
        request
            .source
            .as_deref()
            .map(|source| who.check_claim(source))
            .transpose()?;

        let mut judged = Judged::with_extra(&profile.gate, request.extra_gate.as_ref(), checked)?;
        if profile.asks_for_everything() {
            judged.ask_anyway("it would run on the host, unconfined");
        }

        let (kind, code_digest) = request.identify();
        let details = json!({
            "run": handle.id(), "sandbox": handle.summary.sandbox, "source": request.source, "kind": kind,
            "code_digest": code_digest, "profile": profile.name, "policy_digest": policy.digest(),
        });
        let open_stdin = request.open_stdin == Some(true);
        Ok((
            Placement {
                lasting,
                profile,
                policy,
                limits,
                manner,
                stdin,
                open_stdin,
                files,
                details,
            },
            judged,
        ))
    }
}
