//! The tools as a model is told of them.
//!
//! The schemas use only `type`, `properties`, `required`, `description`, `enum` and `items`, with one type to a
//! value. Other keywords, and lists of types, are rejected by some clients and model APIs.

use std::collections::BTreeSet;

use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use serde_json::{Value, json};
use shutfast_api::{Enforcement, Guarantee, HumanDuration, Isolation, Language};
use shutfast_service::SandboxContents;

/// These two keep a description within 1,024 characters, which is all that some model APIs accept.
const MAX_HOST_LIST_BYTES: usize = 160;
const MAX_PACKAGE_LIST_BYTES: usize = 330;
/// The packages that models most often reach for. They are named first, since there may be no room for all.
const POPULAR_PACKAGES: &str = "numpy pandas matplotlib scipy scikit-learn seaborn plotly polars duckdb pyarrow \
    statsmodels sympy pillow openpyxl python-docx python-pptx pypdf reportlab requests httpx beautifulsoup4 lxml \
    pyyaml networkx torch pytest";

pub(super) fn list(contents: &SandboxContents) -> Vec<Tool> {
    let path = field("string", "Relative to the workspace, or absolute.");
    let languages = match &contents.programs {
        Some(programs) => &programs.languages,
        None => Language::ALL,
    };
    let mut language = field("string", "python, unless given.");
    if !languages.is_empty() {
        language["enum"] = json!(languages);
    }
    let timeout = match contents.timeout {
        HumanDuration::MAX => "In seconds. There is no limit unless you give one.".into(),
        HumanDuration(limit) => format!(
            "In seconds. The default and the most is {}.",
            limit.as_secs_f64()
        ),
    };
    let timeout = field("number", &timeout);
    vec![
        tool(
            "run_code",
            describe_run(contents),
            &["code"],
            json!({ "code": field("string", "The source code."), "language": language, "timeout": timeout }),
        ),
        read_only(tool(
            "read_file",
            "Read a file of up to 4 MiB in the sandbox. An image comes as an image.",
            &["path"],
            json!({ "path": path }),
        )),
        tool(
            "write_file",
            "Create or replace a file in the sandbox, making its folders.",
            &["path"],
            json!({
                "path": path,
                "content": field("string", "The text. Give this or content_base64."),
                "content_base64": field("string", "The bytes of a binary file."),
            }),
        ),
        tool(
            "edit_file",
            "Replace exact text in a file in the sandbox. The rest of the file, and its line ends, stay as they are.",
            &["path", "old_string", "new_string"],
            json!({
                "path": path,
                "old_string": field("string", "The text to replace, with its indentation. It must occur once."),
                "new_string": field("string", "The text to put there."),
                "replace_all": field("boolean", "Replace every occurrence."),
            }),
        ),
        read_only(tool(
            "list_files",
            "List a folder in the sandbox.",
            &[],
            json!({ "path": field("string", "The workspace, unless given.") }),
        )),
        tool(
            "install_packages",
            describe_install(&contents.enforcement),
            &["packages"],
            json!({
                "packages": {
                    "type": "array", "items": { "type": "string" },
                    "description": "Names, each with a version if you want one, such as seaborn==0.13.2.",
                },
                "manager": { "type": "string", "enum": ["pip", "npm"], "description": "pip, unless given." },
            }),
        ),
        tool(
            "delete_sandbox",
            "End a sandbox's processes and discard its variables and its own files. Its next use starts afresh.",
            &[],
            json!({}),
        ),
    ]
}

fn field(kind: &str, description: &str) -> Value {
    json!({ "type": kind, "description": description })
}

fn tool(
    name: &'static str,
    description: impl Into<String>,
    required: &[&str],
    mut properties: Value,
) -> Tool {
    properties["sandbox"] = field("string", "Any name, for a sandbox apart from `default`.");
    let mut schema = JsonObject::new();
    schema.insert("type".into(), "object".into());
    schema.insert("properties".into(), properties);
    if !required.is_empty() {
        schema.insert("required".into(), required.into());
    }
    Tool::new(name, description.into(), schema)
        .with_annotations(ToolAnnotations::new().read_only(false))
}

fn read_only(tool: Tool) -> Tool {
    tool.with_annotations(ToolAnnotations::new().read_only(true))
}

fn describe_run(contents: &SandboxContents) -> String {
    let place = if contents.enforcement.isolation == Isolation::None {
        "on the host, with no sandbox"
    } else {
        "in a Linux sandbox"
    };
    let programs = match &contents.programs {
        None => "Its languages and packages are those of its image or server: `pip list` shows Python's.".into(),
        Some(programs) => {
            let languages: Vec<_> = programs.languages.iter().map(|it| it.name()).collect();
            let packages = if programs.languages.contains(&Language::Python) {
                describe_packages(&programs.python_packages)
            } else {
                String::new()
            };
            format!("Languages: {}.{packages}", languages.join(", "))
        }
    };
    let network = describe_network(&contents.enforcement)
        .unwrap_or("There is no network, so nothing can be downloaded or installed.".into());
    format!(
        "Run code {place}, in its workspace. Files stay between calls, and so do Python's variables. Python \
         returns its last expression's value, and charts as images. For a shell command, use the language bash. \
         {network} {programs}"
    )
}

fn describe_packages(installed: &BTreeSet<String>) -> String {
    if installed.is_empty() {
        return " Count only on Python's standard library.".into();
    }
    let popular: Vec<_> = POPULAR_PACKAGES.split_whitespace().collect();
    let mut names: Vec<_> = installed.iter().map(String::as_str).collect();
    names.sort_by_key(|name| {
        popular
            .iter()
            .position(|it| it == name)
            .unwrap_or(usize::MAX)
    });
    format!(
        " Python packages: {}.",
        join_within(&names, MAX_PACKAGE_LIST_BYTES)
    )
}

fn describe_install(enforcement: &Enforcement) -> String {
    let network = describe_network(enforcement).unwrap_or(
        "This fails until the operator allows a package index, since there is no network.".into(),
    );
    format!("Install packages with pip or npm, for later runs in the sandbox. {network}")
}

/// Returns `None` if there is no network.
fn describe_network(enforcement: &Enforcement) -> Option<String> {
    let held = enforcement.guarantees.get(&Guarantee::Network);
    if !held.is_some_and(|held| held.enforced) {
        return Some("The network is open.".into());
    }
    let hosts: Vec<_> = enforcement
        .grants
        .hosts
        .iter()
        .map(String::as_str)
        .collect();
    if hosts.is_empty() {
        return None;
    }
    let hosts = join_within(&hosts, MAX_HOST_LIST_BYTES);
    Some(format!("The network reaches only these hosts: {hosts}."))
}

/// Joins as many of the names as fit, and counts the rest.
fn join_within(names: &[&str], max_bytes: usize) -> String {
    let mut text = String::new();
    for (index, name) in names.iter().enumerate() {
        if index > 0 && text.len() + name.len() > max_bytes {
            return format!("{text} and {} more", names.len() - index);
        }
        if index > 0 {
            text += ", ";
        }
        text += name;
    }
    text
}
