//! The OpenAPI document, which is generated from the handlers' `#[utoipa::path]` attributes.

use std::collections::HashMap;
use std::sync::Arc;

use utoipa::openapi::path::ParameterIn;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, RefOr, ResponseBuilder};

use crate::access::RouteAccess;
use crate::error::ApiError;

/// The finished document, as JSON.
#[derive(Clone)]
pub(super) struct OpenApiJson(pub Arc<str>);

#[derive(utoipa::OpenApi)]
#[openapi(
    info(
        title = "shutfast",
        description = "The sandbox for code that AI agents write."
    ),
    components(schemas(ApiError))
)]
struct ApiDescription;

/// A document with no routes yet.
pub(super) fn empty_document() -> OpenApi {
    <ApiDescription as utoipa::OpenApi>::openapi()
}

/// Adds what all routes share: the token and the error response. Returns the query parameters of each
/// `METHOD /route`.
pub(super) fn complete(document: &mut OpenApi) -> HashMap<String, Vec<String>> {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("token", bearer);
    let error = Content::new(Some(Ref::from_schema_name("ApiError")));
    let error = ResponseBuilder::new()
        .description("A refusal or failure")
        .content("application/json", error)
        .build();
    let mut parameters = HashMap::new();
    for (path, item) in &mut document.paths.paths {
        let methods = [
            ("GET", &mut item.get),
            ("POST", &mut item.post),
            ("PUT", &mut item.put),
            ("DELETE", &mut item.delete),
        ];
        for (method, operation) in methods {
            let Some(operation) = operation else { continue };
            operation.tags = None;
            operation
                .responses
                .responses
                .insert("default".into(), error.clone().into());
            if RouteAccess::of(method, path) != RouteAccess::Open {
                operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
            }
            let in_query = operation
                .parameters
                .iter()
                .flatten()
                .filter_map(|parameter| match parameter {
                    RefOr::T(parameter) if parameter.parameter_in == ParameterIn::Query => {
                        Some(parameter.name.clone())
                    }
                    _ => None,
                });
            parameters.insert(format!("{method} {path}"), in_query.collect());
        }
    }
    parameters
}
