//! Gradients that leave during a backward pass.

use std::path::Path;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Module, ModuleT, Result, Tensor};
use candle_fused::decoder::{Decoder, DecoderConfig};
use candle_fused::optim::{MomentumSGD, ParamsSGD};
use candle_fused::{AdamW, Optimizer, VarBuilder, VarMap, World, checkpoint, gradients, ops};
use testkit::stand_in::on_ranks;

use super::{TIMEOUT, assert_shared, variables};
use crate::sublayer::case::distance;
use crate::support::{random, values};

const LAYERS: usize = 3;

fn decoder(is_tied: bool, dtype: DType, world: &World) -> Result<(Decoder, VarMap)> {
    let config = DecoderConfig::from_json(&format!(
        r#"{{"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": {LAYERS},
        "num_attention_heads": 2, "vocab_size": 600, "tie_word_embeddings": {is_tied}}}"#
    ))?;
    let map = VarMap::new();
    let model = Decoder::new(
        &config,
        VarBuilder::from_varmap(&map, dtype, world.device()),
    )?;
    for (variable, seed) in in_order(&map)
        .iter()
        .zip(0..)
        .filter(|(variable, _)| variable.rank() == 2)
    {
        variable.set(
            &(random(seed, variable.shape(), DType::F32, world.device()) * 0.02)?
                .to_dtype(dtype)?,
        )?;
    }
    Ok((model, map))
}

fn in_order(map: &VarMap) -> Vec<candle_core::Var> {
    let named = std::collections::BTreeMap::from_iter(map.data().lock().unwrap().clone());
    named.into_values().collect()
}

fn loss(model: &Decoder, batch: usize) -> Result<Tensor> {
    let ids = |shift| {
        Tensor::from_iter(
            (0..16).map(|i| (i * 37 + batch as u32 * 11 + shift) % 600),
            model.head().device(),
        )
    };
    model.loss(
        &model.inputs(&ids(0)?.unsqueeze(0)?)?,
        &ids(1)?.unsqueeze(0)?,
    )
}

/// SGD's steps show a gradient's size, which Adam's would hide.
fn sgd(map: &VarMap) -> Result<MomentumSGD> {
    MomentumSGD::new(map.all_vars(), ParamsSGD::new(0.05).with_momentum(0.5))
}

fn all_values(map: &VarMap) -> Vec<Vec<f64>> {
    in_order(map)
        .iter()
        .map(|variable| values(variable))
        .collect()
}

/// Compares how far the variables have moved from `start`. A norm's weight moves by few of f32's steps, so
/// its neighbouring values count as equal.
#[track_caller]
fn assert_moved_alike(own: &VarMap, alone: &VarMap, start: &[Vec<f64>], most: f64) {
    for (i, ((got, expected), start)) in all_values(own)
        .iter()
        .zip(all_values(alone))
        .zip(start)
        .enumerate()
    {
        let change =
            |end: &[f64]| Vec::from_iter(end.iter().zip(start).map(|(end, start)| end - start));
        let snapped = |(&got, &expected): (&f64, &f64)| match (got - expected).abs()
            <= expected.abs() * 2.4e-7
        {
            true => expected,
            false => got,
        };
        let got = &Vec::from_iter(got.iter().zip(&expected).map(snapped));
        let error = distance(&change(got), &change(&expected));
        assert!(
            *got == expected || error < most,
            "variable {i} is off by {error}"
        );
    }
}

pub fn a_decoder_follows_one_process(world: &World, _: &Path) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    for is_tied in [true, false] {
        let ((model, own), (reference, alone)) = (
            decoder(is_tied, DType::F32, world)?,
            decoder(is_tied, DType::F32, world)?,
        );
        let (mut sharded, mut whole, start) = (sgd(&own)?, sgd(&alone)?, all_values(&own));
        sharded.distribute(world, &own)?;
        for step in 0..3 {
            for batch in 0..2 * size {
                whole.accumulate(
                    &gradients(&loss(&reference, 10 * step + batch)?)?,
                    0.5 / size as f64,
                )?;
            }
            whole.step_accumulated()?;
            sharded.accumulate(&gradients(&loss(&model, 10 * step + rank)?)?, 0.5)?;
            sharded.accumulate_last(&loss(&model, 10 * step + size + rank)?, 0.5)?;
            sharded.step_accumulated()?;
        }
        assert_moved_alike(&own, &alone, &start, 1e-4);
        assert_shared(
            world,
            in_order(&own).iter().map(|variable| variable.as_tensor()),
        );
    }
    Ok(())
}

#[test]
fn buckets_leave_while_layers_compute_and_only_on_the_last_batch() {
    on_ranks(2, TIMEOUT, |world, stand_in| -> Result<()> {
        for (is_tied, dtype) in [(true, DType::BF16), (false, DType::F32)] {
            let ((mut model, map), seen) = (
                decoder(is_tied, dtype, &world)?,
                Arc::new(Mutex::new(Vec::new())),
            );
            let (counter, log) = (stand_in.clone(), seen.clone());
            model.layers_mut().set_gradient_hook(move |_| {
                log.lock().unwrap().push(counter.groups());
                Ok(())
            });
            let mut optimizer = AdamW::new_lr(map.all_vars(), 1e-3)?;
            optimizer.distribute(&world, &map)?;
            let mut totals = Vec::new();
            for step in 0..3 {
                let before = stand_in.groups();
                optimizer.accumulate(&gradients(&loss(&model, step)?)?, 1.0)?;
                assert_eq!(stand_in.groups(), before);
                seen.lock().unwrap().clear();
                optimizer.backward_step(&loss(&model, 9)?)?;
                totals.push(stand_in.groups() - before);
                let seen = seen.lock().unwrap();
                // The first pass counts each variable's terms.
                let each_layer_sends = seen.windows(3).all(|three| three[2] > three[0]);
                assert_eq!(
                    (seen.len(), each_layer_sends),
                    (2 * LAYERS, step > 0),
                    "{seen:?}"
                );
            }
            // No step has needed a second round.
            assert_eq!(totals, [totals[0]; 3]);
        }
        Ok(())
    })
    .into_iter()
    .for_each(Result::unwrap);
}

/// Each step and each rank has another graph, with terms from candle's own ops and from a checkpoint.
pub fn terms_that_come_late_still_count(world: &World, _: &Path) -> Result<()> {
    let (shapes, size) = ([&[256, 256][..]; 5], world.size());
    let (own, alone) = (
        variables(&shapes, 0, DType::F32, world)?,
        variables(&shapes, 0, DType::F32, world)?,
    );
    let loss = |weights: &[candle_core::Var], step: usize, rank: usize| {
        let layer = |x: &Tensor, weight: &Tensor| (ops::linear(x, weight, None)? / 32.0)?.tanh();
        let mut x = random(
            (10 * step + rank) as u64,
            (4, 256),
            DType::F32,
            world.device(),
        );
        match (step, rank) {
            (2, 1) => x = layer(&x, &weights[3])?,
            (3, 0) => x = layer(&x, &weights[4])?,
            (4.., 1) => x = (x.matmul(&weights[2])? / 32.0)?,
            _ => {}
        }
        for weight in weights[..4]
            .iter()
            .filter(|weight| (step, rank) != (5, 0) || weight.id() != weights[1].id())
        {
            let weight = weight.as_tensor().clone();
            x = match step % 2 {
                1 if step > 5 => checkpoint(&x, move |x| layer(x, &weight))?,
                _ => layer(&x, &weight)?,
            };
        }
        x.sqr()?.sum_all()
    };
    let (mut sharded, mut whole, start) = (sgd(&own.0)?, sgd(&alone.0)?, all_values(&own.0));
    sharded.distribute(world, &own.0)?;
    for step in 0..9 {
        for rank in 0..size {
            whole.accumulate(&gradients(&loss(&alone.1, step, rank)?)?, 1.0 / size as f64)?;
        }
        sharded.accumulate_last(&loss(&own.1, step, world.rank())?, 1.0)?;
        // One rank has a further batch after its last.
        if step == 6 {
            whole.accumulate(&gradients(&loss(&alone.1, 0, 9)?)?, 1.0 / size as f64)?;
        }
        if (step, world.rank()) == (6, 1) {
            sharded.accumulate_last(&loss(&own.1, 0, 9)?, 1.0)?;
        }
        whole.step_accumulated()?;
        sharded.step_accumulated()?;
        assert_moved_alike(&own.0, &alone.0, &start, 1e-4);
    }
    Ok(())
}

pub fn running_statistics_are_the_first_ranks(world: &World, folder: &Path) -> Result<()> {
    let map = VarMap::new();
    let vb = VarBuilder::from_varmap(&map, DType::F32, world.device());
    let (norm, head) = (
        candle_fused::batch_norm(1, 1e-5, vb.pp("norm"))?,
        candle_fused::linear(1, 1, vb.pp("head"))?,
    );
    let mut optimizer = AdamW::new_lr(map.all_vars(), 0.1)?;
    optimizer.distribute(world, &map)?;
    let x = (Tensor::new(&[[9f32], [11.]], world.device())? * (world.rank() + 1) as f64)?;
    optimizer.backward_step(&head.forward(&norm.forward_t(&x, true)?)?.sqr()?.sum_all()?)?;
    assert!((values(norm.running_mean())[0] - 1.0).abs() < 1e-6);
    assert_shared(
        world,
        in_order(&map).iter().map(|variable| variable.as_tensor()),
    );
    optimizer.save(&map, folder.join("statistics"))?;
    optimizer.load(&map, folder.join("statistics")).map(drop)
}
