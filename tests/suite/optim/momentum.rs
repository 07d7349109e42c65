//! Muon and SGD against f64 loops, and with the guards that all optimizers share.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_fused::optim::{
    AdamWOptions, Algorithm, FusedOptimizer, LossScale, MomentumSGD, ParamGroup, ParamsMuon,
    ParamsSGD,
};
use candle_fused::{AdamW, Muon, Optimizer, ParamsAdamW};

use super::{store, var};
use crate::sampling::by_size;
use crate::sublayer::case::distance;
use crate::support::{KERNEL_DTYPES, assert_error, devices, random, values};

/// Five steps of the iteration as its authors state it, in `dtype` on the host.
fn orthogonalised(matrix: &Tensor, dtype: DType) -> Result<Vec<f64>> {
    let matrix = matrix.to_device(&Device::Cpu)?.to_dtype(dtype)?;
    let norm = values(&matrix).iter().map(|v| v * v).sum::<f64>().sqrt();
    let mut x = (matrix / norm)?;
    for _ in 0..5 {
        let gram = x.matmul(&x.t()?)?;
        let polynomial = ((&gram * -4.775)? + (gram.matmul(&gram)? * 2.0315)?)?;
        x = ((&x * 3.4445)? + polynomial.matmul(&x)?)?;
    }
    Ok(values(&x))
}

/// One step from zero, which leaves the orthogonalised gradients behind.
fn assert_orthogonalises(shapes: &[[usize; 2]], exact: DType, device: &Device) -> Result<()> {
    let draw = |(i, shape): (usize, &[usize; 2])| {
        // Sizes that f16 cannot hold, and one gradient in three on no boundary.
        let (count, size) = (shape[0] * shape[1], [1.0, 1e-6, 1e6][i % 3]);
        let pool = ((random(i as u64, count + 1, DType::F32, device) - 0.24)? * size)?;
        pool.narrow(0, usize::from(i % 3 == 1), count)?
            .reshape(shape.as_slice())
    };
    let gradients = shapes
        .iter()
        .enumerate()
        .map(draw)
        .collect::<Result<Vec<_>>>()?;
    let variables: Vec<Var> = gradients
        .iter()
        .map(|g| var(&g.zeros_like().unwrap()))
        .collect();
    let mut optimizer = Muon::new(variables.clone(), ParamsMuon::new(-1.0).with_momentum(0.0))?;
    optimizer.step(&store(variables.iter().zip(gradients.clone())))?;
    for ((variable, gradient), &[rows, columns]) in variables.iter().zip(&gradients).zip(shapes) {
        let adjustment = (rows as f64 / columns as f64).max(1.0).sqrt();
        let got = values(&(variable.as_tensor() / adjustment)?);
        let error = distance(&got, &orthogonalised(gradient, exact)?);
        // A GPU iterates in f16. A single singular value takes all of that rounding through each step.
        let most = match (device.is_cuda(), rows.min(columns)) {
            (false, _) => 1e-3,
            (true, ..8) => 0.05,
            (true, _) => 0.015,
        };
        assert!(error < most, "{rows} x {columns} on {device:?}: {error}");
    }
    Ok(())
}

#[test]
fn muon_orthogonalises_matrices_of_any_shape() -> Result<()> {
    let shapes = [
        [1, 1],
        [1, 9],
        [7, 1],
        [33, 35],
        [35, 33],
        [33, 35],
        [17, 101],
        [101, 17],
        [64, 256],
        [64, 256],
        [256, 64],
        [64, 256],
        [96, 96],
    ];
    devices()
        .iter()
        .try_for_each(|device| assert_orthogonalises(&shapes, DType::F64, device))
}

#[test]
fn a_gpu_computes_half_of_a_large_symmetric_product() -> Result<()> {
    let shapes = [
        [520, 840],
        [840, 520],
        [1088, 1792],
        [1024, 1024],
        [1024, 1024],
        [1600, 1024],
    ];
    let shapes = &shapes[..by_size([6, 3, 2])];
    crate::support::gpus().try_for_each(|device| assert_orthogonalises(shapes, DType::F32, device))
}

/// Where variables of these dtypes end after three steps, as `drive` takes them.
fn train<P: Algorithm>(
    (params, options): (P, AdamWOptions),
    dtype: DType,
    device: &Device,
    drive: impl Fn(&mut FusedOptimizer<P>, &dyn Fn() -> Result<Tensor>) -> Result<()>,
) -> Result<Vec<f64>> {
    let shapes: [&[usize]; 5] = [&[24, 40], &[40], &[24, 40], &[100, 90], &[0, 3]];
    // Every dtype holds these values.
    let draw = |seed: usize, dims| {
        let eighths = (random(seed as u64, dims, DType::F32, &Device::Cpu) * 8.0)?.round()?;
        (eighths / 8.0)?.to_dtype(dtype)?.to_device(device)
    };
    let start = |(i, dims): (usize, &[usize])| match dims.contains(&0) {
        true => Var::zeros(dims, dtype, device),
        false => Ok(var(&draw(i, dims.to_vec())?)),
    };
    let variables = shapes
        .into_iter()
        .enumerate()
        .map(start)
        .collect::<Result<Vec<_>>>()?;
    let mut optimizer = FusedOptimizer::new_with(variables.clone(), params, options)?;
    for step in 1..=3 {
        let term = |(i, v): (usize, &Var)| {
            v.mul(&draw(10 * step + i, v.dims().to_vec())?)?
                .to_dtype(DType::F32)?
                .sum_all()
        };
        drive(&mut optimizer, &|| {
            let terms = variables[..4].iter().enumerate().map(term);
            Tensor::stack(&terms.collect::<Result<Vec<_>>>()?, 0)?.sum_all()
        })?;
    }
    Ok(variables.iter().flat_map(|v| values(v)).collect())
}

fn assert_shares_the_guards<P: Algorithm>(params: P) -> Result<()> {
    for device in devices() {
        let (clipping, plainly) = (
            AdamWOptions::new().with_max_grad_norm(50.0),
            |optimizer: &mut FusedOptimizer<P>, loss: &dyn Fn() -> Result<Tensor>| {
                optimizer.backward_step(&loss()?)
            },
        );
        let expected = train((params.clone(), clipping), DType::F32, device, plainly)?;
        let unclipped = train(
            (params.clone(), AdamWOptions::new()),
            DType::F32,
            device,
            plainly,
        )?;
        assert_ne!(expected, unclipped);
        for dtype in KERNEL_DTYPES {
            // The master weights go the way of f32 variables, and are rounded once.
            let got = train((params.clone(), clipping), dtype, device, plainly)?;
            let rounded = values(
                &Tensor::new(&expected[..], &Device::Cpu)?
                    .to_dtype(DType::F32)?
                    .to_dtype(dtype)?,
            );
            assert!(distance(&got, &rounded) < 1e-4, "{dtype:?} on {device:?}");

            let scaled = clipping.with_loss_scale(LossScale::fixed(64.0));
            let guarded = train(
                (params.clone(), scaled),
                dtype,
                device,
                |optimizer, loss| {
                    optimizer.backward_step(&(loss()? * f64::INFINITY)?)?;
                    assert!(optimizer.last_step()?.unwrap().skipped);
                    for _ in 0..2 {
                        optimizer.accumulate(&optimizer.scale_loss(&loss()?)?.backward()?, 0.5)?;
                    }
                    optimizer.step_accumulated()
                },
            )?;
            assert!(distance(&guarded, &got) < 1e-4, "{dtype:?} on {device:?}");
        }
    }
    Ok(())
}

#[test]
fn muon_and_sgd_have_master_weights_clipping_loss_scaling_and_accumulation() -> Result<()> {
    assert_shares_the_guards(ParamsMuon::new(0.1))?;
    assert_shares_the_guards(
        ParamsSGD::new(0.1)
            .with_momentum(0.9)
            .with_nesterov(true)
            .with_weight_decay(0.1),
    )
}

#[test]
fn muon_leaves_all_but_matrices_to_adamw() -> Result<()> {
    for device in devices() {
        let shapes: [&[usize]; 4] = [&[6], &[2, 3, 4], &[5, 4], &[5, 4]];
        let new = || shapes.map(|dims| var(&random(1, dims, DType::F32, device)));
        let (ours, theirs, group) = (
            new(),
            new(),
            ParamGroup::new().with_lr_scale(0.5).with_betas(0.5, 0.75),
        );
        let mut muon = Muon::new(
            [0, 1, 3].map(|i| ours[i].clone()).into(),
            ParamsMuon::new(0.1),
        )?;
        muon.add_group(vec![ours[2].clone()], group.with_adamw(true))?;
        let params = ParamsAdamW {
            lr: 0.1,
            weight_decay: 0.1,
            ..Default::default()
        };
        let mut adamw = AdamW::new([0, 1, 3].map(|i| theirs[i].clone()).into(), params)?;
        adamw.add_group(vec![theirs[2].clone()], group)?;
        for step in 2..5 {
            let gradients = || shapes.map(|dims| random(step, dims, DType::F32, device));
            muon.step(&store(ours.iter().zip(gradients())))?;
            adamw.step(&store(theirs.iter().zip(gradients())))?;
        }
        assert_eq!(
            [0, 1, 2, 3].map(|i| values(&ours[i]) == values(&theirs[i])),
            [true, true, true, false]
        );
    }
    Ok(())
}

#[test]
fn a_gradient_of_zeros_only_decays_a_matrix() -> Result<()> {
    for device in devices() {
        let weight = var(&Tensor::ones((3, 9), DType::F32, device)?);
        let mut optimizer = Muon::new(
            vec![weight.clone()],
            ParamsMuon::new(0.5).with_weight_decay(0.5),
        )?;
        optimizer.step(&store([(&weight, weight.zeros_like()?)]))?;
        assert_eq!(values(&weight), [0.75; 27]);
    }
    Ok(())
}

#[test]
fn bad_settings_are_named() -> Result<()> {
    type Change = fn(&mut ParamsMuon);
    let changes: [(Change, &str); 6] = [
        (|params| params.momentum = 1.0, "momentum"),
        (|params| params.lr = f64::NAN, "lr"),
        (|params| params.eps = 0.0, "eps"),
        (|params| params.ns_steps = 100, "ns_steps"),
        (
            |params| params.ns_coefficients[2] = f64::INFINITY,
            "ns_coefficients",
        ),
        (|params| params.adamw_betas.1 = -0.1, "beta2"),
    ];
    for (change, name) in changes {
        let mut params = ParamsMuon::new(0.1);
        change(&mut params);
        assert_error(Muon::new(Vec::new(), params), &["Muon", name]);
    }
    assert_error(
        MomentumSGD::new(Vec::new(), ParamsSGD::new(0.1).with_momentum(-0.1)),
        &["MomentumSGD", "momentum"],
    );
    let mut optimizer = MomentumSGD::new(Vec::new(), ParamsSGD::new(0.1))?;
    assert_error(
        optimizer.add_group(Vec::new(), ParamGroup::new().with_betas(0.9, 0.99)),
        &["no setting of AdamW's"],
    );
    Ok(())
}
