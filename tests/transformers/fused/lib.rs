//! candle-transformers' models on candle-fused.

include!(concat!(env!("OUT_DIR"), "/root.rs"));
