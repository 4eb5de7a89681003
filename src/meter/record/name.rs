//! Turns the names that clients and servers send into text of a bounded length.

/// Turns a name from a client or a server into a label or log value of at most `MAX_NAME` bytes.
pub fn name_from(bytes: &[u8]) -> String {
    let mut name = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_RAW_NAME)]).into_owned();
    name.truncate(name.floor_char_boundary(MAX_NAME));
    name
}

/// The longest model name, header value or id that is kept, in bytes.
const MAX_NAME: usize = 256;
/// How many bytes [`name_from`] reads. With four more, a character across the limit is dropped,
/// not replaced.
pub const MAX_RAW_NAME: usize = MAX_NAME + 4;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_cut_between_characters() {
        assert_eq!(name_from("好".repeat(100).as_bytes()), "好".repeat(85));
        assert_eq!(name_from(&[b'a'; 300]), "a".repeat(256));
        assert_eq!(name_from(b"a\xffb"), "a\u{fffd}b");
    }
}
