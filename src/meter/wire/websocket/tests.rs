use flate2::{Compress, Compression, FlushCompress};
use proptest::prelude::*;

use super::*;

/// The text messages, with "close" for a close, and the fault that stopped the reading.
fn read<'a>(
    pieces: impl IntoIterator<Item = &'a [u8]>,
    budget: Option<&Budget>,
) -> (Vec<Vec<u8>>, Option<Fault>) {
    let mut reader = FrameReader::new(budget);
    let (mut messages, mut text) = (Vec::new(), Vec::new());
    for mut piece in pieces {
        while !piece.is_empty() {
            let work = reader.step(&mut piece, &mut |part| match part {
                Part::Text(more) => text.extend_from_slice(more),
                Part::End => messages.push(std::mem::take(&mut text)),
                Part::Close => messages.push(b"close".into()),
            });
            if let Err(fault) = work {
                return (messages, Some(fault));
            }
        }
    }
    (messages, None)
}

fn read_compressed(bytes: &[u8]) -> (Vec<Vec<u8>>, Option<Fault>) {
    let budget = Budget::new(INFLATER_MEMORY);
    let whole = read([bytes], Some(&budget));
    assert_eq!(read(bytes.chunks(1), Some(&budget)), whole);
    whole
}

fn frame(first: u8, payload: &[u8], mask: Option<[u8; 4]>) -> Vec<u8> {
    let mut frame = match payload.len() {
        length @ ..126 => vec![first, length as u8],
        length @ ..65536 => [&[first, 126][..], &(length as u16).to_be_bytes()].concat(),
        length => [&[first, 127][..], &(length as u64).to_be_bytes()].concat(),
    };
    frame[1] |= if mask.is_some() { 0x80 } else { 0 };
    frame.extend(mask.iter().flatten());
    let mask = mask.unwrap_or_default().into_iter().cycle();
    frame.extend(payload.iter().zip(mask).map(|(byte, mask)| byte ^ mask));
    frame
}

fn deflate(stream: &mut Compress, message: &[u8]) -> Vec<u8> {
    let mut packed = Vec::with_capacity(2 * message.len() + 64);
    stream.compress_vec(message, &mut packed, FlushCompress::Sync).unwrap();
    packed.strip_suffix(&[0, 0, 0xff, 0xff]).unwrap().into()
}

#[test]
fn the_examples_of_both_rfcs_say_hello() {
    let examples: [&[u8]; 9] = [
        // RFC 6455, section 5.7: whole, masked and in two frames.
        b"\x81\x05Hello",
        b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58",
        b"\x01\x03Hel\x80\x02lo",
        // RFC 7692, section 7.2.3: whole, from the window, in two frames, stored, in a final block
        // and in two blocks.
        b"\xc1\x07\xf2\x48\xcd\xc9\xc9\x07\x00",
        b"\xc1\x05\xf2\x00\x11\x00\x00",
        b"\x41\x03\xf2\x48\xcd\x80\x04\xc9\xc9\x07\x00",
        b"\xc1\x0b\x00\x05\x00\xfa\xffHello\x00",
        b"\xc1\x08\xf3\x48\xcd\xc9\xc9\x07\x00\x00",
        b"\xc1\x0d\xf2\x48\x05\x00\x00\x00\xff\xff\xca\xc9\xc9\x07\x00",
    ];
    assert_eq!(read_compressed(&examples.concat()), (vec![b"Hello".to_vec(); 9], None));
}

#[test]
fn a_final_block_needs_no_empty_one_after_it() {
    let message = b"\xc1\x07\xf3\x48\xcd\xc9\xc9\x07\x00";
    assert_eq!(read_compressed(&message.repeat(2)), (vec![b"Hello".to_vec(); 2], None));
}

#[test]
fn a_close_may_interrupt_a_message() {
    assert_eq!(read_compressed(b"\x01\x01a\x88\x02\x03\xe8"), (vec![b"close".to_vec()], None));
}

#[test]
fn what_the_rfcs_forbid_is_a_fault() {
    for bytes in [
        &b"\x80\x00"[..],
        b"\x01\x00\x81\x00",
        b"\x83\x00",
        b"\x8b\x00",
        b"\x09\x00",
        b"\x89\x7e\x00\x7e",
        b"\xa1\x00",
        b"\xc9\x00",
        b"\x41\x00\xc0\x00",
        b"\x81\x7f\x80\0\0\0\0\0\0\0",
    ] {
        assert_eq!(read_compressed(bytes), (vec![], Some(Fault::CorruptFraming)), "{bytes:x?}");
    }
    assert_eq!(read([&b"\xc1\x01\x00"[..]], None).1, Some(Fault::CorruptFraming));
    assert_eq!(read_compressed(b"\xc1\x01\x07").1, Some(Fault::CorruptEncoding));
}

#[test]
fn only_a_compressed_message_needs_the_budget() {
    let budget = Budget::new(INFLATER_MEMORY - 1);
    let read = read([&b"\x81\x01a\xc1\x01\x00"[..]], Some(&budget));
    assert_eq!(read, (vec![b"a".to_vec()], Some(Fault::DecoderBudget)));
}

#[test]
fn each_message_has_its_own_limit_on_inflation() {
    let mebibyte = deflate(&mut Compress::new(Compression::best(), false), &vec![b'A'; 1 << 20]);
    let message = |mebibytes: usize| {
        frame(0xc2, &vec![&mebibyte[..]; mebibytes].join(&[0, 0, 0xff, 0xff][..]), None)
    };
    let budget = Budget::new(INFLATER_MEMORY);
    let pieces = [&message(28)[..], &message(28), b"\x81\x01a", &message(56)];
    assert_eq!(read(pieces, Some(&budget)), (vec![b"a".to_vec()], Some(Fault::InflationLimit)));
}

proptest! {
    #[test]
    fn messages_read_the_same_however_they_are_framed_and_cut(
        messages in prop::collection::vec(
            (
                prop_oneof![9 => "[ab好]{1,300}", 1 => "a{5}b".prop_map(|it| it.repeat(11_000))],
                any::<(bool, bool, Option<[u8; 4]>)>(),
                prop::collection::vec(any::<prop::sample::Index>(), 0..3),
            ),
            0..5,
        ),
        cut in 1..300usize,
    ) {
        let mut stream = Compress::new(Compression::fast(), false);
        let (mut bytes, mut expected) = (Vec::new(), Vec::new());
        for (text, (is_text, is_compressed, mask), splits) in messages {
            let payload =
                if is_compressed { deflate(&mut stream, text.as_bytes()) } else { text.clone().into() };
            let mut first = if is_text { TEXT } else { BINARY };
            first |= if is_compressed { COMPRESSED_BIT } else { 0 };
            let mut rest = &payload[..];
            for split in splits {
                let fragment = rest.split_off(..split.index(rest.len() + 1)).unwrap();
                bytes.extend(frame(first, fragment, mask));
                bytes.extend(frame(0x80 | PING, b"ping", mask));
                first = CONTINUATION;
            }
            bytes.extend(frame(0x80 | first, rest, mask));
            expected.extend(is_text.then(|| text.into_bytes()));
        }
        let budget = Budget::new(INFLATER_MEMORY);
        prop_assert_eq!(read(bytes.chunks(cut), Some(&budget)), (expected, None));
    }
}
