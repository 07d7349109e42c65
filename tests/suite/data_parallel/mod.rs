//! Several ranks against one process that takes all their batches. The ranks are threads on a stand-in, and
//! with the `nccl` feature also processes that share the GPU.

mod faults;
mod models;
mod shards;

use std::path::Path;
use std::time::Duration;

use candle_core::{DType, Result, Tensor, Var};
use candle_fused::{VarMap, World};
use testkit::stand_in::on_ranks;

use crate::support::{random, values};

const TIMEOUT: Duration = Duration::from_secs(120);

/// What each rank does, with a folder that they share.
type Scenario = fn(&World, &Path) -> Result<()>;

macro_rules! scenarios {
    ($($module:ident::$name:ident),+) => {
        #[cfg(feature = "nccl")]
        const SCENARIOS: &[Scenario] = &[$($module::$name),+];
        $(#[test]
        fn $name() {
            on_threads($module::$name);
        })+
    };
}

scenarios!(
    shards::every_optimizer_has_the_bits_of_one_process,
    shards::missing_gradients_count_as_zero_or_leave_a_variable_alone,
    shards::one_ranks_overflow_skips_the_step_on_all,
    models::a_decoder_follows_one_process,
    models::terms_that_come_late_still_count,
    models::running_statistics_are_the_first_ranks
);

fn on_threads(scenario: Scenario) {
    for size in [2, 3] {
        let folder = tempfile::tempdir().unwrap();
        on_ranks(size, TIMEOUT, |world, _| {
            scenario(&world, folder.path()).unwrap()
        });
    }
}

/// Variables of these shapes, named by their number.
fn variables(
    shapes: &[&[usize]],
    seed: u64,
    dtype: DType,
    world: &World,
) -> Result<(VarMap, Vec<Var>)> {
    let (map, mut all) = (VarMap::new(), Vec::new());
    for (shape, i) in shapes.iter().zip(0..) {
        let start = random(100 * seed + i, *shape, dtype, world.device());
        all.push(Var::from_tensor(&crate::support::variable(&start))?);
        map.data()
            .lock()
            .unwrap()
            .insert(format!("v{i}"), all[all.len() - 1].clone());
    }
    Ok((map, all))
}

/// Fails unless all ranks have the same bits.
fn assert_shared<'a>(world: &World, tensors: impl IntoIterator<Item = &'a Tensor>) {
    let hash = |hash: u64, value: f64| {
        (hash ^ value.to_bits())
            .wrapping_mul(0x100_0000_01b3)
            .rotate_left(9)
    };
    let hashes = tensors
        .into_iter()
        .map(|tensor| format!("{}\n", values(tensor).into_iter().fold(0, hash)));
    world
        .check_equal("the tensors", &String::from_iter(hashes))
        .unwrap();
}

/// NCCL lets ranks share a GPU if each claims a host of its own. They then talk over loopback.
#[cfg(feature = "nccl")]
#[test]
fn on_nccl() -> Result<()> {
    use std::process::{Command, Stdio};

    const FOLDER: &str = "CANDLE_FUSED_TEST_RANKS_FOLDER";
    if let Some(folder) = std::env::var_os(FOLDER) {
        let world = World::join()?;
        let noise = values(&Tensor::rand(0f32, 1.0, 1000, world.device())?);
        let is_shared = |(own, sum): &(&f64, f64)| (sum / world.size() as f64 - *own).abs() < 1e-6;
        let shared = noise.iter().zip(world.sum(&noise)?).filter(is_shared);
        assert!(shared.count() < 5, "the ranks draw the same numbers");
        SCENARIOS
            .iter()
            .try_for_each(|scenario| scenario(&world, folder.as_ref()))?;
        candle_fused::set_seed(7);
        let mask = values(&candle_fused::ops::dropout(
            &Tensor::ones(1000, DType::F32, world.device())?,
            0.5,
        )?);
        let sums = world.sum(&mask)?;
        let everywhere = sums
            .iter()
            .filter(|&&sum| sum == 2.0 * world.size() as f64)
            .count();
        assert!(
            everywhere.abs_diff(1000 >> world.size()) < 60,
            "{everywhere} are kept on all ranks"
        );
        faults::rank_1_runs_out_of_memory(&world, world.size() == 3);
        return Ok(());
    }
    for size in [2, 3] {
        let (folder, address) = (
            tempfile::tempdir()?,
            std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?,
        );
        let start = |rank: usize| {
            Command::new(std::env::current_exe()?)
                .args(["--exact", "data_parallel::on_nccl"])
                .envs(["RANK", "LOCAL_RANK", "NCCL_HOSTID"].map(|name| (name, rank.to_string())))
                .envs([
                    ("WORLD_SIZE", size.to_string()),
                    ("NCCL_COMM_ID", address.to_string()),
                ])
                .envs([("NCCL_IB_DISABLE", "1"), ("CANDLE_FUSED_TIMEOUT", "120")])
                .env(FOLDER, folder.path())
                .stdout(Stdio::piped())
                .spawn()
        };
        let ranks = Vec::from_iter((0..size).map(start));
        let outputs = ranks
            .into_iter()
            .map(|rank| Ok(rank?.wait_with_output()?.stdout));
        let report =
            String::from_utf8_lossy(&outputs.collect::<Result<Vec<_>>>()?.concat()).into_owned();
        assert_eq!(report.matches("ok. 1 passed").count(), size, "{report}");
    }
    Ok(())
}
