//! The NetworkPolicy that denies pods all traffic, and the check that no other policy allows them any.

use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicySpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::ObjectMeta;
use shutfast_api::Error;
use shutfast_api::text::quoted;

use super::client::ClusterClient;
use super::lossless::Lossless;
use super::manifest::{NETWORK_LABEL, PodNetwork};

const DENY_ALL_NAME: &str = "shutfast-deny-all";

#[derive(Debug, PartialEq)]
pub(super) enum DenyAllPolicy {
    Present,
    /// Pods that exist already have been running without it.
    Missing,
}

/// Checks the namespace's policies, and creates the deny-all policy if it is missing. Returns how it was found.
pub(super) fn ensure_deny_all(client: &ClusterClient) -> Result<DenyAllPolicy, Error> {
    let found = check(&client.list_policies()?)?;
    if found == DenyAllPolicy::Missing {
        // Another server may have just created one of this name. If that is not the right one, the canary will say so.
        client.create_policy(&deny_all())?;
    }
    Ok(found)
}

fn deny_all() -> Lossless<NetworkPolicy> {
    let label = (NETWORK_LABEL.into(), PodNetwork::Denied.label().into());
    Lossless::new(NetworkPolicy {
        metadata: ObjectMeta {
            name: Some(DENY_ALL_NAME.into()),
            ..Default::default()
        },
        spec: Some(NetworkPolicySpec {
            pod_selector: Some(LabelSelector {
                match_labels: Some([label].into()),
                match_expressions: None,
            }),
            policy_types: Some(vec!["Ingress".into(), "Egress".into()]),
            ingress: None,
            egress: None,
        }),
    })
}

fn check(policies: &[Lossless<NetworkPolicy>]) -> Result<DenyAllPolicy, Error> {
    // Policies are additive, so any one that allows traffic overrides the one that denies it.
    if let Some(policy) = policies.iter().find(|policy| may_allow_traffic(policy)) {
        return Err(Error::unavailable(
            format_args!(
                "the NetworkPolicy {} may allow the sandboxes traffic",
                quoted(name(policy))
            ),
            "give the sandboxes a namespace of their own, with kubernetes.namespace",
        ));
    }
    // The spec is compared as JSON, because a field that this version does not know could weaken it.
    let deny_all = deny_all();
    if policies
        .iter()
        .any(|policy| policy.same_at(&deny_all, "/spec"))
    {
        return Ok(DenyAllPolicy::Present);
    }
    if policies.iter().any(|policy| name(policy) == DENY_ALL_NAME) {
        return Err(Error::unavailable(
            format_args!(
                "the NetworkPolicy `{DENY_ALL_NAME}` has been changed, and no longer denies all traffic"
            ),
            "delete it, or upgrade the chart, so that it is made again",
        ));
    }
    Ok(DenyAllPolicy::Missing)
}

fn name(policy: &NetworkPolicy) -> &str {
    policy.metadata.name.as_deref().unwrap_or_default()
}

fn may_allow_traffic(policy: &NetworkPolicy) -> bool {
    let Some(spec) = &policy.spec else {
        return false;
    };
    let has_ingress = spec.ingress.as_ref().is_some_and(|rules| !rules.is_empty());
    let has_egress = spec.egress.as_ref().is_some_and(|rules| !rules.is_empty());
    (has_ingress || has_egress) && spec.pod_selector.as_ref().is_none_or(may_select_our_pods)
}

/// Only `matchLabels` can rule our pods out. Expressions are not evaluated, and are taken to match.
fn may_select_our_pods(selector: &LabelSelector) -> bool {
    let Some(required) = &selector.match_labels else {
        return true;
    };
    let ours = PodNetwork::Denied.labels();
    required
        .iter()
        .all(|(key, value)| ours.get(key) == Some(value))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parsed(policy: Value) -> Lossless<NetworkPolicy> {
        serde_json::from_value(policy).unwrap()
    }

    #[test]
    fn an_unknown_field_in_the_deny_all_policy_is_refused() {
        let mut policy = json!(deny_all());
        assert_eq!(check(&[parsed(policy.clone())]), Ok(DenyAllPolicy::Present));
        policy["spec"]["addedLater"] = json!(true);
        assert!(check(&[parsed(policy)]).is_err());
    }

    #[test]
    fn a_rule_is_refused_unless_its_labels_rule_our_pods_out() {
        let check_with = |selector: Value| {
            let spec = json!({ "podSelector": selector, "egress": [{ "addedLater": true }] });
            check(&[deny_all(), parsed(json!({ "spec": spec }))])
        };
        assert!(check_with(json!({ "matchLabels": { "app": "other" } })).is_ok());
        assert!(check_with(json!({})).is_err());
        assert!(check_with(json!({ "matchLabels": { NETWORK_LABEL: "shut" } })).is_err());
        let expression = json!({ "key": "app", "operator": "Exists" });
        assert!(check_with(json!({ "matchExpressions": [expression] })).is_err());
    }
}
