"""What has been released keeps its names, its order and its defaults. New arguments go after the old ones."""

import dataclasses
import inspect

import pytest
import transformers

import hf_fsdp2_trainer as ours
from hf_fsdp2_trainer import cli

SIGNATURES = {
    "FSDP2Trainer": "model=None, args=None, data_collator=None, train_dataset=None, eval_dataset=None, "
    "processing_class=None, model_init=None, compute_loss_func=None, compute_metrics=None, callbacks=None, "
    "optimizers=(None, None), optimizer_cls_and_kwargs=None, preprocess_logits_for_metrics=None, *, data=None, "
    "sharding=None, peft_config=None, save_every_minutes=None, profile=False, objective=None, "
    "early_stopping=None",
    "FSDP2Trainer.from_recipe": "recipe, overrides=(), **kwargs",
    "FSDP2Trainer.offload": "self, to='cpu'",
    "FSDP2Trainer.close": "self",
    "FSDP2Trainer.run_to_end": "self",
    "FSDP2Trainer.save_model": "self, output_dir=None",
    "offload": "model, optimizer=None, *, to='cpu'",
    "register_cache_pytree": "",
    "shard_model": "model, sharding=None, *, peft_config=None",
    "with_fsdp2": "cls",
}
FIELDS = {
    "ModelConfig": "name='m', revision=None, chat_template=None, trust_remote_code=False, freeze=[], "
    "learning_rates={}, config={}, tokenizer=None, add_tokens=[]",
    "DataConfig": "train=None, eval=None, eval_generations=0, columns={}, system=None, train_on='assistant', "
    "max_length=4096, min_pixels=None, max_pixels=None, video_fps=2, max_frames=32, batch_size=32, "
    "batch_tokens=None, micro_batch_tokens=None, shuffle=True, on_bad_row='stop', cache_dir=None, "
    "metrics=[], eval_turns='last', streaming=False, shuffle_buffer=10000",
    "ObjectiveConfig": "name='sft', beta=None, loss='sigmoid', sft_weight=0, margin=None, reference=None",
    "ShardingConfig": "precision='auto', quantize=None, activation_checkpointing='full', activation_offload=False, "
    "cpu_offload=False, reshard_after_forward=True, replicas=1, compile=False, blocks=None, context_parallel=1, "
    "mlp_chunk_tokens=None, checkpointed_blocks=None, fp8=False, tensor_parallel=1, expert_parallel=1",
}


def test_the_names():
    assert set(ours.__all__) == {name.split(".")[0] for name in (*SIGNATURES, *FIELDS, "Trainer", "Seq2SeqTrainer")}
    assert ours.Trainer is ours.FSDP2Trainer
    assert issubclass(ours.Trainer, transformers.Trainer)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(ours, owner), method) if method else getattr(ours, owner)
    public = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if not parameter.name.startswith("_")
    ]
    assert str(inspect.Signature(public)) == f"({SIGNATURES[name]})"


@pytest.mark.parametrize("name", FIELDS)
def test_the_settings(name):
    config = getattr(ours, name)(*["m"] * (name == "ModelConfig"))
    assert ", ".join(f"{key}={value!r}" for key, value in dataclasses.asdict(config).items()) == FIELDS[name]


@pytest.mark.parametrize(
    ("command", "flags"),
    {
        "recipes": "",
        "plan": "--fit --json",
        "inspect": "--limit --json",
        "prepare": "",
        "train": "--nproc",
        "evaluate": "--nproc --json",
        "export": "--merge --dtype",
    }.items(),
)
def test_the_commands(command, flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.split())


def test_a_refusal_is_a_value_error_with_exit_code_2():
    with pytest.raises(ValueError, match="no bundled recipe") as caught:
        ours.FSDP2Trainer.from_recipe("no-such-recipe")
    assert caught.value.exit_code == 2
