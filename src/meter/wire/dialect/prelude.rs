//! The names with which a dialect's file is written.

pub use super::table::{Body, Dialect};
pub use crate::meter::record::{Api, FinishReason};
pub use crate::meter::wire::builder::EventBuilder;
pub use crate::meter::wire::field::Field::{self, *};
use crate::meter::wire::json::OTHER_KEYS;
pub use crate::meter::wire::json::Shape::{self, *};
pub use crate::meter::wire::times::TimeUnit::{self, *};
pub use crate::meter::wire::times::Timing;
pub use crate::meter::wire::usage::Counter;

/// The shape of an `error` in any API. TGI's `http_status_code` is no code, since it is always 422.
pub const ERROR: Shape<Field> = Either(&[
    Object(&[
        ("code", Value(ErrorCode)),
        ("type", Value(ErrorCode)),
        ("error_type", Value(ErrorCode)),
        ("status", Value(ErrorCode)),
        ("status_code", Value(ErrorCode)),
        (OTHER_KEYS, ERROR_DETAIL),
    ]),
    ERROR_DETAIL,
]);

/// Any value. An object or an array is entered, since it may hold only blanks.
const ERROR_DETAIL: Shape<Field> =
    Either(&[Object(&[(OTHER_KEYS, Value(Error))]), Array(&Value(Error)), Value(Error)]);

/// The shape of a number of tokens.
pub const fn count(counter: Counter) -> Shape<Field> {
    Value(Count(counter))
}

/// The shape of a length of time that the server measured.
pub const fn time(timing: Timing, unit: TimeUnit) -> Shape<Field> {
    Value(Time(timing, unit))
}
