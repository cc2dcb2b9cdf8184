//! Pairs an fp8 tensor with its scales, as other programs name and shape them.

mod grouping;
mod marks;
mod names;

use anyhow::{Context, Result, bail, ensure};
pub use grouping::{Grouping, Stated, has_shape_of};
pub use marks::Marks;
pub use names::{
    as_scale, companion_owner_names, foreign_scale_names, is_activation_scale, is_input_scale,
    is_quantised, is_scale_like, named_as_scales, own_scales, owner_names, scale_name, split_name,
    suffix,
};
use safetensors::Dtype;
use wavetile::{Format, quant};

use crate::{
    checkpoint::Model,
    file::{Tensor, Tensors},
    layers::layer_of,
};

/// If a tensor with one of these suffixes exists, the weight's values are not just its codes times
/// its scales.
const FURTHER_FACTORS: [&str; 3] = [suffix::MULTIPLIER, suffix::DIVISOR, suffix::GROUP_INDEX];

/// The scales of a quantised tensor, and the elements that share each.
#[derive(Clone, Debug)]
pub struct Scales {
    pub tensor: Tensor,
    pub format: Format,
    pub grouping: Grouping,
}

/// The format of a tensor of scales, if scales may have it.
pub fn scale_format(scales: &Tensor) -> Result<Format> {
    match (scales.dtype, scales.wide_format()) {
        (Dtype::F8_E8M0, _) => Ok(Format::E8m0),
        (_, Some(format)) => Ok(format),
        (dtype, _) => bail!(
            "the scales {:?} are {dtype}; save them as F32, F16, BF16 or F8_E8M0",
            scales.name
        ),
    }
}

/// The zero points of `owner`. Some programs save them for fp8 too, where they are all zero.
pub fn zero_points<'a>(owner: &Tensor, all: &'a Tensors) -> Option<&'a Tensor> {
    all.get(&format!("{}{}", owner.name, suffix::ZERO_POINT))
}

impl Scales {
    /// Finds the scales of `owner` among the tensors of `model`.
    pub fn of(owner: &Tensor, model: &Model) -> Result<Self> {
        let (name, all) = (&owner.name, &model.tensors);
        let tensor = match own_scales(name, all)[..] {
            [tensor] => tensor,
            [] => bail!(
                "the scales of {name:?} are missing: neither {:?} nor {:?} is in this file, or in \
                 a shard that an index file beside it names; {}",
                format!("{name}_scale"),
                format!("{name}_scale_inv"),
                match all.values().find_map(|tensor| as_scale(tensor, all)) {
                    Some(scale) =>
                        format!("a layout with that and {:?} is unsupported", scale.name),
                    None => "fp8 with no scales takes `wavetile convert`".to_owned(),
                }
            ),
            [first, second, ..] => bail!(
                "{name:?} has both {:?} and {:?}; remove the stale one",
                first.name,
                second.name
            ),
        };
        if !model.scales_only {
            check_scales_suffice(owner, all)?;
        }
        let marked = model.marks.block_of(name)?;
        let grouping = Grouping::find(
            &owner.shape,
            &tensor.shape,
            &marked.unwrap_or_else(|| model.stated.clone()),
        )
        .with_context(|| {
            let (scales, shape) = (&tensor.name, &tensor.shape);
            format!("the scales {scales:?} have the shape {shape:?}")
        })?;
        // Programs that predate F8_E8M0 save exponents as bytes.
        let format = match tensor.dtype {
            Dtype::U8 if grouping.is_stated || grouping.is(quant::Block::MX) => Format::E8m0,
            _ => scale_format(tensor)?,
        };
        Ok(Scales {
            tensor: tensor.clone(),
            format,
            grouping,
        })
    }

    /// As [`Scales::of`], but `None` for a tensor that was plainly cast to fp8 beside scaled ones.
    /// `any_is_scaled` is [`any_is_scaled`] of the model.
    pub fn if_any(owner: &Tensor, model: &Model, any_is_scaled: bool) -> Result<Option<Self>> {
        let (name, all) = (&owner.name, &model.tensors);
        if !any_is_scaled || !own_scales(name, all).is_empty() {
            return Scales::of(owner, model).map(Some);
        }
        ensure!(
            model.is_complete,
            "the scales of {name:?} are missing, and so is a shard that could hold them; put every \
             shard and the index file beside this file"
        );
        if let Some(other) = possible_scale(owner, all) {
            bail!(
                "the scales of {name:?} are missing, unless {other:?} holds them, which is an \
                 unsupported layout"
            );
        }
        model.marks.block_of(name)?;
        Ok(None)
    }
}

/// Whether some fp8 tensor has scales.
pub fn any_is_scaled(all: &Tensors) -> bool {
    all.values().any(|tensor| is_scaled(tensor, all))
}

fn is_scaled(tensor: &Tensor, all: &Tensors) -> bool {
    tensor.fp8_format().is_some() && !own_scales(&tensor.name, all).is_empty()
}

fn check_scales_suffice(owner: &Tensor, all: &Tensors) -> Result<()> {
    let name = &owner.name;
    let mut further = (FURTHER_FACTORS.iter()).find_map(|end| all.get(&format!("{name}{end}")));
    if let Some(points) = zero_points(owner, all)
        && points.read_all()?.iter().any(|&byte| byte != 0)
    {
        further = Some(points);
    }
    match further {
        Some(Tensor { name: other, .. }) => {
            bail!(
                "{name:?} has {other:?} beside its scales, which is an unsupported layout; if that \
                 tensor was there before `wavetile quantize` wrote this file, dequantise it with \
                 --scales-only"
            )
        }
        None => Ok(()),
    }
}

/// Another tensor in the layer of `owner` that could be its scale, or shows that it had one.
fn possible_scale<'a>(owner: &Tensor, all: &'a Tensors) -> Option<&'a String> {
    let layer = split_name(&owner.name).0;
    let within = all.range(layer.to_owned()..);
    let mut within = within.take_while(|(name, _)| name.starts_with(layer));
    let is_taken = |name: &str| {
        let mut owners = owner_names(name).into_iter().filter_map(|it| all.get(&it));
        owners.any(|it| is_scaled(it, all))
    };
    let could_be = |(name, tensor): &(&String, &Tensor)| {
        let (its_layer, last) = split_name(name);
        let is_named_so = is_scale_like(name)
            || (!layer.is_empty()
                && ["scale", "amax"]
                    .iter()
                    .any(|it| name[layer.len()..].contains(it)));
        let is_near = its_layer == layer || name.starts_with(&owner.name) || is_named_so;
        let is_data = !is_named_so
            && (last.ends_with("weight")
                || last.ends_with("bias")
                || tensor.fp8_format().is_some());
        **name != owner.name && is_near && !is_data && !Marks::is_mark(tensor) && !is_taken(name)
    };
    // `L_scale` lies beside the layer of `L.weight`, and not within it.
    let beside = named_as_scales(layer_of(&owner.name), all)
        .pop()
        .map(|it| &it.name);
    (within.find(could_be).map(|(name, _)| name)).or(beside)
}
