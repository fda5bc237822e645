"""Makes a small model of an architecture, with the library's defaults for all but its sizes."""

import dataclasses
import re
from typing import Any

import torch
import transformers
from torch import nn

WORDS = 64
WIDTH = 32
SIDE = 32  # of a picture
PATCH = 8
BANDS = 16  # of a spectrogram

_NAMES_BY_SIZE = {
    WORDS: "vocab_size decoder_vocab_size vocab_size_per_layer_input num_hash_buckets",
    WIDTH: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim pooler_hidden_size lru_width "
    "pooler_output_size attention_hidden_size encoder_hidden_size decoder_hidden_size cross_attention_hidden_size "
    "projection_dim projection_size output_hidden_size reassemble_hidden_size conv_channels",
    48: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size d_ff d_inner hidden_dim feed_forward_size "
    "encoder_ffn_dim decoder_ffn_dim decoder_intermediate_size",
    16: "head_dim d_head d_kv attention_head_size v_head_dim kv_lora_rank q_lora_rank moe_intermediate_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size intra_bottleneck_size embed_dim "
    "auxiliary_channels fusion_hidden_size mamba_d_head mamba_head_dim num_conv_pos_embeddings "
    "subsampling_conv_channels",
    8: "rotary_dim qk_nope_head_dim qk_rope_head_dim state_size ssm_state_size mamba_d_state linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input laurel_rank",
    # Windows and chunks are shorter than the sentences, so that they matter.
    4: "sliding_window window_size attention_window attention_window_size attention_chunk_size local_attention "
    "local_radius block_size global_block_size chunk_size mamba_chunk_size num_global_tokens time_step_rank "
    "num_experts num_local_experts n_routed_experts mamba_n_heads mamba_num_heads linear_num_value_heads "
    "num_query_tokens num_queries num_detection_tokens num_frames mamba_dt_rank",
    2: "num_hidden_layers num_layers n_layer n_layers num_attention_heads num_heads n_head n_heads attention_heads "
    "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads "
    "encoder_num_attention_heads decoder_num_attention_heads encoder_num_key_value_heads decoder_num_key_value_heads "
    "num_key_value_heads num_kv_heads num_experts_per_tok n_group n_groups linear_num_key_heads "
    "num_conv_pos_embedding_groups",
    1: "encoder_layers decoder_layers num_encoder_layers num_decoder_layers encoder_num_hidden_layers "
    "decoder_num_hidden_layers first_k_dense_replace topk_group",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()} | {
    "image_size": SIDE,
    "input_size": SIDE,
    "patch_size": PATCH,
    **dict.fromkeys(("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"), BANDS),
}

_RATE = re.compile(r"drop|jitter|pos_embed_rescale|mask_(time|feature)_prob")


def small_config(default: Any, sizes: dict[str, Any], tokens: dict[int, int] | None = None) -> Any:
    """Shrinks a configuration and those inside it. `sizes` overrides the table, with a dict for an inner one.

    `tokens` has the new ids of special tokens that lie beyond the small vocabulary.
    """
    tokens = {} if tokens is None else tokens
    plain = vars(type(default)())
    settings = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if name in sizes and not (isinstance(value, transformers.PreTrainedConfig) and isinstance(sizes[name], dict)):
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = small_config(value, sizes.get(name, {}), tokens)
        elif type(value) is int and name in _SIZES:
            settings[name] = min(value, _SIZES[name])
        elif type(value) is int and name.endswith(("_token_id", "_token_index")) and value >= WORDS:
            settings[name] = tokens.setdefault(value, WORDS - 1 - len(tokens))
        elif name == "layer_types" and value and len(set(value)) > 1:
            settings[name] = sorted(set(value), key=lambda kind: kind == "full_attention")
        elif value != plain.get(name):  # the outer configuration has chosen it
            settings[name] = value
    if settings.get("num_key_value_heads") and default.num_key_value_heads < default.num_attention_heads:
        settings["num_key_value_heads"] = 1  # so that heads still share their keys
    return type(default)(**(sizes | settings))


def stir(model: nn.Module) -> None:
    """Adds noise to the weights. Gates that start at zero and nearly even attention would hide faults."""
    with torch.no_grad():
        for weight in model.parameters():
            inputs = max(1, weight.shape[1:].numel())
            weight.add_(torch.randn_like(weight), alpha=min(0.1, 0.5 / inputs**0.5))


def remove_randomness(model: nn.Module) -> bool:
    """Zeroes the rates of dropout, layer drop, drop path, jitter and SpecAugment. Tells whether there were any."""
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    rates = [
        (owner, name)
        for owner in (*model.modules(), *configs)
        for name, value in vars(owner).items()
        if type(value) is float and value > 0 and (_RATE.search(name) or (name == "p" and _is_dropout(owner)))
    ]
    for owner, name in rates:
        setattr(owner, name, 1.0 if name == "pos_embed_rescale" else 0.0)
    return bool(rates)


def _is_dropout(owner: object) -> bool:
    return "Drop" in type(owner).__name__
