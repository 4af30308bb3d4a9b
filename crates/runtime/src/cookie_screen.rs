//! Finds the console's cookie in what a client sends to a published port.
//!
//! Browsers keep cookies by host and ignore the port. A page on a published port could thus make a browser send it the
//! session of a console on the same loopback address.

use memchr::memmem;

/// The name of the console's cookie. Its value is 64 hex digits.
pub const CONSOLE_COOKIE: &str = "shutfast_console";
/// Enough to tell a session from other text, and too few to be of use.
const TELLING_DIGITS: usize = 16;
const PATTERN_BYTES: usize = CONSOLE_COOKIE.len() + 1 + TELLING_DIGITS;

#[derive(Default)]
pub(crate) struct ConsoleCookieScreen {
    /// The end of the earlier bytes, in which a cookie may have begun.
    recent: Vec<u8>,
}

impl ConsoleCookieScreen {
    /// Takes the next bytes of the stream.
    pub fn finds_cookie(&mut self, bytes: &[u8]) -> bool {
        self.recent.extend_from_slice(bytes);
        let is_found = memmem::find_iter(&self.recent, CONSOLE_COOKIE).any(|start| {
            match self
                .recent
                .get(start + CONSOLE_COOKIE.len()..start + PATTERN_BYTES)
            {
                Some([b'=', digits @ ..]) => digits.iter().all(u8::is_ascii_hexdigit),
                _ => false,
            }
        });
        self.recent
            .drain(..self.recent.len().saturating_sub(PATTERN_BYTES));
        is_found
    }
}

#[test]
fn test_the_cookie_is_found_however_the_stream_is_cut() {
    let finds = |text: &str, size| {
        let mut screen = ConsoleCookieScreen::default();
        let mut pieces = text.as_bytes().chunks(size);
        pieces.any(|piece| screen.finds_cookie(piece))
    };
    let request = format!("Cookie: a=b; {CONSOLE_COOKIE}={}\r\n", "0f".repeat(32));
    for size in 1..request.len() {
        assert!(finds(&request, size), "{size}");
        assert!(!finds(
            "the shutfast_console=cookie, as a text names it",
            size
        ));
    }
}
