//! Finds the scalars that can be read in place, without a copy. Nearly all in an event can.

/// Splits `input` into the contents of its leading string and what follows that string. Returns
/// `None` unless the string is short, complete and without escapes.
#[inline]
pub(super) fn string(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let inside = input.strip_prefix(b"\"")?;
    // Search eight bytes at a time. At these lengths, calling `memchr` costs more than the search.
    let words = inside.as_chunks().0.iter().take(8).map(|&word| u64::from_le_bytes(word));
    let marks = words.map(|word| first_of(word, b'"') | first_of(word, b'\\'));
    let (index, marks) = marks.enumerate().find(|&(_, marks)| marks != 0)?;
    let (text, rest) = inside.split_at(8 * index + marks.trailing_zeros() as usize / 8);
    Some((text, rest.strip_prefix(b"\"")?))
}

/// Splits `input` after its leading number, `true`, `false` or `null`, which may be incomplete.
#[inline]
pub(super) fn literal(input: &[u8]) -> (&[u8], &[u8]) {
    let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
    input.split_at(input.iter().take_while(|byte| is_part(byte)).count())
}

/// Returns a mask whose lowest set bit is in the first byte of `word` that equals `byte`.
fn first_of(word: u64, byte: u8) -> u64 {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let differences = word ^ (ONES * u64::from(byte));
    differences.wrapping_sub(ONES) & !differences & (ONES << 7)
}
