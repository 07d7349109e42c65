//! What a call puts on the GPU's stream. While a stream is captured, waiting for it is an error.

use std::cell::RefCell;

use candle_core::cuda::cudarc::driver::sys;
use candle_core::{DType, Device, Result, Tensor};
use candle_fused::optim::{AdamWOptions, LossScale};
use candle_fused::{AdamW, Linear, Lora, Module, Optimizer, checkpoint, loss, ops, rotary_emb};
use candle_fused::{
    GeluOptions, GroupedLinearOptions, MoeConfig, VarBuilder, backward, forward, moe,
};

use crate::attention::case::Spec;
use crate::environment::rerun;
use crate::gemm::case::ends_of;
use crate::optim::var;
use crate::support::{KERNEL_DTYPES, random, variable};

/// The kernels that `work` launches, without waiting for any.
fn launches<T>(device: &Device, work: impl Fn() -> Result<T>) -> usize {
    // The first call loads modules.
    drop(work().unwrap());
    let stream = device.as_cuda_device().unwrap().cuda_stream().cu_stream();
    let (mut graph, mut count) = (std::ptr::null_mut(), 0);
    // SAFETY: the graph is only inspected, so the memory that it names is never used.
    unsafe {
        sys::cuStreamBeginCapture_v2(
            stream,
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        )
        .result()
        .unwrap();
        let outcome = work().map(drop);
        let ended = sys::cuStreamEndCapture(stream, &mut graph).result();
        outcome.unwrap();
        ended.unwrap();
        sys::cuGraphGetNodes(graph, std::ptr::null_mut(), &mut count)
            .result()
            .unwrap();
        let mut nodes = vec![std::ptr::null_mut(); count];
        sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)
            .result()
            .unwrap();
        let mut kernels = 0;
        for node in nodes {
            let mut kind = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
            sys::cuGraphNodeGetType(node, &mut kind).result().unwrap();
            kernels += usize::from(kind == sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL);
            if kind == sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY {
                let mut copy = std::mem::MaybeUninit::zeroed();
                sys::cuGraphMemcpyNodeGetParams(node, copy.as_mut_ptr())
                    .result()
                    .unwrap();
                assert_ne!(
                    copy.assume_init().dstMemoryType,
                    sys::CUmemorytype::CU_MEMORYTYPE_HOST
                );
            }
        }
        sys::cuGraphDestroy(graph).result().unwrap();
        kernels
    }
}

/// Alone, because another test's wait for the whole device would break a capture.
#[test]
fn grouped_work_never_waits_for_the_host() {
    rerun(&["streams::launches_do_not_grow_with_the_groups"], &[]);
}

#[test]
#[ignore = "run by grouped_work_never_waits_for_the_host"]
fn launches_do_not_grow_with_the_groups() -> Result<()> {
    let device = &Device::new_cuda(0)?;
    let random = |dims: &[usize]| random(0, dims, DType::BF16, device);
    let (x, options) = (
        random(&[2048, 16]),
        GroupedLinearOptions::new().with_gelu(GeluOptions::new()),
    );
    for groups in [2, 1024] {
        let (weight, bias, ends) = (
            random(&[groups, 16, 16]),
            random(&[groups, 16]),
            ends_of(&vec![2; groups], device),
        );
        let both = || {
            let (y, saved) = forward::grouped_linear(&x, &weight, Some(&bias), &ends, options)?;
            backward::grouped_linear(
                &y,
                &x,
                &weight,
                Some(&bias),
                &ends,
                saved.as_ref(),
                options,
                [true; 3],
            )
        };
        // Three plans, three products, and GELU's derivative.
        assert_eq!(launches(device, both), 7);
    }
    let x = variable(&x);
    let [few, many] = [8, 128].map(|experts| {
        let layer = moe(
            MoeConfig::mixtral(16, 16, experts, 2),
            VarBuilder::zeros(DType::BF16, device),
        )
        .unwrap();
        launches(device, || {
            let output = layer.forward_with_loss(&x)?;
            (output.y.to_dtype(DType::F32)?.sum_all()? + output.balance_loss)?.backward()
        })
    });
    // cuBLAS may split the router's two gradients and its product.
    assert!(few.abs_diff(many) <= 3, "{few} and {many}");
    Ok(())
}

#[test]
fn a_training_step_never_waits_for_the_host() {
    rerun(&["streams::launches_do_not_grow_with_the_variables"], &[]);
}

#[test]
#[ignore = "run by a_training_step_never_waits_for_the_host"]
fn launches_do_not_grow_with_the_variables() -> Result<()> {
    let device = &Device::new_cuda(0)?;
    let guards = AdamWOptions::new()
        .with_max_grad_norm(1.0)
        .with_loss_scale(LossScale::dynamic());
    let optimizer = |variables: &[candle_core::Var], options| {
        AdamW::new_with(variables.to_vec(), Default::default(), options).map(RefCell::new)
    };
    for count in [3, 2000] {
        let variables: Vec<_> = (0..count)
            .map(|i| var(&random(0, 9, KERNEL_DTYPES[i % 3], device)))
            .collect();
        let gradients_for = |optimizer: &RefCell<AdamW>| {
            let loss = optimizer.borrow().scale_loss(&variables[0].sum_all()?)?;
            let mut gradients = loss.backward()?;
            for variable in &variables {
                gradients.insert(variable, variable.ones_like()?);
            }
            Result::Ok(gradients)
        };
        for (options, expected) in [(AdamWOptions::new(), 2), (guards, 3)] {
            let optimizer = optimizer(&variables, options)?;
            let gradients = gradients_for(&optimizer)?;
            let steps = || optimizer.borrow_mut().step(&gradients);
            assert_eq!(launches(device, steps), expected);
        }
        let optimizer = optimizer(&variables, guards)?;
        let gradients = gradients_for(&optimizer)?;
        assert_eq!(
            launches(device, || optimizer
                .borrow_mut()
                .accumulate(&gradients, 0.5)),
            1
        );
    }

    let random = |dims: &[usize]| random(0, dims, DType::BF16, device);
    let (x, table, head) = (
        variable(&random(&[1, 2, 64, 32])),
        random(&[64, 16]),
        variable(&random(&[512, 32])),
    );
    let layer = Linear::new(random(&[32, 32]), Some(variable(&random(&[32]))));
    let (layer, targets) = (
        layer
            .clone()
            .with_lora(Lora::initial(layer.weight(), 8, 1.0)?)?,
        Tensor::arange(0u32, 128, device)?,
    );
    let step = || {
        let layer = layer.clone();
        let hidden = checkpoint(&rotary_emb::rope(&x, &table, &table)?, move |x| {
            layer.forward(x)
        })?
        .reshape((128, 32))?;
        let apart = loss::cross_entropy(&ops::linear(&hidden, &head, None)?, &targets)?
            .to_dtype(DType::F32)?;
        (apart + loss::linear_cross_entropy(&hidden, &head, &targets)?)?.backward()
    };
    assert!(launches(device, step) > 0);
    Ok(())
}

#[test]
fn attention_never_waits_for_the_host() {
    rerun(&["streams::attention_copies_no_view"], &[]);
}

#[test]
#[ignore = "run by attention_never_waits_for_the_host"]
fn attention_copies_no_view() -> Result<()> {
    let device = &Device::new_cuda(0)?;
    let offsets = vec![0, 30, 100];
    let spec = Spec {
        kept: Some(vec![1; 100]),
        offsets: Some([offsets.clone(), offsets]),
        ..Spec::new([1, 100, 100], [2, 2, 24])
    };
    let options = &spec.options(device);
    for dtype in KERNEL_DTYPES {
        let heads_first = random(0, (1, 2, 100, 24), dtype, device).transpose(1, 2)?;
        let qkv = random(0, (1, 100, 6, 24), dtype, device);
        let (q, k) = (&heads_first, &qkv.narrow(2, 2, 2)?);
        let apart = || {
            let (y, lse) = forward::attention(q, k, q, options)?;
            backward::attention(k, q, k, q, &y, &lse, options, [true; 3])
        };
        let packed = || {
            let (y, lse) = forward::attention_qkv(&qkv, 2, 2, options)?;
            backward::attention_qkv(q, &qkv, &y, &lse, 2, 2, options)
        };
        // Two plans, the rows' statistics and three passes.
        assert_eq!([launches(device, apart), launches(device, packed)], [6; 2]);
    }
    Ok(())
}

#[test]
fn sublayers_never_wait_for_the_host() {
    rerun(&["streams::the_engine_launches_nothing_for_a_stack"], &[]);
}

#[test]
#[ignore = "run by sublayers_never_wait_for_the_host"]
fn the_engine_launches_nothing_for_a_stack() -> Result<()> {
    use crate::sublayer::case::{Case, LLAMA, Spec};

    let device = &Device::new_cuda(0)?;
    let count = |layers, backward: fn(&Tensor) -> Result<_>| {
        let case = Case::new(Spec { layers, ..LLAMA }, DType::BF16, DType::BF16, device);
        launches(device, || backward(&case.stacked()?))
    };
    let spared = |layers| count(layers, Tensor::backward) - count(layers, candle_fused::gradients);
    // One for the input, and one for each of a layer's nine weights. This crate's engine has none.
    let expected = if cfg!(patched) { [0, 0] } else { [10, 28] };
    assert_eq!([spared(1), spared(3)], expected);
    Ok(())
}
