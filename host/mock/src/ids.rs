//! Makes ids that are new in a trial, and look like the recorded ones.

use bulwark_common::seed;
use serde_json::Value;

const HEX: &[u8] = b"0123456789abcdef";
const LOWER: &[u8] = b"abcdefghijklmnopqrstuvwxyz";
/// An id with fewer characters than this is counted up, since a random one could collide.
const MIN_RANDOM_CHARS: usize = 8;
/// How far a counted id is from the recorded one, so that it is unlikely to be a neighbour's.
const COUNTED_OFFSET: u64 = 1_000;
/// The positions in a UUID that give its version and its variant.
const UUID_MARKS: [usize; 2] = [14, 19];

pub struct IdSource<'a> {
    pub seed: u64,
    /// How many ids the trial has been given.
    pub made: &'a mut u64,
}

impl IdSource<'_> {
    /// Returns a number that the trial has not had, counting from 1.
    pub fn serial(&mut self) -> u64 {
        *self.made += 1;
        *self.made
    }

    /// Returns a new id with the type, the prefix and the alphabet of `recorded`.
    pub fn like(&mut self, recorded: &Value) -> Value {
        match recorded {
            Value::String(text) => self.like_text(text).into(),
            number => {
                number.as_u64().unwrap_or_default().saturating_add(COUNTED_OFFSET + self.serial()).into()
            }
        }
    }

    pub fn like_text(&mut self, recorded: &str) -> String {
        let serial = self.serial();
        let is_uuid = recorded.len() == 36 && recorded.matches('-').count() == 4;
        let start = if is_uuid { 0 } else { recorded.rfind(['_', '-', '/', ':']).map_or(0, |at| at + 1) };
        let (prefix, rest) = recorded.split_at(start);
        if rest.len() < MIN_RANDOM_CHARS {
            let stem = recorded.trim_end_matches(|character: char| character.is_ascii_digit());
            let number = recorded[stem.len()..].parse().unwrap_or(0u64);
            return format!("{stem}{}", number.saturating_add(COUNTED_OFFSET + serial));
        }
        let is_hex = rest.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        let replace = |(at, old): (usize, char)| {
            let random = seed::derive(self.seed, "id", (serial << 16) + at as u64) as usize;
            let pick = |alphabet: &[u8]| char::from(alphabet[random % alphabet.len()]);
            match old {
                // The first two often name the kind of thing, as Twilio's do.
                _ if at < 2 || (is_uuid && UUID_MARKS.contains(&at)) => old,
                '0'..='9' => pick(&HEX[..10]),
                'a'..='z' => pick(if is_hex { &HEX[10..] } else { LOWER }),
                'A'..='Z' => pick(if is_hex { &HEX[10..] } else { LOWER }).to_ascii_uppercase(),
                _ => old,
            }
        };
        prefix.chars().chain(rest.chars().enumerate().map(replace)).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_new_id_has_the_form_of_the_recorded_one() {
        let mut ids = IdSource { seed: 1, made: &mut 0 };
        assert_eq!(
            [json!(7), json!("x1"), json!("T-9")].map(|id| ids.like(&id)),
            [json!(1008), json!("x1003"), json!("T-1012")]
        );
        let class = |id: &str| {
            id.replace(char::is_numeric, "0")
                .replace(char::is_lowercase, "a")
                .replace(char::is_uppercase, "A")
        };
        for recorded in [
            "re_3QxTut0rial",
            "0b9d1c6e-2f41-4a7b-9c55-d0e8f6a3b214",
            "1712345678.000100",
            "é_ünïcödé-ünïcödé1",
        ] {
            let [one, other] = [(); 2].map(|()| ids.like_text(recorded));
            assert!(one != recorded && one != other, "{one}");
            assert_eq!((class(&one), one.chars().next()), (class(recorded), recorded.chars().next()));
        }
    }
}
