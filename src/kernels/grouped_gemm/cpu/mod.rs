//! The CPU's grouped GEMM. Threads take tiles from all groups, and the `gemm` crate multiplies each
//! in f32. Tiles depend on the shapes alone, so any number of threads gives the same bits.

mod results;

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::call::{GroupedGemm, Packing, Results};
use super::options::Groups;
use crate::backend::cpu::floats::{FloatRows, round_to};
use crate::backend::cpu::gemm::Bf16Kernel;
use crate::backend::operands::Operands;
use crate::kernels::matmul::tile::{
    Panel, Scratch, add_row, column_sums, even_ranges, for_tiles, sizes_for,
};
use results::Sink;

/// Part of one group's result. The rows past the last group count as one more.
struct Tile {
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

struct Kernel<'a> {
    call: GroupedGemm<'a>,
    b_transposed: bool,
    /// Each group's rows, and last the rows past all groups.
    ranges: &'a [Range<usize>],
    /// These have one entry for each group, or none if the operand is absent.
    a: Vec<FloatRows<'a>>,
    b: Vec<FloatRows<'a>>,
    bias: Vec<FloatRows<'a>>,
    saved: Vec<FloatRows<'a>>,
    product: Sink<'a>,
    before_gelu: Option<Sink<'a>>,
}

pub(super) fn run(call: GroupedGemm, b_transposed: bool) -> Result<Results> {
    let (options, operands, mut ranges) = (call.options, Operands::default(), call.ranges()?);
    let [b_packing, packing] = call.layout.packings();
    let by_group = |groups: Option<Groups>, packing| -> Result<Vec<FloatRows>> {
        let Some(groups) = groups else {
            return Ok(Vec::new());
        };
        // An empty view may start past the end of its storage.
        let tensors = groups.views(|t| {
            if t.elem_count() == 0 {
                t.zeros_like()
            } else {
                Ok(t)
            }
        })?;
        let part =
            |(group, rows)| -> Result<Tensor> { groups.with(&tensors).part(packing, group, rows) };
        ranges
            .iter()
            .enumerate()
            .map(|group| FloatRows::of(&operands, &part(group)?))
            .collect()
    };
    let (a, b) = (
        by_group(Some(call.a), Packing::Rows)?,
        by_group(Some(call.b), b_packing)?,
    );
    let (bias, saved) = (
        by_group(options.bias, Packing::Groups)?,
        by_group(options.before_gelu, packing)?,
    );
    if !call.is_grouped_along_k() {
        ranges.push(ranges[call.groups - 1].end..call.rows);
    }
    let sink = |given, dims: &[usize], dtype, packing| {
        Sink::new(given, options.accumulate, dims, dtype, packing, &ranges)
    };
    let kernel = Kernel {
        call,
        b_transposed,
        ranges: &ranges,
        a,
        b,
        bias,
        saved,
        product: sink(options.output, &call.dims(), call.dtype, packing)?,
        before_gelu: call
            .keeps_before_gelu
            .then(|| sink(None, &call.dims(), call.dtype, packing))
            .transpose()?,
    };
    let (dims, dtype) = (call.bias_gradient_dims(), call.bias_gradient_dtype);
    let bias_gradient = options
        .bias_gradient
        .then(|| sink(options.bias_gradient_output, &dims, dtype, Packing::Groups))
        .transpose()?;

    let (tiles, is_parallel) = kernel.tiles();
    let result_sums = for_tiles(&tiles, is_parallel, |tile, scratch| {
        kernel.tile(tile, scratch)
    })?;
    if let Some(sink) = &bias_gradient {
        if call.sums_result() {
            kernel.write_sums(sink, &tiles, result_sums)?;
        } else {
            let tiles = cut(
                &ranges[..call.groups],
                |rows| rows.len(),
                dims[1],
                [256, 1024],
            );
            let sums = for_tiles(&tiles, call.rows * dims[1] >= 1 << 17, |tile, _| {
                column_sums(kernel.a[tile.group], &tile.rows, &tile.columns)
            })?;
            kernel.write_sums(sink, &tiles, sums)?;
        }
    }
    // SAFETY: the tiles cover the products, and every group has written its sums.
    unsafe {
        Ok(Results {
            product: kernel.product.finish(),
            before_gelu: kernel.before_gelu.and_then(|sink| sink.finish()),
            bias_gradient: bias_gradient.and_then(|sink| sink.finish()),
        })
    }
}

/// Tiles of at most `largest` over each group's `height` and `width`.
fn cut(
    ranges: &[Range<usize>],
    height: impl Fn(&Range<usize>) -> usize,
    width: usize,
    largest: [usize; 2],
) -> Vec<Tile> {
    let mut tiles = Vec::new();
    for (group, range) in ranges.iter().enumerate() {
        for rows in even_ranges(height(range), largest[0]) {
            let tile = |columns| Tile {
                group,
                rows: rows.clone(),
                columns,
            };
            tiles.extend(even_ranges(width, largest[1]).map(tile));
        }
    }
    tiles
}

impl Kernel<'_> {
    /// The tiles, and whether they are worth threads.
    fn tiles(&self) -> (Vec<Tile>, bool) {
        let call = self.call;
        let height = |rows: &Range<usize>| {
            if call.is_grouped_along_k() {
                call.a_columns
            } else {
                rows.len()
            }
        };
        // With few rows, reading the weights takes longer than multiplying.
        let work = (call.rows + 8 * call.groups).saturating_mul(call.a_columns * call.columns);
        sizes_for(work, |long, short| {
            // The short side runs across the weights or their gradient, which pass through once.
            let size = if call.is_grouped_along_k() {
                [short, long]
            } else {
                [long, short]
            };
            cut(self.ranges, height, call.columns, size)
        })
    }

    fn is_vacant(&self, group: usize) -> bool {
        group == self.call.groups || self.ranges[group].is_empty()
    }

    /// Writes one tile, and returns its column sums if the bias gradient needs them.
    fn tile(&self, tile: &Tile, scratch: &mut Scratch) -> Result<Vec<f64>> {
        let (width, is_vacant) = (tile.columns.len(), self.is_vacant(tile.group));
        self.multiply(tile, scratch)?;
        let products = &mut scratch.products[..tile.rows.len() * width];
        let (mut line, mut sums) = (vec![0.0; width], Vec::new());
        if let Some(bias) = self.bias.get(tile.group) {
            bias.read(0, tile.columns.start, &mut line)?;
            for row in products.chunks_exact_mut(width) {
                row.iter_mut()
                    .zip(&line)
                    .for_each(|(value, bias)| *value += bias);
            }
        }
        match (self.call.gelu(), self.saved.get(tile.group)) {
            (Some(gelu), Some(saved)) => {
                for (row, values) in tile.rows.clone().zip(products.chunks_exact_mut(width)) {
                    saved.read(row, tile.columns.start, &mut line)?;
                    gelu.apply_to_slice(values, Some(&line))?;
                    if self.call.sums_result() {
                        add_row(&mut sums, values);
                    }
                }
            }
            (Some(gelu), None) => {
                round_to(self.call.dtype, products)?;
                if let Some(before_gelu) = &self.before_gelu {
                    // SAFETY: tiles do not overlap.
                    unsafe { before_gelu.write(tile, products, is_vacant)? };
                }
                gelu.apply_to_slice(products, None)?;
            }
            _ => {}
        }
        // SAFETY: as above.
        unsafe { self.product.write(tile, products, is_vacant)? };
        Ok(sums)
    }

    fn multiply(&self, tile: &Tile, scratch: &mut Scratch) -> Result<()> {
        let a_transposed = self.call.is_grouped_along_k();
        let k = match a_transposed {
            _ if self.is_vacant(tile.group) => {
                scratch.zero(tile.rows.len() * tile.columns.len());
                return Ok(());
            }
            true => self.ranges[tile.group].len(),
            false => self.call.a_columns,
        };
        let factor = |matrix, lines: &Range<usize>, transposed| Panel {
            matrix,
            lines: lines.clone(),
            transposed,
        };
        let a = factor(self.a[tile.group], &tile.rows, a_transposed);
        scratch.multiply(
            &a,
            &factor(self.b[tile.group], &tile.columns, self.b_transposed),
            k,
            Bf16Kernel::for_shape([tile.rows.len(), tile.columns.len(), k]),
        )
    }

    /// Adds up the column sums of `tiles`, which come group by group.
    fn write_sums(&self, sink: &Sink, tiles: &[Tile], sums: Vec<Vec<f64>>) -> Result<()> {
        let (width, mut parts) = (
            self.call.bias_gradient_dims()[1],
            tiles.iter().zip(sums).peekable(),
        );
        for group in (0..self.call.groups).filter(|_| width > 0) {
            let mut totals = vec![0.0; width];
            while let Some((tile, sums)) = parts.next_if(|(tile, _)| tile.group == group) {
                totals[tile.columns.clone()]
                    .iter_mut()
                    .zip(sums)
                    .for_each(|(total, sum)| *total += sum);
            }
            let totals: Vec<f32> = totals.into_iter().map(|total| total as f32).collect();
            // SAFETY: only this thread writes.
            unsafe {
                sink.write(
                    &Tile {
                        group,
                        rows: 0..1,
                        columns: 0..width,
                    },
                    &totals,
                    self.is_vacant(group),
                )?
            };
        }
        Ok(())
    }
}
