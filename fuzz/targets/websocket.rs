//! WebSocket frames read the same however they are cut, in bounded steps, and return their window.

#![no_main]

use libfuzzer_sys::fuzz_target;
use tokentap::internals::base::budget::Budget;
use tokentap::internals::meter::record::{Api, Fault};
use tokentap::internals::meter::wire::websocket::{FrameReader, INFLATER_MEMORY, MAX_STEP, Part};
use tokentap::internals::meter::wire::{EnvelopeReader, MessageReader, ResponseState};
use tokentap_fuzz::however_cut;

fuzz_target!(|input: &[u8]| {
    let [cut, frames @ ..] = input else { return };
    // It has room for one window, so the second reading needs the first to have returned it.
    let budget = Budget::new(INFLATER_MEMORY);
    let (messages, _) = however_cut(frames, *cut, |pieces| {
        let mut reader = FrameReader::new(Some(&budget));
        let (mut messages, mut text) = (Vec::new(), Vec::new());
        for mut piece in pieces {
            while !piece.is_empty() {
                let work = reader.step(&mut piece, &mut |part| match part {
                    Part::Text(more) => text.extend_from_slice(more),
                    Part::End => messages.push(Some(std::mem::take(&mut text))),
                    Part::Close => messages.push(None),
                });
                match work {
                    Ok(work) => assert!(work <= MAX_STEP),
                    Err(fault) => {
                        assert_ne!(fault, Fault::DecoderBudget);
                        return (messages, Some(fault));
                    }
                }
            }
        }
        (messages, None)
    });
    for message in messages.iter().flatten() {
        read_event(message, *cut);
    }
});

fn read_event(message: &[u8], cut: u8) {
    let envelope = however_cut(message, cut, |pieces| {
        let mut reader = EnvelopeReader::default();
        pieces.for_each(|piece| reader.feed(piece));
        reader.finish()
    });
    for api in [Api::OpenaiResponses, Api::OpenaiRealtime] {
        let mut reader = MessageReader::new(api, None);
        reader.feed(message);
        reader.finish(&mut ResponseState::default(), envelope.as_ref().and_then(|it| it.status));
    }
}
