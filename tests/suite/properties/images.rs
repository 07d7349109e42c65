//! Convolutions and pooling of any geometry give what f64 loops give.

use proptest::prelude::*;
use proptest::sample::select;
use testkit::reference::conv::Conv;
use testkit::reference::pool::{Pool, Size, Sliding};

use super::holds;
use super::values::{lay_out, layouts};
use crate::support::{ALL_DTYPES, devices};
use crate::{conv, pool};

fn pair<S: Strategy + Clone>(each: S) -> [S; 2] {
    [each.clone(), each]
}

fn convs() -> impl Strategy<Value = Conv> {
    let mostly = |usual: usize, other| pair(prop_oneof![2 => Just(usual), 1 => other]);
    let windows = (
        pair(1..5usize),
        mostly(1, 2..5usize),
        mostly(0, 1..4),
        mostly(1, 2..4),
        mostly(0, 1..4),
    );
    (windows, 1..3usize, any::<bool>(), select(&[0, 1, 1, 2, 3])).prop_map(
        |(windows, axes, transposed, groups)| {
            let (mut kernel, mut stride, mut padding, mut dilation, mut output_padding) = windows;
            if axes == 1 {
                (
                    kernel[0],
                    stride[0],
                    padding[0],
                    dilation[0],
                    output_padding[0],
                ) = (1, 1, 0, 1, 0);
            }
            let output_padding = if transposed { output_padding } else { [0, 0] };
            Conv {
                axes,
                transposed,
                kernel,
                stride,
                padding,
                dilation,
                output_padding,
                groups,
            }
        },
    )
}

#[test]
fn convolutions() {
    let channels = prop_oneof![1..6usize, select(&[8, 16])];
    let side = prop_oneof![3 => 1..14usize, 1 => select(&[8, 16])];
    let sizes = (1..4usize, pair(channels), pair(side));
    let inputs = (
        convs(),
        sizes,
        select(&ALL_DTYPES),
        layouts(4),
        any::<[bool; 4]>(),
    );
    holds(
        600,
        inputs,
        |(conv, (batch, [inputs, outputs], [height, width]), dtype, layouts, mask)| {
            let [inputs, outputs] = match conv.groups {
                0 => [inputs; 2],
                groups => [groups * inputs, groups * outputs],
            };
            for device in devices() {
                if let Some(mut case) =
                    conv::case(conv, [batch, inputs, height, width], outputs, dtype, device)
                {
                    case.arguments.truncate(2 + usize::from(mask[3]));
                    lay_out(case.tensors(), &layouts);
                    case.check(&mask[..case.arguments.len()]);
                }
            }
            Ok(())
        },
    );
}

fn pools() -> impl Strategy<Value = Pool> {
    let sliding = (
        pair(1..6usize),
        pair(1..5usize),
        pair(0..5usize),
        any::<[bool; 2]>(),
    );
    let sliding = sliding.prop_map(
        |(kernel, stride, padding, [ceil_mode, count_include_pad])| Sliding {
            ceil_mode,
            count_include_pad,
            ..Sliding::new(kernel, stride, [0, 1].map(|i| padding[i] % kernel[i]))
        },
    );
    let size = prop_oneof![
        pair(1..50usize).prop_map(Size::Of),
        pair(0.2..4.0).prop_map(Size::Times)
    ];
    prop_oneof![
        sliding.clone().prop_map(Pool::Max),
        sliding.prop_map(Pool::Average),
        pair(1..20usize).prop_map(Pool::Adaptive),
        size.clone().prop_map(Pool::Nearest),
        (size, any::<bool>()).prop_map(|(size, align_corners)| Pool::Linear(size, align_corners)),
    ]
}

#[test]
fn pooling_and_resizing() {
    let width = prop_oneof![4 => 1..40usize, 1 => 200..700usize];
    let dims = (pair(1..4usize), prop::option::of(1..30usize), width);
    holds(
        800,
        (pools(), dims, select(&ALL_DTYPES), layouts(2)),
        |(pool, (leading, height, width), dtype, layouts)| {
            let dims = [&leading, height.as_slice(), &[width]].concat();
            for device in devices() {
                if let Some(mut case) = pool::case(pool, &dims, dtype, device) {
                    lay_out(case.tensors(), &layouts);
                    case.check(&[true]);
                }
            }
            Ok(())
        },
    );
}
