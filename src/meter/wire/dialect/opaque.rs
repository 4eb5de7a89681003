//! The APIs whose responses are timed, and not read.

use super::prelude::*;

pub static OPAQUE: Dialect = dialect(Api::Opaque);
/// Raw tensors can follow the JSON, which has no counts.
pub static TENSORS: Dialect = dialect(Api::Tensors);

const fn dialect(api: Api) -> Dialect {
    Dialect { body: Body::Bytes, ..Dialect::new(api, Object(&[]), |_| ()) }
}
