//! Which addresses a listed name may lead to. Nothing here does I/O.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use shutfast_policy::{Destination, Host, Network};

/// IANA's special-purpose ranges, multicast, and Azure's metadata address, which lies in public space.
const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

pub(crate) fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !SPECIAL_V4.iter().any(|(first, bits)| {
            (address.to_bits() ^ u32::from_be_bytes(*first)) >> (32 - bits) == 0
        }),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // NAT64, by which an IPv6-only host reaches IPv4.
        [0x64, 0xFF9B, 0, 0, 0, 0, ..] => {
            is_public(Ipv4Addr::from_bits(address.to_bits() as u32).into())
        }
        // Teredo, 6to4 and ISATAP wrap an IPv4 address. The others are for protocols and documentation.
        [0x2001, ..0x200 | 0xDB8, ..] | [0x2002, ..] | [0x3FFF, ..0x1000, ..] => false,
        [_, _, _, _, 0 | 0x200, 0x5EFE, _, _] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

/// Returns those of a listed destination's addresses that may be dialled. If it has addresses and none may be dialled,
/// the error is the first of them.
pub(crate) fn permitted(
    network: &Network,
    destination: &Destination,
    found: &[IpAddr],
    is_this_machine: impl Fn(IpAddr) -> bool,
) -> Result<Vec<IpAddr>, Destination> {
    let literal = |address: IpAddr| Destination {
        host: Host::Address(address),
        port: destination.port,
    };
    // Whoever lists `localhost` means loopback.
    let means_loopback = matches!(&destination.host, Host::Name(name) if name == "localhost");
    let found: Vec<_> = found.iter().map(IpAddr::to_canonical).collect();
    let may_dial = |address: &IpAddr| {
        network.allows(&literal(*address))
            || (means_loopback && address.is_loopback())
            || (is_public(*address) && !is_this_machine(*address))
    };
    let permitted: Vec<_> = found.iter().copied().filter(may_dial).collect();
    match found.first() {
        Some(first) if permitted.is_empty() => Err(literal(*first)),
        _ => Ok(permitted),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(text: &str) -> Vec<IpAddr> {
        text.split_whitespace()
            .map(|address| address.parse().unwrap())
            .collect()
    }

    #[test]
    fn private_and_metadata_addresses_are_not_public_in_any_spelling() {
        let v4 = "127.0.0.1 127.255.255.254 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 169.254.169.254 \
                  100.100.100.200 168.63.129.16 192.0.0.192 198.19.0.1 224.0.0.1 255.255.255.255";
        for address in addresses(v4) {
            let IpAddr::V4(inner) = address else {
                unreachable!()
            };
            let high = inner.to_bits() >> 16;
            let low = inner.to_bits() & 0xFFFF;
            let wrapped = format!(
                "::ffff:{inner} ::{inner} ::ffff:0:{inner} 64:ff9b::{inner} 64:ff9b:1::{inner} \
                 2002:{high:x}:{low:x}:: 2001::{inner} 2a00::5efe:{inner}"
            );
            for spelling in addresses(&wrapped).into_iter().chain([address]) {
                assert!(!is_public(spelling), "{spelling}");
            }
        }
        for address in addresses(":: ::1 fe80::1 fec0::1 fc00::1 fd00:ec2::254 ff02::1 2001:db8::1")
        {
            assert!(!is_public(address), "{address}");
        }
    }

    #[test]
    fn their_neighbours_are_public() {
        let neighbours = "9.255.255.255 11.0.0.0 172.15.255.255 172.32.0.0 100.128.0.0 169.255.0.0 223.255.255.255 \
                          ::ffff:11.0.0.0 64:ff9b::11.0.0.0 2001:200::1 2a00::1";
        for address in addresses(neighbours) {
            assert!(is_public(address), "{address}");
        }
    }

    #[test]
    fn a_private_answer_needs_a_grant_of_its_own() {
        let judge = |rules: &str, found: &str| {
            let allow = rules.split(' ').map(|rule| rule.parse().unwrap()).collect();
            let network = Network {
                allow,
                ..Network::default()
            };
            let requested = Destination::parse("a.test", 443).unwrap();
            let own = addresses("11.0.0.9");
            permitted(&network, &requested, &addresses(found), |address| {
                own.contains(&address)
            })
            .map_err(|blocked| blocked.grant().to_string())
        };
        assert_eq!(
            judge("a.test", "::ffff:10.0.0.5"),
            Err("10.0.0.5:443".into())
        );
        assert_eq!(
            judge("a.test 10.0.0.5:80", "10.0.0.5"),
            Err("10.0.0.5:443".into())
        );
        assert_eq!(judge("a.test", "11.0.0.9"), Err("11.0.0.9:443".into()));
        assert_eq!(
            judge("a.test 10.0.0.5:443", "10.0.0.5 10.0.0.6"),
            Ok(addresses("10.0.0.5"))
        );
        assert_eq!(
            judge("a.test", "169.254.169.254 11.0.0.1"),
            Ok(addresses("11.0.0.1"))
        );
    }
}
