//! The shapes of the kernels in cuda/attention/, and how a pass is cut into their items.

use candle_core::Result;

use super::job::Job;
use crate::backend::cuda::{CAPABILITY, Instruction, config};
use crate::kernels::attention::call::Sizes;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AttentionPass {
    Forward,
    /// With twice the rows for each warp; see cuda/attention/tall_forward.cuh.
    TallForward,
    Dq,
    Dkv,
    /// Makes dq too; see cuda/attention/dq_sums.cuh.
    Dqkv,
}

impl AttentionPass {
    pub fn is_by_keys(self) -> bool {
        matches!(self, Self::Dkv | Self::Dqkv)
    }
}

pub(super) struct Shape {
    pub name: String,
    pub threads: usize,
    pub shared_bytes: usize,
    /// The grid's second dimension, which is 2 where the head's width is split.
    pub halves: usize,
    #[cfg_attr(not(hopper), expect(dead_code))]
    pub step: usize,
    rows: usize,
    /// The parts of the rows that may instead be the same rows of several heads.
    groups: usize,
    /// How many heads' items must start between two that add to the same sums.
    heads_apart: usize,
}

/// What kernels pad a head to.
pub(super) fn padded_width(head_size: usize) -> usize {
    head_size.next_power_of_two().max(64)
}

impl Shape {
    pub fn of(
        instruction: Instruction,
        pass: AttentionPass,
        head_size: usize,
        element_bytes: usize,
    ) -> Self {
        let width = padded_width(head_size);
        let name = format!(
            "{}_{width}",
            ["forward", "tall_forward", "dq", "dkv", "dqkv"][pass as usize]
        );
        let splits_width = pass.is_by_keys() && width > 128;
        let stages = if CAPABILITY < 80 { 1 } else { 2 };
        let tall = |warps: usize, kilobytes: usize, heads_apart| Self {
            name: name.clone(),
            threads: 32 * warps,
            shared_bytes: kilobytes << 10,
            halves: 1,
            step: 64,
            rows: 128,
            groups: 1,
            heads_apart,
        };
        let [warps, step, stages] = match (instruction, pass, width) {
            (Instruction::Fma, _, 64) => [4, 32, 1],
            (Instruction::Fma, ..) => [256 / width, 16, 1],
            (Instruction::Mma, AttentionPass::TallForward, _) => return tall(4, 64, 1),
            (Instruction::Mma, AttentionPass::Dqkv, _) => return tall(8, 98, 8),
            (Instruction::Mma, AttentionPass::Forward, _) => [4, (8192 / width).min(64), stages],
            (Instruction::Mma, _, 256) if CAPABILITY < 80 => [2, 16, stages],
            (Instruction::Mma, ..) => [4, 4096 / width, stages],
            #[cfg(hopper)]
            (Instruction::Wgmma, ..) => {
                let (groups, step) = match (pass, width) {
                    (AttentionPass::Forward, 64) => (3, 128),
                    (AttentionPass::Dq, 64) => (3, 64),
                    (AttentionPass::Forward | AttentionPass::Dq, 128)
                    | (AttentionPass::Dkv, 64) => (2, 128),
                    (AttentionPass::Dq, _) => (1, 64),
                    _ => (2, 64),
                };
                return Self {
                    name,
                    threads: 128 * (1 + groups),
                    shared_bytes: 227 << 10,
                    halves: 1,
                    step,
                    rows: if splits_width { 64 } else { 64 * groups },
                    groups,
                    heads_apart: 1,
                };
            }
        };
        let (rows, held) = (
            16 * warps,
            if pass == AttentionPass::Forward { 1 } else { 2 },
        );
        Self {
            name,
            threads: 32 * warps,
            shared_bytes: (held * rows + 2 * stages * step) * width * element_bytes,
            halves: 1 + usize::from(splits_width),
            step,
            rows,
            groups: 1,
            heads_apart: 1,
        }
    }
}

/// Mirrors `Schedule` in cuda/attention/work.cuh.
#[repr(C)]
pub(super) struct Schedule {
    pub items: u32,
    lines: u32,
    slots: u32,
    rows: u32,
    heads: u32,
    whole_lines: u32,
    bundle: u32,
    band: u32,
    banded_slots: u32,
}

impl Schedule {
    pub fn new(
        job: &Job,
        sizes: Sizes,
        pass: AttentionPass,
        shape: &Shape,
        sms: usize,
    ) -> Result<Self> {
        let (tokens, rows, heads) = if pass.is_by_keys() {
            (sizes.keys, shape.rows, sizes.group() / job.parts as usize)
        } else if sizes.group().is_multiple_of(shape.groups) {
            (sizes.queries, shape.rows / shape.groups, shape.groups)
        } else {
            (sizes.queries, shape.rows, 1)
        };
        let (lines, slots) = (sizes.batch * sizes.heads / heads, job.slots(tokens, rows));
        let abreast = (3 * sms * (128 / shape.rows).max(1)).div_ceil(slots);
        let band = (slots / 8).clamp(1, 4);
        let bundle = shape.heads_apart.div_ceil(heads);
        Ok(Self {
            items: config(lines.saturating_mul(slots), (1, 1))?.grid_dim.0,
            lines: lines as u32,
            slots: slots as u32,
            rows: rows as u32,
            heads: heads as u32,
            whole_lines: (lines.saturating_sub(abreast) / bundle * bundle) as u32,
            bundle: bundle as u32,
            band: band as u32,
            banded_slots: ((slots / band - 1) * band) as u32,
        })
    }
}
