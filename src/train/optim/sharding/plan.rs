//! Which rank updates which elements, and which gradients are sent together.

use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::backend::collectives::Transfer;
use crate::train::optim::rounding::BLOCK;

/// Shards begin on a block of 8-bit codes, and fill the kernels' warps.
const ALIGNMENT: usize = 2 * BLOCK;
/// A smaller shard would cost more in latency than it saves.
const LEAST_SHARD: usize = 8192;
/// Buckets start the transfers early, and yet are large enough to reach a link's bandwidth.
const USUAL_BUCKETS: usize = 16;
const BUCKET_BYTES: [usize; 2] = [1 << 18, 1 << 27];

/// How a tensor is divided: an equal shard for each rank, and the rest for one of them.
///
/// That is the last rank if there are shards, so each rank's elements are adjacent.
#[derive(Clone, Copy, Debug)]
pub(in crate::train::optim) struct Shards {
    count: usize,
    each: usize,
    owner: usize,
    rank: usize,
    ranks: usize,
}

impl Shards {
    /// All of a tensor is this rank's.
    pub fn undivided(count: usize) -> Self {
        Self {
            count,
            each: 0,
            owner: 0,
            rank: 0,
            ranks: 1,
        }
    }

    /// For tensors of these sizes, each with whether it may be cut. The others go to the ranks that have least.
    pub fn of_all(tensors: &[(usize, bool)], rank: usize, ranks: usize) -> Vec<Self> {
        let cut = |&(count, may_be_cut): &(usize, bool)| {
            let is_cut = may_be_cut && ranks > 1 && count >= ranks * LEAST_SHARD;
            let each = if is_cut {
                count / (ranks * ALIGNMENT) * ALIGNMENT
            } else {
                0
            };
            Self {
                count,
                each,
                owner: ranks - 1,
                rank,
                ranks,
            }
        };
        let (mut all, mut loads) = (Vec::from_iter(tensors.iter().map(cut)), vec![0; ranks]);
        let mut by_size = Vec::from_iter(&mut all);
        by_size.sort_by_key(|shards| (shards.each == 0, std::cmp::Reverse(shards.count)));
        for shards in by_size {
            if shards.each == 0 {
                shards.owner = (0..ranks).min_by_key(|&rank| loads[rank]).unwrap_or(0);
            }
            loads[shards.owner] += shards.count - shards.each * ranks;
        }
        all
    }

    /// This rank's elements.
    pub fn range(self) -> Range<usize> {
        let start = self.rank * self.each;
        start..if self.rank == self.owner {
            self.count
        } else {
            start + self.each
        }
    }

    pub fn is_whole(self) -> bool {
        self.range().len() == self.count
    }

    /// For a tensor with an element for each block of 8-bit codes.
    pub fn of_blocks(self) -> Self {
        Self {
            count: self.count.div_ceil(BLOCK),
            each: self.each / BLOCK,
            ..self
        }
    }

    /// For a scalar that all ranks with elements have alike.
    pub fn of_scalar(self) -> Self {
        Self {
            count: 1,
            each: 0,
            ..self
        }
    }

    /// This rank's part of `tensor`, which is flat unless it is all of it.
    pub fn view(self, tensor: &Tensor) -> Result<Tensor> {
        match self.is_whole() {
            true => Ok(tensor.clone()),
            false => flat(tensor, self.range()),
        }
    }

    /// The elements that all ranks share equally, and the rest.
    fn pieces(self, whole: &Tensor) -> Result<[Option<Tensor>; 2]> {
        let end = self.each * self.ranks;
        let piece =
            |range: Range<usize>| (!range.is_empty()).then(|| flat(whole, range)).transpose();
        Ok([piece(0..end)?, piece(end..self.count)?])
    }

    /// Adds the transfers that sum `whole` over the ranks. It returns where this rank's part will be, if it has one.
    pub fn reduce(self, whole: &Tensor, transfers: &mut Vec<Transfer>) -> Result<Option<Tensor>> {
        let part = match self.range().len() {
            0 => None,
            _ if self.is_whole() => Some(whole.clone()),
            length => Some(Tensor::zeros(length, whole.dtype(), whole.device())?),
        };
        let [shared, rest] = self.pieces(whole)?;
        if let Some((whole, part)) = shared.zip(part.as_ref()) {
            transfers.push(Transfer::ReduceScatter {
                whole,
                part: flat(part, 0..self.each)?,
            });
        }
        if let Some(from) = rest {
            let to = match part.as_ref().filter(|_| self.rank == self.owner) {
                Some(part) => flat(part, self.each..part.elem_count())?,
                None => from.clone(),
            };
            transfers.push(Transfer::Reduce {
                from,
                to,
                root: self.owner,
            });
        }
        Ok(part)
    }

    /// The transfers that fill `whole`, in which each rank has its own part.
    pub fn gather(self, whole: &Tensor) -> Result<impl Iterator<Item = Transfer> + use<>> {
        let [shared, rest] = self.pieces(whole)?;
        let rest = rest.map(|tensor| Transfer::Broadcast {
            tensor,
            root: self.owner,
        });
        Ok(shared.map(Transfer::AllGather).into_iter().chain(rest))
    }
}

pub(super) fn flat(tensor: &Tensor, range: Range<usize>) -> Result<Tensor> {
    tensor
        .detach()
        .flatten_all()?
        .narrow(0, range.start, range.len())
}

/// Cuts gradients of these sizes in bytes into runs. There is at least one.
pub(super) fn buckets(sizes: &[usize]) -> Vec<Range<usize>> {
    let target =
        (sizes.iter().sum::<usize>() / USUAL_BUCKETS).clamp(BUCKET_BYTES[0], BUCKET_BYTES[1]);
    let (mut all, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (i, size) in sizes.iter().enumerate() {
        // A large gradient, such as the embedding's, does not hold up those before it.
        if bytes >= target || (*size >= target && bytes >= target / 4) {
            all.push(start..i);
            (start, bytes) = (i, 0);
        }
        bytes += size;
    }
    all.push(start..sizes.len());
    all
}
