//! Decompresses an archive by what its first bytes say. Media types are often wrong.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub(crate) const BUFFER_BYTES: usize = 128 << 10;

pub(crate) fn decompressed<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(10).read_to_end(&mut start)?;
    let whole = io::Cursor::new(start.clone()).chain(source);
    let source = BufReader::with_capacity(BUFFER_BYTES, whole);
    let unsupported = |name| {
        let message =
            format!("it is compressed with {name}, so pass it through `{name} -dc` first");
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    };
    match start[..] {
        [0x1F, 0x8B, 8, ..] => Ok(Box::new(MultiGzDecoder::new(source))),
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
            Ok(Box::new(ZstdFrames {
                source,
                frame: FrameDecoder::new(),
            }))
        }
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => unsupported("xz"),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => unsupported("bzip2"),
        _ => Ok(Box::new(source)),
    }
}

/// ruzstd's own reader stops after one frame, and a `zstd:chunked` layer has one or more for each file.
struct ZstdFrames<R> {
    source: R,
    frame: FrameDecoder,
}

impl<R: BufRead> ZstdFrames<R> {
    fn start_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.source) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => {
                io::copy(
                    &mut self.source.by_ref().take(length.into()),
                    &mut io::sink(),
                )?;
                Ok(())
            }
            started => started.map_err(io::Error::other),
        }
    }
}

impl<R: BufRead> Read for ZstdFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let one_block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame
                    .decode_blocks(&mut self.source, one_block)
                    .map_err(io::Error::other)?;
                continue;
            }
            if let Some(stated) = self.frame.get_checksum_from_data()
                && Some(stated) != self.frame.get_calculated_checksum()
            {
                return Err(io::Error::other("a zstd frame does not match its checksum"));
            }
            if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            }
            self.start_frame()?;
        }
        self.frame.read(buffer)
    }
}
