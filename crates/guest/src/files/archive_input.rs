//! The bytes of an uploaded tar archive: decompressed if need be, and checked to be whole.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::GzDecoder;
use shutfast_protocol::CHUNK;

const GZIP: u8 = 0x1F;

/// The bytes that have been looked at, and then the rest.
type UploadedBytes = io::Chain<io::Cursor<Vec<u8>>, File>;

/// It is read through a shared reference, so that it can be finished while entries of it are still held.
pub(super) struct ArchiveInput(RefCell<Box<dyn Read>>);

impl ArchiveInput {
    pub fn new(input: UploadedBytes) -> io::Result<Self> {
        let mut input = BufReader::with_capacity(CHUNK, input);
        let plain: Box<dyn Read> = match input.fill_buf()?.first() {
            None => return Err(io::Error::other("the archive is empty")),
            Some(&GZIP) => Box::new(GzipMembers(Some(GzDecoder::new(input)))),
            Some(_) => Box::new(input),
        };
        Ok(Self(RefCell::new(plain)))
    }

    /// Reads what follows the end-of-archive marker. A gzip checksum is only checked here, at the very end.
    pub fn finish(&self) -> io::Result<()> {
        skip_padding(&mut *self.0.borrow_mut())
    }
}

impl Read for &ArchiveInput {
    /// The tar parser stops at the marker. If it meets the end of the input first, the archive was cut.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.borrow_mut().read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            return Err(io::Error::other(
                "it stops before its end-of-archive marker",
            ));
        }
        Ok(count)
    }
}

/// One or more gzip members. Unlike `MultiGzDecoder`, it accepts the zeros with which bsdtar pads a pipe.
struct GzipMembers(Option<GzDecoder<BufReader<UploadedBytes>>>);

impl Read for GzipMembers {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            if member.get_mut().fill_buf()?.first() == Some(&GZIP) {
                self.0 = self
                    .0
                    .take()
                    .map(|ended| GzDecoder::new(ended.into_inner()));
            } else {
                skip_padding(member.get_mut())?;
                self.0 = None;
            }
        }
        Ok(0)
    }
}

fn skip_padding(input: &mut impl Read) -> io::Result<()> {
    let mut input = BufReader::new(input);
    loop {
        let bytes = input.fill_buf()?;
        if bytes.is_empty() {
            return Ok(());
        }
        if bytes.iter().any(|byte| *byte != 0) {
            return Err(io::Error::other(
                "more data follows its end; send one archive at a time",
            ));
        }
        let count = bytes.len();
        input.consume(count);
    }
}
