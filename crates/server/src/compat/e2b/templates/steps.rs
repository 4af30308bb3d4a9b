//! What a client asks to have built, and the checks that it passes before the build starts.

use serde::Deserialize;
use serde_json::Value;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_policy::check_variable;
use shutfast_service::check_path;

const MAX_STEPS: usize = 1000;
/// Of a start command and a ready command together. Each sandbox's record holds them.
const MAX_START_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct BuildRequest {
    pub from_image: Option<String>,
    pub from_template: Option<String>,
    from_image_registry: Option<Value>,
    #[serde(default)]
    steps: Vec<RequestedStep>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RequestedStep {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
}

pub(super) enum BuildStep {
    Run {
        script: String,
        user: Option<String>,
    },
    Copy(CopyStep),
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

pub(super) struct CopyStep {
    /// A path or a pattern, in the client's own folder.
    pub source: String,
    pub target: String,
    /// In octal.
    pub mode: Option<String>,
    pub upload: String,
}

impl BuildRequest {
    pub fn checked_steps(&self) -> Result<Vec<BuildStep>, Error> {
        if self.from_image.is_some() == self.from_template.is_some() {
            let message = "a build needs exactly one of `fromImage` and `fromTemplate`";
            return Err(Error::invalid(message, "give one"));
        }
        if self.from_image_registry.is_some() {
            return Err(Error::invalid(
                "shutfast takes no login for a registry with a build",
                "have the operator put it in the tenant's `registries.logins`",
            ));
        }
        let commands = self.start_cmd.iter().chain(&self.ready_cmd);
        if self.steps.len() > MAX_STEPS
            || commands.map(String::len).sum::<usize>() > MAX_START_BYTES
        {
            let message =
                format!("a build may have {MAX_STEPS} steps, and 64K of start and ready commands");
            return Err(Error::new(
                Code::TooLarge,
                message,
                "copy a script, and run that",
            ));
        }
        let numbered = self.steps.iter().zip(1..);
        let checked = numbered.map(|(step, number): (_, usize)| {
            step.checked().map_err(|error| Error {
                message: format!("step {number}: {}", error.message),
                ..error
            })
        });
        checked.collect()
    }
}

impl RequestedStep {
    fn checked(&self) -> Result<BuildStep, Error> {
        let path = |text: &String| check_path(text.clone().into_bytes()).map(|_| text.clone());
        let optional = |index: usize| {
            self.args
                .get(index)
                .filter(|text| !text.is_empty())
                .cloned()
        };
        Ok(
            match (
                self.kind.to_uppercase().as_str(),
                &self.args[..],
                &self.files_hash,
            ) {
                ("RUN", [script] | [script, _], _) => BuildStep::Run {
                    script: script.clone(),
                    user: optional(1),
                },
                ("COPY", [source, target, ..], Some(upload)) => BuildStep::Copy(CopyStep {
                    source: path(source)?,
                    target: path(target)?,
                    mode: optional(3).map(checked_mode).transpose()?,
                    upload: upload.clone(),
                }),
                ("ENV", words, _) if words.len() % 2 == 0 => {
                    let mut pairs = Vec::new();
                    for pair in words.chunks(2) {
                        check_variable(&pair[0], &pair[1])?;
                        pairs.push((pair[0].clone(), pair[1].clone()));
                    }
                    BuildStep::Env(pairs)
                }
                ("WORKDIR", [folder], _) => BuildStep::Workdir(path(folder)?),
                ("USER", [name, ..], _) => BuildStep::User(name.clone()),
                _ => {
                    return Err(Error::invalid(
                        format!(
                            "{} with {} arguments is not a step",
                            quoted(&self.kind),
                            self.args.len()
                        ),
                        "use RUN, COPY with a `filesHash`, ENV, WORKDIR or USER, as E2B's clients send them",
                    ));
                }
            },
        )
    }
}

fn checked_mode(mode: String) -> Result<String, Error> {
    Ok(format!("{:o}", shutfast_service::parse_mode(&mode)?))
}

impl BuildStep {
    /// For the log. It has no variable's value, since that may be a secret.
    pub fn title(&self) -> String {
        match self {
            Self::Run { script, .. } => format!("RUN {script}"),
            Self::Copy(copy) => format!("COPY {} {}", copy.source, copy.target),
            Self::Env(pairs) => {
                let names: Vec<_> = pairs.iter().map(|(name, _)| name.as_str()).collect();
                format!("ENV {}", names.join(" "))
            }
            Self::Workdir(folder) => format!("WORKDIR {folder}"),
            Self::User(name) => format!("USER {name}"),
        }
    }
}
