//! The CPU's matrix products, a tile at a time: each in f32, on one thread. Any number of threads gives the
//! same bits, since tiles depend on the shapes alone wherever they could change one.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Mutex;

use candle_core::Result;

use crate::backend::cpu::floats::FloatRows;
use crate::backend::cpu::gemm::{self, Bf16Kernel, Strided};
use crate::backend::cpu::{Grain, parallel_map};
use crate::backend::lock;

/// The tiles that `cut` makes from a long and a short side, and whether they are worth threads.
/// `work` counts multiplications.
pub(crate) fn sizes_for<T>(work: usize, cut: impl Fn(usize, usize) -> Vec<T>) -> (Vec<T>, bool) {
    /// Each tile packs its operands again, so they shrink only while there are too few.
    const SIZES: [[usize; 2]; 5] = [[1024, 256], [512, 256], [256, 256], [256, 128], [128, 64]];
    const ENOUGH_TILES: usize = 32;
    const PRODUCTS_PER_TASK: usize = 1 << 21;

    let wanted = (work / PRODUCTS_PER_TASK).min(ENOUGH_TILES);
    let mut tiles = Vec::new();
    for [long, short] in SIZES {
        tiles = cut(long, short);
        if tiles.len() >= wanted {
            break;
        }
    }
    (tiles, wanted > 1)
}

/// [`sizes_for`] for a [`Bf16Kernel`], where packing weighs more, and no bit depends on the tiles.
pub(super) fn tiles_for_threads([height, width, k]: [usize; 3]) -> (Vec<Tile>, bool) {
    const SIZES: [[usize; 2]; 6] = [
        [1024, 576],
        [512, 576],
        [512, 288],
        [256, 288],
        [256, 96],
        [64, 96],
    ];
    const PRODUCTS_PER_THREAD: usize = 1 << 23;

    let work = (height + 64).saturating_mul(width * k);
    let threads = rayon::current_num_threads()
        .min(work / PRODUCTS_PER_THREAD)
        .max(1);
    let mut tiles = Vec::new();
    for size in SIZES {
        tiles = cut([height, width], size);
        if tiles.len().is_multiple_of(threads) || tiles.len() >= 4 * threads {
            break;
        }
    }
    (tiles, threads > 1)
}

/// Ranges of about equal length, at most `longest`, that cover `0..len`.
pub(crate) fn even_ranges(
    len: usize,
    longest: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let step = len
        .div_ceil(len.div_ceil(longest).max(1))
        .next_multiple_of(16)
        .max(1);
    (0..len)
        .step_by(step)
        .map(move |start| start..len.min(start + step))
}

/// The rows and the columns.
pub(super) type Tile = [Range<usize>; 2];

pub(super) fn cut([rows, columns]: [usize; 2], largest: [usize; 2]) -> Vec<Tile> {
    let across = even_ranges(columns, largest[1]);
    even_ranges(rows, largest[0])
        .flat_map(|rows| across.clone().map(move |columns| [rows.clone(), columns]))
        .collect()
}

/// What `run` gives for each tile, in their order. It also gets memory that its thread keeps.
pub(crate) fn for_tiles<T: Sync, R: Send>(
    tiles: &[T],
    is_parallel: bool,
    run: impl Fn(&T, &mut Scratch) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread_local!(static KEPT: Cell<Scratch> = Cell::default());
    for_tasks(tiles, is_parallel, |tile, ()| {
        let mut scratch = KEPT.take();
        let result = run(tile, &mut scratch);
        KEPT.set(scratch);
        result
    })
}

/// [`for_tiles`] with any kind of memory, which lasts for the call.
pub(crate) fn for_tasks<T: Sync, S: Default + Send, R: Send>(
    tiles: &[T],
    is_parallel: bool,
    run: impl Fn(&T, &mut S) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let spare = Mutex::new(Vec::<S>::new());
    let run = |tile: usize| {
        let mut scratch = lock(&spare).pop().unwrap_or_default();
        let result = run(&tiles[tile], &mut scratch);
        lock(&spare).push(scratch);
        result
    };
    let grain = if is_parallel {
        Grain::Single
    } else {
        Grain::Serial
    };
    parallel_map(tiles.len(), grain, &run).into_iter().collect()
}

pub(crate) fn column_sums(
    matrix: FloatRows,
    rows: &Range<usize>,
    columns: &Range<usize>,
) -> Result<Vec<f64>> {
    let (mut line, mut sums) = (vec![0.0; columns.len()], Vec::new());
    for row in rows.clone() {
        matrix.read(row, columns.start, &mut line)?;
        add_row(&mut sums, &line);
    }
    Ok(sums)
}

pub(crate) fn add_row(sums: &mut Vec<f64>, row: &[f32]) {
    sums.resize(row.len(), 0.0);
    sums.iter_mut()
        .zip(row)
        .for_each(|(sum, value)| *sum += f64::from(*value));
}

/// Some `lines` of a matrix: its columns if it is `transposed`, and otherwise its rows.
pub(crate) struct Panel<'a> {
    pub matrix: FloatRows<'a>,
    pub lines: Range<usize>,
    pub transposed: bool,
}

impl Panel<'_> {
    /// Whether this has enough lines for reading the other operand to cost less than multiplying.
    fn has_many_lines(&self) -> bool {
        self.lines.len() > 4
    }

    /// The lines and K to take at once, which also bound what is widened.
    fn largest_part(&self, other: &Self, k: usize) -> [usize; 2] {
        if self.transposed || other.has_many_lines() {
            return [self.lines.len(), 512];
        }
        // Memory is fastest read in order, so rows stay whole. `gemm` reads four side by side, which
        // is slow for short rows; for the shortest, a call each is slower still.
        let is_short = (256..1024).contains(&k);
        [if is_short { 1 } else { 64 }, k]
    }

    /// All of it in place, if it is bf16.
    fn in_bf16(&self) -> Option<Strided<'_, half::bf16>> {
        let FloatRows::Bf16(matrix) = self.matrix else {
            return None;
        };
        let (values, stride) =
            matrix.strided_from(if self.transposed { 0 } else { self.lines.start });
        Some(match self.transposed {
            true => Strided(&values[self.lines.start..], [1, stride]),
            false => Strided(values, [stride, 1]),
        })
    }

    fn part<'a>(
        &'a self,
        k: Range<usize>,
        other: &Self,
        scratch: &'a mut Vec<f32>,
    ) -> Result<Strided<'a>> {
        let is_reread = other.has_many_lines();
        Ok(if self.transposed {
            let (values, stride) = self
                .matrix
                .window(k, self.lines.clone(), is_reread, scratch)?;
            Strided(values, [1, stride])
        } else {
            let (values, stride) = self
                .matrix
                .window(self.lines.clone(), k, is_reread, scratch)?;
            Strided(values, [stride, 1])
        })
    }
}

/// Memory that a thread keeps from tile to tile.
#[derive(Default)]
pub(crate) struct Scratch {
    /// Begins with the last tile's, row by row.
    pub products: Vec<f32>,
    a: Vec<f32>,
    b: Vec<f32>,
}

impl Scratch {
    pub fn zero(&mut self, len: usize) {
        self.products.clear();
        self.products.resize(len, 0.0);
    }

    /// Computes `a b^T`, with `kernel` if both are bf16.
    pub fn multiply(
        &mut self,
        a: &Panel,
        b: &Panel,
        k: usize,
        kernel: Option<Bf16Kernel>,
    ) -> Result<()> {
        let (height, width) = (a.lines.len(), b.lines.len());
        if k == 0 || width == 0 {
            self.zero(height * width);
            return Ok(());
        }
        self.products
            .resize(self.products.len().max(height * width), 0.0);
        if let (Some(kernel), Some(a), Some(b)) = (kernel, a.in_bf16(), b.in_bf16()) {
            kernel.multiply(
                [height, width, k],
                [a, b.t()],
                (&mut self.products, width),
                false,
            );
            return Ok(());
        }
        let [most_lines, longest_step] = b.largest_part(a, k);
        for step in even_ranges(k, longest_step) {
            let left = a.part(step.clone(), b, &mut self.a)?;
            for first in (0..width).step_by(most_lines) {
                let (start, count) = (b.lines.start + first, most_lines.min(width - first));
                let lines = start..start + count;
                let b = Panel { lines, ..*b };
                let right = b.part(step.clone(), a, &mut self.b)?.t();
                let result = (&mut self.products[first..], width);
                gemm::multiply(
                    [height, count, step.len()],
                    [left, right],
                    result,
                    step.start > 0,
                    false,
                );
            }
        }
        Ok(())
    }
}
