//! Collectives among threads on the CPU, in place of NCCL.
//!
//! Like NCCL's, a transfer's result is there only once it has been waited for. Unlike NCCL, it fails where
//! the ranks' calls differ in any way.

use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use candle_core::{DType, Error, Result, Tensor};
use candle_fused::World;
use candle_fused::collectives::{Collectives, InFlight, Slot, Transfer};

/// What a rank brings to one call.
struct Post {
    /// All ranks' must be equal.
    signature: String,
    slot: Option<Slot>,
    inputs: Vec<Tensor>,
}

struct Board {
    /// Each rank's, in the order of its calls.
    posts: Vec<Vec<Arc<Post>>>,
    /// How many calls each rank makes before it dies.
    lives: Vec<usize>,
}

impl Board {
    fn is_dead(&self, rank: usize) -> bool {
        self.posts[rank].len() >= self.lives[rank]
    }
}

#[derive(Clone)]
pub struct StandIn {
    board: Arc<(Mutex<Board>, Condvar)>,
    rank: usize,
    timeout: Duration,
}

/// Runs `body` on a thread for each rank, and returns their results.
pub fn on_ranks<T: Send>(
    size: usize,
    timeout: Duration,
    body: impl Fn(World, StandIn) -> T + Sync,
) -> Vec<T> {
    let board = Board {
        posts: vec![Vec::new(); size],
        lives: vec![usize::MAX; size],
    };
    let (board, body) = (Arc::new((Mutex::new(board), Condvar::new())), &body);
    thread::scope(|scope| {
        let start = |rank| {
            let own = StandIn {
                board: board.clone(),
                rank,
                timeout,
            };
            scope.spawn(move || body(World::over(own.clone(), [rank, size], timeout), own))
        };
        let threads = Vec::from_iter((0..size).map(start));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

impl StandIn {
    /// How many groups of transfers this rank has started.
    pub fn groups(&self) -> usize {
        let board = self.board.0.lock().unwrap();
        board.posts[self.rank]
            .iter()
            .filter(|post| post.slot.is_none())
            .count()
    }

    /// After so many more calls, the others see what they would of a process that was killed.
    pub fn die_after(&self, calls: usize) {
        let mut board = self.board.0.lock().unwrap();
        board.lives[self.rank] = board.posts[self.rank].len() + calls;
        self.board.1.notify_all();
    }

    /// Returns the call's number.
    fn post(&self, post: Post) -> Result<usize> {
        let mut board = self.board.0.lock().unwrap();
        if board.is_dead(self.rank) {
            return Err(Error::msg("this rank or another has died"));
        }
        board.posts[self.rank].push(Arc::new(post));
        self.board.1.notify_all();
        Ok(board.posts[self.rank].len() - 1)
    }

    fn collect(&self, call: usize, timeout: Duration) -> Result<Vec<Arc<Post>>> {
        let waits = |board: &mut Board| {
            let mut missing = (0..board.posts.len())
                .filter(|&rank| board.posts[rank].len() <= call)
                .peekable();
            missing.peek().is_some() && missing.all(|rank| !board.is_dead(rank))
        };
        let (board, _) = self
            .board
            .1
            .wait_timeout_while(self.board.0.lock().unwrap(), timeout, waits)
            .unwrap();
        let posts: Option<Vec<_>> = board
            .posts
            .iter()
            .map(|posts| posts.get(call).cloned())
            .collect();
        drop(board);
        let posts = posts.ok_or_else(|| Error::msg("another rank has died or hangs"))?;
        assert!(
            posts
                .iter()
                .all(|post| post.signature == posts[0].signature),
            "the ranks are out of step"
        );
        Ok(posts)
    }
}

struct Pending(StandIn, usize, Vec<Transfer>);

impl Pending {
    fn finish(&self) -> Result<()> {
        let Self(own, call, transfers) = self;
        let posts = own.collect(*call, own.timeout)?;
        for (i, transfer) in transfers.iter().enumerate() {
            let inputs = Vec::from_iter(posts.iter().map(|post| &post.inputs[i]));
            let part = |whole: &Tensor, rank: usize| {
                let each = whole.elem_count() / posts.len();
                assert_eq!(each * posts.len(), whole.elem_count());
                whole.narrow(0, rank * each, each)
            };
            let sum = || {
                Tensor::stack(&inputs, 0)?
                    .to_dtype(DType::F32)?
                    .sum(0)?
                    .to_dtype(inputs[0].dtype())
            };
            let (to, result) = match transfer {
                Transfer::ReduceScatter { part: to, .. } => (to, part(&sum()?, own.rank)?),
                Transfer::Reduce { root, .. } if *root != own.rank => continue,
                Transfer::Reduce { to, .. } | Transfer::AllReduce(to) => (to, sum()?),
                Transfer::AllGather(to) => {
                    let parts = inputs
                        .iter()
                        .zip(0..)
                        .map(|(whole, rank)| part(whole, rank));
                    (to, Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
                }
                Transfer::Broadcast { tensor, root } => (tensor, inputs[*root].clone()),
            };
            assert_eq!(to.dims(), result.dims());
            to.slice_set(&result, 0, 0)?;
        }
        Ok(())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.finish().is_err() {
            self.0.abort();
        }
    }
}

impl Collectives for StandIn {
    fn start(&self, transfers: Vec<Transfer>) -> Result<InFlight> {
        let mut post = Post {
            signature: String::new(),
            slot: None,
            inputs: Vec::new(),
        };
        for transfer in &transfers {
            let (input, root) = match transfer {
                Transfer::ReduceScatter { whole, .. }
                | Transfer::AllReduce(whole)
                | Transfer::AllGather(whole) => (whole, None),
                Transfer::Reduce {
                    from: input, root, ..
                }
                | Transfer::Broadcast {
                    tensor: input,
                    root,
                } => (input, Some(root)),
            };
            assert!(input.is_contiguous() && input.dims1()? > 0);
            let kind = std::mem::discriminant(transfer);
            post.signature +=
                &format!("{kind:?} {:?} {:?} {root:?}\n", input.dtype(), input.dims());
            post.inputs.push(input.force_contiguous()?);
        }
        Ok(Box::new(Pending(self.clone(), self.post(post)?, transfers)))
    }

    fn exchange(&self, own: &Slot, timeout: Duration) -> Result<Vec<Slot>> {
        let call = self.post(Post {
            signature: "a message".into(),
            slot: Some(*own),
            inputs: Vec::new(),
        })?;
        Ok(self
            .collect(call, timeout)?
            .iter()
            .filter_map(|post| post.slot)
            .collect())
    }

    fn abort(&self) {
        self.die_after(0);
    }
}
