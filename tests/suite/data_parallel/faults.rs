//! Whatever goes wrong on one rank ends in an error on all, and spoils no file.

use std::fs;
use std::time::Duration;

use candle_core::{
    CpuStorage, CustomOp1, DType, Device, Error, Layout, Result, Shape, Tensor, Var,
};
use candle_fused::optim::ParamGroup;
use candle_fused::{AdamW, Optimizer, VarMap, World, ops};
use testkit::stand_in::on_ranks;

use super::{TIMEOUT, variables};
use crate::support::assert_error;

const SHAPES: [&[usize]; 4] = [&[256, 256]; 4];

fn start(world: &World) -> Result<(AdamW, VarMap, Vec<Var>)> {
    let (map, weights) = variables(&SHAPES, 0, DType::F32, world)?;
    let mut optimizer = AdamW::new_lr(map.all_vars(), 0.1)?;
    optimizer.distribute(world, &map)?;
    optimizer.backward_step(&loss(&weights, false)?)?;
    Ok((optimizer, map, weights))
}

/// Its backward pass fails, on a GPU for real.
struct OutOfMemory(Device);

impl CustomOp1 for OutOfMemory {
    fn name(&self) -> &'static str {
        "out of memory"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        match self.0.is_cuda() {
            true => Tensor::zeros(1 << 42, DType::U8, &self.0).map(Some),
            false => Err(Error::msg("out of memory")),
        }
    }
}

fn loss(weights: &[Var], fails_midway: bool) -> Result<Tensor> {
    let mut x = Tensor::ones((1, 256), DType::F32, weights[0].device())?;
    for (i, weight) in weights.iter().enumerate() {
        x = ops::linear(&x, weight, None)?.tanh()?;
        if fails_midway && i == 2 {
            let op = OutOfMemory(x.device().clone());
            x = x
                .to_device(&Device::Cpu)?
                .apply_op1(op)?
                .to_device(x.device())?;
        }
    }
    x.sum_all()
}

#[test]
fn ranks_that_disagree_are_all_told_where() {
    on_ranks(3, TIMEOUT, |world, _| {
        let is_odd = world.rank() == 2;
        let attempt = |width: usize, dtype, lr| {
            let (map, _) = variables(&[&[3], &[width]], 0, dtype, &world)?;
            AdamW::new_lr(map.all_vars(), lr)?.distribute(&world, &map)
        };
        let wider = attempt(5 + usize::from(is_odd), DType::F32, 0.1);
        assert_error(
            wider,
            &[
                "disagree on the model",
                r#"0 has `"v1" f32 [5]"#,
                r#"2 has `"v1" f32 [6]"#,
            ],
        );
        assert_error(
            attempt(5, DType::F32, if is_odd { 0.2 } else { 0.1 }),
            &["lr: 0.1", "lr: 0.2"],
        );
        assert_error(
            attempt(5, DType::F64, 0.1),
            &["v0 must be f32, f16 or bf16"],
        );
        let long =
            "a line that takes several rounds\n".repeat(200) + if is_odd { "more" } else { "" };
        assert_error(
            world.check_equal("a text", &long),
            &["rank 0 has nothing where rank 2 has `more`"],
        );

        let (mut optimizer, map, _) = start(&world).unwrap();
        assert_error(optimizer.distribute(&world, &map), &["come once"]);
        assert_error(
            optimizer.add_group(Vec::new(), ParamGroup::new()),
            &["before `distribute`"],
        );
    });
}

#[test]
fn ranks_that_are_out_of_step_are_all_told() {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(2, TIMEOUT, |world, _| {
        let (mut optimizer, map, weights) = start(&world).unwrap();
        let outcome = match world.rank() {
            0 => optimizer.save(&map, folder.path().join("state")),
            _ => optimizer.backward_step(&loss(&weights, false).unwrap()),
        };
        assert_error(
            outcome,
            &[
                "must make the same calls",
                "0 is saving",
                "1 is taking a step",
            ],
        );
    });
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    on_ranks(2, TIMEOUT, |world, _| {
        let (mut optimizer, _, weights) = start(&world).unwrap();
        if world.rank() == 0 {
            let outcome = optimizer.backward_step(&loss(&weights, false).unwrap());
            assert_error(outcome, &["rank 1 has ended while rank 0 is taking a step"]);
        }
    });
}

/// The world is over after it.
pub fn rank_1_runs_out_of_memory(world: &World, is_in_backward: bool) {
    let (mut optimizer, _, weights) = start(world).unwrap();
    let (fails, before) = (world.rank() == 1, weights[3].to_vec2::<f32>().unwrap());
    if fails && !is_in_backward {
        return world.leave("out of memory");
    }
    let outcome = optimizer.backward_step(&loss(&weights, fails).unwrap());
    assert_error(
        outcome,
        &[
            if fails { "" } else { "rank 1 has failed" },
            "out of memory",
        ],
    );
    assert_error(optimizer.step_accumulated(), &["out of memory"]);
    assert_eq!(weights[3].to_vec2::<f32>().unwrap(), before);
}

#[test]
fn a_failure_reaches_the_other_ranks_with_its_cause() {
    for is_in_backward in [true, false] {
        on_ranks(3, TIMEOUT, |world, _| {
            rank_1_runs_out_of_memory(&world, is_in_backward)
        });
    }
}

#[test]
fn a_rank_that_dies_during_a_save_leaves_the_last_file_whole() {
    // There are three calls for each of twelve tensors.
    for calls in [0, 1, 2, 17, 34, 35] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        let saved = on_ranks(3, TIMEOUT, |world, stand_in| {
            let (mut optimizer, map, weights) = start(&world).unwrap();
            assert_error(
                optimizer.save(&map, folder.path().join("no/folder")),
                &["cannot be written"],
            );
            optimizer.save(&map, &path).unwrap();
            let saved = fs::read(&path).unwrap();
            optimizer
                .backward_step(&loss(&weights, false).unwrap())
                .unwrap();
            if world.rank() == 2 {
                stand_in.die_after(calls);
            }
            assert_error(optimizer.save(&map, &path), &["has died"]);
            saved
        });
        assert!(fs::read(&path).unwrap() == saved[0]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}

#[test]
fn the_first_ranks_long_work_is_no_time_out_and_its_error_reaches_all() {
    let timeout = Duration::from_secs(2);
    on_ranks(3, timeout, |world, _| {
        let slow = || {
            std::thread::sleep(timeout * 3 / 2);
            Ok::<_, Error>(world.rank() + 7)
        };
        assert_eq!(world.on_first_rank(slow).unwrap(), 7);
        assert_error(
            world.on_first_rank(|| Err::<(), _>(Error::msg("no disk"))),
            &["no disk"],
        );
        let sums = world.sum(&[world.rank() as f64, f64::NAN]).unwrap();
        assert!(sums[0] == 3.0 && sums[1].is_nan());
    });
}
