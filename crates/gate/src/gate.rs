//! The gate: an operator's settings, checked once and then applied to requests.

use shutfast_policy::text::quoted;
use shutfast_policy::{Code, GateSettings, Language, Preset, Refusal, Verdict};

use crate::Decision;
use crate::inspection::Inspection;
use crate::rule::Rule;

pub const NO_SHELL: &str = "the gate forbids shells (`shell = false`)";
pub const FORK_BOMB: &str = "matches the destructive preset's rule against fork bombs";

const DESTRUCTIVE: &str = "rm -r, find -delete, mkfs*, mke2fs, mkswap, wipefs, dd of=/dev/*, dd if=/dev/sd*, \
    dd if=/dev/vd*, dd if=/dev/xvd*, dd if=/dev/nvme*, dd if=/dev/mem, shutdown, reboot, halt, poweroff, \
    init 0, init 6, telinit, systemctl poweroff, systemctl reboot, systemctl halt, systemctl kexec, \
    systemctl suspend, systemctl hibernate, sudo, doas, su, pkexec, kill -9, pkill -9, killall, killall5";

/// Under `/dev`, but no storage device.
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

/// Decides whether code may be tried. It confines nothing.
#[derive(Debug)]
pub struct Gate {
    sources: Vec<String>,
    languages: Option<Vec<Language>>,
    pub(crate) default: Verdict,
    pub(crate) deny: Vec<Rule>,
    pub(crate) ask: Vec<Rule>,
    pub(crate) allow: Vec<Rule>,
    pub(crate) destructive: bool,
    pub(crate) shell: bool,
}

impl Gate {
    pub fn new(settings: &GateSettings) -> Result<Self, Refusal> {
        let listed = |texts: &Option<Vec<String>>, kind| {
            texts.iter().flatten().map(|text| rule(text, kind)).collect::<Result<Vec<_>, _>>()
        };
        let destructive = settings.presets.iter().flatten().any(|preset| *preset == Preset::Destructive);
        let mut deny = listed(&settings.deny, "deny")?;
        if destructive {
            for text in DESTRUCTIVE.split(", ") {
                let mut rule = rule(text, "destructive preset's")?;
                if text == "dd of=/dev/*" {
                    rule.spares = HARMLESS_OUTPUTS;
                }
                deny.push(rule);
            }
        }
        Ok(Self {
            sources: settings.sources.clone().unwrap_or_default(),
            languages: settings.languages.clone(),
            default: settings.default.unwrap_or(Verdict::Allow),
            deny,
            ask: listed(&settings.ask, "ask")?,
            allow: listed(&settings.allow, "allow")?,
            destructive,
            shell: settings.shell.unwrap_or(true),
        })
    }

    /// Whether messages from this sender may run.
    pub fn source(&self, source: &str) -> Result<(), Refusal> {
        if self.sources.iter().any(|listed| listed == source || listed == "*") {
            return Ok(());
        }
        Err(Refusal::new(
            Code::Denied,
            format!("nothing ran: the source {} is not listed", quoted(source)),
            "to run its messages, add it to `gate.sources` in the config file",
        ))
    }

    /// Judges a program and its arguments, given with no shell.
    pub fn command(&self, argv: &[String]) -> Decision {
        if self.shell && !self.has_rules() {
            return self.by_default();
        }
        Inspection::new(self, self.by_default()).of_argv(argv)
    }

    /// Judges source code. Only shell code is read.
    pub fn code(&self, language: Language, code: &str) -> Decision {
        if self.languages.as_ref().is_some_and(|listed| !listed.contains(&language)) {
            return Decision::new(Verdict::Deny, format!("{language} is not among the gate's `languages`"));
        }
        match language {
            Language::Bash | Language::Sh if !self.shell => Decision::new(Verdict::Deny, NO_SHELL),
            Language::Bash | Language::Sh if self.has_rules() => {
                Inspection::new(self, self.by_default()).of_script(language, code)
            }
            _ => self.by_default(),
        }
    }

    /// Judges the names of a request's variables. Ordinary ones are allowed whatever the default
    /// is, so that joining this to another decision with `and` adds only objections.
    pub fn environment(&self, names: &[&str]) -> Decision {
        let ordinary = Decision::new(Verdict::Allow, "no rule objects to the environment");
        Inspection::new(self, ordinary).of_environment(names)
    }

    pub fn has_rules(&self) -> bool {
        !(self.deny.is_empty() && self.ask.is_empty() && self.allow.is_empty())
    }

    pub(crate) fn default_reason(&self) -> &'static str {
        match self.default {
            Verdict::Allow => "no rule matches, and the default is allow",
            Verdict::Ask => "no rule matches, and the default is ask",
            Verdict::Deny => "no rule matches, and the default is deny",
        }
    }

    fn by_default(&self) -> Decision {
        Decision::new(self.default, self.default_reason())
    }
}

fn rule(text: &str, kind: &str) -> Result<Rule, Refusal> {
    let name = format!("the {kind} rule {}", quoted(text));
    Rule::new(text, format!("matches {name}")).map_err(|fault| {
        Refusal::invalid(
            format!("{name} {fault}"),
            "write one program, then any flags and words, as in `rm -r`, `git push` or `dd of=/dev/*`",
        )
    })
}
