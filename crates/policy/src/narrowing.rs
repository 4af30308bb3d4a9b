//! What one sandbox gives up of its profile's allow-list. It is checked after that list, so it can allow nothing.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shutfast_api::Error;
use shutfast_api::text::quoted;
use utoipa::ToSchema;

use crate::hosts::{Destination, Host, HostRule};
use crate::network::Network;

const MAX_TARGETS: usize = 1000;

/// Each entry is a name, `*.name`, an address or a range such as `10.0.0.0/8`. With no port, it means every port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct NetworkNarrowing {
    /// If present, only these can be reached. An empty list leaves nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<String>>)]
    pub allow: Option<Vec<NetworkTarget>>,
    /// These cannot be reached.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<String>)]
    pub deny: Vec<NetworkTarget>,
    /// `deny` does not apply to these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<String>)]
    pub except: Vec<NetworkTarget>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NetworkTarget {
    Host(HostRule),
    /// An address, and how many of its leading bits count. `0.0.0.0/0` is every destination of either family.
    Range(IpAddr, u8),
}

impl NetworkNarrowing {
    /// Whether it takes nothing away.
    pub fn is_empty(&self) -> bool {
        self.allow.is_none() && self.deny.is_empty()
    }

    /// `address` is the one that is dialled. Where that is not known, a rule about addresses counts against it.
    pub fn permits(&self, destination: &Destination, address: Option<IpAddr>) -> bool {
        self.decide(destination, address, false)
    }

    /// Whether some address could make it permitted. If not, its name need not be looked up.
    pub fn may_permit(&self, destination: &Destination) -> bool {
        self.decide(destination, None, true)
    }

    fn decide(&self, destination: &Destination, address: Option<IpAddr>, in_doubt: bool) -> bool {
        let address = match destination.host {
            Host::Address(literal) => Some(literal),
            Host::Name(_) => address.map(|address| address.to_canonical()),
        };
        let is_in = |list: &[NetworkTarget], if_unknown: bool| {
            list.iter()
                .any(|target| target.matches(destination, address).unwrap_or(if_unknown))
        };
        let is_allowed = self.allow.as_ref().is_none_or(|list| is_in(list, in_doubt));
        is_allowed && (!is_in(&self.deny, !in_doubt) || is_in(&self.except, in_doubt))
    }

    pub fn check_size(&self) -> Result<(), Error> {
        let allowed = self.allow.as_ref().map_or(0, Vec::len);
        if allowed + self.deny.len() + self.except.len() > MAX_TARGETS {
            let message = format!("the sandbox's network rules have over {MAX_TARGETS} entries");
            return Err(Error::invalid(message, "use wildcards or ranges"));
        }
        Ok(())
    }

    /// Refuses a name in `allow` of which the profile allows nothing, since its caller expects to reach it.
    pub fn check_within(&self, profile: &Network) -> Result<(), Error> {
        for target in self.allow.iter().flatten() {
            if let NetworkTarget::Host(rule) = target
                && matches!(rule.host, Host::Name(_))
                && !profile.allow.iter().any(|listed| listed.overlaps(rule))
            {
                return Err(Error::invalid(
                    format!(
                        "{rule} is not on the profile's allow-list, which a sandbox can only narrow"
                    ),
                    "remove it, or ask the operator to add it to network.allow",
                ));
            }
        }
        Ok(())
    }
}

impl NetworkTarget {
    /// `None` if that depends on an address that is not known.
    fn matches(&self, destination: &Destination, address: Option<IpAddr>) -> Option<bool> {
        match self {
            Self::Range(IpAddr::V4(_), 0) => Some(true),
            Self::Range(first, bits) => Some(match (*first, address?) {
                (IpAddr::V4(first), IpAddr::V4(address)) => {
                    (first.to_bits() ^ address.to_bits()).leading_zeros() >= u32::from(*bits)
                }
                (IpAddr::V6(first), IpAddr::V6(address)) => {
                    (first.to_bits() ^ address.to_bits()).leading_zeros() >= u32::from(*bits)
                }
                _ => false,
            }),
            Self::Host(rule) if rule.port().is_some_and(|port| port != destination.port) => {
                Some(false)
            }
            Self::Host(rule) => Some(match rule.host {
                Host::Address(named) => named == address?,
                Host::Name(_) => rule.names(&destination.host),
            }),
        }
    }
}

impl FromStr for NetworkTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((first, bits)) = text.trim().split_once('/') else {
            return text.parse().map(Self::Host);
        };
        match (first.parse::<IpAddr>(), bits.parse::<u8>()) {
            (Ok(first @ IpAddr::V4(_)), Ok(bits @ ..=32)) => Ok(Self::Range(first, bits)),
            // An IPv4-mapped address is dialled as IPv4, so a range of those would never match.
            (Ok(first), Ok(bits @ ..=128)) if first.to_canonical().is_ipv6() => {
                Ok(Self::Range(first, bits))
            }
            _ => Err(format!(
                "{} is not a host or a range; write api.example.com, *.example.com or 10.0.0.0/8",
                quoted(text.rsplit('@').next().unwrap_or_default())
            )),
        }
    }
}

impl fmt::Display for NetworkTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(rule) => rule.fmt(f),
            Self::Range(first, bits) => write!(f, "{first}/{bits}"),
        }
    }
}

impl Serialize for NetworkTarget {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for NetworkTarget {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Whether the name is looked up, and whether it is then dialled at `address`.
    fn judge(rules: &Value, asked: &str, address: Option<&str>) -> (bool, bool) {
        let narrowing: NetworkNarrowing = serde_json::from_value(rules.clone()).unwrap();
        let destination = Destination::parse(asked, 443).unwrap();
        let address = address.map(|text| text.parse().unwrap());
        let is_permitted = narrowing.permits(&destination, address);
        (narrowing.may_permit(&destination), is_permitted)
    }

    #[test]
    fn a_name_that_is_left_out_is_not_even_looked_up() {
        for rules in [
            json!({ "allow": ["*.a.test"] }),
            json!({ "deny": ["b.test"] }),
            json!({ "deny": ["0.0.0.0/0"], "except": ["x.a.test"] }),
        ] {
            assert_eq!(judge(&rules, "x.a.test:81", None), (true, true), "{rules}");
            let denied = judge(&rules, "B.test:81", Some("2001:db8::1"));
            assert_eq!(denied, (false, false), "{rules}");
        }
    }

    #[test]
    fn a_range_applies_to_the_address_of_a_name_and_fails_closed_without_one() {
        let rules = json!({ "deny": ["192.0.2.0/25", "2001:db8::/32"] });
        for address in ["192.0.2.127", "::ffff:192.0.2.1", "2001:db8:1::"] {
            assert_eq!(judge(&rules, "a.test", Some(address)), (true, false));
        }
        assert_eq!(judge(&rules, "a.test", Some("192.0.2.128")), (true, true));
        assert_eq!(judge(&rules, "a.test", None), (true, false));
        assert_eq!(judge(&rules, "192.0.2.1", None), (false, false));
    }

    #[test]
    fn all_of_ipv6_has_no_ipv4_address() {
        let rules = json!({ "deny": ["0.0.0.0/0"], "except": ["::/0"] });
        assert_eq!(judge(&rules, "a.test", Some("2001:db8::1")), (true, true));
        assert_eq!(judge(&rules, "a.test", Some("192.0.2.1")), (true, false));
    }

    #[test]
    fn a_range_that_could_never_match_is_refused() {
        for text in ["10.0.0.0/33", "::ffff:10.0.0.0/104", "a.test/8", "http://a"] {
            assert!(text.parse::<NetworkTarget>().is_err(), "{text}");
        }
    }
}
