//! Every public item of candle-nn is shadowed here, or is checked. A new one fails this list.

mod checks;

use std::any::{type_name, type_name_of_val};
use std::collections::BTreeSet;

use candle_core::Result;
use candle_fused as nn;

/// Each item's path, and that of what this crate has there.
macro_rules! resolved {
    ($($first:ident $(:: $module:ident)* [$($function:ident $(<$argument:ty>)?),*] [$($type:ident),*];)+) => {{
        let mut all = Vec::new();
        $({
            #[allow(deprecated)]
            use nn::$first $(:: $module)* as module;
            let prefix = concat!(stringify!($first), $("::", stringify!($module),)* "::");
            $(
                #[allow(deprecated)]
                let name = type_name_of_val(&module::$function $(::<$argument>)?);
                all.push((format!("{prefix}{}", stringify!($function)), name));
            )*
            $(all.push((format!("{prefix}{}", stringify!($type)), type_name::<module::$type>()));)*
        })+
        all
    }};
}

fn shadowed() -> Vec<(String, &'static str)> {
    resolved! {
        activation [prelu] [Activation, PReLU];
        attention::cpu_flash [flash_attn<f32>] [];
        attention::cpu_flash::causal [run_causal_attn_cpu<f32>] [];
        attention::cpu_flash::standard [run_flash_attn_cpu<f32>] [];
        attention::cpu_flash::varlen [flash_attn_varlen_cpu] [];
        attention::varlen [flash_attn_varlen_unfused] [];
        batch_norm [batch_norm<f64>] [BatchNorm];
        conv [conv1d, conv1d_no_bias, conv2d, conv2d_no_bias, conv_transpose1d, conv_transpose1d_no_bias,
            conv_transpose2d, conv_transpose2d_no_bias] [Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d];
        cpu_flash_attention [run_flash_attn_cpu<f32>] [];
        embedding [embedding] [Embedding];
        group_norm [group_norm] [GroupNorm];
        kv_cache [] [Cache, ConcatKvCache, InterleavedKvCache, KvCache, RotatingCache, RotatingKvCache,
            ScatteredCacheBuilder, ScatteredKvCache];
        layer_norm [layer_norm<f64>, layer_norm_no_bias, rms_norm] [LayerNorm, RmsNorm];
        linear [linear, linear_b, linear_no_bias] [Linear];
        loss [binary_cross_entropy_with_logit, cross_entropy, huber, mse, nll] [];
        moe [moe_gemm, moe_gemm_gguf] [];
        ops [dropout, hard_sigmoid, layer_norm, layer_norm_slow, leaky_relu, log_softmax<usize>, mish,
            replication_pad2d, rms_norm, rms_norm_slow, sdpa, selu, sigmoid, silu, softmax<usize>,
            softmax_last_dim, swiglu] [Dropout];
        optim [] [AdamW, SGD];
        rnn [gru, lstm] [GRU, LSTM];
        rotary_emb [rope, rope_i, rope_thd] [];
    }
}

type Check = fn() -> Result<()>;

/// candle-nn's own code, with the test that holds it to f64 loops.
const CHECKED: &[(Check, &str)] = &[
    (
        checks::pixels_are_moved,
        "ops::{pixel_shuffle pixel_unshuffle}",
    ),
    (
        checks::slow_rotations,
        "rotary_emb::{rope_i_slow rope_slow}",
    ),
    (
        checks::decoding_on_slices,
        "kv_cache::{RawInterleavedKvCache rope_i_inplace}",
    ),
    (
        checks::decoding_on_slices,
        "attention::cpu_flash::causal::{causal_decode_f32_interleaved}",
    ),
    (
        checks::containers_pass_gradients,
        "func::{Func FuncT func func_t}",
    ),
    (
        checks::containers_pass_gradients,
        "sequential::{Sequential seq}",
    ),
    (checks::containers_pass_gradients, "ops::{Identity}"),
    (checks::one_hot_and_samples, "encoding::{one_hot}"),
    (checks::one_hot_and_samples, "sampling::{gumbel_softmax}"),
    (
        checks::initial_values,
        "init::{DEFAULT_KAIMING_NORMAL DEFAULT_KAIMING_UNIFORM FanInOut Init NonLinearity \
         NormalOrUniform ONE ZERO}",
    ),
];

/// Settings, traits and stores of tensors, which have no arithmetic of their own.
const COMPUTE_NOTHING: &[&str] = &[
    "attention::{AttnMask}",
    "batch_norm::{BatchNormConfig}",
    "conv::{Conv1dConfig Conv2dConfig ConvTranspose1dConfig ConvTranspose2dConfig}",
    "kv_cache::{IndicesAndMask}",
    "layer_norm::{LayerNormConfig}",
    "moe::cutile::{MoeInputMode MoeRouting warmup_routed_grouped_matmul}",
    "optim::{Optimizer ParamsAdamW}",
    "rnn::{Direction GRUConfig GRUState LSTMConfig LSTMState RNN}",
    "var_builder::{Backend Rename Renamer SafeTensorWithRouting Shard ShardedSafeTensors \
     ShardedVarBuilder SimpleBackend VarBuilder VarBuilderArgs}",
    "var_map::{VarMap}",
];

/// Shadowed under the `cutile` feature, which needs a GPU to build.
const BEHIND_A_FEATURE: &str = "moe::cutile::{routed_grouped_matmul}";

fn paths(group: &str) -> impl Iterator<Item = String> {
    let (module, items) = group.trim_end_matches('}').split_once('{').unwrap();
    items
        .split_whitespace()
        .map(move |item| format!("{module}{item}"))
}

#[test]
fn every_public_item_is_listed() {
    let checked = CHECKED.iter().map(|(_, group)| group);
    let groups = checked.chain(COMPUTE_NOTHING).chain([&BEHIND_A_FEATURE]);
    let mut listed: BTreeSet<String> = groups.flat_map(|group| paths(group)).collect();
    for (path, ours) in shadowed() {
        assert!(ours.starts_with("candle_fused::"), "{path} is {ours}");
        listed.insert(path);
    }
    let public = transformers_stock::CANDLE_NN_ITEMS
        .iter()
        .map(|path| path.to_string());
    let differing: Vec<_> = listed
        .symmetric_difference(&public.collect())
        .cloned()
        .collect();
    assert!(differing.is_empty(), "{differing:?}");
}

#[test]
fn the_crates_root_has_the_shadows_too() {
    for name in [
        type_name::<nn::PReLU>(),
        type_name::<nn::SGD>(),
        type_name::<nn::LSTM>(),
        type_name::<nn::GRU>(),
        type_name::<nn::Conv1d>(),
        type_name::<nn::ConvTranspose1d>(),
        type_name::<nn::ConvTranspose2d>(),
        type_name_of_val(&nn::prelu),
        type_name_of_val(&nn::lstm),
        type_name_of_val(&nn::gru),
    ] {
        assert!(name.starts_with("candle_fused::"), "{name}");
    }
}

#[test]
fn what_is_not_shadowed_matches_f64() -> Result<()> {
    CHECKED.iter().try_for_each(|(check, _)| check())
}
