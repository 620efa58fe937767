"""Parallelizes every causal language model of transformers, and compares it with its plain self.

    python tests/integrations/sweep.py RESULTS.jsonl [FAMILY ...]

It starts two ranks, adds a line to the file for each family and setting, and prints the counts. It
skips what the file holds already, so an interrupted sweep can be resumed. It fails if a model was
accepted and then gave a wrong result or crashed.
"""

import collections
import copy
import faulthandler
import json
import logging
import os
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import fp8overlap as fo
from fp8overlap.testing import init_ranks, launch

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import families

SETTINGS = {
    "default": {},
    "both": {"sequence_parallel": True, "shard_vocab": True},
    "sequence_parallel": {"sequence_parallel": True},
    "shard_vocab": {"shard_vocab": True},
}
#: The layers multiply in bf16, which errs by about 0.01. A missing or doubled sum gives 0.5.
BOUND = 0.06
#: A gradient that is zero in theory is only rounding, so it is measured against the largest one.
FLOOR = 1e-3
FAILURES = ("wrong", "crashed")
STALLED_S = 90


def _whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().double()


def _train(model, ids):
    torch.manual_seed(0)
    # A mixture's loss then includes its auxiliary one.
    config = model.config.get_text_config()
    has_routers = hasattr(config, "output_router_logits") and getattr(config, "is_moe", True)
    options = {"output_router_logits": True} if has_routers else {}
    output = model(input_ids=ids, labels=ids, use_cache=False, **options)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    routers = {f"router {i}": each for i, each in enumerate(output.get("router_logits") or ())}
    return {"logits": output.logits, "loss": output.loss} | routers | gradients


def _generate(model, ids):
    """The logits of a prompt and of two decoding steps, whose tokens are fixed."""
    output = model.eval().generate(
        ids[:, :5],
        max_new_tokens=3,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, so_far: [int(ids[row, len(so_far)])],
        return_dict_in_generate=True,
        output_logits=True,
    )
    return {"generated logits": torch.stack(output.logits)}


def _worst(found, expected):
    """The largest relative error, and the name of its tensor."""
    gradients = [each.norm() for name, each in expected.items() if "." in name]
    errors = []
    for name in sorted({*found, *expected}):
        mine, theirs = (_whole(each.get(name, torch.zeros(()))) for each in (found, expected))
        size = max(theirs.norm(), FLOOR * max(gradients) if "." in name else 0)
        errors.append((float(((mine - theirs).norm() / size).nan_to_num(torch.inf)), name))
    return max(errors)


def _describe(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__}: {str(error)[:400]} ({Path(place.filename).name}:{place.lineno})"
    )


def _holds_experts(name, module):
    return name.endswith(".experts") and any(True for _ in module.parameters())


def _judge(model, options, ids, expected):
    try:
        report = fo.parallelize(model, recipe=fo.Recipe(None), **options)
    except Exception as error:
        is_unchanged = not any(isinstance(each, DTensor) for each in model.parameters())
        is_refusal = is_unchanged and str(error).startswith("parallelize: ")
        return {"verdict": "refused" if is_refusal else "crashed", "detail": _describe(error)}
    done = {"converted": len(report.converted), "fused": sum(map(len, report.fused.values()))}
    if mixtures := [name for name, each in model.named_modules() if _holds_experts(name, each)]:
        done["experts"] = "sharded" if report.converted.keys() >= {*mixtures} else "whole"
    try:
        found = _train(model, ids)
        if "generated logits" in expected:
            found |= _generate(model, ids)
    except Exception as error:
        return {"verdict": "crashed", "detail": _describe(error)} | done
    error, name = _worst(found, expected)
    verdict = "matches" if error <= BOUND else "wrong"
    return {"verdict": verdict, "detail": f"{name} errs by {error:.3f}"} | done


def judge_family(family, device):
    """Yields each setting and its result. Each option is tried alone unless both together match."""
    ids = torch.randint(3, families.VOCABULARY, (2, 13), generator=torch.Generator().manual_seed(1))
    try:
        plain = families.build(family)
        expected = _train(copy.deepcopy(plain), ids)
        if not expected["loss"].isfinite():
            raise FloatingPointError("The plain model's loss is not finite.")
    except Exception as error:
        yield "default", {"verdict": "not built", "detail": _describe(error)}
        return
    try:
        expected |= _generate(copy.deepcopy(plain), ids)
    except Exception as error:
        warnings.warn(f"The plain {family} cannot generate: {_describe(error)}", stacklevel=1)
    for setting, options in SETTINGS.items():
        result = _judge(copy.deepcopy(plain).to(device), options, ids.to(device), expected)
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, result)
        result = next((each for each in everyone if each["verdict"] in FAILURES), result)
        yield setting, result
        if setting == "both" and result["verdict"] == "matches":
            return


def _read(file):
    """By family and setting. A family that was started and never ended has stalled or died."""
    results = {}
    for line in file.read_text().splitlines() if file.exists() else ():
        record = json.loads(line)
        results[record["family"], record["setting"]] = record
    return results


def _run_rank(file, names):
    device, started = init_ranks(), {family for family, _ in _read(file)}
    logging.disable(logging.WARNING)
    dist.barrier()

    def write(family, setting, result):
        if dist.get_rank() == 0:
            with file.open("a") as results:
                print(json.dumps({"family": family, "setting": setting} | result), file=results)

    for family in (name for name in names if name not in started):
        faulthandler.dump_traceback_later(STALLED_S, exit=True)
        write(family, "run", {"verdict": "crashed", "detail": "The ranks stalled or died."})
        for setting, result in judge_family(family, device):
            write(family, setting, result)
        write(family, "run", {"verdict": "ended"})
    dist.destroy_process_group()


def main(file, names):
    while missing := set(names) - {family for family, _ in _read(file)}:
        output = launch(2, __file__, file, *names, timeout=3600, check=False).stdout
        if not missing & {family for family, _ in _read(file)}:
            sys.exit(f"The ranks did not start:\n{output}")
    results, counts = _read(file), collections.defaultdict(collections.Counter)
    for (family, setting), record in results.items():
        counts[setting][record["verdict"]] += 1
        if "experts" in record:
            counts[setting][f"with experts {record['experts']}"] += 1
        if record["verdict"] in FAILURES:
            print(f"{family}, {setting}: {record['verdict']}: {record['detail']}")
    for setting in SETTINGS:
        print(f"{setting}: {dict(counts[setting])}")
    sys.exit(any(record["verdict"] in FAILURES for record in results.values()))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    (_run_rank if "RANK" in os.environ else main)(
        Path(sys.argv[1]), sys.argv[2:] or families.names()
    )
