//! What sublayers refuse.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::kv_cache::ConcatKvCache;
use candle_fused::sublayer::{
    self, GatedMlp, GatedMlpConfig, SelfAttention, SelfAttentionConfig, Sequences,
};
use candle_fused::{Activation, Linear, RmsNorm, VarBuilder};

use super::case::{Case, LLAMA};
use crate::support::{assert_error, devices};

fn zeros(dims: &[usize]) -> Tensor {
    Tensor::zeros(dims, DType::F32, &Device::Cpu).unwrap()
}

#[test]
fn parts_that_do_not_fit() {
    let case = Case::new(LLAMA, DType::F32, DType::F32, &Device::Cpu);
    let attention = |names: [&str; 4], heads, kv_heads| {
        let projections = names.map(|name| case.linear(0, name));
        SelfAttention::new(case.norm(0, "first"), projections, heads, kv_heads)
    };
    let fitting = ["q", "k", "v", "o"];
    let wrong = attention(["q", "q", "v", "o"], 4, 2);
    assert_error(wrong, &["self_attention", "k_proj", "[32, 48]", "[64, 48]"]);
    assert_error(attention(fitting, 4, 3), &["heads", "kv_heads, 3", "got 4"]);
    assert_error(attention(fitting, 4, 0), &["kv_heads, 0"]);
    assert_error(attention(fitting, 0, 0), &["heads", "got 0"]);
    assert_error(
        attention(fitting, 64, 32),
        &["head size", "even", "64 / 64"],
    );
    let window = attention(fitting, 4, 2).unwrap().with_sliding_window(0);
    assert_error(window, &["window", "at least 1"]);

    let mlp =
        |norm, down| GatedMlp::new(norm, [case.linear(0, "gate"), case.linear(0, "up"), down]);
    let (norm, down) = (|| case.norm(0, "second"), || case.linear(0, "down"));
    let short = RmsNorm::new(zeros(&[47]), 1e-5);
    assert_error(mlp(short, down()), &["gated_mlp", "norm", "[48]", "[47]"]);
    assert_error(mlp(RmsNorm::new(zeros(&[48]), -1.0), down()), &["eps"]);
    let flat = Linear::new(zeros(&[48]), None);
    assert_error(mlp(norm(), flat), &["down_proj", "[outputs, inputs]"]);
    let broadcast = Linear::new(zeros(&[48, 72]), Some(zeros(&[1])));
    assert_error(
        mlp(norm(), broadcast),
        &["bias of down_proj", "[48]", "[1]"],
    );
    let relu = mlp(norm(), down())
        .unwrap()
        .with_activation(Activation::Relu);
    assert_error(relu, &["activation", "Relu"]);

    let vb = || VarBuilder::zeros(DType::F32, &Device::Cpu);
    let no_heads = sublayer::self_attention(SelfAttentionConfig::new(8, 0, 0, 1e-5), vb());
    assert_error(no_heads, &["self_attention", "at least 1"]);
    let no_width = sublayer::gated_mlp(GatedMlpConfig::new(8, 0, 1e-5), vb());
    assert_error(no_width, &["gated_mlp", "8 and 0"]);
}

#[test]
fn inputs_that_do_not_fit() -> Result<()> {
    for device in devices() {
        let case = Case::new(LLAMA, DType::F32, DType::F32, device);
        let (x, (attention, mlp), sequences) = (case.x(), case.sublayers(0), case.sequences());
        assert_error(
            mlp.forward(&x.narrow(2, 0, 47)?),
            &["x", "[..., 48]", "47]"],
        );
        assert_error(
            mlp.forward(&x.to_dtype(DType::U32)?),
            &["x", "float", "u32"],
        );
        assert_error(
            mlp.forward(&x.to_dtype(DType::F64)?),
            &["norm", "f64", "f32"],
        );
        let flat = attention.forward(&x.get(0)?, &sequences);
        assert_error(flat, &["self_attention", "[batch, tokens, 48]"]);
        let short = case.tensors["cos"].narrow(0, 0, 36)?;
        let short = Sequences::new(short.clone(), short);
        assert_error(attention.forward(x, &short), &["cos", "37 or more"]);
        let masked = case
            .sequences()
            .with_key_mask(Tensor::ones(3, DType::U8, device)?);
        assert_error(attention.forward(x, &masked), &["key_mask", "[2, 37]"]);
        if device.is_cuda() {
            assert_error(mlp.forward(&x.to_device(&Device::Cpu)?), &["device"]);
        }

        let across = attention.forward_cached(x, &sequences, &mut ConcatKvCache::new(2));
        assert_error(across, &["cache", "axis 1"]);
        let (stack, mut caches) = (case.stack(), Vec::new());
        stack.forward_cached(x, &sequences, &mut caches)?;
        let beyond = stack.forward_cached(x, &sequences, &mut caches);
        assert_error(beyond, &["tables", "74 positions", "got 40"]);
        let one = x.narrow(1, 0, 1)?;
        assert_error(
            attention.forward_cached(&one, &masked, &mut caches[0]),
            &["key_mask"],
        );
        assert!(caches.iter().all(|cache| cache.current_seq_len() == 37));
        caches.pop();
        let few = stack.forward_cached(&one, &sequences, &mut caches);
        assert_error(few, &["caches", "2 entries"]);
    }
    Ok(())
}
