//! The processes of a data-parallel run.

mod launch;
mod leader;
mod link;

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use candle_core::{Device, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backend::check::fail;
use crate::backend::collectives::{Collectives, InFlight, Transfer};
use launch::Launch;
use link::Link;

const NAME: &str = "World";

/// The processes that train one model together, one on each GPU, and this one's rank among them.
///
/// `torchrun --no-python`, `mpirun` or `srun` starts them. Without a launcher the world is this process
/// alone, so one program serves both cases. Every rank must make the same calls in the same order, and a
/// rank that does not, or dies, makes the others' calls fail.
///
/// ```
/// use candle_core::{DType, Tensor};
/// use candle_fused::{AdamW, Module, Optimizer, VarBuilder, VarMap, World, linear};
///
/// let (world, variables) = (World::join()?, VarMap::new());
/// let model = linear(4, 1, VarBuilder::from_varmap(&variables, DType::F32, world.device()))?;
/// let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.1)?;
/// optimizer.distribute(&world, &variables)?;
/// for step in 0..3 {
///     let own_batch = Tensor::full((step * world.size() + world.rank()) as f32, (8, 4), world.device())?;
///     optimizer.backward_step(&model.forward(&own_batch)?.sqr()?.mean_all()?)?;
/// }
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct World {
    rank: usize,
    size: usize,
    device: Device,
    /// `None` for a process that is alone.
    link: Option<Arc<Link>>,
}

impl fmt::Debug for World {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "World(rank {} of {} on {:?})",
            self.rank, self.size, self.device
        )
    }
}

impl World {
    /// Opens the GPU of this process's local rank, and waits until all ranks have come. Call it once, early.
    /// A process that is alone gets the CPU in a build without CUDA.
    ///
    /// More than one rank needs the `nccl` feature. Each rank's dropout masks and `Tensor::rand`
    /// differ from here on.
    pub fn join() -> Result<Self> {
        Self::join_on(Device::cuda_if_available)
    }

    /// [`Self::join`] on the device that `open` gives for the GPU's ordinal. Only a process that is alone
    /// may choose another kind.
    pub fn join_on<E: From<Error>>(
        open: impl FnOnce(usize) -> std::result::Result<Device, E>,
    ) -> std::result::Result<Self, E> {
        let launch = Launch::of_process()?;
        let Launch { rank, size, .. } = launch;
        if size > 1 && !cfg!(feature = "nccl") {
            let expected = "be 1 in a build without `--features nccl`";
            return Ok(fail(NAME, "the world size", expected, size)?);
        }
        let device = open(ordinal(launch.local_rank))?;
        let link = connect(&launch, &device)?
            .map(|collectives| Link::new(collectives, rank, launch.timeout));
        crate::backend::rng::set_rank(rank);
        // candle starts every GPU from one seed, which would give all ranks the same noise.
        if rank > 0 && device.is_cuda() {
            device.set_seed(device.get_current_seed()?.wrapping_add(rank as u64))?;
        }
        Ok(Self {
            rank,
            size,
            device,
            link: link.map(Arc::new),
        })
    }

    #[doc(hidden)]
    pub fn over(
        collectives: impl Collectives + 'static,
        [rank, size]: [usize; 2],
        timeout: Duration,
    ) -> Self {
        let link = Link::new(Box::new(collectives), rank, timeout);
        Self {
            rank,
            size,
            device: Device::Cpu,
            link: Some(Arc::new(link)),
        }
    }

    /// From 0 up, over all nodes.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Where this rank's model belongs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The sums over all ranks, with the same bits on each, as for a loss or a count. It is a barrier too.
    pub fn sum(&self, values: &[f64]) -> Result<Vec<f64>> {
        let own = Vec::from_iter(values.iter().map(|value| value.to_bits()));
        let all = self.all_gather(&format!("summing {} numbers", values.len()), own)?;
        let sum = |i: usize| all.iter().map(|bits| f64::from_bits(bits[i])).sum();
        Ok((0..values.len()).map(sum).collect())
    }

    /// Fails on every rank unless all have the same `description` of `what`. The error has the first line
    /// that differs.
    pub fn check_equal(&self, what: &str, description: &str) -> Result<()> {
        const TOPIC: &str = "comparing descriptions";
        let first = self.broadcast(TOPIC, description.to_string())?;
        let (mut expected, mut own) = (first.lines(), description.lines());
        let pairs = std::iter::repeat_with(|| [expected.next(), own.next()]);
        let difference = (pairs.take_while(|pair| *pair != [None; 2]))
            .find(|[expected, own]| expected != own)
            .map(|pair| pair.map(|line| line.map_or("nothing".into(), |line| format!("`{line}`"))));
        let mut all = self.all_gather(TOPIC, difference)?.into_iter().enumerate();
        match all.find_map(|(rank, difference)| Some((rank, difference?))) {
            None => Ok(()),
            Some((rank, [first, other])) => Err(Error::msg(format!(
                "the ranks disagree on {what}: rank 0 has {first} where rank {rank} has {other}"
            ))),
        }
    }

    /// Rank 0 runs `job`, such as a download, while the others wait for as long as it lives. All return its
    /// result, or its error. The job must not call on the other ranks.
    pub fn on_first_rank<T: Serialize + DeserializeOwned, E: Display + From<Error>>(
        &self,
        job: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        self.lead("in `on_first_rank`", |_| job(), |_| Ok(()))
    }

    /// Gives up, and has the other ranks' next call fail with this `cause`. A world that is only dropped
    /// cannot say why.
    pub fn leave(&self, cause: impl Display) {
        self.link
            .iter()
            .for_each(|link| link.leave(&format!("{cause:#}")));
    }

    /// Whether there are collectives, which even one rank has if `NCCL_COMM_ID` is set.
    pub(crate) fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    /// Every rank's value. The topic completes "rank 3 is".
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        own: T,
    ) -> Result<Vec<T>> {
        let Some(link) = &self.link else {
            return Ok(vec![own]);
        };
        let all = link.exchange(topic, &serde_json::to_vec(&own).map_err(Error::wrap)?)?;
        let parse = |bytes: &Vec<u8>| serde_json::from_slice(bytes).map_err(Error::wrap);
        all.iter().map(parse).collect()
    }

    /// Rank 0's value.
    pub(crate) fn broadcast<T: Serialize + DeserializeOwned + Default>(
        &self,
        topic: &str,
        own: T,
    ) -> Result<T> {
        let own = if self.rank == 0 { own } else { T::default() };
        Ok(self.all_gather(topic, own)?.swap_remove(0))
    }

    /// Call it only after a message that has told all ranks what follows.
    pub(crate) fn start(&self, transfers: Vec<Transfer>) -> Result<InFlight> {
        self.link
            .as_ref()
            .map_or(Ok(Box::new(())), |link| link.start(transfers))
    }

    /// Runs `work`, whose transfers the other ranks count on. After an error they cannot be told.
    pub(crate) fn or_abort<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().inspect_err(|error| {
            self.link
                .iter()
                .for_each(|link| link.abort(&error.to_string()))
        })
    }
}

/// A scheduler may show each rank its own GPU alone.
fn ordinal(local_rank: usize) -> usize {
    // Counting starts the driver, which a lone process on the CPU does without.
    #[cfg(feature = "cuda")]
    if local_rank > 0
        && let Ok(count @ 1..) = candle_core::cuda::cudarc::driver::CudaContext::device_count()
    {
        return local_rank % count as usize;
    }
    local_rank
}

#[cfg(feature = "nccl")]
fn connect(launch: &Launch, device: &Device) -> Result<Option<Box<dyn Collectives>>> {
    let Launch {
        rank,
        size,
        timeout,
        ..
    } = *launch;
    match &launch.address {
        Some(address) if device.is_cuda() => {
            let nccl = crate::backend::cuda::nccl::Nccl::connect(device, rank, size, timeout)
                .map_err(|cause| {
                    Error::msg(format!(
                        "{NAME}: the {size} ranks cannot meet at {address}: {cause}"
                    ))
                })?;
            Ok(Some(Box::new(nccl)))
        }
        _ if size == 1 => Ok(None),
        Some(_) => fail(
            NAME,
            "the device of several ranks",
            "be a CUDA GPU",
            format!("{:?}", device.location()),
        ),
        None => {
            let expected =
                "name rank 0's host and a free port there, such as 127.0.0.1:29500 on one node";
            fail(
                NAME,
                "NCCL_COMM_ID, or MASTER_ADDR and MASTER_PORT,",
                expected,
                "neither",
            )
        }
    }
}

#[cfg(not(feature = "nccl"))]
fn connect(_: &Launch, _: &Device) -> Result<Option<Box<dyn Collectives>>> {
    Ok(None)
}
