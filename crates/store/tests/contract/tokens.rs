use std::time::Duration;

use serde_json::json;
use shutfast_api::{Code, HumanDuration};
use shutfast_policy::Role;

use crate::samples::{HOUR, Open, code_of, entries, events};

pub fn a_token_is_found_by_its_secret_alone(open: Open) {
    let store = open();
    let sources = ["coder".to_owned()];
    let secret = store
        .create_token("acme", Role::Approve, Some(HOUR), Some(&sources))
        .unwrap();
    let token = store.find_token(&secret).unwrap().unwrap();
    assert_eq!(token.tenant, "acme");
    assert_eq!(token.role, Role::Approve);
    assert_eq!(token.sources.as_deref(), Some(&sources[..]));
    assert!(token.is_valid());
    assert_eq!(store.token(&token.id).unwrap().unwrap().tenant, "acme");
    assert!(store.find_token(&token.id).unwrap().is_none());
    assert!(store.find_token(&format!("{secret}0")).unwrap().is_none());
}

pub fn a_secret_is_never_given_back(open: Open) {
    let store = open();
    let secret = store.create_token("acme", Role::Run, None, None).unwrap();
    store.revoke_token(&secret).unwrap();
    let readable = json!([store.tokens().unwrap(), entries(&store)]).to_string();
    assert!(!readable.contains(&secret));
    let mistyped = format!("{secret}0");
    let error = store.revoke_token(&mistyped).unwrap_err();
    assert_eq!(error.code, Code::NotFound);
    assert!(!error.to_string().contains(&secret));
}

pub fn a_revocation_holds_at_once_and_is_audited_once(open: Open) {
    let server = open();
    let operator = open();
    let secret = operator
        .create_token("acme", Role::Run, None, None)
        .unwrap();
    let token = server.find_token(&secret).unwrap().unwrap();
    operator.revoke_token(&token.id).unwrap();
    assert!(!server.find_token(&secret).unwrap().unwrap().is_valid());
    operator.revoke_token(&secret).unwrap();
    assert_eq!(events(&server), ["token_created", "token_revoked"]);
}

pub fn an_expired_token_is_not_valid(open: Open) {
    let store = open();
    let lifetime = Some(HumanDuration(Duration::ZERO));
    let secret = store
        .create_token("acme", Role::Run, lifetime, None)
        .unwrap();
    assert!(!store.find_token(&secret).unwrap().unwrap().is_valid());
}

pub fn a_tenant_needs_a_name(open: Open) {
    let store = open();
    assert_eq!(
        code_of(store.create_token("", Role::Run, None, None)),
        Code::InvalidRequest
    );
    assert!(store.tokens().unwrap().is_empty());
}
