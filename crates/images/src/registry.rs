//! A client of one repository in a registry, which answers `Basic` and `Bearer` challenges.

use std::time::Duration;

use http_auth::ChallengeRef;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use shutfast_api::decoding::read_bytes;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_http::header::{self, HeaderName, HeaderValue};
use shutfast_http::{
    BodyReader, Method, Request, Response, StatusCode, Uri, is_loopback, parse_url,
};
use shutfast_policy::{DOCKER_HUB, ImageName, TenantRegistries};

use crate::logins::{RegistryLogin, find_login};
use crate::transport::{RegistryTransport, origin_of, registry_failure};

const DOCKER_HUB_HOST: &str = "registry-1.docker.io";
/// For a token, or the body of an error.
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// The waits before each new try, when a server says that it has failed.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

pub(crate) struct RegistryClient<'a> {
    name: ImageName,
    tenant: Option<&'a TenantRegistries>,
    origin: String,
    transport: RegistryTransport,
    authorization: Option<String>,
    has_login: bool,
}

fn request(url: Uri, authorization: Option<&str>) -> Result<Request<Vec<u8>>, Error> {
    let mut request = Request::new(Vec::new());
    *request.uri_mut() = url;
    if let Some(authorization) = authorization {
        let value = HeaderValue::try_from(authorization);
        let value = value.map_err(|_| {
            registry_failure("a token has characters that no header can hold".into())
        })?;
        request.headers_mut().insert(header::AUTHORIZATION, value);
    }
    Ok(request)
}

fn url(text: &str) -> Result<Uri, Error> {
    parse_url(text).ok_or_else(|| registry_failure(format!("{} is not a URL", quoted(text))))
}

impl<'a> RegistryClient<'a> {
    pub fn connect(name: &ImageName, tenant: Option<&'a TenantRegistries>) -> Result<Self, Error> {
        let host = if name.registry() == DOCKER_HUB {
            DOCKER_HUB_HOST
        } else {
            name.registry()
        };
        let plain = url(&format!("http://{host}/v2/"))?;
        let mut transport =
            RegistryTransport::new(&plain, tenant.map(|tenant| tenant.private_hosts.clone()));
        // As with Docker, a registry on loopback may do without TLS. One that has it answers 400 or hangs up.
        let is_plain = is_loopback(&plain)
            && transport
                .send(request(plain, None)?)
                .is_ok_and(|answer| answer.response.status() != StatusCode::BAD_REQUEST);
        Ok(Self {
            name: name.clone(),
            tenant,
            origin: format!("{}://{host}", if is_plain { "http" } else { "https" }),
            transport,
            authorization: None,
            has_login: false,
        })
    }

    /// Gets a path beneath the repository. Any status but a success is an error.
    pub fn get(
        &mut self,
        path: &str,
        extra: Option<(HeaderName, HeaderValue)>,
    ) -> Result<Response<BodyReader>, Error> {
        let url = url(&format!(
            "{}/v2/{}/{path}",
            self.origin,
            self.name.repository()
        ))?;
        // A token may expire between two layers, so each request may answer one challenge.
        let mut may_answer = true;
        let mut delays = RETRY_DELAYS.into_iter();
        loop {
            let mut request = request(url.clone(), self.authorization.as_deref())?;
            request.headers_mut().extend(extra.clone());
            let answer = self.transport.send(request)?;
            let status = answer.response.status();
            if status.is_success() {
                return Ok(answer.response);
            }
            if status == StatusCode::UNAUTHORIZED && answer.is_from_origin && may_answer {
                may_answer = false;
                self.authorization = self.answer_challenge(&answer.response)?;
                if self.authorization.is_some() {
                    continue;
                }
            }
            match delays.next() {
                Some(delay) if status.is_server_error() => std::thread::sleep(delay),
                _ => return Err(self.refusal("the registry", answer.response)),
            }
        }
    }

    fn answer_challenge(
        &mut self,
        response: &Response<BodyReader>,
    ) -> Result<Option<String>, Error> {
        let login = find_login(&self.name, self.tenant)?;
        self.has_login = login.is_some();
        let headers = response.headers().get_all(header::WWW_AUTHENTICATE).iter();
        // A challenge that cannot be parsed is one that cannot be answered, and the 401 then stands.
        let parsed =
            headers.filter_map(|value| http_auth::parse_challenges(value.to_str().ok()?).ok());
        let challenges: Vec<_> = parsed.flatten().collect();
        let of_scheme = |scheme| {
            challenges
                .iter()
                .find(|found| found.scheme.eq_ignore_ascii_case(scheme))
        };
        match (of_scheme("Bearer"), login) {
            (Some(_), Some(RegistryLogin::BearerToken(token))) => {
                Ok(Some(format!("Bearer {token}")))
            }
            (Some(challenge), login) => Ok(Some(format!(
                "Bearer {}",
                self.fetch_token(challenge, login)?
            ))),
            (None, Some(RegistryLogin::Password(basic))) if of_scheme("Basic").is_some() => {
                Ok(Some(basic))
            }
            (None, _) => Ok(None),
        }
    }

    fn fetch_token(
        &mut self,
        challenge: &ChallengeRef,
        login: Option<RegistryLogin>,
    ) -> Result<String, Error> {
        let parameter = |wanted| {
            let found = challenge
                .params
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        let encoded = |value: &str| utf8_percent_encode(value, NON_ALPHANUMERIC).to_string();
        let realm = parameter("realm").unwrap_or_default();
        // The scope is always our own, so a registry cannot have the login traded for more than this pull needs.
        let mut query = format!(
            "scope={}",
            encoded(&format!("repository:{}:pull", self.name.repository()))
        );
        if let Some(service) = parameter("service") {
            query += &format!("&service={}", encoded(&service));
        }
        let with_query = format!(
            "{realm}{}{query}",
            if realm.contains('?') { '&' } else { '?' }
        );
        let request = match login {
            Some(RegistryLogin::IdentityToken(token)) => {
                let mut request = request(url(&realm)?, None)?;
                let form = HeaderValue::from_static("application/x-www-form-urlencoded");
                request.headers_mut().insert(header::CONTENT_TYPE, form);
                *request.method_mut() = Method::POST;
                let grant = "grant_type=refresh_token&client_id=shutfast";
                *request.body_mut() =
                    format!("{query}&{grant}&refresh_token={}", encoded(&token)).into_bytes();
                request
            }
            Some(RegistryLogin::Password(basic)) => request(url(&with_query)?, Some(&basic))?,
            _ => request(url(&with_query)?, None)?,
        };
        let service = format!("the token service at {}", origin_of(request.uri()));
        let response = self.transport.send(request)?.response;
        if !response.status().is_success() {
            return Err(self.refusal(&service, response));
        }
        let answer = json_of(response);
        let tokens = ["token", "access_token"].map(|key| answer[key].as_str().unwrap_or_default());
        let token = tokens.into_iter().find(|token| !token.is_empty());
        token
            .map(str::to_owned)
            .ok_or_else(|| registry_failure(format!("{service} gave no token")))
    }

    fn refusal(&self, server: &str, response: Response<BodyReader>) -> Error {
        let status = response.status();
        let mut message = format!("{server} answered {status}");
        if let Some(reason) = json_of(response)["errors"][0]["message"].as_str() {
            message += &format!(" ({})", quoted(reason));
        }
        let log_in = match self.tenant {
            Some(_) => "have the operator put a login in the tenant's registries.logins".to_owned(),
            None => format!(
                "run `docker login {}`, or the same with podman or skopeo",
                self.name.registry()
            ),
        };
        match status.as_u16() {
            401 | 403 if self.has_login => Error::new(
                Code::Denied,
                format!("{message} to the stored login"),
                format!("check the name, or {log_in}"),
            ),
            401 | 403 => Error::new(
                Code::Denied,
                format!("{message}, and no login is stored for it"),
                format!("check the name, or {log_in}"),
            ),
            404 => Error::new(Code::NotFound, message, "check the image's name and tag"),
            429 => Error::new(Code::QuotaExceeded, message, format!("wait, or {log_in}")),
            _ => registry_failure(message),
        }
    }
}

/// It is null if the body is not JSON.
fn json_of(response: Response<BodyReader>) -> Value {
    let bytes = read_bytes(response.into_body(), MAX_ANSWER_BYTES).unwrap_or_default();
    serde_json::from_slice(&bytes).unwrap_or_default()
}
