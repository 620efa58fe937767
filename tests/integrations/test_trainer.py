"""transformers' own ``Trainer`` on a parallelized model, against a plain loop on the plain one."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.operations import relative_error, shared_folder
from torch.distributed.device_mesh import init_device_mesh

import fp8overlap as fo

from .test_dtensor import whole
from .test_full_size import BOTH
from .test_huggingface import BF16, BF16_ERROR, VOCABULARY, tiny
from .test_lora import with_lora

SEQUENCES = torch.randint(2, VOCABULARY, (16, 9), generator=torch.Generator().manual_seed(0))
LABELS = SEQUENCES.masked_fill(SEQUENCES < 30, -100)  # So the batches differ in their token counts.
DATA = [{"input_ids": ids, "labels": each} for ids, each in zip(SEQUENCES, LABELS, strict=True)]


def trainer_of(model, folder, device, metrics=None, **options):
    from transformers import Trainer, TrainingArguments

    settings = {
        "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "report_to": "none",
        "use_cpu": device.type == "cpu", "logging_steps": 1, "disable_tqdm": True,
    }  # fmt: skip
    arguments = TrainingArguments(str(folder), **settings | options)
    return Trainer(model, arguments, train_dataset=DATA, compute_metrics=metrics)


def trained(model):
    return {name: whole(p).clone() for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.ranks(2, gpu_only=[4])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_step_and_an_evaluation_are_the_plain_models(device, world, replicas):
    plain, seen = tiny(num_hidden_layers=1, tie_word_embeddings=True), []
    # The ranks start from different weights; rank 0's count, in all groups.
    model = tiny(seed=dist.get_rank(), num_hidden_layers=1, tie_word_embeddings=True).to(device)
    mesh = init_device_mesh(device.type, (replicas, world // replicas), mesh_dim_names=("dp", "tp"))
    fo.parallelize(model, mesh["tp"], recipe=BF16, **BOTH)
    with shared_folder() as folder:
        trainer = trainer_of(
            model, folder, device, lambda results: seen.append(results) or {}, max_steps=1,
            gradient_accumulation_steps=8 // replicas, optim="sgd", learning_rate=1.0,
            max_grad_norm=0.1, save_strategy="no", include_num_input_tokens_seen=True,
        )  # fmt: skip
        trainer.evaluate(DATA[:5])
        trainer.train()  # One step over all the data.
    output = plain(SEQUENCES, labels=LABELS)
    output.loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    (log,) = (each for each in trainer.state.log_history if "loss" in each)
    assert log["loss"] == pytest.approx(output.loss.item(), rel=1e-3)
    assert log["grad_norm"] == pytest.approx(norm.item(), rel=0.005)
    assert trainer.state.num_input_tokens_seen == SEQUENCES.numel()
    size = plain.num_parameters(exclude_embeddings=True)
    assert trainer.state.total_flos == 6 * SEQUENCES.numel() * size
    for mine, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert relative_error(theirs.detach() - whole(mine), theirs.grad) <= BF16_ERROR
    assert torch.equal(torch.from_numpy(seen[0].label_ids), LABELS[:5])
    assert relative_error(torch.from_numpy(seen[0].predictions), output.logits[:5]) <= BF16_ERROR


@pytest.mark.ranks(2)
@pytest.mark.parametrize("lora", [False, True])
def test_a_resumed_run_ends_as_an_unbroken_one(device, lora):
    from safetensors.torch import load_file

    def run(folder, seed, **resume):
        model = tiny(num_hidden_layers=1, tie_word_embeddings=True, seed=0 if lora else seed)
        fo.parallelize(model.to(device), **BOTH)
        model = with_lora(model, seed) if lora else model
        before = trained(model)
        trainer = trainer_of(model, folder, device, max_steps=4, save_steps=2, learning_rate=1e-2)
        trainer.train(**resume)
        trainer.save_model(Path(folder, "final"))
        assert all(not torch.equal(each, before[name]) for name, each in trained(model).items())
        return trained(model)

    with shared_folder() as folder:
        unbroken = run(Path(folder, "a"), 0)
        resumed = run(Path(folder, "b"), 1, resume_from_checkpoint=f"{folder}/a/checkpoint-2")
        moments = torch.load(f"{folder}/a/checkpoint-2/optimizer.pt")["state"]
        saved = load_file(next(Path(folder, "b", "final").glob("*.safetensors")))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    shapes = sorted(each.shape for each in unbroken.values())
    assert sorted(each["exp_avg"].shape for each in moments.values()) == shapes
    assert {type(each["exp_avg"]) for each in moments.values()} == {torch.Tensor}
    expected = {name.replace(".default", ""): each for name, each in resumed.items()}
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["gpt_neox", "mixtral", "gpt_oss"])
def test_tensors_that_saving_renames_or_splits_are_loaded_again(device, family):
    from transformers import AutoModelForCausalLM

    def run(folder, seed, **resume):
        experts = {"num_local_experts": 4} if family == "gpt_oss" else {}
        model = tiny(family, seed, num_hidden_layers=1, **experts).to(device)
        fo.parallelize(model, recipe=BF16)
        trainer = trainer_of(model, folder, device, max_steps=2, save_steps=1, learning_rate=1e-2)
        trainer.train(**resume)
        return trainer

    with shared_folder() as folder:
        unbroken = trained(run(Path(folder, "a"), 0).model)
        trainer = run(Path(folder, "b"), 1, resume_from_checkpoint=f"{folder}/a/checkpoint-1")
        torch.testing.assert_close(trained(trainer.model), unbroken, rtol=0, atol=0)
        trainer.state.best_model_checkpoint = best = f"{folder}/a/checkpoint-1"
        trainer._load_best_model()
        expected = trained(AutoModelForCausalLM.from_pretrained(best))
    torch.testing.assert_close(trained(trainer.model), expected, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_other_trainers_and_options_that_cannot_be_served(device):
    fo.parallelize(model := tiny(num_hidden_layers=1).to(device))
    with shared_folder() as folder:
        for name, value in [
            ("eval_use_gather_object", True),
            ("average_tokens_across_devices", False),
        ]:
            with pytest.raises(ValueError, match=f"sharded by fp8overlap, but {name}"):
                trainer_of(model, folder, device, **{name: value})
        other = trainer_of(tiny(num_hidden_layers=1), folder, device)
    assert len(other.get_train_dataloader()) == len(DATA) // 2 // dist.get_world_size()
    for prepare in (other.accelerator.prepare, other.accelerator.prepare_model):
        with pytest.raises(NotImplementedError, match="take each rank for a whole copy"):
            prepare(model)
