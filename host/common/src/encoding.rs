//! Decompresses HTTP bodies and files, and decodes text files.

use std::borrow::Cow;
use std::io::{self, Read, Write};
use std::sync::Arc;

use parking_lot::Mutex;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
const CODINGS: [&str; 8] = ["", "identity", "gzip", "x-gzip", "deflate", "br", "zstd", "aws-chunked"];

/// Why a body cannot be decompressed. It reads after "a body".
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum DecompressError {
    #[error("that is not valid {coding}: {cause}")]
    Corrupt { coding: String, cause: String },
    #[error("that is not valid aws-chunked")]
    CorruptChunks,
    #[error("in the unknown encoding `{0}`")]
    UnknownEncoding(String),
    #[error("that unpacks to more than {0} bytes")]
    TooLarge(u64),
}

/// Why a file cannot be read as text. It reads after "FILE is".
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum TextError {
    #[error("an archive {0}")]
    Archive(DecompressError),
    #[error("a zip archive; unpack it first")]
    Zip,
    #[error("neither UTF-8 nor UTF-16 text; save it again as UTF-8")]
    NotText,
}

/// Whether [`decompress`] can undo this `content-encoding`.
pub fn is_known_encoding(encoding: &str) -> bool {
    encoding.split(',').all(|coding| CODINGS.contains(&&*coding.trim().to_ascii_lowercase()))
}

/// Removes the framing of an S3 upload, whose chunks each begin with a size and perhaps a signature.
fn without_aws_chunks(mut bytes: &[u8]) -> Option<Vec<u8>> {
    let mut data = Vec::new();
    loop {
        let (line, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n')? + 1);
        let size = usize::from_str_radix(str::from_utf8(line).ok()?.split(';').next()?.trim(), 16).ok()?;
        if size == 0 {
            return Some(data);
        }
        data.extend(rest.get(..size)?);
        bytes = rest[size..].strip_prefix(b"\r\n")?;
    }
}

/// Undoes a `content-encoding`.
pub fn decompress(encoding: &str, bytes: &[u8], max_bytes: u64) -> Result<Vec<u8>, DecompressError> {
    let mut codings = encoding.rsplit(',').map(|coding| coding.trim().to_ascii_lowercase());
    codings.try_fold(bytes.to_vec(), |bytes, coding| {
        let broken = |error: io::Error| DecompressError::Corrupt { coding: coding.clone(), cause: error.to_string() };
        let is_zlib = matches!(bytes[..], [first, second, ..] if first & 0x0f == 8 && u16::from_be_bytes([first, second]) % 31 == 0);
        let reader: Box<dyn Read> = match coding.as_str() {
            _ if bytes.is_empty() => return Ok(bytes),
            "" | "identity" => return Ok(bytes),
            "aws-chunked" => return without_aws_chunks(&bytes).ok_or(DecompressError::CorruptChunks),
            "gzip" | "x-gzip" => Box::new(flate2::read::MultiGzDecoder::new(&bytes[..])),
            "deflate" if is_zlib => Box::new(flate2::read::ZlibDecoder::new(&bytes[..])),
            "deflate" => Box::new(flate2::read::DeflateDecoder::new(&bytes[..])),
            "br" => Box::new(brotli_decompressor::Decompressor::new(&bytes[..], 4_096)),
            "zstd" => Box::new(zstd::Decoder::new(&bytes[..]).map_err(broken)?),
            _ => return Err(DecompressError::UnknownEncoding(coding.clone())),
        };
        let mut plain = Vec::new();
        reader.take(max_bytes + 1).read_to_end(&mut plain).map_err(broken)?;
        if plain.len() as u64 > max_bytes { Err(DecompressError::TooLarge(max_bytes)) } else { Ok(plain) }
    })
}

/// Undoes the `content-encoding` of a body that is still arriving.
pub struct Decoder {
    packed: Box<dyn Write + Send>,
    plain: BoundedBuffer,
}

/// A buffer of limited size for output that has been decompressed and not yet taken.
#[derive(Clone)]
struct BoundedBuffer(Arc<Mutex<Vec<u8>>>, u64);

impl Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut held = self.0.lock();
        let fits = (held.len() + bytes.len()) as u64 <= self.1;
        if fits { held.write(bytes) } else { Err(io::ErrorKind::FileTooLarge.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Decoder {
    /// Makes a decoder, or `None` for an unknown encoding. One piece may unpack to at most `max_bytes`.
    pub fn new(encoding: &str, max_bytes: u64) -> Option<Self> {
        let plain = BoundedBuffer(Arc::default(), max_bytes);
        let packed: Box<dyn Write + Send> = match encoding.trim().to_ascii_lowercase().as_str() {
            "gzip" | "x-gzip" => Box::new(flate2::write::MultiGzDecoder::new(plain.clone())),
            "deflate" => Box::new(flate2::write::ZlibDecoder::new(plain.clone())),
            "br" => Box::new(brotli_decompressor::DecompressorWriter::new(plain.clone(), 4_096)),
            "zstd" => Box::new(zstd::stream::write::Decoder::new(plain.clone()).ok()?),
            _ => return None,
        };
        Some(Self { packed, plain })
    }

    /// Feeds in the next piece of the body, and returns the bytes that can now be decompressed.
    pub fn push(&mut self, piece: &[u8]) -> io::Result<Vec<u8>> {
        self.packed.write_all(piece).and_then(|()| self.packed.flush())?;
        Ok(std::mem::take(&mut self.plain.0.lock()))
    }
}

/// Decompresses a file's contents if they are gzipped.
pub fn decompress_file(bytes: Vec<u8>, max_bytes: u64) -> Result<Vec<u8>, TextError> {
    if !bytes.starts_with(GZIP_MAGIC) {
        return Ok(bytes);
    }
    decompress("gzip", &bytes, max_bytes).map_err(TextError::Archive)
}

/// Decodes UTF-8, or UTF-16 that starts with a BOM, and drops any BOM. No text holds a NUL.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') { Err(TextError::NotText) } else { Ok(text) }
}

/// Decodes a text file, gzipped or not.
pub fn decode_text_file(bytes: Vec<u8>, max_bytes: u64) -> Result<String, TextError> {
    let bytes = decompress_file(bytes, max_bytes)?;
    if bytes.starts_with(ZIP_MAGIC) { Err(TextError::Zip) } else { Ok(decode_text(&bytes)?.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packed(mut reader: impl Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn each_encoding_is_undone_up_to_a_limit() {
        let (plain, level) = (&[b'a'; 100][..], flate2::Compression::fast());
        for (coding, bytes) in [
            ("GZIP", packed(flate2::read::GzEncoder::new(plain, level))),
            ("deflate", packed(flate2::read::ZlibEncoder::new(plain, level))),
            ("deflate", packed(flate2::read::DeflateEncoder::new(plain, level))),
            ("zstd, identity", zstd::encode_all(plain, 1).unwrap()),
            ("br", [b"\x8b\x31\x80", plain, b"\x03"].concat()),
        ] {
            assert_eq!(decompress(coding, &bytes, 100).as_deref(), Ok(plain), "{coding}");
            assert!(decompress(coding, &bytes, 99).unwrap_err().to_string().contains("more than 99"));
        }
        assert!(decompress("gzip", plain, 100).unwrap_err().to_string().contains("not valid gzip"));
    }

    #[test]
    fn a_stream_is_unpacked_piece_by_piece() {
        let (plain, level) = (&[b'a'; 100][..], flate2::Compression::fast());
        for (coding, bytes) in [
            ("gzip", packed(flate2::read::GzEncoder::new(plain, level))),
            ("deflate", packed(flate2::read::ZlibEncoder::new(plain, level))),
            ("zstd", zstd::encode_all(plain, 1).unwrap()),
            ("br", [b"\x8b\x31\x80", plain, b"\x03"].concat()),
        ] {
            let mut decoder = Decoder::new(coding, 100).unwrap();
            assert_eq!(
                Vec::from_iter(bytes.chunks(3).flat_map(|piece| decoder.push(piece).unwrap())),
                plain,
                "{coding}"
            );
            assert!(Decoder::new(coding, 99).unwrap().push(&bytes).is_err(), "{coding}");
        }
    }

    #[test]
    fn an_upload_to_s3_loses_its_chunks_and_its_trailer() {
        let body = b"2;chunk-signature=ab\r\nhe\r\n3\r\nllo\r\n0\r\nx-amz-checksum-crc32:NhCmhg==\r\n\r\n";
        assert_eq!(decompress("aws-chunked", body, 100).unwrap(), b"hello");
        assert!(decompress("aws-chunked", &body[..24], 100).is_err());
    }

    #[test]
    fn text_is_read_however_it_was_saved() {
        let text = "{\"é\": \"🫖\"}";
        let marked = format!("\u{feff}{text}");
        let wide = |text: &str, unit: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(unit));
        for bytes in [
            text.into(),
            marked.clone().into_bytes(),
            wide(&marked, u16::to_le_bytes),
            wide(&marked, u16::to_be_bytes),
        ] {
            assert_eq!(decode_text_file(bytes, 100).unwrap(), text);
        }
        assert_eq!(decode_text(&wide("{}", u16::to_le_bytes)), Err(TextError::NotText));
        assert_eq!(decode_text_file(b"PK\x03\x04".to_vec(), 100), Err(TextError::Zip));
        assert!(decode_text_file(b"caf\xe9".to_vec(), 100).is_err());
    }
}
