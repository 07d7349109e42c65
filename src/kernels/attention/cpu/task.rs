//! Divides the work among threads. Tasks depend on the shapes alone, so any number of threads gives
//! the same bits.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::matrix::Matrix;
use crate::backend::cpu::buffers::Rows;
use crate::backend::cpu::{Element, convert, parallel_consume};
use crate::backend::operands::Operands;
use crate::kernels::attention::call::{AttentionOp, Sizes};
use crate::kernels::attention::mask::Sequence;
use crate::kernels::matmul::tile::for_tasks;

const TILE_QUERIES: usize = 64;

/// One task's partial sums of dk and dv.
pub(super) type KeySums = [Matrix; 2];

/// A view's rows.
pub(super) struct Source<'a, T> {
    rows: Rows<'a, T>,
    dims: [usize; 4],
}

impl<'a, T: Element> Source<'a, T> {
    pub fn new(operands: &'a Operands, view: &Tensor) -> Result<Self> {
        Ok(Self {
            rows: operands.rows(view, 1)?,
            dims: view.dims4()?.into(),
        })
    }

    pub fn read(
        &self,
        sample: usize,
        tokens: impl ExactSizeIterator<Item = usize>,
        head: usize,
        to: &mut Matrix,
    ) -> Result<()> {
        let [_, count, heads, size] = self.dims;
        to.reshape(tokens.len(), size);
        tokens.enumerate().try_for_each(|(i, token)| {
            let row = self.rows.get((sample * count + token) * heads + head);
            // SAFETY: both rows have the head's size.
            unsafe { convert(row, to.row_mut(i).as_mut_ptr()) }
        })
    }
}

/// One head of a sequence's keys, and one part of the tiles of queries that see it.
pub(super) struct Task {
    pub sample: usize,
    pub sequence: Sequence,
    pub kv_head: usize,
    part: usize,
    pub parts: usize,
}

impl Task {
    /// Each is a head and some queries.
    pub fn tiles(&self, sizes: Sizes) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (queries, group) = (&self.sequence.queries, sizes.group());
        let all = group * queries.len().div_ceil(TILE_QUERIES);
        (self.part..all).step_by(self.parts).map(move |tile| {
            let first = queries.start + tile / group * TILE_QUERIES;
            (
                self.kv_head * group + tile % group,
                first..queries.end.min(first + TILE_QUERIES),
            )
        })
    }
}

/// Memory that a thread keeps from task to task.
#[derive(Default)]
pub(super) struct Workspace {
    /// The keys that the mask leaves. The matrices of keys have these alone.
    pub kept: Vec<usize>,
    pub k: Matrix,
    pub v: Matrix,
    pub k_transposed: Matrix,
    pub v_transposed: Matrix,
    pub key_sums: KeySums,
    pub q: Matrix,
    pub dy: Matrix,
    pub sums: Matrix,
    pub scores: Matrix,
    pub gradients: Matrix,
}

pub(super) struct Tasks<'a, T> {
    call: &'a AttentionOp,
    inputs: [Source<'a, T>; 3],
    key_mask: Option<Rows<'a, u8>>,
    all: Vec<Task>,
    is_parallel: bool,
}

impl<'a, T: Element> Tasks<'a, T> {
    pub fn new(call: &'a AttentionOp, operands: &'a Operands) -> Result<Self> {
        /// Each part of a head widens its keys again, and has sums of its own.
        const ENOUGH_TASKS: usize = 32;
        const SCORES_PER_TASK: usize = 1 << 19;

        let (sizes, sequences) = (call.sizes, call.sequences()?);
        let scores = |of: &Sequence| sizes.group() * of.queries.len() * of.keys.len();
        let total = sizes.batch * sizes.kv_heads * sequences.iter().map(scores).sum::<usize>();
        let share = (total / ENOUGH_TASKS).max(SCORES_PER_TASK);
        let mut all = Vec::new();
        for sample in 0..sizes.batch {
            for sequence in &sequences {
                let tiles = sizes.group() * sequence.queries.len().div_ceil(TILE_QUERIES);
                let parts = (scores(sequence) / share).min(tiles).max(1);
                all.extend((0..sizes.kv_heads * parts).map(|i| Task {
                    sample,
                    sequence: sequence.clone(),
                    kv_head: i / parts,
                    part: i % parts,
                    parts,
                }));
            }
        }
        let source = |i: usize| Source::new(operands, &call.views[i]);
        Ok(Self {
            call,
            inputs: [source(0)?, source(1)?, source(2)?],
            key_mask: operands.optional_rows(call.options.key_mask.as_ref(), 1)?,
            all,
            is_parallel: total * sizes.head_size >= 1 << 19,
        })
    }

    pub fn run<R: Send>(
        &self,
        run: impl Fn(&Task, &mut Workspace) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        for_tasks(&self.all, self.is_parallel, run)
    }

    /// Adds up the `terms` of each head that has several parts, in their order, and calls
    /// `take(its first task, the keys kept, the sums)`.
    pub fn for_each_split(
        &self,
        terms: Vec<Option<KeySums>>,
        take: impl Fn(&Task, &[usize], &KeySums) -> Result<()> + Sync,
    ) -> Result<()> {
        let mut heads: Vec<(&Task, KeySums, Vec<KeySums>)> = Vec::new();
        for (task, terms) in self.all.iter().zip(terms) {
            match (terms, heads.last_mut()) {
                (Some(terms), Some((.., later))) if task.part > 0 => later.push(terms),
                (Some(terms), _) => heads.push((task, terms, Vec::new())),
                (None, _) => {}
            }
        }
        parallel_consume(heads.into_iter(), |(task, mut sums, later)| {
            for terms in later {
                sums.iter_mut()
                    .zip(&terms)
                    .for_each(|(sum, term)| sum.add(term));
            }
            take(task, &self.kept_keys(task), &sums)
        })
    }

    fn kept_keys(&self, task: &Task) -> Vec<usize> {
        let mask = self.key_mask.map(|rows| rows.get(task.sample));
        task.sequence
            .keys
            .clone()
            .filter(|&key| mask.is_none_or(|mask| mask[key] != 0))
            .collect()
    }

    /// `gemm` is fastest with a right factor whose rows are adjacent elements, hence the transposes.
    pub fn load_keys(&self, task: &Task, space: &mut Workspace, transposes_v: bool) -> Result<()> {
        space.kept = self.kept_keys(task);
        for (source, to) in self.inputs[1..].iter().zip([&mut space.k, &mut space.v]) {
            source.read(task.sample, space.kept.iter().copied(), task.kv_head, to)?;
        }
        space.k_transposed.transpose_from(&space.k);
        if transposes_v {
            space.v_transposed.transpose_from(&space.v);
        }
        Ok(())
    }

    /// Returns which of the kept keys each query sees.
    pub fn load_queries(
        &self,
        task: &Task,
        head: usize,
        queries: &Range<usize>,
        space: &mut Workspace,
    ) -> Result<Vec<Range<usize>>> {
        self.inputs[0].read(task.sample, queries.clone(), head, &mut space.q)?;
        let kept_before = |end: usize| space.kept.partition_point(|&key| key < end);
        let seen = queries
            .clone()
            .map(|query| task.sequence.seen_by(query, self.call.window));
        Ok(seen
            .map(|keys| kept_before(keys.start)..kept_before(keys.end))
            .collect())
    }
}
