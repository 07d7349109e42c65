//! Times convolutions, pooling, resizing and BatchNorm on the layers of well-known networks. An argument
//! picks the workloads whose names have it. benches/python/conv_peers.py times PyTorch on the same ones.

use candle_core::{DType, Result, Tensor, Var};
use candle_fused::{BatchNormOptions, backward, forward};
use serde_json::json;
use testkit::reference::conv::Conv;
use testkit::reference::pool::Pool::{self, Adaptive, Average, Linear, Max, Nearest};
use testkit::reference::pool::Size::{Of, Times};
use testkit::reference::pool::Sliding;
use testkit::timer::{Contender, Pace, Timer};

/// The kernel and stride, the channels in and out, the input's side, and how often the network has it.
const RESNET_50: [[usize; 6]; 23] = [
    [7, 2, 3, 64, 224, 1],
    [1, 1, 64, 64, 56, 1],
    [3, 1, 64, 64, 56, 3],
    [1, 1, 64, 256, 56, 4],
    [1, 1, 256, 64, 56, 2],
    [1, 1, 256, 128, 56, 1],
    [3, 2, 128, 128, 56, 1],
    [1, 2, 256, 512, 56, 1],
    [1, 1, 128, 512, 28, 4],
    [1, 1, 512, 128, 28, 3],
    [3, 1, 128, 128, 28, 3],
    [1, 1, 512, 256, 28, 1],
    [3, 2, 256, 256, 28, 1],
    [1, 2, 512, 1024, 28, 1],
    [1, 1, 256, 1024, 14, 6],
    [1, 1, 1024, 256, 14, 5],
    [3, 1, 256, 256, 14, 5],
    [1, 1, 1024, 512, 14, 1],
    [3, 2, 512, 512, 14, 1],
    [1, 2, 1024, 2048, 14, 1],
    [1, 1, 512, 2048, 7, 3],
    [1, 1, 2048, 512, 7, 2],
    [3, 1, 512, 512, 7, 2],
];
/// The channels, the side, and how often the network has it.
const CONVNEXT_T: [[usize; 3]; 4] = [[96, 56, 3], [192, 28, 3], [384, 14, 9], [768, 7, 3]];

struct Layer {
    network: &'static str,
    conv: Conv,
    dims: Vec<usize>,
    outputs: usize,
    count: usize,
    /// A network's first layer gives its input no gradient.
    is_first: bool,
}

fn layers() -> Vec<Layer> {
    let layer = |network, conv, dims: &[usize], outputs, is_first| Layer {
        network,
        conv,
        dims: dims.to_vec(),
        outputs,
        count: 1,
        is_first,
    };
    let resnet = RESNET_50.map(|[kernel, stride, inputs, outputs, side, count]| Layer {
        count,
        ..layer(
            "ResNet-50",
            Conv::square(kernel, stride, kernel / 2),
            &[64, inputs, side, side],
            outputs,
            inputs == 3,
        )
    });
    let convnext = CONVNEXT_T.map(|[channels, side, count]| Layer {
        count,
        ..layer(
            "ConvNeXt-T",
            Conv::square(7, 1, 3).depthwise(),
            &[16, channels, side, side],
            channels,
            false,
        )
    });
    let others = [
        layer(
            "ViT-B/16",
            Conv::square(16, 16, 0),
            &[64, 3, 224, 224],
            768,
            true,
        ),
        layer(
            "Whisper-tiny",
            Conv::line(3, 1, 1),
            &[16, 80, 3000],
            384,
            true,
        ),
        layer(
            "Whisper-tiny",
            Conv::line(3, 2, 1),
            &[16, 384, 3000],
            384,
            false,
        ),
        layer(
            "U-Net",
            Conv::square(2, 2, 0).transposed(),
            &[16, 256, 64, 64],
            128,
            false,
        ),
    ];
    resnet.into_iter().chain(convnext).chain(others).collect()
}

/// The larger side of each has about 2^27 elements.
const POOLS: [(&str, Pool, &[usize]); 13] = [
    (
        "max 3/2",
        Max(Sliding::square(3, 2, 1)),
        &[167, 64, 112, 112],
    ),
    (
        "max 3/2 unpadded",
        Max(Sliding::square(3, 2, 0)),
        &[161, 64, 114, 114],
    ),
    (
        "max 2/2",
        Max(Sliding::square(2, 2, 0)),
        &[42, 64, 224, 224],
    ),
    ("max 2/2", Max(Sliding::square(2, 2, 0)), &[64, 512, 4096]),
    (
        "average 2/2",
        Average(Sliding::square(2, 2, 0)),
        &[167, 256, 56, 56],
    ),
    (
        "average 3/1",
        Average(Sliding::square(3, 1, 1)),
        &[380, 288, 35, 35],
    ),
    (
        "average 2/2",
        Average(Sliding::square(2, 2, 0)),
        &[64, 512, 4096],
    ),
    ("adaptive to 1", Adaptive([1, 1]), &[1336, 2048, 7, 7]),
    ("adaptive to 6", Adaptive([6, 6]), &[64, 512, 64, 64]),
    (
        "nearest x 2",
        Nearest(Times([2.0, 2.0])),
        &[32, 256, 64, 64],
    ),
    (
        "linear x 2",
        Linear(Times([2.0, 2.0]), false),
        &[32, 256, 64, 64],
    ),
    (
        "linear to 224",
        Linear(Of([224, 224]), false),
        &[298, 3, 375, 400],
    ),
    (
        "linear x 2",
        Linear(Times([2.0, 2.0]), false),
        &[64, 512, 2048],
    ),
];

const SMALL_PLANES: [[usize; 4]; 2] = [[668, 1024, 14, 14], [1336, 2048, 7, 7]];

struct Bench {
    timer: Timer,
    dtype: DType,
    /// The CPU takes this fraction of each batch.
    share: usize,
}

impl Bench {
    fn dims(&self, dims: &[usize]) -> Vec<usize> {
        [&[dims[0].div_ceil(self.share)], &dims[1..]].concat()
    }

    fn name(&self, [family, what]: [&str; 2], dims: &[usize]) -> String {
        let shape = Vec::from_iter(dims.iter().map(usize::to_string)).join("x");
        [family, self.dtype.as_str(), &shape, what].join(", ")
    }

    fn random(&self, dims: &[usize]) -> Result<Tensor> {
        Tensor::randn(0f32, 1.0, dims, &self.timer.device)?.to_dtype(self.dtype)
    }

    fn convolution(&mut self, layer: &Layer) -> Result<()> {
        let (conv, outputs, dims) = (layer.conv, layer.outputs, self.dims(&layer.dims));
        let what = format!("{}/{} to {outputs}", conv.kernel[1], conv.stride[1]);
        let name = self.name([&format!("conv {}", layer.network), &what], &dims);
        if !self.timer.wants(&name) {
            return Ok(());
        }
        let weight = self.random(&conv.weight_dims(dims[1], outputs))?;
        let bias = (layer.network != "ResNet-50")
            .then(|| self.random(&[outputs]))
            .transpose()?;
        let arguments = Vec::from_iter([self.random(&dims)?, weight].into_iter().chain(bias));
        let dy = self.random(conv.apply(&arguments)?.dims())?;
        let mut leaves = arguments.clone();
        for leaf in &mut leaves[usize::from(layer.is_first)..] {
            *leaf = Var::from_tensor(leaf)?.into_inner();
        }
        let windows = if conv.transposed { &arguments[0] } else { &dy };
        let products = windows.elem_count() * arguments[1].get(0)?.elem_count();
        let facts = json!({
            "flops": 2 * products * (3 - usize::from(layer.is_first)),
            "count": layer.count,
            "shapes": Vec::from_iter(arguments.iter().map(Tensor::dims)),
            "stride": conv.stride[1],
            "padding": conv.padding[1],
            "groups": conv.groups_of(dims[1]),
            "transposed": conv.transposed,
            "is_first": layer.is_first,
        });
        let needs_grad = [!layer.is_first, true, true];
        let contenders = [
            Contender::new("fused", "forward", || conv.apply(&arguments)),
            Contender::new("fused", "both", || {
                Ok((
                    conv.apply(&arguments)?,
                    conv.backward(&dy, &arguments, &needs_grad)?,
                ))
            }),
            Contender::new("fused", "graph", || conv.apply(&leaves)?.backward()),
        ];
        self.timer.measure(&name, facts, &contenders)
    }

    fn pool(&mut self, (what, pool, dims): (&str, Pool, &[usize])) -> Result<()> {
        let (axes, dims) = (dims.len() - 2, self.dims(dims));
        let name = self.name(["pool", what], &dims);
        if !self.timer.wants(&name) {
            return Ok(());
        }
        let x = self.random(&dims)?;
        let dy = self.random(pool.apply(axes, &x)?.dims())?;
        let [of_x, of_y] = [&x, &dy].map(|t| t.elem_count() * self.dtype.size_in_bytes());
        let facts = |bytes: usize| json!({"bytes": bytes, "shapes": [x.dims(), dy.dims()]});
        let forward = Contender::new("fused", "forward", || pool.apply(axes, &x));
        self.timer.measure(&name, facts(of_x + of_y), &[forward])?;
        // Only a maximum's gradient reads `x`.
        let bytes = (1 + usize::from(matches!(pool, Max(_)))) * of_x + of_y;
        let backward = Contender::new("fused", "backward", || pool.backward(axes, &dy, &x));
        self.timer.measure(&name, facts(bytes), &[backward])
    }

    fn batch_norm(&mut self, dims: [usize; 4]) -> Result<()> {
        let name = self.name(["norm", "batch_norm"], &dims);
        if !self.timer.wants(&name) {
            return Ok(());
        }
        let (x, dy, weight) = (
            self.random(&dims)?,
            self.random(&dims)?,
            self.random(&dims[1..2])?,
        );
        let stat = || Tensor::ones(dims[1], DType::F32, x.device());
        let (mean, variance, weight) = (stat()?, stat()?, Some(&weight));
        let options = BatchNormOptions::new(1e-5, true);
        let forward = || forward::batch_norm(&x, Some((&mean, &variance)), weight, weight, options);
        let (_, stats) = forward()?;
        let backward = || backward::batch_norm(&dy, &x, weight, weight, &stats, options, [true; 3]);
        let facts = |tensors: usize| json!({"bytes": tensors * x.elem_count() * self.dtype.size_in_bytes()});
        self.timer.measure(
            &name,
            facts(2),
            &[Contender::new("fused", "forward", forward)],
        )?;
        self.timer.measure(
            &name,
            facts(3),
            &[Contender::new("fused", "backward", backward)],
        )
    }

    fn copy(&mut self) -> Result<()> {
        let dims = self.dims(&[128, 1 << 20]);
        let name = self.name(["pool", "copy"], &dims);
        if !self.timer.wants(&name) {
            return Ok(());
        }
        let x = self.random(&dims)?;
        let facts = json!({"bytes": 2 * x.elem_count() * self.dtype.size_in_bytes()});
        self.timer.measure(
            &name,
            facts,
            &[Contender::new("stock", "forward", || x.copy())],
        )
    }
}

fn main() -> anyhow::Result<()> {
    let timer = testkit::timer!(Pace::Bursts);
    let (dtype, share) = if timer.device.is_cuda() {
        (DType::BF16, 1)
    } else {
        (DType::F32, 8)
    };

    let mut bench = Bench {
        timer,
        dtype,
        share,
    };
    layers()
        .iter()
        .try_for_each(|layer| bench.convolution(layer))?;
    bench.timer.pace = Pace::Steady;
    bench.copy()?;
    POOLS.into_iter().try_for_each(|pool| bench.pool(pool))?;
    // The CPU's are among the single operators' shapes.
    if bench.timer.device.is_cuda() {
        SMALL_PLANES
            .into_iter()
            .try_for_each(|dims| bench.batch_norm(dims))?;
    }
    Ok(bench.timer.finish()?)
}
