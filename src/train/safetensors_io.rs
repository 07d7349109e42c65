//! Reads safetensors a tensor at a time, and replaces files atomically. Errors name the file.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use candle_core::{DType, Device, Error, Result, Tensor};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::de::DeserializeOwned;

use crate::backend::lock;
use crate::kernels::elementwise_loss::mse;

pub(crate) fn fail_on<T>(path: &Path, cause: impl Display) -> Result<T> {
    Err(Error::Msg(format!("{} {cause}", path.display())).bt())
}

fn reading<T>(path: &Path, outcome: io::Result<T>) -> Result<T> {
    outcome.or_else(|error| fail_on(path, format!("cannot be read: {error}")))
}

pub(crate) fn writing<T>(path: &Path, outcome: io::Result<T>) -> Result<T> {
    outcome.or_else(|error| fail_on(path, format!("cannot be written: {error}")))
}

/// An open file. Unlike a memory map, it is safe when someone else changes the file.
pub(crate) struct TensorFile {
    path: PathBuf,
    file: Mutex<File>,
    data_start: u64,
    tensors: BTreeMap<String, TensorInfo>,
    metadata: HashMap<String, String>,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        /// The format's own limit.
        const LONGEST_HEADER: u64 = 100_000_000;

        let mut file = reading(path, File::open(path))?;
        let len = reading(path, file.metadata())?.len();
        let needs = |bytes: u64| match len < bytes {
            true => fail_on(
                path,
                format!("is truncated: it has {len} bytes, and needs at least {bytes}"),
            ),
            false => Ok(bytes),
        };
        let mut prefix = [0; 8];
        needs(8)?;
        reading(path, file.read_exact(&mut prefix))?;
        let header_len = u64::from_le_bytes(prefix);
        if header_len > LONGEST_HEADER {
            return fail_on(path, "is not a safetensors file");
        }
        let (data_start, mut header) = (needs(8 + header_len)?, vec![0; header_len as usize]);
        reading(path, file.read_exact(&mut header))?;
        let header: Metadata = serde_json::from_slice(&header)
            .or_else(|error| fail_on(path, format!("is not a safetensors file: {error}")))?;
        if needs(data_start.saturating_add(header.data_len() as u64))? != len {
            return fail_on(path, "is damaged: it goes on after its last tensor");
        }
        Ok(Self {
            path: path.into(),
            file: Mutex::new(file),
            data_start,
            tensors: header
                .tensors()
                .into_iter()
                .map(|(name, info)| (name, info.clone()))
                .collect(),
            metadata: header.metadata().clone().unwrap_or_default(),
        })
    }

    /// An error whose `cause` follows the file's name.
    pub fn fail<T>(&self, cause: impl Display) -> Result<T> {
        fail_on(&self.path, cause)
    }

    pub fn metadata(&self) -> &HashMap<String, String> {
        &self.metadata
    }

    /// In order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn dims(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|info| &info.shape[..])
    }

    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        self.tensors.get(name).map(|info| info.dtype)
    }

    /// Part of a tensor's bytes, cut off at their end.
    pub fn bytes(&self, name: &str, part: Range<usize>) -> Result<Vec<u8>> {
        let (start, end) = self.info(name)?.data_offsets;
        let [from, to] = [part.start, part.end].map(|at| start + at.min(end - start));
        let (mut bytes, mut file) = (vec![0; to - from], lock(&self.file));
        reading(
            &self.path,
            file.seek(SeekFrom::Start(self.data_start + from as u64)),
        )?;
        reading(&self.path, file.read_exact(&mut bytes))?;
        Ok(bytes)
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.tensors
            .get(name)
            .map_or_else(|| self.fail(format!("has no {name}")), Ok)
    }

    pub fn candle_dtype(&self, name: &str) -> Result<DType> {
        let dtype = self.info(name)?.dtype;
        DType::try_from(dtype)
            .or_else(|_| self.fail(format!("has {name} as {dtype}, which candle lacks")))
    }

    pub fn read(&self, name: &str, device: &Device) -> Result<Tensor> {
        let (
            TensorInfo {
                shape,
                data_offsets: (start, end),
                ..
            },
            dtype,
        ) = (self.info(name)?, self.candle_dtype(name)?);
        if start == end {
            return Tensor::zeros(&shape[..], dtype, device);
        }
        Tensor::from_raw_buffer(&self.bytes(name, 0..usize::MAX)?, dtype, shape, device)
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = reading(path, fs::read(path))?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(text)
        .or_else(|error| fail_on(path, format!("is not as expected: {error}")))
}

/// Has `write` fill a file beside `path`, which takes its place once it is on the disk.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let attempt = || {
        // Through a link, not over it.
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let folder = path
            .parent()
            .filter(|folder| *folder != Path::new(""))
            .unwrap_or(Path::new("."));
        let draft = tempfile::Builder::new()
            .make_in(folder, |path| File::create_new(path))?
            .into_temp_path();
        let permissions = fs::metadata(&path)
            .or_else(|_| fs::metadata(&draft))?
            .permissions();
        write(&draft)?;
        File::options().write(true).open(&draft)?.sync_all()?;
        fs::set_permissions(&draft, permissions)?;
        // Unlike tempfile's `persist`, this also replaces a file that is open on Windows, as the source of a merge is.
        fs::rename(&draft, &path)?;
        draft.keep()?;
        // Makes the new name last too, where a folder can be opened.
        drop(File::open(folder).and_then(|folder| folder.sync_all()));
        Ok(())
    };
    writing(path, attempt())
}

/// A run that has diverged must not replace what it saved before.
pub(crate) fn check_finite(path: &Path, name: &str, tensor: &Tensor) -> Result<()> {
    if !matches!(
        tensor.dtype(),
        DType::F16 | DType::BF16 | DType::F32 | DType::F64
    ) || tensor.elem_count() == 0
    {
        return Ok(());
    }
    // The difference of a value from itself is NaN unless it is finite.
    let values = tensor.detach();
    let sum = mse(&values, &values)?.to_device(&Device::Cpu)?;
    match sum.to_dtype(DType::F64)?.to_scalar::<f64>()?.is_nan() {
        true => fail_on(path, format!("was not written: {name} is not finite")),
        false => Ok(()),
    }
}

pub(crate) fn write_tensors(
    path: &Path,
    mut tensors: Vec<(String, Tensor)>,
    metadata: HashMap<String, String>,
) -> Result<()> {
    // The writer panics where candle fails to fetch a tensor.
    for (_, tensor) in &mut tensors {
        tensor.device().synchronize()?;
        if tensor.elem_count() == 0 {
            *tensor = Tensor::zeros(tensor.shape(), tensor.dtype(), &Device::Cpu)?;
        }
    }
    replace(path, |draft| {
        safetensors::serialize_to_file(tensors, Some(metadata), draft).map_err(io::Error::other)
    })
}
