"""Times ``from_pretrained`` on a random FP8 checkpoint with the layout of a published mixture.

    python -m benchmarks.huggingface_loading FOLDER --write qwen3-30b-a3b
    torchrun --nproc-per-node 2 -m benchmarks.huggingface_loading FOLDER

"qwen3-30b-a3b" has the tensors of Qwen3-30B-A3B-FP8, and takes 31 GB. "deepseek-v3-narrow" has as
many tensors as DeepSeek-V3, but tiny ones. It needs transformers.
"""

from __future__ import annotations

import argparse
import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import fp8overlap as fo
from fp8overlap.testing import init_ranks

#: A tensor's type, as safetensors names it, and its shape.
Layout = dict[str, tuple[str, tuple[int, ...]]]

MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "deepseek-v3-narrow": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 61,
        "vocab_size": 1024,
        "hidden_size": 32,
        "intermediate_size": 32,
        "moe_intermediate_size": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "n_routed_experts": 256,
    },
}
_FORMAT = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_FILE_BYTES, _POOL_VALUES = 2**32, 2**22


def layout_of(config: Any) -> Layout:
    """Each projection is FP8 with 128x128 scales, and each expert has tensors of its own."""
    with torch.device("meta"):
        state = AutoModelForCausalLM.from_config(config).state_dict()
    shapes = {}
    for key, tensor in state.items():
        prefix, _, last = key.rpartition(".")
        if tensor.dim() < 3:
            shapes[key] = tuple(tensor.shape)
            continue
        names = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        shape = tensor.shape[1] // len(names), tensor.shape[2]
        shapes |= {f"{prefix}.{i}.{n}.weight": shape for i in range(len(tensor)) for n in names}
    if config.model_type == "deepseek_v3":  # It has a layer more, which predicts a second token.
        last = f".layers.{config.num_hidden_layers - 1}."
        shapes |= {k.replace(last, ".layers.61."): v for k, v in shapes.items() if last in k}
    layout: Layout = {}
    scale_type = "F32" if config.model_type == "deepseek_v3" else "BF16"
    for key, size in shapes.items():
        is_fp8 = re.search(r"_proj\w*\.weight", key)
        layout[key] = "F8_E4M3" if is_fp8 else "BF16", size
        if is_fp8:
            layout[f"{key}_scale_inv"] = scale_type, tuple(-(-each // 128) for each in size)
    return layout


def write(folder: Path, model: str, layers: int | None) -> None:
    """The tensors are cut from a pool of random values, since drawing all would take minutes."""
    settings: dict[str, Any] = MODELS[model] | ({"num_hidden_layers": layers} if layers else {})
    config = AutoConfig.for_model(**settings, dtype="bfloat16", eos_token_id=None)
    layout, normal = layout_of(config), torch.randn(_POOL_VALUES)
    scales = (1 + torch.rand(_POOL_VALUES)) * 2e-4
    pools = {
        "F8_E4M3": (normal * 64).clamp(-448, 448).to(torch.float8_e4m3fn),
        "F32": scales,
        "BF16": (normal * 0.02).bfloat16(),
    }
    in_bf16 = {"norm": torch.ones(_POOL_VALUES).bfloat16(), "scale": scales.bfloat16()}
    headers: list[dict[str, Any]] = [{}]
    end = 0
    for key, (dtype, shape) in sorted(layout.items(), key=lambda item: item[1][0] != "F32"):
        num_bytes = math.prod(shape) * pools[dtype].itemsize
        if end + num_bytes > _FILE_BYTES:
            headers, end = [*headers, {}], 0
        headers[-1][key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + num_bytes]}
        end += num_bytes

    def write_file(name: str, header: dict[str, Any]) -> None:
        text = json.dumps(header | {"__metadata__": {"format": "pt"}}).encode()
        text += b" " * (-len(text) % 8)
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for index, (key, entry) in enumerate(header.items()):
                special = (v for k, v in in_bf16.items() if k in key and entry["dtype"] == "BF16")
                pool = next(special, pools[entry["dtype"]]).view(torch.uint8).numpy()
                start, stop = entry["data_offsets"]
                while start < stop:
                    start += file.write(pool[4 * (index % 2**16) :][: stop - start].data)

    folder.mkdir(parents=True, exist_ok=True)
    names = [f"model-{i + 1:05}-of-{len(headers):05}.safetensors" for i in range(len(headers))]
    with ThreadPoolExecutor() as threads:
        list(threads.map(write_file, names, headers))
    files = {key: name for name, header in zip(names, headers, strict=True) for key in header}
    index = json.dumps({"metadata": {}, "weight_map": files})
    (folder / "model.safetensors.index.json").write_text(index)
    config.quantization_config = _FORMAT
    config.save_pretrained(folder)
    size = sum((folder / name).stat().st_size for name in names)
    print(f"Wrote {len(layout)} tensors, {size / 1e9:.2f} GB", flush=True)


def load_and_generate(folder: Path, new_tokens: int) -> None:
    device = init_ranks()
    start = time.perf_counter()
    model = fo.from_pretrained(folder, shard_vocab=True)
    held = sum(each.to_local().nbytes for each in model.parameters())
    report = f"loaded in {time.perf_counter() - start:.1f} s; holds {held / 2**30:.2f} GiB"
    if device.type == "cuda":
        report += f", peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"
    print(f"Rank {dist.get_rank()} of {dist.get_world_size()}: {report}", flush=True)
    prompt = torch.arange(128, device=device).unsqueeze(0)
    for call in ("first", "second") if new_tokens else ():
        start = time.perf_counter()
        result = model.generate(
            prompt, max_new_tokens=new_tokens, output_logits=True, return_dict_in_generate=True
        )
        if not torch.stack(result.logits).isfinite().all():
            raise FloatingPointError("The logits are not finite.")
        report = f"{time.perf_counter() - start:.2f} s, {result.sequences[0, 128:136].tolist()}"
        print(f"Rank {dist.get_rank()}, {call} call for {new_tokens} tokens: {report}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", choices=MODELS, help="write this checkpoint, and load nothing")
    parser.add_argument("--layers", type=int, help="write only so many layers")
    parser.add_argument("--new-tokens", type=int, default=32)
    flags = parser.parse_args()
    if flags.write:
        write(flags.folder, flags.write, flags.layers)
    else:
        load_and_generate(flags.folder, flags.new_tokens)
