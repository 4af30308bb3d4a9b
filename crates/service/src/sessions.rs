//! Lasting sandboxes as borrowed protocols want them: found by name, with limits clamped and not refused.

use shutfast_api::{Code, Error, HumanDuration, Time};
use shutfast_policy::LimitChanges;
use shutfast_store::{Label, Lifetime, Token};

use crate::Service;
use crate::request::NewSandbox;
use crate::sandboxes::SandboxInfo;

const MAX_NAME_BYTES: usize = 1024;

impl Service {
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
        let settings = self.settings();
        let (server, wished) = (&settings.config.server, asked.limits.unwrap_or_default());
        let most = settings
            .profile(&who.tenant, asked.profile.as_deref())?
            .policy
            .limits;
        let limits = LimitChanges {
            memory: wished.memory.map(|memory| memory.min(most.memory)),
            // AstrBot always asks, and only a profile that sets it has proved that this host can hold it.
            cpus: wished
                .cpus
                .zip(most.cpus)
                .map(|(wished, most)| wished.min(most)),
            ..LimitChanges::default()
        };
        let clamped = NewSandbox {
            limits: Some(limits),
            ttl: asked.ttl.map(|ttl| ttl.min(server.sandbox_ttl)),
            idle: asked.idle.map(|idle| idle.min(server.sandbox_idle)),
            ..asked
        };
        self.create(who, clamped, Some(label))
    }

    pub fn session(&self, who: &Token, protocol: &str, name: &str) -> Option<SandboxInfo> {
        let found = self
            .sandboxes
            .lock()
            .values()
            .find(|each| each.answers_to(&who.tenant, protocol, name))
            .cloned();
        found.map(|lasting| self.describe(&lasting))
    }

    /// Counts as a use. Adds `more` to its life and sets how long it may idle, as far as the operator allows.
    /// With `idle`, it also lives for at least that long from now.
    pub fn prolong(
        &self,
        who: &Token,
        id: &str,
        more: Option<HumanDuration>,
        idle: Option<HumanDuration>,
    ) -> Result<SandboxInfo, Error> {
        let server = self.server_settings();
        self.change_lifetime(who, id, |old| {
            let now = Time::now();
            let mut wanted = more.map_or(old.expires, |more| old.expires.plus(more));
            if let Some(idle) = idle {
                wanted = wanted.max(now.plus(idle));
            }
            Lifetime {
                expires: wanted.min(now.plus(server.sandbox_ttl)).max(old.expires),
                idle: idle.map_or(old.idle, |idle| idle.min(server.sandbox_idle)),
            }
        })
    }
}
