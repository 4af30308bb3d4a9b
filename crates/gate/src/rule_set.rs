//! An operator's command rules, with the preset's.

use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_policy::{GateSettings, Preset, Verdict};

use crate::decision::Decision;
use crate::rule::CommandRule;

pub const NO_SHELL: &str = "the gate forbids shells (`shell = false`)";
pub const FORK_BOMB: &str = "matches the destructive preset's rule against fork bombs";

const DESTRUCTIVE: &str = "rm -r, find -delete, mkfs*, mke2fs, mkswap, wipefs, dd of=/dev/*, dd if=/dev/sd*, \
    dd if=/dev/vd*, dd if=/dev/xvd*, dd if=/dev/nvme*, dd if=/dev/mem, shutdown, reboot, halt, poweroff, \
    init 0, init 6, telinit, systemctl poweroff, systemctl reboot, systemctl halt, systemctl kexec, \
    systemctl suspend, systemctl hibernate, sudo, doas, su, pkexec, kill -9, pkill -9, killall, killall5";

/// Outputs of `dd` that are under `/dev`, but are no storage device.
const HARMLESS_OUTPUTS: &[&str] = &[
    "of=/dev/null",
    "of=/dev/zero",
    "of=/dev/stdout",
    "of=/dev/stderr",
    "of=/dev/fd/1",
    "of=/dev/fd/2",
    "of=/dev/tty",
    "of=/dev/shm/*",
];

#[derive(Debug)]
pub struct RuleSet {
    pub default: Verdict,
    pub deny: Vec<CommandRule>,
    pub ask: Vec<CommandRule>,
    pub allow: Vec<CommandRule>,
    pub destructive: bool,
    pub shell: bool,
}

impl RuleSet {
    pub fn new(settings: &GateSettings) -> Result<Self, Error> {
        let listed = |texts: &Option<Vec<String>>, kind| {
            texts
                .as_deref()
                .unwrap_or_default()
                .iter()
                .map(|text| rule(text, kind))
                .collect::<Result<Vec<_>, _>>()
        };
        let destructive = settings
            .presets
            .as_ref()
            .is_some_and(|presets| presets.contains(&Preset::Destructive));
        let mut deny = listed(&settings.deny, "deny")?;
        if destructive {
            for text in DESTRUCTIVE.split(", ") {
                let mut rule = rule(text, "destructive preset's")?;
                if text == "dd of=/dev/*" {
                    rule.exceptions = HARMLESS_OUTPUTS;
                }
                deny.push(rule);
            }
        }
        Ok(Self {
            default: settings.default.unwrap_or(Verdict::Allow),
            deny,
            ask: listed(&settings.ask, "ask")?,
            allow: listed(&settings.allow, "allow")?,
            destructive,
            shell: settings.shell.unwrap_or(true),
        })
    }

    pub fn has_rules(&self) -> bool {
        !(self.deny.is_empty() && self.ask.is_empty() && self.allow.is_empty())
    }

    pub fn default_reason(&self) -> &'static str {
        match self.default {
            Verdict::Allow => "no rule matches, and the default is allow",
            Verdict::Ask => "no rule matches, and the default is ask",
            Verdict::Deny => "no rule matches, and the default is deny",
        }
    }

    pub fn by_default(&self) -> Decision {
        Decision::new(self.default, self.default_reason())
    }
}

fn rule(text: &str, kind: &str) -> Result<CommandRule, Error> {
    let name = format!("the {kind} rule {}", quoted(text));
    CommandRule::new(text, format!("matches {name}")).map_err(|fault| {
        Error::invalid(
            format!("{name} {fault}"),
            "write one program, then any flags and words, as in `rm -r`, `git push` or `dd of=/dev/*`",
        )
    })
}
