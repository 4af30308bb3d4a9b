//! What the operator tells the gate. The decisions are the gate crate's.

use serde::{Deserialize, Serialize};
use shutfast_api::{Language, named_enum};

named_enum! {
    /// Whether code may be tried. The greater verdict is the stricter.
    Verdict, "verdict" {
        Allow = "allow",
        Ask = "ask",
        Deny = "deny",
    }
}

named_enum! {
    /// A ready-made set of deny rules.
    Preset, "preset" {
        Destructive = "destructive",
    }
}

/// The `gate` table of a profile. A key that is not given is inherited, or takes its default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GateSettings {
    /// Whose messages may run. Default: nobody's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sources: Option<Vec<String>>,
    /// The verdict where no rule matches. Default: allow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<Verdict>,
    /// Commands that never run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deny: Option<Vec<String>>,
    /// Commands that a person must approve.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ask: Option<Vec<String>>,
    /// Commands that run whatever the default is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<String>>,
    /// Ready-made deny rules to add.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub presets: Option<Vec<Preset>>,
    /// Whether shell code and commands that start a shell may run. Default: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shell: Option<bool>,
    /// The languages that code may be given in. Default: all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub languages: Option<Vec<Language>>,
}

impl GateSettings {
    /// These settings on top of `base`: a given key replaces the inherited one.
    pub fn over(self, base: Self) -> Self {
        Self {
            sources: self.sources.or(base.sources),
            default: self.default.or(base.default),
            deny: self.deny.or(base.deny),
            ask: self.ask.or(base.ask),
            allow: self.allow.or(base.allow),
            presets: self.presets.or(base.presets),
            shell: self.shell.or(base.shell),
            languages: self.languages.or(base.languages),
        }
    }
}
