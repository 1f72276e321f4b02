//! Bytes as they come off the wire or a disk: compressed, or in some encoding of text.

use std::io::Read;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// Undoes a `content-encoding`. The error completes "a body …".
pub fn decompress(encoding: &str, bytes: &[u8], max_bytes: u64) -> Result<Vec<u8>, String> {
    let mut codings = encoding.rsplit(',').map(|coding| coding.trim().to_ascii_lowercase());
    codings.try_fold(bytes.to_vec(), |bytes, coding| {
        let broken = |error| format!("that is not valid {coding}: {error}");
        let is_zlib = matches!(bytes[..], [first, second, ..] if first & 0x0f == 8 && u16::from_be_bytes([first, second]) % 31 == 0);
        let reader: Box<dyn Read> = match coding.as_str() {
            _ if bytes.is_empty() => return Ok(bytes),
            "" | "identity" => return Ok(bytes),
            "gzip" | "x-gzip" => Box::new(flate2::read::MultiGzDecoder::new(&bytes[..])),
            "deflate" if is_zlib => Box::new(flate2::read::ZlibDecoder::new(&bytes[..])),
            "deflate" => Box::new(flate2::read::DeflateDecoder::new(&bytes[..])),
            "br" => Box::new(brotli_decompressor::Decompressor::new(&bytes[..], 4_096)),
            "zstd" => Box::new(zstd::Decoder::new(&bytes[..]).map_err(broken)?),
            _ => return Err(format!("in the unknown encoding `{coding}`")),
        };
        let mut plain = Vec::new();
        reader.take(max_bytes + 1).read_to_end(&mut plain).map_err(broken)?;
        match plain.len() as u64 > max_bytes {
            true => Err(format!("that unpacks to more than {max_bytes} bytes")),
            false => Ok(plain),
        }
    })
}

/// The contents of a file, gzipped or not. The error completes "FILE is …".
pub fn file_bytes(bytes: Vec<u8>, max_bytes: u64) -> Result<Vec<u8>, String> {
    match bytes.starts_with(GZIP_MAGIC) {
        true => decompress("gzip", &bytes, max_bytes).map_err(|flaw| format!("an archive {flaw}")),
        false => Ok(bytes),
    }
}

/// The text of a file in UTF-8 or UTF-16, gzipped or not, with no byte-order mark. The error completes "FILE is …".
pub fn file_text(bytes: Vec<u8>, max_bytes: u64) -> Result<String, String> {
    let bytes = file_bytes(bytes, max_bytes)?;
    let wide = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>())
            .ok()
            .filter(|_| rest.is_empty())
    };
    let text = match bytes[..] {
        [b'P', b'K', 3, 4, ..] => return Err("a zip archive; unpack it first".into()),
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text = text.filter(|text| !text.contains('\0'));
    let text = text.ok_or("neither UTF-8 nor UTF-16 text; save it again as UTF-8")?;
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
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
            assert!(decompress(coding, &bytes, 99).unwrap_err().contains("more than 99"));
        }
        assert!(decompress("gzip", plain, 100).unwrap_err().contains("not valid gzip"));
    }

    #[test]
    fn text_is_read_however_it_was_saved() {
        let text = "{\"é\": \"🫖\"}";
        for marked in [text.to_owned(), format!("\u{feff}{text}")] {
            let wide = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
            for bytes in [marked.clone().into_bytes(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
                assert_eq!(file_text(bytes, 100).unwrap(), text);
            }
        }
        assert!(file_text(b"caf\xe9".to_vec(), 100).is_err());
    }
}
