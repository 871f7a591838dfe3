//! Keys that change from message to message. All keys of a publisher have one length, so
//! that they can be patched into its frames.

pub enum Keys {
    Topic(TopicKeys),
    /// Drawn from this many, which are the same for every publisher.
    Random {
        distinct: u64,
    },
}

impl Keys {
    pub const RANDOM_BLANK: &[u8] = b"0000000000000000";

    /// Turns the key at the start of `key` into the next one.
    #[inline]
    pub fn write_next(&mut self, key: &mut [u8]) {
        match self {
            Self::Topic(keys) => keys.write_next(key),
            Self::Random { distinct } => {
                let scrambled = fastrand::Rng::with_seed(fastrand::u64(..*distinct)).u64(..);
                write_hex(scrambled, &mut key[..Self::RANDOM_BLANK.len()]);
            }
        }
    }
}

/// Keys for a header, of which none comes twice. They start at random, so that a queue which is kept
/// does not take those of the next run for duplicates.
pub struct UniqueKeys(u64);

impl UniqueKeys {
    /// It begins with a letter, so that it is not sent as a number.
    pub const BLANK: &str = "key-0000000000000000";
    pub const DIGIT_COUNT: usize = 16;

    pub fn new() -> Self {
        Self(fastrand::u64(..))
    }

    /// `digits` starts with those of a key.
    #[inline]
    pub fn write_next(&mut self, digits: &mut [u8]) {
        self.0 = self.0.wrapping_add(1);
        write_hex(self.0, &mut digits[..Self::DIGIT_COUNT]);
    }
}

/// Routing keys of one length, `app.sBINDING.ID.done`, each of which matches exactly one binding.
pub struct TopicKeys {
    bindings: Vec<[u8; 5]>,
    next_binding: usize,
    first_id: u64,
    count: u64,
    distinct: u64,
}

impl TopicKeys {
    pub const BLANK: &[u8] = b"app.s00000.000000000000.done";

    pub fn pattern(binding: usize) -> String {
        let (before, after) = [
            ("app", "*.done"),
            ("*", "#"),
            ("app", "#"),
            ("*", "*.*"),
            ("app", "#.done"),
        ][binding % 5];
        format!("{before}.s{binding:05}.{after}")
    }

    pub fn new(
        bindings: impl Iterator<Item = usize>,
        publisher: usize,
        distinct: Option<u64>,
    ) -> Self {
        let digits = |binding: usize| {
            [10_000, 1000, 100, 10, 1].map(|unit| b'0' + (binding / unit % 10) as u8)
        };
        let first_id = (publisher as u64) << 32;
        let distinct = distinct.unwrap_or(u64::MAX);
        Self {
            bindings: bindings.map(digits).collect(),
            next_binding: 0,
            first_id,
            count: 0,
            distinct,
        }
    }

    /// Turns the key at the start of `key` into the next one.
    #[inline]
    fn write_next(&mut self, key: &mut [u8]) {
        let id = self.first_id + self.count;
        key[5..10].copy_from_slice(&self.bindings[self.next_binding]);
        write_hex(id, &mut key[11..23]);
        self.count += 1;
        self.next_binding += 1;
        if self.count == self.distinct {
            self.count = 0;
        }
        if self.count == 0 || self.next_binding == self.bindings.len() {
            self.next_binding = 0;
        }
    }
}

/// Writes as many of the number's lowest digits as fit.
#[inline]
fn write_hex(number: u64, digits: &mut [u8]) {
    for (place, digit) in digits.iter_mut().rev().enumerate() {
        *digit = b"0123456789abcdef"[(number >> (4 * place)) as usize % 16];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_keys(distinct: Option<u64>) -> [String; 3] {
        let mut keys = TopicKeys::new([3, 107].into_iter(), 1, distinct);
        let mut key = TopicKeys::BLANK.to_vec();
        std::array::from_fn(|_| {
            keys.write_next(&mut key);
            String::from_utf8(key.clone()).unwrap()
        })
    }

    #[test]
    fn topic_keys_take_the_bindings_in_turn_and_repeat_only_if_asked() {
        let expected = [
            "app.s00003.000100000000.done",
            "app.s00107.000100000001.done",
            "app.s00003.000100000002.done",
        ];
        assert_eq!(first_keys(None), expected);
        assert_eq!(first_keys(Some(1)), [expected[0]; 3]);
    }
}
