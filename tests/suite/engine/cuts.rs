//! A gradient is passed on, or `backward()` says what stopped it.

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{
    CpuStorage, CustomOp1, DType, Device, Layout, Module, Result, Shape, Tensor, Var,
};
use candle_fused::{Optimizer, SGD, no_grad};

use crate::support::{assert_close, assert_error, gradient, own_devices, tensor, variable};

fn pair(device: &Device) -> Tensor {
    variable(&tensor(&[1.0, 2.0], (1, 2), DType::F32, device))
}

#[test]
fn an_op_without_a_backward_pass_is_named() -> Result<()> {
    for device in &own_devices() {
        let x = pair(device);
        let y = candle_nn::ops::softmax_last_dim(&x)?;
        for loss in [
            y.clone(),
            (y.t()?.sqr()?.t()? + &x)?,
            candle_fused::ops::silu(&y)?,
        ] {
            assert_error(loss.backward(), &["`softmax-last-dim`", "no backward pass"]);
        }
        let detached = [
            y.detach(),
            no_grad(|| candle_nn::ops::softmax_last_dim(&x))?,
        ];
        for y in detached {
            assert_close(&gradient(&(y + &x)?, &x), &[1.0, 1.0], 0.0);
        }
        // Indices need no gradient.
        assert_close(
            &gradient(&x.sort_last_dim(false)?.0.narrow(1, 0, 1)?, &x),
            &[0.0, 1.0],
            0.0,
        );
    }
    Ok(())
}

#[test]
fn a_write_in_place_is_named() -> Result<()> {
    type Write = fn(&Tensor, &Tensor, &Tensor) -> Result<()>;
    let writes: [(&str, Write); 3] = [
        ("`slice_set`", |to, from, _| to.slice_set(from, 0, 0)),
        ("`scatter_set`", |to, from, ids| {
            to.scatter_set(ids, from, 0)
        }),
        ("`scatter_add_set`", |to, from, ids| {
            to.scatter_add_set(ids, from, 0)
        }),
    ];
    for device in &own_devices() {
        let (x, ids) = (pair(device), Tensor::zeros((1, 2), DType::U32, device)?);
        for (name, write) in writes {
            let buffer = Tensor::zeros((2, 2), DType::F32, device)?;
            let earlier_view = buffer.narrow(0, 0, 1)?;
            write(&buffer, &x.detach(), &ids)?;
            no_grad(|| write(&buffer, &x, &ids))?;
            assert!(!buffer.track_op());

            write(&buffer, &x, &ids)?;
            assert_error(buffer.sum_all()?.backward(), &[name]);
            assert_error((&earlier_view + &x)?.backward(), &[name]);
            assert_close(
                &gradient(&(earlier_view.detach() + &x)?, &x),
                &[1.0, 1.0],
                0.0,
            );

            let activation = (&x * 2.0)?;
            write(&activation, &x.ones_like()?, &ids)?;
            assert_error((activation + &x)?.backward(), &[name]);
        }
        let constant = x.ones_like()?;
        let (product, sum) = ((&x * &constant)?, (&x + &constant)?);
        constant.zero_set()?;
        assert_error(product.backward(), &["const_set has changed"]);
        assert_close(&gradient(&sum, &x), &[1.0, 1.0], 0.0);
    }
    Ok(())
}

#[test]
fn a_quantised_product_passes_the_gradient_to_its_input() -> Result<()> {
    // scripts/cuda-env.sh builds candle without its quantised kernels.
    let device = &Device::Cpu;
    // Each output takes the next input, so that a missing transpose shows.
    let weight = (Tensor::eye(256, DType::F32, &Device::Cpu)?.roll(1, 1)? * 127.0)?;
    let layer = QMatMul::from_qtensor(QTensor::quantize_onto(&weight, GgmlDType::Q8_0, device)?)?;
    let x = variable(&Tensor::ones((2, 1, 256), DType::F32, device)?);
    let dx = gradient(&(layer.forward(&x)? + &x)?.narrow(2, 0, 2)?, &x);
    assert_close(
        &dx.narrow(2, 0, 4)?,
        &[1.0, 128.0, 127.0, 0.0].repeat(2),
        0.0,
    );
    Ok(())
}

#[test]
fn a_node_from_before_an_update_is_an_error() -> Result<()> {
    for device in &own_devices() {
        let weight = Var::from_tensor(&pair(device))?;
        let mut optimizer = SGD::new(vec![weight.clone()], 0.25)?;
        let (joined, view) = (
            Tensor::cat(&[weight.as_tensor(); 2], 0)?,
            weight.t()?.unsqueeze(0)?,
        );
        optimizer.step(&joined.sum_all()?.backward()?)?;
        assert_error(
            joined.sum_all()?.backward(),
            &["has changed a tensor of shape [1, 2]"],
        );
        assert_close(&gradient(&view.sqr()?, &weight), &[1.0, 3.0], 0.0);

        let square = view.sqr()?;
        weight.set(&weight.zeros_like()?)?;
        assert_error(square.backward(), &["Var::set has changed"]);
    }
    Ok(())
}

#[test]
fn no_grad_covers_candles_own_ops() -> Result<()> {
    for device in &own_devices() {
        for x in [pair(device), variable(&pair(device).to_dtype(DType::F64)?)] {
            let results = || {
                [
                    x.exp(),
                    x.t(),
                    &x + &x,
                    x.sum(1),
                    x.matmul(&x.t()?),
                    Tensor::cat(&[&x, &x], 0),
                ]
                .into_iter()
                .collect::<Result<Vec<_>>>()
            };
            assert!(no_grad(results)?.iter().all(|y| !y.track_op()));
            assert!(results()?.iter().all(Tensor::track_op));
            let y = x.sqr()?;
            assert_close(&no_grad(|| gradient(&y, &x)), &[2.0, 4.0], 0.0);
        }
    }
    Ok(())
}

/// Another crate's op, whose backward pass reads its input and its output.
struct Cube {
    is_faulty: bool,
}

impl CustomOp1 for Cube {
    fn name(&self) -> &'static str {
        "cube"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let cubes = x.as_slice::<f32>()?.iter().map(|x| x.powi(3)).collect();
        Ok((CpuStorage::F32(cubes), layout.shape().clone()))
    }

    fn bwd(&self, x: &Tensor, y: &Tensor, dy: &Tensor) -> Result<Option<Tensor>> {
        assert!(dy.is_contiguous());
        let dx = (((y / x)? * 3.0)? * dy)?;
        if self.is_faulty {
            dx.sum_all().map(Some)
        } else {
            Ok(Some(dx))
        }
    }
}

#[test]
fn another_crates_op_keeps_its_values_and_is_checked() -> Result<()> {
    let x = pair(&Device::Cpu);
    let loss = |is_faulty| ((&x + 1.0)?.apply_op1(Cube { is_faulty })? + 1.0)?.sum_all();
    assert_close(&gradient(&loss(false)?, &x), &[12.0, 27.0], 0.0);
    assert_error(loss(true)?.backward(), &["cube", "must give F32 [1, 2]"]);
    Ok(())
}

/// Another crate's op, whose thread runs a task of the pool while it waits.
struct Waits<'a>(&'a (dyn Fn() + Sync));

impl CustomOp1 for Waits<'_> {
    fn name(&self) -> &'static str {
        "waits"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        rayon::scope(|scope| scope.spawn(|_| self.0()));
        Ok((x.clone(), layout.shape().clone()))
    }
}

#[test]
fn a_task_stolen_in_a_custom_op_is_outside_no_grad() -> Result<()> {
    let x = pair(&Device::Cpu);
    let task = || assert!(x.sqr().unwrap().track_op());
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build();
    let run = || no_grad(|| x.apply_op1_no_bwd(&Waits(&task))?.add(&x));
    assert!(!pool.unwrap().install(run)?.track_op());
    Ok(())
}
