//! candle-transformers' models on candle-nn, as published.

include!(concat!(env!("OUT_DIR"), "/root.rs"));
