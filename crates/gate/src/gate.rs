//! The gate: an operator's settings, checked once and then applied to requests.

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Language};
use shutfast_policy::{GateSettings, Verdict};

use crate::checker::RuleChecker;
use crate::decision::Decision;
use crate::rule_set::{NO_SHELL, RuleSet};

/// Decides whether code may be tried. It confines nothing.
#[derive(Debug)]
pub struct Gate {
    sources: Vec<String>,
    languages: Option<Vec<Language>>,
    rules: RuleSet,
}

impl Gate {
    pub fn new(settings: &GateSettings) -> Result<Self, Error> {
        Ok(Self {
            sources: settings.sources.clone().unwrap_or_default(),
            languages: settings.languages.clone(),
            rules: RuleSet::new(settings)?,
        })
    }

    /// Whether messages from this sender may run.
    pub fn source(&self, source: &str) -> Result<(), Error> {
        if self
            .sources
            .iter()
            .any(|listed| listed == source || listed == "*")
        {
            return Ok(());
        }
        Err(Error::new(
            Code::Denied,
            format!("nothing ran: the source {} is not listed", quoted(source)),
            "to run its messages, add it to `gate.sources` in the config file",
        ))
    }

    /// Judges a program and its arguments, given with no shell.
    pub fn command(&self, argv: &[String]) -> Decision {
        if self.rules.shell && !self.has_rules() {
            return self.rules.by_default();
        }
        RuleChecker::new(&self.rules, self.rules.by_default()).of_argv(argv)
    }

    /// Judges source code. Only shell code is read.
    pub fn code(&self, language: Language, code: &str) -> Decision {
        if self
            .languages
            .as_ref()
            .is_some_and(|listed| !listed.contains(&language))
        {
            return Decision::new(
                Verdict::Deny,
                format!("{language} is not among the gate's `languages`"),
            );
        }
        match language {
            Language::Bash | Language::Sh if !self.rules.shell => {
                Decision::new(Verdict::Deny, NO_SHELL)
            }
            Language::Bash | Language::Sh if self.has_rules() => {
                RuleChecker::new(&self.rules, self.rules.by_default()).of_script(language, code)
            }
            _ => self.rules.by_default(),
        }
    }

    /// Judges the names of a request's variables. Ordinary ones are allowed whatever the default
    /// is, so that joining this to another decision with `and` adds only objections.
    pub fn environment(&self, names: &[&str]) -> Decision {
        let ordinary = Decision::new(Verdict::Allow, "no rule objects to the environment");
        RuleChecker::new(&self.rules, ordinary).of_environment(names)
    }

    pub fn has_rules(&self) -> bool {
        self.rules.has_rules()
    }
}
