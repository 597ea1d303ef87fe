"""What people do around a trainer: generate, save, park the model, close it."""

import copy
import ctypes
import functools
import json
from unittest.mock import MagicMock

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments, set_seed

from hf_fsdp2_trainer import DataConfig, ShardingConfig, Trainer, offload, shard_model
from hf_fsdp2_trainer.runtime import devices, ranks
from tests import reference, tiny
from tests.ranks import run_ranks

ROWS = [{"input_ids": list(range(start, start + 12)), "labels": list(range(start, start + 12))} for start in range(16)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """13M parameters, so that memory shows above the noise."""
    return tiny.save_model(tmp_path_factory.mktemp("wide"), hidden_size=512, intermediate_size=4096)


def trainer_for(model, out, kind=Trainer, **extra):
    args = TrainingArguments(
        out,
        per_device_train_batch_size=2,
        max_steps=3,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    return kind(model=model, args=args, train_dataset=ROWS, **extra)


def curve(trainer):
    trainer.train()
    return [(line["loss"], line["grad_norm"]) for line in trainer.state.log_history if "loss" in line]


@pytest.mark.parametrize("lora", [False, True])
def test_generation_between_steps_is_the_unsharded_models_and_changes_nothing(llama, tmp_path, lora):
    def load():
        set_seed(0)
        model = AutoModelForCausalLM.from_pretrained(llama)
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)) if lora else model

    class Generate(TrainerCallback):
        calls = 0

        def on_step_end(self, args, state, control, model, **_):
            whole = load()
            whole.load_state_dict(reference.whole_weights(model), strict=False)
            rank = dist.get_rank()  # other prompts, and one rank finishes long before the other
            request = {"input_ids": torch.arange(5 + rank)[None] + rank, "max_new_tokens": 2 + 7 * rank}
            assert model.generate(**request).tolist() == whole.generate(**request).tolist()
            Generate.calls += 1

    def work():
        plain = curve(trainer_for(load(), tmp_path))
        assert curve(trainer_for(load(), tmp_path, callbacks=[Generate()])) == plain
        return Generate.calls

    assert run_ranks(2, work) == [3, 3]


def test_saving_works_on_all_ranks_and_fails_with_the_remedy_on_one(llama, tmp_path):
    def work():
        ranks.expect_everyone = functools.partial(ranks.expect_everyone, seconds=3)
        trainer = trainer_for(AutoModelForCausalLM.from_pretrained(llama), tmp_path)
        trainer.train()
        weights = reference.whole_weights(trainer.model)
        trainer.save_model(tmp_path / "a")
        trainer.model.save_pretrained(tmp_path / "b")
        with pytest.raises(ValueError, match="before it is sharded"):
            copy.deepcopy(trainer.model)
        if trainer.is_world_process_zero():
            with pytest.raises(ValueError, match="Call it on every rank"):
                trainer.save_model(tmp_path / "c")
            with pytest.raises(ValueError, match="Call it on every rank"):
                trainer.evaluate(ROWS)
        ranks.barrier()
        return weights

    weights = run_ranks(2, work)[0]
    for name in "ab":
        saved = reference.whole_weights(AutoModelForCausalLM.from_pretrained(tmp_path / name))
        torch.testing.assert_close(saved, weights, atol=0, rtol=0)
        assert json.loads((tmp_path / name / "config.json").read_text())["use_cache"] is True


def test_a_loss_that_reads_block_weights_fails_with_the_remedy(llama, tmp_path):
    class Penalised(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss + model.model.layers[0].mlp.up_proj.weight.square().sum()

    def work():
        with pytest.raises(ValueError, match="weight_decay"):
            trainer_for(str(llama), tmp_path, Penalised).train()

    run_ranks(2, work)


def test_a_callback_may_stop_the_run_from_one_rank(llama, tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.is_world_process_zero and state.global_step == 2

    assert run_ranks(2, lambda: len(curve(trainer_for(str(llama), tmp_path, callbacks=[Stop()])))) == [2, 2]


def loop(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)
    for ids in batches:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), optimizer


def test_shard_model_in_a_loop_of_ones_own(llama):
    batches = torch.arange(72).view(3, 2, 12)

    def work():
        model = shard_model(llama, ShardingConfig(activation_checkpointing="selective")).train()
        assert model(input_ids=batches[0]).cache is None
        model(input_ids=batches[0]).logits.sum().mul(0).backward()
        list(loop(model, batches[:, dist.get_rank(), None]))
        for weight in model.parameters():
            reference.assert_sharded(weight, 2, dist.get_rank())
        return reference.whole_weights(model)

    whole = AutoModelForCausalLM.from_pretrained(llama)
    list(loop(whole, batches))
    torch.testing.assert_close(run_ranks(2, work)[0], reference.whole_weights(whole), atol=1e-5, rtol=1e-4)


def resident():
    devices.release_memory()
    return psutil.Process().memory_info().rss


def allocated():
    """The bytes that glibc's allocator has handed out."""

    class Info(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    devices.release_memory()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    counts = mallinfo().counts
    return counts[4] + counts[7]  # in mappings of their own, and in the heaps


def test_two_models_take_turns(wide, tmp_path):
    def work():
        devices.start()
        batches = [torch.arange(24).view(3, 1, 8) + 50 * turn + dist.get_rank() for turn in range(2)]
        expected = [[loss for loss, _ in loop(shard_model(wide), own)] for own in batches]
        models = [shard_model(wide), shard_model(wide)]
        loops, parked, losses = list(map(loop, models, batches)), [None, None], [[], []]
        for turn in (0, 1) * 3:
            if parked[turn]:
                parked[turn].restore()
            loss, optimizer = next(loops[turn])
            losses[turn].append(loss)
            moments = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
            storages = [tensor._local_tensor.untyped_storage() for tensor in [*models[turn].parameters(), *moments]]
            held, before = sum(storage.nbytes() for storage in storages), resident()
            parked[turn] = offload(models[turn], optimizer, to=tmp_path / "parked")
            assert not any(storage.nbytes() for storage in storages)
            assert before - psutil.Process().memory_info().rss >= 0.9 * held > 50e6
            with pytest.raises(ValueError, match="restore"):
                models[turn](input_ids=batches[0][0])
        assert losses == expected
        for each in parked:
            each.restore()

    run_ranks(2, work)
    assert not any((tmp_path / "parked").iterdir())


def test_a_trainer_parked_in_mid_run_goes_on_unchanged(llama, tmp_path):
    def work():
        class Park(TrainerCallback):
            def on_pre_optimizer_step(self, args, state, control, **_):
                with trainer.offload(), pytest.raises(ValueError, match="restore"):
                    trainer.evaluate(ROWS)

        trainer = trainer_for(str(llama), tmp_path, callbacks=[Park()])
        assert curve(trainer) == curve(trainer_for(str(llama), tmp_path))

    run_ranks(2, work)


def test_five_trainers_in_a_row_leave_memory_flat(wide, tmp_path):
    def work():
        kept, sizes = [], []
        for _ in range(5):
            args = TrainingArguments(tmp_path, max_steps=1, save_strategy="no")
            kept.append(Trainer(str(wide), args, train_dataset=tiny.chats(2), data=DataConfig()))
            kept[-1].train()
            kept[-1].close()
            sizes.append((allocated(), resident()))
        with pytest.raises(ValueError, match="closed"):
            kept[0].train()
        return sizes

    for sizes in run_ranks(2, work):
        held, in_memory = zip(*sizes, strict=True)
        # A trainer's shards and state are 78 MB on each rank. Resident memory also has free buffers of gloo's
        # threads in it, 26 MB each, which come and go.
        assert max(held) - held[0] < 8e6
        assert min(in_memory[-2:]) - in_memory[0] < 78e6


def test_push_to_hub_uploads_a_folder_that_loads(llama, tmp_path, monkeypatch):
    api = MagicMock()
    api.create_repo.return_value.repo_id = "someone/tuned"
    monkeypatch.setattr(transformers.trainer, "hf_api", lambda: api)

    def work():
        trainer = trainer_for(str(llama), tmp_path)
        trainer.train()
        trainer.push_to_hub()
        return [call.kwargs["folder_path"] for call in api.upload_folder.call_args_list]

    assert run_ranks(2, work) == [[str(tmp_path)], []]
    assert (tmp_path / "README.md").is_file()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.architectures == ["LlamaForCausalLM"]


def test_what_sharding_would_break_in_silence_is_refused(llama, tmp_path):
    def work():
        hooked, prompted, stale = (AutoModelForCausalLM.from_pretrained(llama) for _ in range(3))
        hooked.lm_head.weight.register_hook(lambda grad: grad * 0)
        prompted = get_peft_model(prompted, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
        for model, said in ((hooked, "gradient hook"), (prompted, "Use LoraConfig")):
            with pytest.raises(ValueError, match=said):
                trainer_for(model, tmp_path)
        optimizer, trainer = torch.optim.SGD(stale.parameters()), trainer_for(stale, tmp_path)
        trainer.optimizer = optimizer
        with pytest.raises(ValueError, match="would not be trained"):
            trainer.train()

    run_ranks(0, work)


def test_generation_under_bf16_autocast(llama, tmp_path):
    def work():
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), LoraConfig(task_type="CAUSAL_LM"))
        request = {"input_ids": torch.arange(5)[None], "max_new_tokens": 3}
        expected = model.generate(**request).tolist()
        trainer = Trainer(model, TrainingArguments(tmp_path, bf16=True, use_cpu=True))
        assert trainer.model.generate(**request).tolist() == expected

    run_ranks(0, work)
