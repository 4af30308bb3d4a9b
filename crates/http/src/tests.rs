//! The blocking client against scripted servers on loopback.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::Duration;

use hyper::{Request, Uri};

use crate::blocking::BlockingClient;
use crate::client::{ConnectionSettings, parse_url};

const SHORT_TIMEOUT: Duration = Duration::from_millis(300);
const LONG_TIMEOUT: Duration = Duration::from_secs(30);

/// Accepts one connection, reads a request's head and writes `answer`. The connection is then handed to the test,
/// and stays open for as long as the receiver does.
fn serve(answer: &'static str) -> (Uri, mpsc::Receiver<BufReader<TcpStream>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = parse_url(&format!("http://{}/", listener.local_addr().unwrap())).unwrap();
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut connection = BufReader::new(listener.accept().unwrap().0);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(connection.read_line(&mut head).unwrap(), 0);
        }
        connection.get_mut().write_all(answer.as_bytes()).unwrap();
        sender.send(connection)
    });
    (url, receiver)
}

fn client(url: &Uri) -> BlockingClient {
    let settings = ConnectionSettings {
        connect_timeout: LONG_TIMEOUT,
        keep_idle: None,
    };
    BlockingClient::new(url, settings).unwrap()
}

fn get(url: &Uri) -> Request<Vec<u8>> {
    Request::get(url).body(Vec::new()).unwrap()
}

#[test]
fn only_http_urls_with_no_user_are_accepted() {
    assert!(parse_url("https://[::1]:8443/hook?key=1").is_some());
    for url in ["", "a.test", "/path", "ftp://a.test", "http://me@a.test"] {
        assert_eq!(parse_url(url), None, "{url}");
    }
}

#[test]
fn a_redirect_is_returned_and_not_followed() {
    let (url, _open) = serve("HTTP/1.1 302 Found\r\nLocation: /b\r\nContent-Length: 0\r\n\r\n");
    let response = client(&url).send(get(&url), Some(LONG_TIMEOUT)).unwrap();
    assert_eq!(response.status(), 302);
}

#[test]
fn the_timeout_covers_the_body() {
    let (url, _open) = serve("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart");
    let response = client(&url).send(get(&url), Some(SHORT_TIMEOUT));
    let body = response.and_then(|response| io::read_to_string(response.into_body()));
    assert_eq!(body.unwrap_err().kind(), io::ErrorKind::TimedOut);
}

#[test]
fn a_body_that_is_cut_off_is_an_error() {
    let (url, connections) = serve("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart");
    let response = client(&url).send(get(&url), None).unwrap();
    drop(connections.recv().unwrap());
    assert!(io::read_to_string(response.into_body()).is_err());
}

#[test]
fn an_upload_stops_when_the_server_answers_early() {
    let (url, _open) = serve("HTTP/1.1 413 Too Large\r\nContent-Length: 4\r\n\r\nfull");
    let endless: &mut dyn Read = &mut io::repeat(0);
    let request = Request::put(&url).body(endless).unwrap();
    let response = client(&url).upload(request).unwrap();
    assert_eq!(response.status(), 413);
    assert_eq!(io::read_to_string(response.into_body()).unwrap(), "full");
}

#[test]
fn an_upload_whose_source_fails_is_never_completed() {
    /// Fails once the server has the request's head.
    struct FailingSource {
        connections: mpsc::Receiver<BufReader<TcpStream>>,
        connection: Option<BufReader<TcpStream>>,
    }

    impl Read for FailingSource {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            self.connection = Some(self.connections.recv().unwrap());
            Err(io::ErrorKind::ConnectionAborted.into())
        }
    }

    let (url, connections) = serve("");
    let mut source = b"part".chain(FailingSource {
        connections,
        connection: None,
    });
    let request = Request::put(&url).body(&mut source as &mut dyn Read);
    assert!(client(&url).upload(request.unwrap()).is_err());
    let received = io::read_to_string(source.into_inner().1.connection.unwrap()).unwrap();
    assert!(!received.ends_with("0\r\n\r\n"), "{received:?}");
}
