//! From a tenant's request to a run that is ready to be recorded: its policy, and the gate's decision.

use std::sync::Arc;

use serde_json::{Value, json};
use shutfast_api::{Code, Error, HumanDuration};
use shutfast_policy::{LimitChanges, Limits, Policy};
use shutfast_runtime::{Admitted, ExecMode, Judged, Lifetime, RunData, RunPlan};
use shutfast_store::KeptCode;

use crate::handle::RunHandle;
use crate::ledger::Pace;
use crate::profile::Profile;
use crate::request::RunRequest;
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;
use crate::settings::VerifiedSettings;
use crate::shell_request::ShellRequest;
use crate::widening::allows_all_of;

/// Where a run would go, under which policy, and what it brings.
pub(crate) struct Placement {
    /// The persistent sandbox, unless the run is one-shot.
    pub sandbox: Option<Arc<Sandbox>>,
    pub profile: Arc<Profile>,
    pub policy: Policy,
    /// The policy's limits, with the run's own time and output limits.
    pub limits: Limits,
    /// The image that a one-shot run named, in its full form, unless that is the profile's own.
    pub image: Option<String>,
    mode: ExecMode,
    shell: Option<ShellRequest>,
    pub pace: Option<Pace>,
    pub input: RunData,
    /// What the audit log says of the run.
    pub details: Value,
    /// The code to store with the run, if the server keeps code.
    pub code: Option<KeptCode>,
}

impl Placement {
    /// Finds the request's sandbox, profile and limits, checks the request, and puts it before the gate.
    pub fn new(
        settings: &VerifiedSettings,
        sandboxes: &Sandboxes,
        handle: &RunHandle,
        request: &RunRequest,
    ) -> Result<(Self, Judged), Error> {
        let who = &handle.who;
        let asked = request.limits.unwrap_or_default();
        let sandbox = match &handle.summary.sandbox {
            Some(id) => Some(sandboxes.find(who, id)?),
            None => None,
        };
        let (profile, policy) = match &sandbox {
            Some(sandbox) => sandbox.policy(settings)?,
            None => {
                let profile = settings.profile(&who.tenant, request.profile.as_deref())?;
                let policy = profile.with(profile.policy.limits.narrowed(asked)?);
                (profile, policy.in_image(request.image.as_deref())?)
            }
        };
        let mut limits = policy.limits;
        let mut mode = ExecMode::Process;
        if let Some(sandbox) = &sandbox {
            sandbox.check_usable()?;
            if handle.is_background() {
                limits.timeout = settings.config.server.background_timeout;
                check_background_timeout(asked.timeout, limits.timeout)?;
            }
            limits = limits.narrowed(asked)?;
            check_sandbox_unchanged(request, &profile, &policy)?;
            mode = request.mode_in_sandbox();
        }

        let shell = ShellRequest::of(request, &policy, sandbox.is_some())?;
        request.check_mode(mode)?;
        let (work, input) = request.decode(&policy)?;
        if let Some(source) = &request.source {
            who.check_claim(source)?;
        }
        let mut judged = Judged::new(&profile.gate, request.extra_gate.as_ref(), work)?;
        if profile.asks_for_everything() {
            judged.ask_anyway("it would run on the host, unconfined");
        }

        let (kind, code_digest) = request.identify();
        let mut details = json!({
            "run": handle.id(),
            "sandbox": handle.summary.sandbox,
            "source": request.source,
            "kind": kind,
            "code_digest": code_digest,
            "profile": profile.name,
            "image": policy.image,
            "policy_digest": policy.digest(),
        });
        // What is sent to such a run later passes no gate, so the log says which runs could be sent any.
        if input.open_stdin {
            details["open_stdin"] = true.into();
        }
        if request.terminal.is_some() {
            details["terminal"] = true.into();
        }
        if let Some(name) = &request.shell {
            details["shell"] = name.as_str().into();
        }
        handle.note_launch(request.launch());
        let is_named = sandbox.is_none() && policy.image != profile.policy.image;
        let image = policy.image.clone().filter(|_| is_named);
        let placement = Self {
            sandbox,
            profile,
            policy,
            limits,
            image,
            mode,
            shell,
            pace: (request.paced == Some(true)).then_some(request.pace),
            input,
            details,
            code: settings
                .config
                .server
                .keep_code
                .then(|| request.code_to_keep()),
        };
        Ok((placement, judged))
    }

    /// Fails if a reload has withdrawn anything from the profile since the run was placed.
    pub fn check_still_allowed(
        &self,
        settings: &VerifiedSettings,
        tenant: &str,
    ) -> Result<(), Error> {
        let profile = settings.profile(tenant, Some(&self.profile.name))?;
        if Arc::ptr_eq(&profile, &self.profile) {
            return Ok(());
        }
        let in_image = |profile: &Profile| profile.policy.clone().in_image(self.image.as_deref());
        if allows_all_of(&in_image(&profile)?, &in_image(&self.profile)?) {
            return Ok(());
        }
        let message = "nothing ran: the run's profile was changed while it waited";
        Err(Error::new(Code::Conflict, message, "send it again"))
    }

    pub fn plan(&self, admitted: Admitted) -> Result<RunPlan, Error> {
        let lifetime = match self.sandbox {
            Some(_) => Lifetime::Persistent,
            None => Lifetime::OneShot,
        };
        let tools = self.profile.tools_for(&self.policy);
        let mut plan = RunPlan::for_tenant(
            admitted,
            &self.policy,
            tools,
            self.limits,
            lifetime,
            self.mode,
        )?;
        if let Some((shell, sandbox)) = self.shell.as_ref().zip(self.sandbox.as_ref()) {
            plan.shell = Some(shell.plan(sandbox)?);
        }
        Ok(plan)
    }
}

/// Refuses a run that asks for something that was fixed when its sandbox was created.
fn check_sandbox_unchanged(
    request: &RunRequest,
    profile: &Profile,
    policy: &Policy,
) -> Result<(), Error> {
    let fixed = LimitChanges {
        timeout: None,
        output: None,
        cpu_time: None,
        ..request.limits.unwrap_or_default()
    };
    let mut limits = policy.limits.clamped(fixed);
    // Repeating the default disk limit changes nothing, unless there are grants for it to cover.
    let has_write_grants = policy.workspace.is_some() || !policy.write.is_empty();
    if !has_write_grants && !policy.limits.is_disk_set {
        limits.is_disk_set = false;
    }
    let named_profile = request.profile.as_ref().unwrap_or(&profile.name);
    let named_image = policy.clone().in_image(request.image.as_deref());
    let keeps_image = named_image.is_ok_and(|named| named.image == policy.image);
    if limits != policy.limits || *named_profile != profile.name || !keeps_image {
        return Err(Error::invalid(
            "a run cannot change its sandbox's image or profile, or its limits other than timeout, cpu_time and output",
            "set them when you create the sandbox",
        ));
    }
    Ok(())
}

fn check_background_timeout(asked: Option<HumanDuration>, max: HumanDuration) -> Result<(), Error> {
    if asked.is_none_or(|asked| asked <= max) {
        return Ok(());
    }
    Err(Error::invalid(
        format!("a background run may have a timeout of at most {max}"),
        "ask for less, or have the operator raise server.background_timeout",
    ))
}
