//! Mirrors of the operands in cuda/conv/operands.cuh, and the phases of a strided dgrad.

use crate::backend::cuda::{Address, Divisor};
use crate::kernels::conv::shape::Axis;

#[repr(C)]
pub(super) struct Matrix {
    pub data: Address,
    pub stride: usize,
    pub group_stride: usize,
    pub rows: u32,
    pub columns: u32,
}

#[repr(C)]
pub(super) struct TransposedFilter {
    pub data: Address,
    pub stride: usize,
    pub group_stride: usize,
    pub padded_outputs: Divisor,
    pub taps_across: Divisor,
    pub outputs: u32,
    pub taps: u32,
    pub columns: u32,
    pub tap_steps: [u32; 2],
}

#[repr(C)]
pub(super) struct Planes {
    data: Address,
    sample_stride: usize,
    plane: Divisor,
    channels: u32,
    pixels: u32,
}

impl Planes {
    pub fn new(data: Address, [batch, groups, channels, plane]: [usize; 4]) -> Self {
        Self {
            data,
            sample_stride: groups * channels * plane,
            plane: Divisor::new(plane),
            channels: channels as u32,
            pixels: (batch * plane) as u32,
        }
    }
}

/// The windows along one axis of an implicit GEMM. Tap `t` of window `w` reads the source at
/// `w * stride + origin + t * dilation`, and the filter at `first_tap + t * tap_step`.
#[derive(Clone, Copy)]
pub(super) struct Sweep {
    pub windows: usize,
    pub taps: usize,
    pub first_tap: usize,
    pub tap_step: usize,
    walk: Walk,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Walk {
    size: u32,
    stride: u32,
    origin: i32,
    dilation: i32,
}

impl Sweep {
    /// Over `x`.
    pub fn forward(axis: &Axis) -> Self {
        Self {
            windows: axis.output,
            taps: axis.kernel,
            first_tap: 0,
            tap_step: 1,
            walk: Walk {
                size: axis.input as u32,
                stride: axis.stride as u32,
                origin: -(axis.padding as i32),
                dilation: axis.dilation as i32,
            },
        }
    }

    /// Over `y`, for each phase of `x`: its positions that are equal modulo the stride. Only every
    /// so-manyth tap reaches a phase, so none is multiplied by a zero. Last phases without any are
    /// left out.
    pub fn phases(axis: &Axis) -> Vec<Self> {
        let lands = |tap: usize| tap * axis.dilation % axis.stride;
        let tap_step = (1..axis.kernel)
            .find(|&tap| lands(tap) == 0)
            .unwrap_or(axis.kernel);
        let sweep = |phase: usize| {
            let position = phase + axis.padding;
            let first_tap = (0..tap_step).find(|&tap| lands(tap) == position % axis.stride);
            let before = first_tap.unwrap_or(0) * axis.dilation;
            Self {
                windows: axis.input.div_ceil(axis.stride),
                taps: first_tap.map_or(0, |first| (axis.kernel - first).div_ceil(tap_step)),
                first_tap: first_tap.unwrap_or(0),
                tap_step,
                walk: Walk {
                    size: axis.output as u32,
                    stride: 1,
                    origin: (position as i32 - before as i32) / axis.stride as i32,
                    dilation: -((tap_step * axis.dilation / axis.stride) as i32),
                },
            }
        };
        let mut phases = Vec::from_iter((0..axis.stride.min(axis.input)).map(sweep));
        phases.truncate(phases.iter().rposition(|phase| phase.taps > 0).unwrap_or(0) + 1);
        phases
    }
}

#[repr(C)]
pub(super) struct Windows {
    data: Address,
    pixel_stride: u32,
    plane: Divisor,
    width: Divisor,
    channels: Divisor,
    taps_across: Divisor,
    windows: u32,
    taps: u32,
    walks: [Walk; 2],
}

impl Windows {
    /// Of a channels-last tensor, whose groups have so many `channels` with their padding.
    pub fn new(
        data: Address,
        [batch, groups, channels]: [usize; 3],
        [down, across]: [Sweep; 2],
    ) -> Self {
        Self {
            data,
            pixel_stride: (groups * channels) as u32,
            plane: Divisor::new(down.windows * across.windows),
            width: Divisor::new(across.windows),
            channels: Divisor::new(channels),
            taps_across: Divisor::new(across.taps),
            windows: (batch * down.windows * across.windows) as u32,
            taps: (down.taps * across.taps) as u32,
            walks: [down.walk, across.walk],
        }
    }
}
