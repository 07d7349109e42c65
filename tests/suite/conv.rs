//! Convolutions: each kernel's tiles and edges, the layers, and the errors.

use std::cell::Cell;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::{self as nn, ConvOptions, VarBuilder, VarMap, backward, ops};
use testkit::records::{Argument, Operator, images};
use testkit::reference::conv::Conv;

use crate::harness::{Case, check_all};
use crate::support::{
    KERNEL_DTYPES, assert_close, assert_error, devices, everywhere, random, tensor, values,
    variable,
};

thread_local!(static CONV: Cell<Conv> = const { Cell::new(Conv::square(1, 1, 0)) });

/// A record's functions capture nothing, so this one's geometry is that of the thread's last case.
const ANY: Operator = Operator {
    arguments: &[
        ("x", Argument::Activation),
        ("weight", Argument::Weight),
        ("bias", Argument::PerOutput),
    ],
    apply: |a| Ok(vec![CONV.get().apply(a)?]),
    backward: |s, w| CONV.get().backward(&s.dys[0], s.arguments, w),
    reference: |given| CONV.get().reference(given),
    ..images::CONV
};

/// The input's shape is `[batch, channels, height, width]`. `None` if the output would be empty.
pub fn case(
    conv: Conv,
    dims: [usize; 4],
    outputs: usize,
    dtype: DType,
    device: &Device,
) -> Option<Case> {
    CONV.set(conv);
    let dims = [&dims[..2], &dims[4 - conv.axes..]].concat();
    let draw = |seed, dims: &[usize]| random(seed, dims, dtype, device);
    let weight = draw(1, &conv.weight_dims(dims[1], outputs));
    Some(Case {
        operator: &ANY,
        dys: vec![draw(3, &conv.output_dims(&dims, outputs)?)],
        arguments: vec![draw(0, &dims), weight, draw(2, &[outputs])],
        constants: Vec::new(),
    })
}

/// Each with its input's shape and its output channels.
fn check(layers: &[(Conv, [usize; 4], usize)]) {
    let both_ways = layers.iter().flat_map(|&(conv, dims, outputs)| {
        // The transposed one goes back from the same output.
        let sizes = conv
            .output_dims(&[&dims[..2], &dims[4 - conv.axes..]].concat(), outputs)
            .unwrap();
        let back = [
            dims[0],
            outputs,
            if conv.axes == 2 { sizes[2] } else { 1 },
            sizes[sizes.len() - 1],
        ];
        [(conv, dims, outputs), (conv.transposed(), back, dims[1])]
    });
    check_all(
        both_ways,
        &KERNEL_DTYPES,
        |&(conv, dims, outputs), dtype, device| {
            let mut case = case(conv, dims, outputs, dtype, device).unwrap();
            // One dtype takes the paths without a bias.
            if dtype == DType::F16 {
                case.arguments.pop();
            }
            case.check(&case.everything());
        },
    );
}

#[test]
fn gemm_tiles() {
    let dilated = Conv {
        dilation: [2, 3],
        ..Conv::new([3, 4], [4, 2], [2, 0])
    };
    check(&[
        // Rows, columns and steps beyond one tile, with each size of store.
        (Conv::square(3, 1, 1), [3, 24, 8, 8], 72),
        (Conv::square(3, 1, 1), [3, 9, 7, 7], 136),
        (Conv::square(3, 2, 1), [2, 40, 20, 12], 16),
        (Conv::line(3, 2, 1), [2, 136, 1, 140], 8),
        (Conv::square(7, 2, 3), [2, 3, 24, 24], 16),
        (Conv::square(3, 1, 1).grouped(3), [2, 12, 9, 8], 30),
        (Conv::square(3, 1, 1).grouped(2), [2, 16, 9, 8], 32),
        (Conv::square(3, 2, 0).grouped(4), [2, 4, 11, 9], 8),
        (dilated, [2, 8, 21, 19], 8),
        // Phases without taps, and windows that are all padding.
        (Conv::square(2, 3, 1), [2, 8, 13, 11], 8),
        (Conv::square(2, 1, 4), [2, 5, 3, 4], 3),
        // Several splits of wgrad's K.
        (Conv::square(3, 1, 1), [5, 4, 40, 33], 4),
    ]);
}

#[test]
fn pointwise_and_patches() {
    check(&[
        (Conv::square(1, 1, 0), [3, 72, 8, 7], 200),
        (Conv::square(1, 1, 0), [3, 136, 7, 7], 24),
        (Conv::square(1, 1, 0).grouped(2), [9, 10, 8, 16], 6),
        (Conv::square(1, 1, 0), [3, 11, 24, 24], 20),
        (Conv::square(1, 1, 0), [300, 16, 1, 1], 8),
        (Conv::square(1, 2, 0), [3, 24, 16, 16], 40),
        (Conv::square(1, 2, 0), [2, 7, 14, 15], 9),
        (Conv::square(4, 4, 0), [2, 3, 32, 34], 24),
        (Conv::square(2, 2, 0).grouped(2), [2, 12, 16, 8], 80),
        (Conv::new([2, 3], [3, 5], [0, 0]), [2, 5, 10, 19], 7),
        (Conv::square(5, 5, 0), [4, 2, 5, 5], 3),
    ]);
}

#[test]
fn depthwise_tiles() {
    let dilated = Conv {
        dilation: [2, 3],
        ..Conv::new([3, 5], [1, 2], [2, 1])
    };
    let layers = [
        (Conv::square(7, 1, 3), [3, 13, 7, 7]),
        (Conv::square(7, 1, 3), [2, 3, 28, 30]),
        (Conv::square(3, 1, 1), [1, 2, 150, 140]),
        (Conv::square(3, 2, 1), [1, 2, 131, 290]),
        (Conv::square(3, 2, 1), [70, 33, 5, 4]),
        (Conv::square(5, 3, 0), [2, 3, 33, 18]),
        (Conv::new([9, 11], [1, 1], [4, 12]), [2, 2, 15, 9]),
        (dilated, [2, 3, 19, 40]),
        (Conv::line(4, 1, 3), [2, 3, 1, 12_000]),
        (Conv::line(31, 2, 15), [2, 5, 1, 300]),
        (Conv::square(1, 1, 0), [2, 3, 1, 1]),
        // No tile holds this one's windows.
        (Conv::square(2, 70, 1), [1, 2, 75, 141]),
    ];
    check(&layers.map(|(conv, dims)| (conv.depthwise(), dims, dims[1])));
}

/// A sample's results do not depend on the others', and the weight's gradient is the sum of theirs.
#[test]
fn a_batch_too_large_to_stage_at_once() -> Result<()> {
    const COPIES: usize = 75;
    for device in crate::support::gpus().filter(|_| !crate::sampling::is_small()) {
        let options = ConvOptions::new().with_stride([2, 1]).with_padding([1, 1]);
        let whole = |seed, dims: &[usize]| {
            (random(seed, dims, DType::F32, device).round()?).to_dtype(DType::BF16)
        };
        let (x, dy) = (whole(0, &[3, 2, 250, 256])?, whole(1, &[3, 3, 125, 256])?);
        let weight = whole(2, &[3, 2, 3, 3])?.to_dtype(DType::F32)?;
        let run = |copies: usize| -> Result<[Tensor; 3]> {
            let (x, dy) = (x.repeat((copies, 1, 1, 1))?, dy.repeat((copies, 1, 1, 1))?);
            let [dx, dweight, _] = backward::conv2d(&dy, &x, &weight, None, options, [true; 3])?;
            Ok([
                ops::conv2d(&x, &weight, None, options)?,
                dx.unwrap(),
                dweight.unwrap(),
            ])
        };
        // Sums of these small integers are exact.
        let ([y, dx, dweight], all) = (run(1)?, run(COPIES)?);
        let expected = [
            y.repeat((COPIES, 1, 1, 1))?,
            dx.repeat((COPIES, 1, 1, 1))?,
            (dweight * COPIES as f64)?,
        ];
        for (got, expected) in all.iter().zip(expected) {
            assert_eq!(values(&got.ne(&expected)?.max_all()?), [0.0]);
        }
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn on_this_crates_own_kernels() {
    let tests = [
        "conv::gemm_tiles",
        "conv::pointwise_and_patches",
        "properties::images::convolutions",
    ];
    let without_cudnn = ("CANDLE_FUSED_CUDNN", "0");
    crate::environment::rerun(&tests, &[without_cudnn]);
    crate::environment::rerun_on_older_kernels_with(&tests, &[without_cudnn]);
}

#[test]
fn what_candle_gets_wrong() -> Result<()> {
    for (device, dtype) in everywhere() {
        let leaf = |values: &[f32], dims: &[usize]| variable(&tensor(values, dims, dtype, device));
        let (x, weight) = (leaf(&[1.0, 10.0], &[2, 1, 1]), leaf(&[1.0; 2], &[2, 1, 1]));
        let y = nn::Conv1d::new(weight.clone(), None, Default::default()).forward(&x)?;
        let store = (y * tensor(&[1.0, 2.0, 3.0, 4.0], (2, 2, 1), dtype, device))?.backward()?;
        assert_close(store.get(&weight).unwrap(), &[31.0, 42.0], 0.0);
        assert_close(store.get(&x).unwrap(), &[3.0, 7.0], 0.0);

        let x = leaf(&[1.0, 2.0, 3.0, 4.0], &[2, 2, 1]);
        let y = nn::ConvTranspose1d::new(weight.clone(), None, Default::default()).forward(&x)?;
        assert_close(&y, &[3.0, 7.0], 0.0);
        assert_close(y.backward()?.get(&weight).unwrap(), &[4.0, 6.0], 0.0);

        let config = nn::Conv2dConfig {
            padding: 1,
            stride: 2,
            ..Default::default()
        };
        let x = leaf(&[1.0; 20], &[1, 1, 4, 5]);
        let y = nn::Conv2d::new(leaf(&[1.0; 9], &[1, 1, 3, 3]), None, config).forward(&x)?;
        assert_close(&y, &[4.0, 6.0, 4.0, 6.0, 9.0, 6.0], 0.0);
        let dx = [1.0, 2.0, 1.0, 1.0]
            .map(|rows| [1.0, 2.0, 1.0, 2.0, 1.0].map(|columns| rows * columns));
        assert_close(y.backward()?.get(&x).unwrap(), dx.as_flattened(), 0.0);
    }
    Ok(())
}

/// For one sample, candle-nn's forward passes are right.
#[test]
fn the_layers_load_and_compute_what_candle_nns_do() -> Result<()> {
    macro_rules! compare {
        ($device:expr, $dims:expr, [$($make:ident),+], $config:expr) => {$({
            let (variables, x) = (VarMap::new(), random(0, $dims, DType::F32, $device));
            let (vb, config) = (VarBuilder::from_varmap(&variables, DType::F32, $device), $config);
            let ours = nn::$make(4, 6, 3, config, vb.clone())?;
            let names = variables.all_vars().len();
            let stock = candle_nn::$make(4, 6, 3, config, vb)?;
            assert_eq!((variables.all_vars().len(), ours.config()), (names, stock.config()));
            assert_close(&ours.forward(&x)?, &values(&stock.forward(&x)?), 1e-5);
        })+};
    }
    let (padding, output_padding, stride, dilation, groups, cudnn_fwd_algo) = (1, 1, 3, 2, 2, None);
    for device in devices() {
        let config = nn::Conv1dConfig {
            padding,
            stride,
            dilation,
            groups,
            cudnn_fwd_algo,
        };
        compare!(device, (1, 4, 11), [conv1d, conv1d_no_bias], config);
        let config = nn::Conv2dConfig {
            padding,
            stride,
            dilation,
            groups,
            cudnn_fwd_algo,
        };
        compare!(device, (1, 4, 9, 11), [conv2d, conv2d_no_bias], config);
        let config = nn::ConvTranspose1dConfig {
            padding,
            output_padding,
            stride,
            dilation,
            groups,
        };
        compare!(
            device,
            (1, 4, 11),
            [conv_transpose1d, conv_transpose1d_no_bias],
            config
        );
        let config = nn::ConvTranspose2dConfig {
            padding,
            output_padding,
            stride,
            dilation,
        };
        compare!(
            device,
            (1, 4, 9, 11),
            [conv_transpose2d, conv_transpose2d_no_bias],
            config
        );
    }
    Ok(())
}

#[test]
fn one_bias_for_all_channels() -> Result<()> {
    for device in devices() {
        let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, device);
        let bias = variable(&ones(&[1])?);
        let layer = nn::Conv1d::new(ones(&[3, 1, 1])?, Some(bias.clone()), Default::default());
        let y = layer.forward(&ones(&[2, 1, 2])?)?;
        assert_close(&y, &[2.0; 12], 0.0);
        assert_close(y.backward()?.get(&bias).unwrap(), &[12.0], 0.0);
    }
    Ok(())
}

#[test]
fn bad_arguments() -> Result<()> {
    let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, &Device::Cpu).unwrap();
    let (x, weight, usual) = (zeros(&[1, 4, 5]), zeros(&[6, 4, 3]), ConvOptions::new());
    for (weight, options, message) in [
        (&weight, usual.with_stride([0]), "stride must be from 1"),
        (&weight, usual.with_dilation([0]), "dilation must be from 1"),
        (
            &weight,
            usual.with_dilation([3]),
            "x must span the kernel's 7 with its padding, got 5",
        ),
        (
            &weight,
            usual.with_padding([1 << 29]),
            "padded planes must have at most 2^29",
        ),
        (
            &weight,
            usual.with_output_padding([1]),
            "output_padding must be 0, got 1",
        ),
        (
            &weight,
            usual.with_groups(0),
            "groups must divide the 4 channels",
        ),
        (
            &weight,
            usual.with_groups(3),
            "groups must divide the 4 channels",
        ),
        (
            &weight,
            usual.with_groups(2),
            "weight must have shape [a multiple of 2, 2, length]",
        ),
        (&zeros(&[6, 1, 3]), usual.with_groups(4), "got [6, 1, 3]"),
        (&zeros(&[6, 4, 0]), usual, "got [6, 4, 0]"),
        (&zeros(&[6, 4, 3, 3]), usual, "got [6, 4, 3, 3]"),
    ] {
        assert_error(
            ops::conv1d(&x, weight, None, options),
            &["conv1d: ", message],
        );
    }
    assert_error(
        ops::conv1d(&zeros(&[1, 4, 0]), &weight, None, usual),
        &["no empty plane"],
    );
    assert_error(
        ops::conv_transpose1d(&x, &weight, None, usual),
        &["weight must have shape [4, out_channels"],
    );
    let cropped = ops::conv_transpose1d(&x, &zeros(&[4, 1, 2]), None, usual.with_padding([3]));
    assert_error(cropped, &["padding must crop less than the 6 outputs"]);
    let config = nn::Conv1dConfig {
        groups: 0,
        ..Default::default()
    };
    let vb = VarBuilder::zeros(DType::F32, &Device::Cpu);
    assert_error(
        nn::conv1d(4, 4, 1, config, vb),
        &["conv1d: groups must be at least 1"],
    );
    Ok(())
}
