"""Builds a tiny random model of any family of causal language models that transformers has."""

import re

import torch

VOCABULARY, WIDTH, HEADS, HEAD_SIZE, EXPERTS = 96, 64, 4, 16, 4
_MAX_PARAMETERS = 40_000_000
#: Values for a config's integers, by their names. The first match counts. Every token goes to all
#: experts, so that rounding cannot change its route.
_SIZES = {
    r".*vocab(_size.*)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|(.*_)?embedding_(size|dim)|word_embed_proj_dim": WIDTH,
    r"lru_width|attention_hidden_size|.*_embed_dim": WIDTH,
    r"output_channels|out_hidden_size|adapter_(in|out).*": WIDTH,
    r"(.*_)?intermediate_size.*|.*ffn_(dim|hidden_size)|dim_ff|dff|d_inner|feed_forward_size": 96,
    r".*num_(key_value|kv)_heads|kv_n_heads|num_query_groups|linear_num_key_heads": HEADS // 2,
    r"mamba_n_heads|mamba_num_heads": 2 * HEADS,
    r"n_mamba_heads": 2,
    r".*_heads|n_head": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD_SIZE // 2,
    r".*head_(dim|size)|dim_head|.*d_head|kv_channels|query_pre_attn_scalar": HEAD_SIZE,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input|router_hidden_size|prompt_mid_dim": 32,
    r"n_routed_experts|(moe_)?num_(local_)?experts|num_experts_per_tok(en)?": EXPERTS,
    r"moe_(k|top_?k)|top_k_experts": EXPERTS,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"zero_expert_num|num_kv_shared_layers|num_nextn_predict_layers|pad_token_id": 0,
    r"(bos|decoder_start)_token_id": 1,
    r".*state_size|mamba_d_state|(mamba_)?chunk_size|sliding_window(_size)?|window_size": 8,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": 64,
    r"mamba_d_ssm": 2 * WIDTH,
}
_DEPTH = re.compile(
    r"(num|n)_(hidden_|encoder_|decoder_)?(layers?|blocks)|(en|de)coder_layers|depth"
)
_RANDOM = re.compile(r".*(drop|jitter).*")
#: What a family needs beyond that, in its text config.
_MIXTURE = {"n_routed_experts": EXPERTS, "num_experts_per_tok": EXPERTS, "n_shared_experts": 1}
_INDEXER = {
    "indexer_kv_heads": 1,
    "indexer_n_heads": HEADS,
    "indexer_head_dim": HEAD_SIZE,
    "indexer_budget": 64,
    "indexer_compress_ratio": 2,
}
_HYBRID = {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2}
_CHANGES = {
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [3, 3, 2],
            }
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _MIXTURE,
    "dots1": _MIXTURE,
    # Of the few features above the usual threshold, rounding would switch off too many.
    "gemma3n_text": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "intermediate_size": 96,
        "activation_sparsity_pattern": [0.2, 0.0],
    },
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 2 * HEADS},
    "nemotron": {"num_key_value_heads": HEADS // 2},
    "reformer": {"axial_pos_embds": False, "local_attn_chunk_length": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID | {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD_SIZE},
    "zamba2": {"attention_hidden_size": 2 * WIDTH, "num_key_value_heads": HEADS},
    "zaya": {"num_experts_per_tok": 1},
    **{
        name: {"head_dim": HEAD_SIZE}
        for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")
    },
    **dict.fromkeys(["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"], _INDEXER),
}


def names():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _shrunk(config):
    """The arguments for a config like this one, but small and without randomness."""
    values, changes = vars(config), {}
    depths = [v for k, v in values.items() if _DEPTH.fullmatch(k) and type(v) is int]
    by_layer = {
        key: value
        for key, value in values.items()
        if isinstance(value, list) and len(value) > 2 and len(value) in depths
    }
    # One layer of each kind, and at least two.
    kinds = [repr(kind) for kind in zip(*by_layer.values(), strict=False)]
    kept = sorted({0, 1, *[kinds.index(kind) for kind in dict.fromkeys(kinds)][:4]})
    for key, value in values.items():
        size = next((v for pattern, v in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if key in config.sub_configs and value is not None:
            changes[key] = _shrunk(value) | {"model_type": value.model_type}
        elif key in by_layer:
            changes[key] = [value[index] if size is None else size for index in kept]
        elif _DEPTH.fullmatch(key) and type(value) is int:
            changes[key] = len(kept)
        elif type(value) is int and size is not None:
            changes[key] = size if value else 0
        elif type(value) is float and _RANDOM.fullmatch(key):
            changes[key] = 0.0
        elif key in ("eos_token_id", "forced_eos_token_id") and value is not None:
            changes[key] = 2
        elif key == "is_decoder":
            changes[key] = True
    heads = values.get("num_attention_heads")
    if "qk_rope_head_dim" in values and values.get("num_key_value_heads") == heads:
        changes["num_key_value_heads"] = HEADS
    if "qk_rope_head_dim" in values and values.get("head_dim") == values["qk_rope_head_dim"]:
        changes["head_dim"] = HEAD_SIZE // 2
    return changes | _CHANGES.get(config.model_type, {})


def build(family, changes=lambda sizes: {}):
    """In FP32 and in training mode. It raises if the family cannot be built that small.

    ``changes`` gets the config's arguments, and returns those that should be different.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = _shrunk(AutoConfig.for_model(family))
    config = AutoConfig.for_model(family, **sizes | changes(sizes))
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    if count > _MAX_PARAMETERS:
        raise MemoryError(f"It still has {count} parameters.")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            # Parameters that start at 0 or 1 would hide a mistake in their use.
            if parameter.dim() < 2 or not parameter.any():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    for module in model.modules():
        if getattr(module, "scaling", None) == 1.0:  # So sharp a softmax would magnify rounding.
            module.scaling = HEAD_SIZE**-0.5
    return model.train()
