//! States a convolution to cuDNN, and chooses its engine.

use candle_core::DType;
use candle_core::cuda::cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t::*, cudnnBackendAttributeType_t::*,
    cudnnBackendDescriptorType_t::*,
};

use super::descriptor::{Descriptor, Outcome};
use super::{Convolution, Pass, Problem};
use crate::backend::cuda::PACK_BYTES;

/// An engine that wants a larger workspace is passed over.
const MOST_WORKSPACE: usize = 256 << 20;

/// Its tensors are numbered from 1: `x`, the filter and `y`.
fn operation(problem: &Problem) -> Outcome<(Descriptor, Vec<Descriptor>)> {
    use sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT, CUDNN_DATA_HALF};
    let Convolution {
        pass,
        shapes,
        padding,
        stride,
        dilation,
        accumulates,
    } = problem.convolution;
    let dtype = match problem.dtype {
        DType::F16 => CUDNN_DATA_HALF,
        DType::BF16 => CUDNN_DATA_BFLOAT16,
        _ => CUDNN_DATA_FLOAT,
    };
    let tensor = |(id, dims @ [_, channels, height, width]): (usize, [usize; 4])| {
        Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .with(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[dtype])?
            .with_numbers(CUDNN_ATTR_TENSOR_DIMENSIONS, dims)?
            .with_numbers(
                CUDNN_ATTR_TENSOR_STRIDES,
                [height * width * channels, 1, width * channels, channels],
            )?
            .with_numbers(CUDNN_ATTR_TENSOR_UNIQUE_ID, [id])?
            .with_numbers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, [PACK_BYTES])?
            .finalized()
    };
    let mut parts = (1..).zip(shapes).map(tensor).collect::<Outcome<Vec<_>>>()?;
    let mode = sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
    let geometry = Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
        .with(
            CUDNN_ATTR_CONVOLUTION_COMP_TYPE,
            CUDNN_TYPE_DATA_TYPE,
            &[CUDNN_DATA_FLOAT],
        )?
        .with(
            CUDNN_ATTR_CONVOLUTION_CONV_MODE,
            CUDNN_TYPE_CONVOLUTION_MODE,
            &[mode],
        )?
        .with_numbers(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, [2])?
        .with_numbers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, padding)?
        .with_numbers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, padding)?
        .with_numbers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, stride)?
        .with_numbers(CUDNN_ATTR_CONVOLUTION_DILATIONS, dilation)?;
    parts.push(geometry.finalized()?);
    let (kind, [alpha, beta, names @ ..]) = match pass {
        Pass::Fprop => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
            ],
        ),
        Pass::Dgrad => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
            ],
        ),
        Pass::Wgrad => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
            ],
        ),
    };
    let mut operation = Descriptor::new(kind)?;
    for (name, part) in names.into_iter().zip(&parts) {
        operation = operation.with_part(name, part)?;
    }
    let operation = operation.with(alpha, CUDNN_TYPE_FLOAT, &[1f32])?;
    let operation = operation.with(beta, CUDNN_TYPE_FLOAT, &[f32::from(accumulates)])?;
    Ok((operation.finalized()?, parts))
}

/// Transforms would spread a NaN and lose precision, and compiling at run time takes seconds.
fn is_acceptable(config: &Descriptor, problem: &Problem) -> Outcome<bool> {
    use sys::cudnnBackendBehaviorNote_t::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as COMPILES;
    use sys::cudnnBackendNumericalNote_t::*;
    const REFUSED: [u32; 7] = [
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC as u32,
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION as u32,
        CUDNN_NUMERICAL_NOTE_FFT as u32,
        CUDNN_NUMERICAL_NOTE_WINOGRAD as u32,
        CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4 as u32,
        CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6 as u32,
        CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13 as u32,
    ];
    const ROUNDS_F32: [u32; 2] = [
        CUDNN_NUMERICAL_NOTE_TENSOR_CORE as u32,
        CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS as u32,
    ];
    let engines = config.parts(
        CUDNN_ATTR_ENGINECFG_ENGINE,
        CUDNN_BACKEND_ENGINE_DESCRIPTOR,
        1,
    )?;
    let Some(engine) = engines.first() else {
        return Ok(false);
    };
    let numerics = engine.read(
        CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
        CUDNN_TYPE_NUMERICAL_NOTE,
        vec![0u32; 32],
    )?;
    let behaviour = engine.read(
        CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
        CUDNN_TYPE_BEHAVIOR_NOTE,
        vec![0u32; 32],
    )?;
    let is_refused = |note| {
        REFUSED.contains(note) || (!problem.allows_tensor_cores && ROUNDS_F32.contains(note))
    };
    // Other engines round a half-precision result before they add to it.
    let adds_in_f32 = problem.dtype == DType::F32
        || numerics.contains(&(CUDNN_NUMERICAL_NOTE_TENSOR_CORE as u32));
    Ok((adds_in_f32 || !problem.convolution.accumulates)
        && !numerics.iter().any(is_refused)
        && !behaviour.contains(&(COMPILES as u32)))
}

pub(crate) struct Plan {
    pub(super) problem: Problem,
    pub(super) execution: Descriptor,
    pub(super) workspace_bytes: usize,
    /// What `execution` was made from, which is dropped after it.
    _parts: Vec<Descriptor>,
}

impl Plan {
    pub(super) fn new(handle: sys::cudnnHandle_t, problem: &Problem) -> Outcome<Option<Self>> {
        const MOST_CONFIGS: usize = 32;
        let (operation, mut parts) = operation(problem)?;
        let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .with_part(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operation)?
            .with(
                CUDNN_ATTR_OPERATIONGRAPH_HANDLE,
                CUDNN_TYPE_HANDLE,
                &[handle],
            )?
            .finalized()?;
        let heuristic = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
            .with_part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph)?
            .with(
                CUDNN_ATTR_ENGINEHEUR_MODE,
                CUDNN_TYPE_HEUR_MODE,
                &[sys::cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_INSTANT],
            )?
            .finalized()?;
        for config in heuristic.parts(
            CUDNN_ATTR_ENGINEHEUR_RESULTS,
            CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
            MOST_CONFIGS,
        )? {
            if !is_acceptable(&config, problem)? {
                continue;
            }
            let execution = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
                .with(
                    CUDNN_ATTR_EXECUTION_PLAN_HANDLE,
                    CUDNN_TYPE_HANDLE,
                    &[handle],
                )?
                .with_part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &config)?;
            // The heuristic also offers engines that turn out not to take the problem.
            let Ok(execution) = execution.finalized() else {
                continue;
            };
            let bytes = execution.read(
                CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                CUDNN_TYPE_INT64,
                vec![0i64],
            )?;
            let workspace_bytes = bytes.iter().sum::<i64>() as usize;
            if workspace_bytes <= MOST_WORKSPACE {
                parts.splice(0..0, [config, heuristic, graph, operation]);
                return Ok(Some(Self {
                    problem: *problem,
                    execution,
                    workspace_bytes,
                    _parts: parts,
                }));
            }
        }
        Ok(None)
    }
}
