//! Finds the login that `docker login` or `podman login` stored for a registry. No error here quotes a secret.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use serde_json::Value;
use shutfast_api::Error;
use shutfast_api::decoding::read_text;
use shutfast_api::text::quoted;
use shutfast_policy::{DOCKER_HUB, ImageName, TenantRegistries};

const MAX_FILE_BYTES: usize = 1 << 20;
/// Docker stores its login to Docker Hub under this name.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
/// With this as the user's name, a helper's secret is an identity token.
const TOKEN_USER: &str = "<token>";

pub(crate) enum RegistryLogin {
    /// The value of a `Basic` authorization header.
    Password(String),
    /// The registry's token service gives a bearer token for it.
    IdentityToken(String),
    BearerToken(String),
}

impl RegistryLogin {
    fn password(pair: impl AsRef<[u8]>) -> Self {
        Self::Password(format!("Basic {}", BASE64_STANDARD.encode(pair)))
    }
}

/// A tenant has only the logins in its own file.
pub(crate) fn find_login(
    name: &ImageName,
    tenant: Option<&TenantRegistries>,
) -> Result<Option<RegistryLogin>, Error> {
    let files = match tenant {
        Some(tenant) => Vec::from_iter(tenant.logins.clone()),
        None => files_of_user(),
    };
    for file in files {
        let config = read_config(&file)?;
        if let Some(helper) = helper_for(&config, name) {
            if tenant.is_some() {
                return Err(Error::invalid(
                    "the tenant's login file names a credential helper, which would give the operator's logins",
                    "put the login itself in the file, as `skopeo login --authfile FILE` does",
                ));
            }
            if let Some(login) = ask_helper(helper, name)? {
                return Ok(Some(login));
            }
        }
        if let Some(login) = stored_login(&config, name).map_err(|cause| unusable(&file, cause))? {
            return Ok(Some(login));
        }
    }
    Ok(None)
}

fn files_of_user() -> Vec<PathBuf> {
    let variable = |name| {
        std::env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let in_home = |name| std::env::home_dir().map(|home| home.join(name));
    let docker = variable("DOCKER_CONFIG").or_else(|| in_home(".docker"));
    let runtime = match variable("XDG_RUNTIME_DIR") {
        Some(folder) => folder.join("containers"),
        None => format!("/run/containers/{}", rustix::process::geteuid().as_raw()).into(),
    };
    let config = variable("XDG_CONFIG_HOME").or_else(|| in_home(".config"));
    let files = [
        variable("REGISTRY_AUTH_FILE"),
        docker.map(|folder| folder.join("config.json")),
        Some(runtime.join("auth.json")),
        config.map(|folder| folder.join("containers/auth.json")),
    ];
    files
        .into_iter()
        .flatten()
        .filter(|file| file.exists())
        .collect()
}

fn unusable(file: &Path, cause: impl std::fmt::Display) -> Error {
    Error::invalid(
        format!(
            "the logins in {} cannot be read: {cause}",
            quoted(&file.to_string_lossy())
        ),
        "mend the file, or remove it and run `docker login` again",
    )
}

fn read_config(file: &Path) -> Result<Value, Error> {
    let text = read_text(file, MAX_FILE_BYTES).map_err(|error| unusable(file, error))?;
    if text.trim().is_empty() {
        return Ok(Value::Null);
    }
    // An error in parsing a plain value has only a line and a column.
    match serde_json::from_str(&text) {
        Ok(config @ Value::Object(_)) => Ok(config),
        Ok(_) => Err(unusable(file, "it is not a JSON object")),
        Err(error) => Err(unusable(file, error)),
    }
}

/// Docker matches a field's name in any letter case.
fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    let mut fields = object.as_object()?.iter();
    fields
        .find(|(key, _)| key.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

fn text_field<'a>(object: &'a Value, name: &str) -> Option<&'a str> {
    field(object, name)?
        .as_str()
        .filter(|text| !text.is_empty())
}

/// The entry of a table whose key fits the name most closely. A key is a registry, its URL, or in Podman's files a
/// registry and the start of a repository's path.
fn entry_for<'a>(table: &'a Value, name: &ImageName) -> Option<&'a Value> {
    let closeness = |key: &str| {
        let (is_url, rest) = key
            .split_once("://")
            .map_or((false, key), |(_, rest)| (true, rest));
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        let path = if is_url {
            ""
        } else {
            path.trim_end_matches('/')
        };
        let has_path = path.is_empty() || Path::new(name.repository()).starts_with(path);
        (has_path && canonical_registry(host.trim()) == canonical_registry(name.registry()))
            .then_some((path.len(), !is_url))
    };
    let fitting = table
        .as_object()?
        .iter()
        .filter(|(key, _)| closeness(key).is_some());
    fitting
        .max_by_key(|(key, _)| closeness(key))
        .map(|(_, entry)| entry)
}

fn canonical_registry(host: &str) -> String {
    let host = host.to_ascii_lowercase();
    match host.as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.to_owned(),
        _ => host,
    }
}

fn helper_for<'a>(config: &'a Value, name: &ImageName) -> Option<&'a str> {
    match field(config, "credHelpers").and_then(|helpers| entry_for(helpers, name)) {
        Some(helper) => helper.as_str().filter(|helper| !helper.is_empty()),
        None => text_field(config, "credsStore"),
    }
}

fn stored_login(config: &Value, name: &ImageName) -> Result<Option<RegistryLogin>, &'static str> {
    let Some(entry) = field(config, "auths").and_then(|logins| entry_for(logins, name)) else {
        return Ok(None);
    };
    if let Some(token) = text_field(entry, "registrytoken") {
        return Ok(Some(RegistryLogin::BearerToken(token.trim().to_owned())));
    }
    if let Some(token) = text_field(entry, "identitytoken") {
        return Ok(Some(RegistryLogin::IdentityToken(token.trim().to_owned())));
    }
    if let Some(encoded) = text_field(entry, "auth") {
        // `base64` breaks a long value into lines.
        let encoded: String = encoded.split_whitespace().collect();
        return match BASE64_STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')) {
            Ok(pair) if pair.contains(&b':') => Ok(Some(RegistryLogin::password(pair))),
            _ => Err("an `auth` is not USER:PASSWORD in base64"),
        };
    }
    let password = text_field(entry, "password").unwrap_or_default();
    Ok(text_field(entry, "username")
        .map(|user| RegistryLogin::password(format!("{user}:{password}"))))
}

fn ask_helper(helper: &str, name: &ImageName) -> Result<Option<RegistryLogin>, Error> {
    let program = format!("docker-credential-{helper}");
    let failed = |cause: String| {
        Error::invalid(
            format!("the credential helper {} {cause}", quoted(&program)),
            "install or unlock it, or take it out of Docker's config.json",
        )
    };
    if helper.contains('/') {
        return Err(failed("is not the name of a program".into()));
    }
    let server = if name.registry() == DOCKER_HUB {
        DOCKER_HUB_KEY
    } else {
        name.registry()
    };
    let mut command = Command::new(&program);
    command
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let ended = command.spawn().and_then(|mut process| {
        let mut input = process.stdin.take().expect("it was piped");
        // A helper may answer without reading, and its status says whether it worked.
        drop(input.write_all(server.as_bytes()));
        drop(input);
        process.wait_with_output()
    });
    let ended = ended.map_err(|error| failed(format!("could not be run: {error}")))?;
    if !ended.status.success() {
        // The helpers' protocol has no other way to say this.
        if String::from_utf8_lossy(&ended.stdout).contains("credentials not found") {
            return Ok(None);
        }
        return Err(failed(format!("failed ({})", ended.status)));
    }
    let answer: Value = serde_json::from_slice(&ended.stdout)
        .map_err(|_| failed("did not answer in JSON".into()))?;
    let Some(secret) = text_field(&answer, "Secret") else {
        return Ok(None);
    };
    Ok(Some(
        match text_field(&answer, "Username").unwrap_or_default() {
            TOKEN_USER => RegistryLogin::IdentityToken(secret.to_owned()),
            user => RegistryLogin::password(format!("{user}:{secret}")),
        },
    ))
}
