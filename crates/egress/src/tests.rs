//! The proxy with a stand-in resolver, against a server on loopback.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use shutfast_api::Error;
use shutfast_http::UpstreamProxies;
use shutfast_policy::Network;

use crate::lookup;
use crate::proxy::Proxy;

fn server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for client in listener.incoming() {
            let mut client = client.unwrap();
            assert_ne!(client.read(&mut [0; 4096]).unwrap(), 0);
            client
                .write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
                .unwrap();
        }
    });
    port
}

/// The name `a.test` has each of `answers` in turn. Also returns how often it was looked up.
fn proxy(port: u16, answers: &'static [&str]) -> (Proxy, Arc<AtomicUsize>) {
    let allow = ["a.test", "127.0.0.1"]
        .map(|host| format!("{host}:{port}").parse().unwrap())
        .into();
    let lookups = Arc::new(AtomicUsize::new(0));
    let counted = lookups.clone();
    let resolver = move |_: &str| {
        let lookup = counted.fetch_add(1, Ordering::SeqCst);
        Ok(vec![answers[lookup % answers.len()].parse().unwrap()])
    };
    let network = Network {
        allow,
        ..Network::default()
    };
    let proxy = Proxy::with(&network, UpstreamProxies::default(), Box::new(resolver)).unwrap();
    (proxy, lookups)
}

fn ask(proxy: &Proxy, request: &[u8]) -> String {
    let mut socket = UnixStream::from(proxy.connect().unwrap());
    let mut answer = Vec::new();
    socket
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    // A proxy that has refused may hang up before it has read everything.
    drop(socket.write_all(request));
    drop(socket.read_to_end(&mut answer));
    String::from_utf8_lossy(&answer).into_owned()
}

fn get(proxy: &Proxy, host: &str, port: u16) -> String {
    ask(
        proxy,
        format!("GET http://{host}:{port}/ HTTP/1.1\r\nConnection: close\r\n\r\n").as_bytes(),
    )
}

#[test]
fn a_name_that_changes_its_answer_is_looked_up_once_for_each_check() {
    let port = server();
    let (proxy, lookups) = proxy(port, &["127.0.0.1", "127.0.0.2"]);
    assert!(get(&proxy, "a.test", port).starts_with("HTTP/1.1 200"));
    assert_eq!(lookups.load(Ordering::SeqCst), 1);
    assert!(get(&proxy, "a.test", port).starts_with("HTTP/1.1 403"));
    assert_eq!(
        proxy.blocked_since(0)[0].grant,
        Some(format!("127.0.0.2:{port}"))
    );
}

#[test]
fn a_name_that_is_not_listed_is_never_looked_up() {
    let port = server();
    let (proxy, lookups) = proxy(port, &["127.0.0.1"]);
    assert!(get(&proxy, "stolen-data.a.test", port).starts_with("HTTP/1.1 403"));
    assert_eq!(lookups.load(Ordering::SeqCst), 0);
}

#[test]
fn a_decision_that_cannot_be_recorded_lets_nothing_through() {
    let port = server();
    let (proxy, _) = proxy(port, &["127.0.0.1"]);
    assert!(get(&proxy, "a.test", port).starts_with("HTTP/1.1 200"));
    proxy.report_to(Arc::new(|_| Err(Error::invalid("full", "empty it"))));
    assert!(get(&proxy, "a.test", port).starts_with("HTTP/1.1 503"));
}

#[test]
fn a_second_address_in_a_subnet_is_this_machines_too() {
    let is_ours = |address: &str| lookup::is_this_machine(address.parse().unwrap());
    assert!(is_ours("127.0.0.1") && is_ours("127.0.0.2"));
    // Reserved for documents. Only the routing table is asked.
    assert!(!is_ours("203.0.113.77"));
}
