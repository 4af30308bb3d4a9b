//! Persistent sandboxes as compatibility protocols want them: found by name, and with limits that are
//! clamped instead of refused.

use std::collections::BTreeSet;

use shutfast_api::{Code, Error, HumanDuration};
use shutfast_policy::LimitChanges;
use shutfast_store::{Label, Token};

use crate::request::NewSandbox;
use crate::sandboxes::{SandboxInfo, Sandboxes};

const MAX_NAME_BYTES: usize = 1024;

/// What a request for a background run must keep to.
pub struct BackgroundBounds {
    pub max_timeout: HumanDuration,
    /// The variables that the profile sets, and a request therefore cannot.
    pub fixed_variables: BTreeSet<String>,
}

impl Sandboxes {
    /// Makes the sandbox, unless the tenant has one with this label.
    pub fn open_session(
        &self,
        who: &Token,
        label: Label,
        asked: NewSandbox,
    ) -> Result<SandboxInfo, Error> {
        if label.name.len() > MAX_NAME_BYTES {
            let message = format!("the session's name is over {MAX_NAME_BYTES} bytes");
            return Err(Error::new(Code::TooLarge, message, "use a shorter one"));
        }
        let settings = self.settings.get();
        let server = &settings.config.server;
        let wanted = asked.limits.unwrap_or_default();
        let allowed = settings
            .profile(&who.tenant, asked.profile.as_deref())?
            .policy
            .limits;
        let limits = LimitChanges {
            memory: wanted.memory.map(|memory| memory.min(allowed.memory)),
            // AstrBot always asks for a CPU limit. Only a profile that sets one has verified that this
            // host can enforce it.
            cpus: match (wanted.cpus, allowed.cpus) {
                (Some(wanted), Some(allowed)) => Some(wanted.min(allowed)),
                _ => None,
            },
            ..LimitChanges::default()
        };
        let clamped = NewSandbox {
            limits: Some(limits),
            ttl: asked.ttl.map(|ttl| ttl.min(server.sandbox_ttl)),
            idle: asked.idle.map(|idle| idle.min(server.sandbox_idle)),
            ..asked
        };
        self.create_with_label(who, clamped, Some(label))
    }

    /// The tenant and the id of each sandbox that was made through this protocol, whoever it belongs to.
    pub fn session_ids(&self, protocol: &str) -> Vec<(String, String)> {
        let found = self.matching(|sandbox| {
            let label = sandbox.record.label.as_ref();
            label.is_some_and(|label| label.protocol == protocol)
        });
        let records = found.iter().map(|sandbox| &sandbox.record);
        records
            .map(|record| (record.tenant.clone(), record.id.clone()))
            .collect()
    }

    pub fn background_bounds(&self, who: &Token, id: &str) -> Result<BackgroundBounds, Error> {
        let settings = self.settings.get();
        let (_, policy) = self.find(who, id)?.policy(&settings)?;
        Ok(BackgroundBounds {
            max_timeout: settings.config.server.background_timeout,
            fixed_variables: policy.env.into_keys().collect(),
        })
    }

    pub fn session(&self, who: &Token, protocol: &str, name: &str) -> Option<SandboxInfo> {
        let sandbox = self.find_by_label(who, protocol, name)?;
        Some(self.describe(&sandbox))
    }
}
