//! Recognises four-bit and integer weights by their names and types, and checks that their
//! tensors agree with each other.

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use wavetile::{
    Format,
    quant::{Block, Scheme},
};

use super::QuantizedWeight;
use crate::{
    checkpoint::Model,
    file::Tensor,
    scales::{Grouping, Scales, scale_format, split_name, suffix},
};

/// gpt-oss gives the bytes of each MX block an axis of their own.
const BLOCK_BYTES: usize = 16;

/// Whether such a name is used only for packed codes, whether or not wavetile reads their layout.
pub fn is_packed_name(name: &str) -> bool {
    matches!(split_name(name).1, "weight_packed" | "qweight")
}

/// Looks for the tensors of the weight `name`, each of which is `name` and a suffix.
struct Search<'a> {
    name: &'a str,
    codes: &'a Tensor,
    model: &'a Model,
}

impl QuantizedWeight {
    /// The four-bit or integer weight whose codes are `codes`. Returns `None` if `codes` is not in
    /// a known layout. Fails if the weight's other tensors do not match the codes.
    pub fn find(codes: &Tensor, model: &Model) -> Result<Option<Self>> {
        let packed = (codes.name.strip_suffix(suffix::PACKED)).filter(|it| it.ends_with("weight"));
        let blocks = (codes.name.strip_suffix(suffix::BLOCKS))
            .filter(|_| matches!(codes.shape[..], [.., _, _, BLOCK_BYTES]));
        let search = Search {
            name: packed.or(blocks).unwrap_or(&codes.name),
            codes,
            model,
        };
        let scales = search.part(suffix::SCALE).map(|scales| scales.dtype);
        let is_nv = scales == Some(Dtype::F8_E4M3) || search.part(suffix::MULTIPLIER).is_some();
        let weight = match codes.dtype {
            Dtype::F4 if scales.is_some() => search.e2m1(codes.shape.clone(), suffix::SCALE),
            Dtype::U8 if blocks.is_some() => search.gpt_oss(),
            Dtype::U8 if packed.is_some() || is_nv => search.e2m1_in_bytes(),
            Dtype::I32 if packed.is_some() => search.integers_in_words(),
            // Some programs pack two codes into each I8, so only a config can tell.
            Dtype::I8 if scales.is_some() && !model.stated.integers.is_empty() => {
                search.integers(codes.shape.clone(), Format::I8)
            }
            _ => return Ok(None),
        };
        model.marks.block_of(&codes.name)?;
        let weight = weight?;
        search.check_stands_alone()?;
        Ok(Some(weight))
    }
}

impl<'a> Search<'a> {
    fn part(&self, suffix: &str) -> Option<&'a Tensor> {
        self.model.tensors.get(&format!("{}{suffix}", self.name))
    }

    fn needed(&self, suffix: &str) -> Result<&'a Tensor> {
        self.part(suffix).with_context(|| {
            format!(
                "{:?} cannot be read without {:?}, which is missing; if that is in another shard, \
                 put the shard and the index beside this file",
                self.codes.name,
                format!("{}{suffix}", self.name)
            )
        })
    }

    fn check_stands_alone(&self) -> Result<()> {
        let (name, codes, all) = (self.name, &self.codes.name, &self.model.tensors);
        ensure!(
            name == codes || !all.contains_key(name),
            "both {name:?} and {codes:?} hold this weight; remove the stale one"
        );
        // ModelOpt's AWQ and SmoothQuant move a factor from the weight into the layer's input.
        let factor = format!("{}pre_quant_scale", split_name(name).0);
        ensure!(
            !all.contains_key(&factor),
            "{codes:?} has {factor:?} beside its scales, which is an unsupported layout"
        );
        Ok(())
    }

    /// Refuses a tensor that the weight's layout has no use for.
    fn refuse(&self, suffixes: &[&str]) -> Result<()> {
        match suffixes.iter().find_map(|suffix| self.part(suffix)) {
            Some(Tensor { name, .. }) => bail!(
                "{:?} has {name:?} beside its scales, which is an unsupported layout",
                self.codes.name
            ),
            None => Ok(()),
        }
    }

    fn weight(&self, shape: Vec<usize>, format: Format, scales: Scales) -> QuantizedWeight {
        QuantizedWeight {
            name: self.name.to_owned(),
            shape,
            ..QuantizedWeight::new(self.codes, format, scales)
        }
    }

    /// MXFP4 or NVFP4, as the type of the scales says.
    fn e2m1(&self, shape: Vec<usize>, scales: &str) -> Result<QuantizedWeight> {
        let (tensor, codes) = (self.needed(scales)?, &self.codes.name);
        let (kind, block, format) = match tensor.dtype {
            Dtype::U8 | Dtype::F8_E8M0 => ("MXFP4", Block::MX, Format::E8m0),
            Dtype::F8_E4M3 => ("NVFP4", Block::NV, Format::E4m3),
            dtype => bail!(
                "the scales {:?} of {codes:?} are {dtype}, an unsupported layout; MXFP4 has U8 or \
                 F8_E8M0, and NVFP4 has F8_E4M3",
                tensor.name
            ),
        };
        let expected = block.scale_lengths(&shape);
        ensure!(
            tensor.shape == expected,
            "the scales {:?} have the shape {:?}, but {kind} of the shape {shape:?} needs \
             {expected:?}; the file is damaged, or has an unsupported layout such as fp6",
            tensor.name,
            tensor.shape
        );
        let tensor_scale = match block {
            Block::NV => Some(self.tensor_scale(&shape)?),
            _ => (self.refuse(&[suffix::DIVISOR, suffix::MULTIPLIER])).map(|()| None)?,
        };
        self.refuse(&[suffix::GROUP_INDEX])?;
        let points = self.part(suffix::ZERO_POINT);
        if let Some(points) = points
            && points.read_all()?.iter().any(|&byte| byte != 0)
        {
            self.refuse(&[suffix::ZERO_POINT])?;
        }
        let scales = Scales {
            tensor: tensor.clone(),
            format,
            grouping: Grouping::of(&shape, block),
        };
        Ok(QuantizedWeight {
            tensor_scale,
            others: Vec::from_iter(points.map(|it| it.name.clone())),
            ..self.weight(shape, Format::E2m1, scales)
        })
    }

    /// The name of NVFP4's tensor scale says whether it divides or multiplies.
    fn tensor_scale(&self, shape: &[usize]) -> Result<(Tensor, Scheme)> {
        let suffixes = [suffix::DIVISOR, suffix::MULTIPLIER];
        let [divisor, multiplier] = suffixes.map(|suffix| format!("{}{suffix}", self.name));
        let codes = &self.codes.name;
        let (tensor, scheme) = match suffixes.map(|suffix| self.part(suffix)) {
            [Some(tensor), None] => (tensor, Scheme::NVFP4),
            [None, Some(tensor)] => (tensor, Scheme::NVFP4_MODELOPT),
            [None, None] => bail!(
                "{codes:?} is NVFP4, but its tensor scale is missing; it needs {divisor:?} or \
                 {multiplier:?}"
            ),
            _ => bail!("{codes:?} has both {divisor:?} and {multiplier:?}; remove the stale one"),
        };
        let long = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&it| it != 1));
        let (found, batch) = (long(&tensor.shape), &shape[..shape.len().saturating_sub(2)]);
        ensure!(
            tensor.dtype == Dtype::F32 && (found.is_empty() || found == long(batch)),
            "the tensor scale {:?} is {} of the shape {:?}; save it as F32, with one value for the \
             tensor or one for each matrix",
            tensor.name,
            tensor.dtype,
            tensor.shape
        );
        Ok((tensor.clone(), scheme))
    }

    /// compressed-tensors and ModelOpt save two codes in each U8.
    fn e2m1_in_bytes(&self) -> Result<QuantizedWeight> {
        let mut shape = self.codes.shape.clone();
        let columns = (shape.last_mut())
            .with_context(|| format!("the packed codes {:?} have no axis", self.codes.name))?;
        *columns = columns.saturating_mul(2);
        self.e2m1(shape, suffix::SCALE)
    }

    /// The codes are [experts, N, K / 32, 16], and transformers wants [experts, K, N].
    fn gpt_oss(&self) -> Result<QuantizedWeight> {
        let mut shape = self.codes.shape.clone();
        shape.pop();
        let last = shape.len() - 1;
        shape[last] = shape[last].saturating_mul(2 * BLOCK_BYTES);
        Ok(QuantizedWeight {
            is_transposed: true,
            ..self.e2m1(shape, suffix::BLOCK_SCALES)?
        })
    }

    /// compressed-tensors' `pack-quantized`, in which each row fills whole I32 words.
    fn integers_in_words(&self) -> Result<QuantizedWeight> {
        let (Tensor { name, shape, .. }, stated) = (self.codes, &self.model.stated.integers);
        let lengths = self.needed(suffix::SHAPE)?;
        let values = lengths.read_integers()?;
        let unpacked: Vec<_> = values.iter().flat_map(|&it| usize::try_from(it)).collect();
        let fits = |&bits: &usize| {
            let matches = match (unpacked.split_last(), shape.split_last()) {
                (Some((columns, rows)), Some((&words, packed_rows))) => {
                    rows == packed_rows && columns.saturating_mul(bits).div_ceil(32) == words
                }
                _ => false,
            };
            matches && (stated.is_empty() || stated.iter().any(|it| it.bits == bits))
        };
        let format = match Vec::from_iter((1..=8).filter(fits))[..] {
            _ if unpacked.len() != values.len() => {
                bail!("{:?} has a negative length", lengths.name)
            }
            [4] => Format::I4,
            [8] => Format::I8,
            [bits] => bail!(
                "{name:?} holds integers of {bits} bits, an unsupported layout; wavetile reads 4 \
                 and 8 bits"
            ),
            [] => bail!(
                "{name:?} has the shape {shape:?}, which does not fit the lengths {values:?} in \
                 {:?}{}",
                lengths.name,
                stated.first().map_or(String::new(), |it| format!(
                    " with the config's {} bits",
                    it.bits
                ))
            ),
            _ => bail!(
                "the rows of {name:?} are too short to show how many bits its integers have; \
                 state one `num_bits` in a config.json beside the file"
            ),
        };
        let mut weight = self.integers(unpacked, format)?;
        weight.others.push(lengths.name.clone());
        Ok(weight)
    }

    fn integers(&self, shape: Vec<usize>, format: Format) -> Result<QuantizedWeight> {
        let tensor = self.needed(suffix::SCALE)?;
        let described = || {
            format!(
                "the scales {:?} have the shape {:?}",
                tensor.name, tensor.shape
            )
        };
        let grouping =
            Grouping::find(&shape, &tensor.shape, &self.model.stated).with_context(described)?;
        let columns = shape.last().copied().unwrap_or(1);
        ensure!(
            grouping.is_stated || columns.is_multiple_of(grouping.columns()),
            "{}, which leaves the size of a group in doubt; state its `group_size` in a \
             config.json beside the file",
            described()
        );
        let scales = Scales {
            tensor: tensor.clone(),
            format: scale_format(tensor)?,
            grouping,
        };
        ensure!(
            scales.format != Format::E8m0,
            "{:?} holds integers with E8M0 scales, an unsupported layout",
            self.codes.name
        );
        self.refuse(&[suffix::DIVISOR, suffix::MULTIPLIER])?;
        let order = self.part(suffix::GROUP_INDEX);
        if let Some(order) = order {
            check_order(order, columns, scales.grouping.columns())?;
        }
        Ok(QuantizedWeight {
            zero_points: self.zero_points(format, &scales)?.cloned(),
            others: Vec::from_iter(order.map(|it| it.name.clone())),
            ..self.weight(shape, format, scales)
        })
    }

    /// Zero points are either I8 in the shape of the scales, or packed into I32 words along the
    /// rows.
    fn zero_points(&self, format: Format, scales: &Scales) -> Result<Option<&'a Tensor>> {
        let stated = &self.model.stated.integers;
        let may_lack = match stated.iter().filter(|it| it.is_symmetric).count() {
            0 => stated.is_empty() && self.model.is_complete,
            symmetric => symmetric == stated.len() || self.model.is_complete,
        };
        if may_lack && self.part(suffix::ZERO_POINT).is_none() {
            return Ok(None);
        }
        let (points, mut expected) = (
            self.needed(suffix::ZERO_POINT)?,
            scales.tensor.shape.clone(),
        );
        match (points.dtype, &mut expected[..]) {
            (Dtype::I8, _) => {}
            (Dtype::I32, [.., rows, _]) => *rows = rows.div_ceil(32 / format.bits()),
            (dtype, _) => bail!(
                "the zero points {:?} are {dtype}, an unsupported layout",
                points.name
            ),
        }
        ensure!(
            points.shape == expected,
            "the zero points {:?} have the shape {:?}, but {} zero points for these scales need \
             {expected:?}",
            points.name,
            points.shape,
            points.dtype
        );
        Ok(Some(points))
    }
}

/// `order` gives the group of each column. Only groups of consecutive columns are supported.
fn check_order(order: &Tensor, columns: usize, group: usize) -> Result<()> {
    let groups = order.read_integers()?;
    let in_order = (0..columns).map(|column| (column / group) as i64);
    // compressed-tensors fills it with -1 until it has chosen an order.
    ensure!(
        groups.iter().copied().eq(in_order) || groups.iter().all(|&it| it == -1),
        "{:?} puts columns that are not neighbours into one group (activation order), which is an \
         unsupported layout; use a checkpoint whose `actorder` is not \"group\"",
        order.name
    );
    Ok(())
}
