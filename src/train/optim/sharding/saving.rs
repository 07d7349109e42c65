//! Writes sharded state as the file of a single process. Rank 0 gathers one tensor at a time, as the writer
//! comes to it, so that neither a GPU nor the host ever holds the whole state.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::HashMap;
use std::io;
use std::path::Path;

use candle_core::{Device, Error, Result, Shape, Tensor};
use safetensors::{Dtype, View};

use super::Shards;
use super::plan::flat;
use crate::train::safetensors_io::replace;
use crate::train::world::World;

/// This rank's part of a tensor of the file.
pub(in crate::train::optim) struct Part {
    pub key: String,
    pub own: Tensor,
    /// With the whole's shape. `None` if every rank has all of it.
    pub shards: Option<(Shards, Shape)>,
}

impl Part {
    fn gather(&self, world: &World) -> Result<Tensor> {
        let Some((shards, shape)) = self
            .shards
            .as_ref()
            .filter(|(_, shape)| shape.elem_count() > 0)
        else {
            return Ok(self.own.clone());
        };
        let (whole, range) = (
            Tensor::zeros(shape, self.own.dtype(), world.device())?,
            shards.range(),
        );
        if !range.is_empty() {
            let own = flat(&self.own, 0..range.len())?.to_device(world.device())?;
            whole.flatten_all()?.slice_set(&own, 0, range.start)?;
        }
        drop(world.start(shards.gather(&whole)?.collect())?);
        Ok(whole)
    }
}

struct Lazy<'a> {
    part: &'a Part,
    fetch: Box<dyn Fn() -> Option<Tensor> + 'a>,
}

impl View for Lazy<'_> {
    fn dtype(&self) -> Dtype {
        self.part.own.dtype().into()
    }

    fn shape(&self) -> &[usize] {
        self.part
            .shards
            .as_ref()
            .map_or(self.part.own.dims(), |(_, shape)| shape.dims())
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let whole = (self.data_len() > 0).then(&self.fetch).flatten();
        whole.map_or(Cow::Borrowed(&[]), |whole| whole.data().into_owned().into())
    }

    fn data_len(&self) -> usize {
        self.shape().iter().product::<usize>() * self.part.own.dtype().size_in_bytes()
    }
}

pub(in crate::train::optim) fn write(
    world: &World,
    path: &Path,
    mut parts: Vec<Part>,
    metadata: HashMap<String, String>,
) -> Result<()> {
    parts.sort_by(|a, b| a.key.cmp(&b.key));
    let answer = |number: usize| match parts.get(number) {
        Some(part) => part.gather(world).map(drop),
        None => Err(Error::msg("the ranks save different variables")),
    };
    world.lead(
        "saving",
        |leader| {
            // The writer cannot be told of an error, so it goes on with nothing, and its file is dropped.
            let failure = &OnceCell::new();
            let tensors = parts.iter().enumerate().map(|(number, part)| {
                let fetch = Box::new(move || {
                    let whole =
                        leader.request(number, || part.gather(world)?.to_device(&Device::Cpu));
                    whole.map_err(|error| failure.set(error.to_string())).ok()
                });
                (&part.key, Lazy { part, fetch })
            });
            replace(path, |draft| {
                safetensors::serialize_to_file(tensors, Some(metadata), draft)
                    .map_err(io::Error::other)?;
                failure
                    .get()
                    .map_or(Ok(()), |cause| Err(io::Error::other(cause.clone())))
            })
        },
        answer,
    )
}
