//! Convolutions, pooling and resizing.

use candle_core::{Result, Tensor};
use candle_fused::{ConvOptions, PoolOptions, ResizeOptions, backward, ops};

use super::Argument::{Activation, Filter, PerFilter};
use super::{Operator, USUAL, only};
use crate::reference::conv::Conv;
use crate::reference::pool::{Pool, Size, Sliding};

/// The last `AXES` of a pair.
fn last<T: Copy, const AXES: usize>(pair: [T; 2]) -> [T; AXES] {
    std::array::from_fn(|i| pair[2 - AXES + i])
}

impl Conv {
    fn options<const AXES: usize>(&self, x: &Tensor) -> ConvOptions<AXES> {
        ConvOptions::new()
            .with_stride(last(self.stride))
            .with_padding(last(self.padding))
            .with_dilation(last(self.dilation))
            .with_output_padding(last(self.output_padding))
            .with_groups(self.groups_of(x.dim(1).unwrap_or(1)))
    }

    /// The arguments are `x`, the weight and any bias.
    pub fn apply(&self, a: &[Tensor]) -> Result<Tensor> {
        let (x, weight, bias) = (&a[0], &a[1], a.get(2));
        match (self.transposed, self.axes) {
            (false, 1) => ops::conv1d(x, weight, bias, self.options(x)),
            (false, _) => ops::conv2d(x, weight, bias, self.options(x)),
            (true, 1) => ops::conv_transpose1d(x, weight, bias, self.options(x)),
            (true, _) => ops::conv_transpose2d(x, weight, bias, self.options(x)),
        }
    }

    /// An absent bias is asked for too, and must get nothing.
    pub fn backward(
        &self,
        dy: &Tensor,
        a: &[Tensor],
        mask: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        let (x, weight, bias) = (&a[0], &a[1], a.get(2));
        let mask = [mask[0], mask[1], mask.get(2) != Some(&false)];
        let [dx, dweight, dbias] = match (self.transposed, self.axes) {
            (false, 1) => backward::conv1d(dy, x, weight, bias, self.options(x), mask),
            (false, _) => backward::conv2d(dy, x, weight, bias, self.options(x), mask),
            (true, 1) => backward::conv_transpose1d(dy, x, weight, bias, self.options(x), mask),
            (true, _) => backward::conv_transpose2d(dy, x, weight, bias, self.options(x), mask),
        }?;
        let dbias = (bias.is_some() || dbias.is_some()).then_some(dbias);
        Ok([dx, dweight].into_iter().chain(dbias).collect())
    }
}

impl Sliding {
    fn options<const AXES: usize>(&self) -> PoolOptions<AXES> {
        PoolOptions::new(last(self.kernel))
            .with_stride(last(self.stride))
            .with_padding(last(self.padding))
            .with_ceil_mode(self.ceil_mode)
            .with_count_include_pad(self.count_include_pad)
    }
}

impl Size {
    fn options<const AXES: usize>(self, align_corners: bool) -> ResizeOptions<AXES> {
        match self {
            Self::Of(size) => ResizeOptions::new(last(size)),
            Self::Times(by) => ResizeOptions::from_scale_factor(last(by)),
        }
        .with_align_corners(align_corners)
    }
}

/// Calls the function of `$module` that a [`Pool`] of so many axes stands for.
macro_rules! call_pool {
    ($module:ident, $pool:expr, $axes:expr, $($tensor:expr),+) => {
        match (*$pool, $axes) {
            (Pool::Max(s), 1) => $module::max_pool1d($($tensor),+, s.options()),
            (Pool::Max(s), _) => $module::max_pool2d($($tensor),+, s.options()),
            (Pool::Average(s), 1) => $module::avg_pool1d($($tensor),+, s.options()),
            (Pool::Average(s), _) => $module::avg_pool2d($($tensor),+, s.options()),
            (Pool::Adaptive(size), 1) => $module::adaptive_avg_pool1d($($tensor),+, last(size)),
            (Pool::Adaptive(size), _) => $module::adaptive_avg_pool2d($($tensor),+, size),
            (Pool::Nearest(size), 1) => $module::upsample_nearest1d($($tensor),+, size.options(false)),
            (Pool::Nearest(size), _) => $module::upsample_nearest2d($($tensor),+, size.options(false)),
            (Pool::Linear(size, align), 1) => $module::upsample_linear1d($($tensor),+, size.options(align)),
            (Pool::Linear(size, align), _) => $module::upsample_bilinear2d($($tensor),+, size.options(align)),
        }
    };
}

impl Pool {
    pub fn apply(&self, axes: usize, x: &Tensor) -> Result<Tensor> {
        call_pool!(ops, self, axes, x)
    }

    pub fn backward(&self, axes: usize, dy: &Tensor, x: &Tensor) -> Result<Tensor> {
        call_pool!(backward, self, axes, dy, x)
    }
}

/// As many elements, as `[batch, channels]` planes of `axes`. Only the batch may be empty.
fn as_planes(dims: &[usize], axes: usize) -> Vec<usize> {
    let mut sizes = Vec::from_iter(dims.iter().map(|&size| size.max(1)));
    if let (2, [_, _, length]) = (axes, &sizes[..]) {
        let height = (1..=length.isqrt())
            .rfind(|&height| length.is_multiple_of(height))
            .unwrap();
        sizes.splice(2.., [height, length / height]);
    }
    let padded = [&[1; 4], &sizes[..]].concat();
    let (batch, rest) = padded.split_at(padded.len() - axes - 1);
    [
        &[batch.iter().product::<usize>() * usize::from(!dims.contains(&0))],
        rest,
    ]
    .concat()
}

/// A record's output channels: whole packs if its input channels are.
fn outputs(conv: Conv, dims: &[usize]) -> usize {
    match conv.groups {
        0 => dims[1],
        _ if dims[1].is_multiple_of(8) => 8,
        _ => 5,
    }
}

pub(super) fn weight_dims(conv: Conv, dims: &[usize]) -> Vec<usize> {
    conv.weight_dims(dims[1], outputs(conv, dims))
}

pub(super) fn output_dims(conv: Conv, dims: &[usize]) -> Vec<usize> {
    conv.output_dims(dims, outputs(conv, dims)).unwrap()
}

macro_rules! conv {
    ($name:literal, $conv:expr) => {{
        const CONV: Conv = $conv;
        Operator {
            name: $name,
            arguments: &[
                ("x", Activation),
                ("weight", Filter(CONV)),
                ("bias", PerFilter(CONV)),
            ],
            fit: |dims| as_planes(dims, CONV.axes),
            output_dims: |dims| output_dims(CONV, dims),
            apply: |a| Ok(vec![CONV.apply(a)?]),
            backward: |s, w| CONV.backward(&s.dys[0], s.arguments, w),
            reference: |given| CONV.reference(given),
            ..USUAL
        }
    }};
}

macro_rules! pool {
    ($name:literal, $axes:literal, $pool:expr) => {{
        const POOL: Pool = $pool;
        Operator {
            name: $name,
            fit: |dims| as_planes(dims, $axes),
            output_dims: |dims| POOL.output_dims(dims).unwrap(),
            apply: |a| Ok(vec![POOL.apply($axes, &a[0])?]),
            backward: |s, w| only(w, POOL.backward($axes, &s.dys[0], &s.arguments[0])),
            reference: |given| POOL.reference(given),
            ..USUAL
        }
    }};
}

pub const CONV: Operator = conv!("conv2d", Conv::new([3, 2], [2, 1], [1, 1]));
pub const MAX_POOL: Operator = pool!("max_pool2d", 2, Pool::Max(Sliding::square(3, 2, 1)));

pub const ALL: &[Operator] = &[
    conv!("conv1d", Conv::line(3, 2, 1)),
    CONV,
    conv!("conv2d 1 x 1", Conv::square(1, 1, 0)),
    conv!("conv2d depthwise", Conv::square(3, 1, 1).depthwise()),
    conv!("conv_transpose1d", Conv::line(3, 1, 1).transposed()),
    conv!(
        "conv_transpose2d",
        Conv::new([1, 2], [1, 2], [0, 0]).transposed()
    ),
    pool!("max_pool1d", 1, Pool::Max(Sliding::square(2, 2, 1))),
    MAX_POOL,
    pool!("avg_pool1d", 1, Pool::Average(Sliding::square(3, 1, 1))),
    pool!(
        "avg_pool2d",
        2,
        Pool::Average(Sliding::new([2, 3], [2, 2], [1, 1]))
    ),
    pool!("adaptive_avg_pool1d", 1, Pool::Adaptive([0, 3])),
    pool!("adaptive_avg_pool2d", 2, Pool::Adaptive([1, 1])),
    pool!(
        "upsample_nearest1d",
        1,
        Pool::Nearest(Size::Times([0.0, 1.5]))
    ),
    pool!(
        "upsample_nearest2d",
        2,
        Pool::Nearest(Size::Times([1.0, 2.0]))
    ),
    pool!(
        "upsample_linear1d",
        1,
        Pool::Linear(Size::Times([0.0, 1.25]), true)
    ),
    pool!(
        "upsample_bilinear2d",
        2,
        Pool::Linear(Size::Times([1.5, 1.25]), false)
    ),
];
