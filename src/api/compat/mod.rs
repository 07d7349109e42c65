//! candle-nn's functions that have no kernel of their own here: they call its code or this crate's
//! operators, so that no gradient is cut.

pub(super) mod attention;
pub(super) mod moe;
pub(super) mod ops;
