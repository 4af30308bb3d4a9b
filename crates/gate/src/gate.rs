//! The gate: an operator's settings, checked once and then applied to requests.

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Language};
use shutfast_policy::{GateSettings, Verdict};

use crate::checker::RuleChecker;
use crate::decision::Decision;
use crate::notebook::NotebookCode;
use crate::rule_set::{NO_SHELL, RuleSet};
use crate::variables::ArithmeticTracker;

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
        match language {
            Language::Bash | Language::Sh => self.scripts(&[(language, code)]),
            _ => self
                .refusal_of(language)
                .unwrap_or_else(|| self.rules.by_default()),
        }
    }

    /// Judges Python code that has a notebook's syntax. Its shell code is judged as it would be on its own.
    pub fn notebook(&self, code: &NotebookCode) -> Decision {
        let scripts = code.scripts.iter();
        let scripts: Vec<_> = scripts.map(|(shell, text)| (*shell, &**text)).collect();
        let variables: Vec<_> = code.variables.iter().map(String::as_str).collect();
        self.scripts(&scripts)
            .and(self.code(Language::Python, ""))
            .and(self.environment(&variables))
    }

    fn scripts(&self, scripts: &[(Language, &str)]) -> Decision {
        let mut shells = scripts.iter().map(|(shell, _)| *shell);
        if let Some(refusal) = shells.find_map(|shell| self.refusal_of(shell)) {
            return refusal;
        }
        if !self.has_rules() {
            return self.rules.by_default();
        }
        RuleChecker::new(&self.rules, self.rules.by_default()).of_scripts(scripts)
    }

    /// The denial of all code in this language, if there is one.
    fn refusal_of(&self, language: Language) -> Option<Decision> {
        if let Some(listed) = &self.languages
            && !listed.contains(&language)
        {
            let reason = format!("{language} is not among the gate's `languages`");
            return Some(Decision::new(Verdict::Deny, reason));
        }
        let is_shell = matches!(language, Language::Bash | Language::Sh);
        (is_shell && !self.rules.shell).then(|| Decision::new(Verdict::Deny, NO_SHELL))
    }

    /// Whether shell code could get another verdict than Python does.
    pub fn restricts_shell(&self) -> bool {
        let shells = [Language::Bash, Language::Sh];
        self.has_rules() || shells.iter().any(|shell| self.refusal_of(*shell).is_some())
    }

    /// Judges the names of a request's variables. Ordinary ones are allowed whatever the default
    /// is, so that joining this to another decision with `and` adds only objections.
    pub fn environment(&self, names: &[&str]) -> Decision {
        let ordinary = Decision::new(Verdict::Allow, "no rule objects to the environment");
        RuleChecker::new(&self.rules, ordinary).of_environment(names)
    }

    /// Says which `definitions` a shell may have before it runs the bash `code`, which is judged elsewhere. Each
    /// should only define a variable or a function, and one that holds no command is allowed whatever the default is.
    pub fn allowed_definitions(&self, definitions: &[&str], code: &str) -> Vec<bool> {
        if !self.has_rules() {
            return vec![true; definitions.len()];
        }
        let check = |code: &str| {
            let ordinary = Decision::new(Verdict::Allow, "no rule objects to the definition");
            RuleChecker::new(&self.rules, ordinary)
                .of_scripts_with_arithmetic(&[(Language::Bash, code)])
        };
        let checked: Vec<_> = definitions.iter().map(|each| check(each)).collect();
        // One script could not do arithmetic on text unasked, so its parts cannot do that together either.
        let (_, mut whole) = check(code);
        for (_, arithmetic) in &checked {
            whole.include(arithmetic);
        }
        let is_text_suspect =
            self.rules.default != Verdict::Allow || whole.has_command_in_subscript;
        let is_allowed = |(decision, arithmetic): &(Decision, ArithmeticTracker)| {
            let may_run_code = arithmetic.has_command_in_subscript
                || is_text_suspect && arithmetic.may_run_code_with(&whole);
            decision.verdict == Verdict::Allow && !may_run_code
        };
        checked.iter().map(is_allowed).collect()
    }

    pub fn has_rules(&self) -> bool {
        self.rules.has_rules()
    }
}
