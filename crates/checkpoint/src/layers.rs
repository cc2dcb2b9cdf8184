//! Tells what a float tensor is for, from its name and its shape.
//!
//! `oracles/survey_architectures.py` checks these tables against the models of transformers.

use crate::{file::Tensor, folder::Config, scales::split_name};

/// Names of linear layers that are output heads tied to an embedding, in at least one model.
const TIED_HEADS: [&str; 8] = [
    "lm_head",
    "generator_lm_head",
    "pred_layer",
    "embed_out",
    "proj_out",
    "output_projection",
    "predictions.decoder",
    "vocab_projector",
];

/// The linear layers that a loader may build though the checkpoint has no tensor of that name.
pub fn absent_layers<'a>() -> impl Iterator<Item = &'a str> {
    TIED_HEADS
        .into_iter()
        .chain(["decoder", "pooler", "router"])
}

/// In a model's numbered blocks, these names are plain linear layers.
const LINEAR: &str = "\
    q_proj k_proj v_proj o_proj out_proj qkv_proj q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj \
    gate_proj up_proj down_proj gate_up_proj w1 w2 w3 fc1 fc2 fc_in fc_out query key value dense \
    query_key_value dense_h_to_4h dense_4h_to_h q k v o wi wi_0 wi_1 q_lin k_lin v_lin out_lin \
    lin1 lin2 Wqkv c_attn c_fc c_proj c_fc_0 c_fc_1";
/// In these models the layers named `c_*` are Conv1D, whose matrices the loaders never restore.
const CONV1D_MODELS: [&str; 5] = [
    "gpt2",
    "openai-gpt",
    "imagegpt",
    "decision_transformer",
    "clvp",
];
/// A name that contains one of these words belongs to an image or audio encoder. Inference servers
/// load many such encoders without their scales.
const TOWERS: [&str; 6] = ["vision", "visual", "image", "audio", "speech", "projector"];

/// transformers renames, splits or subclasses layers of these models, so that it would drop scales
/// or miss them.
const UNRESTORED_MODELS: &str = "\
    bark blip-2 cohere_asr_v2 cosmos3_edge csm deepseek_v4 dory dots3_note ernie4_5_vl_moe \
    falcon gradium_phonon_tts granite_speech5_ctc gte hrm_text hy_v4 hy_v4_vl hy_v4_vl_text \
    hyperclovax_vision_v2 ibert jina_embeddings_v3 kyutai_speech_to_text lara_mini \
    lfm3_vl_vision liquid_codec lw_detr mask2former maskformer mimi minimax_m3_vl mistral_large4 \
    mistral_large4_text molmo3 nemo_speechlm nemotron_h_omni neomme nomic_bert oneformer ovis2_5 \
    paddleocr_vl pp_doclayout_v3 pp_doclayout_v4 qianfan_ocr radio rf_detr sam3_tracker \
    sam3_tracker_video sapiens2 step3p7 tipsv2 tipsv2_text_model tipsv2_vision_model ultravbert \
    unlimited_ocr vit_msn zamba";

/// vLLM joins the layers of each of these sets into one matrix.
const FUSED: [&[&str]; 8] = [
    &["q_proj", "k_proj", "v_proj"],
    &["query", "key", "value"],
    &["wq", "wk", "wv"],
    &["gate_proj", "up_proj"],
    &["w1", "w3"],
    &["c_fc_0", "c_fc_1"],
    &["q_a_proj", "kv_a_proj_with_mqa"],
    &["wq_a", "wkv_a_with_mqa"],
];

/// If a tensor's name ends in one of these generic parts, the layer's name says what the tensor is
/// for.
const PARAMETERS: [&str; 6] = ["weight", "kernel", "gamma", "beta", "w_e", "w_u"];

/// The longest side of a convolution's kernel. The patches of a vision transformer reach it.
const LARGEST_KERNEL: usize = 32;

/// What a float tensor of two or more axes is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Embedding,
    Head,
    Router,
    NormOrBias,
    Convolution,
    /// Any other matrix, or stack of matrices.
    Matrix,
}

impl Role {
    pub fn of(Tensor { name, shape, .. }: &Tensor) -> Role {
        let lower = name.to_lowercase().replace('/', ".");
        let (layer, leaf) = (layer_of(&lower), split_name(&lower).1);
        let is_parameter = !layer.is_empty() && PARAMETERS.contains(&leaf);
        let path = if is_parameter { layer } else { &lower };
        let last = split_name(path).1;
        // The name of a numbered member, such as `lm_heads.0`, is that of its list.
        let list = match last.parse::<u32>() {
            Ok(_) => split_name(layer_of(path)).1,
            Err(_) => "",
        };
        let words = || {
            last.split('_')
                .map(|it| it.trim_end_matches(char::is_numeric))
        };
        let has_part = |test: fn(&str) -> bool| path.split('.').any(test);
        let has_word = |test: fn(&str) -> bool| words().any(test);
        let is_kernel = |axes: &[usize]| axes.iter().all(|&length| length <= LARGEST_KERNEL);
        let is_convolution = match shape.len() {
            ..=2 => false,
            _ if lower.contains("conv") => true,
            _ if lower.contains("expert") => false,
            // Flax and Keras put the kernel's own axes first.
            rank if leaf == "kernel" => is_kernel(&shape[..rank - 2]),
            3 => leaf.starts_with("weight") && is_kernel(&shape[2..]),
            _ => is_kernel(&shape[2..]),
        };

        if is_convolution {
            Role::Convolution
        } else if has_word(|it| it.ends_with("norm") || matches!(it, "ln" | "bias")) {
            Role::NormOrBias
        } else if has_part(|it| {
            matches!(
                it,
                "lm_head" | "lm_heads" | "classifier" | "predictions" | "unembed"
            )
        }) || (!is_in_block(path)
            && (last.ends_with("head") || last == "output" || TIED_HEADS.contains(&last)))
            || matches!(last, "score" | "qa_outputs" | "output_layer")
            || matches!(path, "fc" | "head.fc")
        {
            Role::Head
        } else if has_word(|it| it.starts_with("emb") || it.ends_with("embedding"))
            || has_part(|it| it.ends_with("embeddings") || it == "embed_tokens")
            || matches!(
                last,
                "wte" | "wpe" | "shared" | "cls_token" | "mask_token" | "codebook"
            )
            || matches!(list, "emb" | "embed" | "embedding" | "codebooks")
        {
            Role::Embedding
        } else if has_part(|it| it.contains("router"))
            || matches!(
                last,
                "gate" | "wg" | "shared_expert_gate" | "moe_gate" | "ffn_gate_inp"
            )
        {
            Role::Router
        } else {
            Role::Matrix
        }
    }

    pub fn plural(self) -> &'static str {
        match self {
            Role::Embedding => "embeddings",
            Role::Head => "output heads",
            Role::Router => "routers",
            Role::NormOrBias => "norms and biases",
            Role::Convolution => "convolutions",
            Role::Matrix => {
                "matrices that are not known to be linear layers which the loaders restore"
            }
        }
    }
}

/// The layer that a tensor belongs to.
pub fn layer_of(name: &str) -> &str {
    split_name(name).0.trim_end_matches('.')
}

/// The start of a name up to `experts`, if it lies among a mixture's experts.
pub fn experts_of(name: &str) -> Option<&str> {
    const PART: &str = ".experts.";
    name.find(PART).map(|start| &name[..start + PART.len() - 1])
}

/// The module and the number of the set in [`FUSED`] that a weight belongs to.
pub fn fused_set(name: &str) -> Option<(&str, usize)> {
    let (module, last) = split_name(layer_of(name));
    Some((module, FUSED.iter().position(|set| set.contains(&last))?))
}

fn is_in_block(name: &str) -> bool {
    name.split('.').any(|part| part.parse::<u32>().is_ok())
}

/// Whether it has the name and the shape that a linear layer's weight must have.
pub fn could_be_linear(Tensor { name, shape, .. }: &Tensor) -> bool {
    name.ends_with(".weight") && shape.len() == 2 && !shape.contains(&0)
}

pub fn is_conv1d(tensor: &Tensor, config: &Config) -> bool {
    let last = split_name(layer_of(&tensor.name)).1;
    (last.starts_with("c_") || last == "q_attn")
        && config
            .all_model_types()
            .any(|it| CONV1D_MODELS.contains(&it))
}

/// Whether transformers is known to lose the scales of this model's usual layers.
pub fn is_unrestored(model_type: &str) -> bool {
    UNRESTORED_MODELS.split(' ').any(|it| it == model_type)
}

/// Whether it is the weight of a linear layer that the loaders restore from its scales.
pub fn is_known_linear(tensor: &Tensor, config: &Config) -> bool {
    let layer = layer_of(&tensor.name);
    could_be_linear(tensor)
        && Role::of(tensor) == Role::Matrix
        && is_in_block(layer)
        && LINEAR.split(' ').any(|it| it == split_name(layer).1)
        && !layer.split(['.', '_']).any(|word| TOWERS.contains(&word))
        && !is_conv1d(tensor, config)
        && !is_unrestored(config.model_type())
}
