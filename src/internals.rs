//! What the benchmarks and the fuzz targets use. It is no part of the interface, and may change
//! in any release.

macro_rules! export {
    ($($module:ident),+) => {$(
        pub mod $module {
            pub use crate::$module::*;
        }
    )+};
}

export!(analysis, base, config, export, meter);
