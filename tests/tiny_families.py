"""A tiny random model of any causal family in transformers, made by shrinking the family's default configuration."""

import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.models import VOCABULARY

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS, HEADS, WIDTH, MOST_WEIGHTS = 4, 4, 32, 3_000_000
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers"),
    (
        HEADS,
        """num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads swa_num_attention_heads
        swa_num_key_value_heads index_n_heads""",
    ),
    (WIDTH, "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size lru_width"),
    (
        48,
        """intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size""",
    ),
    (
        16,
        """moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size shared_experts_intermediate_size hc_lowrank kv_lora_rank
        q_lora_rank o_lora_rank""",
    ),
    (
        8,
        """head_dim d_head dim_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim global_head_dim
        swa_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim
        mamba_d_state mamba_chunk_size chunk_size ssm_state_size state_size mamba_n_heads mamba_num_heads mamba_d_head
        mamba_head_dim adapter_rank laurel_rank hidden_size_per_layer_input""",
    ),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim zero_expert_num"),
    (2, "num_experts_per_tok moe_topk moe_k top_k_experts o_groups"),
    (1, "depth n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts"),
    (64, "max_position_embeddings n_positions max_seq_len mamba_d_ssm"),
    (0, "bos_token_id eos_token_id pad_token_id decoder_start_token_id num_kv_shared_layers"),
    (True, "is_decoder"),
    # Multipliers that are 1 by default would hide a block that scales what it adds to the stream.
    (0.5, "residual_multiplier ssm_out_multiplier mlp_beta_factor linear_attn_beta_factor"),
    (0.25, "attention_out_multiplier full_attn_beta_factor"),
]
SMALL = {name: size for size, names in _SIZES for name in names.split()}
# What a family needs beside those to be built, or to show what is odd about it.
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [1, 1, 2]}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": 48, "moe_num_experts": 4},
    },
    "gemma4_text": {"per_layer_config": {1: {"head_dim": 16}, 3: {"head_dim": 16}}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_layers_per_stack": LAYERS},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "laguna": {"num_attention_heads_per_layer": [HEADS, 2 * HEADS] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 12},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 16, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 16, "mamba_dt_rank": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def small_settings(config):
    """The configuration's sizes made small, those of its parts too. A list with an entry a layer keeps each kind."""
    stated, settings = config.to_dict(), {}
    layers = getattr(config, "num_hidden_layers", None)
    for name in (field.name for field in dataclasses.fields(config)):
        value = stated.get(name)
        if isinstance(
            getattr(config, name, None) if isinstance(value, dict) else None, transformers.PretrainedConfig
        ):
            part = getattr(config, name)
            settings[name] = (
                small_settings(part) | SETTINGS.get(part.model_type, {}) | {"model_type": part.model_type}
            )
        elif name in SMALL and name in stated:
            settings[name] = SMALL[name]
        elif isinstance(value, list | tuple) and len(value) == layers:
            kinds = list(dict.fromkeys(value))
            settings[name] = [kinds[layer % len(kinds)] for layer in range(LAYERS)]
    return settings


def tiny_config(family, **settings):
    kind = transformers.CONFIG_MAPPING[family]
    return kind(**small_settings(kind()) | SETTINGS.get(family, {}) | settings)


def tiny_family(family, loader=transformers.AutoModelForCausalLM, **settings):
    """Its weights are large, and its gains and biases not trivial, so that a slip in any of them shows."""

    def built():
        config = tiny_config(family, **settings)
        return loader.from_config(config, attn_implementation="eager")

    with torch.random.fork_rng():
        with torch.device("meta"):
            plan = built()
        if (size := sum(t.numel() for t in (*plan.parameters(), *plan.buffers()))) > MOST_WEIGHTS:
            raise ValueError(f"it still has {size:,} weights")
        torch.manual_seed(0)
        model = built()
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point():
                is_gain = parameter.dim() == 1 and name.endswith("weight")
                torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.25)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):  # Gemma 4's, on the stream out of each block
                buffer.fill_(0.8)
    return model.eval()
