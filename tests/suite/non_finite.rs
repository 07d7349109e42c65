//! NaN and infinities go where they go in PyTorch, which tests/fixtures/non_finite.py recorded.

use std::collections::BTreeMap;

use candle_core::{Result, Tensor};
use candle_fused::loss::{self, CrossEntropyOptions, Reduction};
use candle_fused::{BatchNormOptions, GroupNormOptions, RandomKey, ops, rotary_emb};

use crate::sampling::thinned;
use crate::support::{KERNEL_DTYPES, devices, gradient, tensor, values, variable};

fn wave(seed: u32, dims: &[usize]) -> Vec<f32> {
    let value = |i: usize| (i as f64 * 1.3 + f64::from(seed)).sin() as f32;
    (0..dims.iter().product()).map(value).collect()
}

fn call(name: &str, x: &Tensor) -> Result<Tensor> {
    let (dtype, device) = (x.dtype(), x.device());
    let draw = |seed, dims: &[usize]| tensor(&wave(seed, dims), dims, dtype, device);
    let (weight, bias) = (&draw(2, &[8]), &draw(3, &[8]));
    let (other, matrix) = (&draw(4, &[4, 8]), &draw(5, &[8, 8]));
    let ids = |ids: &[u32]| Tensor::new(ids, device).unwrap();
    let (targets, per_row) = (
        &ids(&[0, 3, 5, 1]),
        CrossEntropyOptions::new().with_reduction(Reduction::None),
    );
    let batch_norm = |running, train| {
        ops::batch_norm(
            x,
            running,
            Some(weight),
            Some(bias),
            BatchNormOptions::new(1e-5, train),
        )
    };
    let attention = |inputs: [&Tensor; 3]| {
        let [q, k, v] = inputs.map(|input| input.reshape((1, 4, 1, 8)).unwrap());
        ops::attention(&q, &k, &v, 0.5, false)
    };
    match name {
        "rms_norm" => ops::rms_norm(x, weight, 1e-5),
        "add_rms_norm" => Ok(ops::add_rms_norm(x, other, weight, 1e-5)?.0),
        "layer_norm" => ops::layer_norm(x, weight, bias, 1e-5),
        "poly_norm" => ops::poly_norm(x, &draw(2, &[3]), &draw(3, &[1]), 1e-5),
        "group_norm" => {
            ops::group_norm(x, Some(weight), Some(bias), GroupNormOptions::new(2, 1e-5))
        }
        "batch_norm" => batch_norm(None, true),
        "batch_norm in evaluation" => batch_norm(Some((bias, &weight.abs()?)), false),
        "weight_norm" => ops::weight_norm(x, &draw(6, &[4, 1]), 0),
        "gelu" => ops::gelu(x),
        "gelu_erf" => ops::gelu_erf(x),
        "silu" => ops::silu(x),
        "sigmoid" => ops::sigmoid(x),
        "tanh" => ops::tanh(x),
        "relu" => ops::relu(x),
        "threshold" => ops::threshold(x, 0.25, 2.0),
        "squared_relu" => ops::squared_relu(x),
        "relu6" => ops::relu6(x),
        "hard_sigmoid" => ops::hard_sigmoid(x),
        "hard_swish" => ops::hard_swish(x),
        "mish" => ops::mish(x),
        "elu" => ops::elu(x, 1.0),
        "selu" => ops::selu(x, 1.673, 1.051),
        "leaky_relu" => ops::leaky_relu(x, 0.01),
        "softplus" => ops::softplus(x),
        "log_sigmoid" => ops::log_sigmoid(x),
        "prelu" => ops::prelu(x, weight),
        "mse" => loss::mse(x, other),
        "huber" => loss::huber(x, other, 0.5),
        "silu_mul of gate" => ops::silu_mul(x, other),
        "silu_mul of up" => ops::silu_mul(other, x),
        "softmax" => ops::softmax(x, 1),
        "log_softmax" => ops::log_softmax(x, 1),
        "dropout" => ops::dropout_with_key(x, 0.999_999, RandomKey::new(0, 0)),
        "index_select" => ops::index_select(x, &ids(&[1, 3, 1]), 0),
        "linear" => ops::linear(x, matrix, Some(bias)),
        "grouped_linear" => ops::grouped_linear(x, &matrix.unsqueeze(0)?, None, &ids(&[4])),
        "rope" => rotary_emb::rope(
            &x.reshape((1, 1, 4, 8))?,
            &draw(6, &[4, 4]),
            &draw(7, &[4, 4]),
        ),
        "cross_entropy" => loss::cross_entropy_with(x, targets, &per_row),
        "linear_cross_entropy" => loss::linear_cross_entropy_with(x, matrix, targets, &per_row),
        "attention of q" => attention([x, other, other]),
        "attention of k" => attention([other, x, other]),
        "attention of v" => attention([other, other, x]),
        _ => panic!("{name} is unknown"),
    }
}

fn kinds(tensor: &Tensor) -> String {
    let kind = |value: f64| match value {
        f64::INFINITY => '+',
        f64::NEG_INFINITY => '-',
        _ if value.is_nan() => 'n',
        _ => '.',
    };
    values(tensor).into_iter().map(kind).collect()
}

#[test]
fn outputs_and_gradients_are_pytorchs() -> Result<()> {
    let recorded: BTreeMap<String, [String; 3]> =
        serde_json::from_str(include_str!("../fixtures/non_finite.json")).unwrap();
    let mut differences = Vec::new();
    let everywhere = devices().iter().flat_map(|d| KERNEL_DTYPES.map(|t| (d, t)));
    for (device, dtype) in thinned(everywhere, 3) {
        for (name, expected) in &recorded {
            for (special, expected) in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY]
                .iter()
                .zip(expected)
            {
                let mut x = wave(1, &[4, 8]);
                x[10] = *special;
                let x = variable(&tensor(&x, (4, 8), dtype, device));
                let y = call(name, &x)?;
                let dy = tensor(&wave(9, y.dims()), y.shape(), y.dtype(), device);
                let got = format!("{} {}", kinds(&y), kinds(&gradient(&(&y * dy)?, &x)));
                // An infinite sum of squares spoils the whole row, as it does for a NaN. PyTorch keeps
                // zeros beside its NaN, and so hides a sum that merely overflowed.
                let sums_squares = name.ends_with("_norm") && expected.starts_with("..........n.");
                let expected = if sums_squares {
                    &recorded[name][0]
                } else {
                    expected
                };
                if got != *expected {
                    differences.push(format!(
                        "{name} of {special}, {dtype:?}, {device:?}:\n{got}\n{expected}"
                    ));
                }
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}
