//! Finds the scalars that can be read where they lie, which nearly all of an event's can.

/// The inside of the string that `input` starts with and what follows it, if the string is short,
/// whole and without escapes.
#[inline]
pub(super) fn string(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let inside = input.strip_prefix(b"\"")?;
    // Eight bytes at a time. At these lengths, calling `memchr` costs more than the search.
    let words = inside.as_chunks().0.iter().take(8).map(|&word| u64::from_le_bytes(word));
    let marks = words.map(|word| first_of(word, b'"') | first_of(word, b'\\'));
    let (index, marks) = marks.enumerate().find(|&(_, marks)| marks != 0)?;
    let (text, rest) = inside.split_at(8 * index + marks.trailing_zeros() as usize / 8);
    Some((text, rest.strip_prefix(b"\"")?))
}

/// What `input` has of a number, `true`, `false` or `null`, and what follows that.
#[inline]
pub(super) fn literal(input: &[u8]) -> (&[u8], &[u8]) {
    let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
    input.split_at(input.iter().take_while(|byte| is_part(byte)).count())
}

/// The lowest bit that is set lies in the first byte of `word` that equals `byte`.
fn first_of(word: u64, byte: u8) -> u64 {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let differences = word ^ (ONES * u64::from(byte));
    differences.wrapping_sub(ONES) & !differences & (ONES << 7)
}
