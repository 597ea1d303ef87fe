"""Every private name of torch, transformers and accelerate that the source relies on. An upgrade says what moved."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import hf_fsdp2_trainer

# By what has them. An attribute of instances counts if the owner's source mentions it.
PRIVATE = {
    "transformers.Trainer": """
        _clip_grad_norm _eval_dataloaders _evaluate _finalize_training _finish_current_push
        _get_collator_with_removed_columns _get_dataloader _get_grad_norm _get_num_items_in_batch _get_output_dir
        _globalstep_last_logged _init_training_state _load_best_model _load_from_checkpoint
        _load_optimizer_and_scheduler _load_rng_state _loss_shifts_labels _maybe_log_save_evaluate
        _move_model_to_device _prepare_for_training _prepare_input _prepare_inputs
        _push_from_checkpoint _remove_unused_columns _run_epoch
        _save_checkpoint _total_loss_scalar _tr_loss _track_num_input_tokens _validate_args
    """,
    "transformers.PreTrainedModel": "_from_config _no_split_modules",
    "transformers.core_model_loading.revert_weight_conversion": "_weight_conversions",
    "transformers.PreTrainedConfig": "_attn_implementation _commit_hash",
    "transformers.integrations.moe.grouped_mm_experts_forward": "_apply_gate _apply_post_expert_norm",
    "transformers.integrations.WandbCallback": "_log_model",
    "transformers.trainer_optimizer": "_parse_optim_args",
    "accelerate.Accelerator": "_is_accelerate_prepared",
    "datasets.Dataset": "_fingerprint",
    "peft.tuners.tuners_utils.BaseTunerLayer": "_get_embed_scale",
    "safetensors.torch": "_TYPES",
    "torch": "_C _dynamo _foreach_mul_ _foreach_norm _functorch _subclasses",
    "torch._C": "_accelerator_setAllocatorSettings",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch._ops.OpOverload": "_opname _schema",
    "torch.Tensor": "_backward_hooks _base _post_accumulate_grad_hooks _version",
    "torch.distributed": "_functional_collectives _tools",
    "torch.distributed.distributed_c10d": "_get_default_store _set_pg_timeout",
    "torch.distributed.fsdp": "_fully_shard",
    "torch.distributed.fsdp._fully_shard": "_fsdp_common _fsdp_init",
    "torch.distributed.fsdp._fully_shard._fsdp_init": "_get_mesh_info",
    "torch.distributed.fsdp.FSDPModule": "_get_fsdp_state",
    "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState": "_fsdp_param_groups _lazy_init",
    "torch.distributed.tensor.DTensor": "_local_tensor",
    "torch.distributed.tensor.debug": "_clear_sharding_prop_cache",
    "torch.fx._pytree": "_deregister_pytree_flatten_spec",
    "torch.nn.Module": "_get_name _modules",
    "torch.ops.aten": """
        _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward _scaled_mm
    """,
    "torch.nn.attention.varlen": "_varlen_attn _varlen_attn_backward",
    "torch.testing": "_internal",
    "torch.utils": "_python_dispatch _pytree",
    "torch.utils._python_dispatch": "_disable_current_modes",
    "torch.utils._pytree": "_deregister_pytree_node _private_register_pytree_node",
}
# The planner knows these files by their names.
FILES = (
    "torch.distributed.fsdp._fully_shard._fsdp_collectives",
    "torch.distributed.fsdp._fully_shard._fsdp_param",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed.tensor._sharding_prop",
    "torchao.float8.float8_ops",
    "torchao.float8.float8_training_tensor",
    "torchao.float8.float8_utils",
)
STANDARD_LIBRARY = {"_exit", "_getframe", "_replace", "_asdict"}


def has(owner, name):
    found = pkgutil.resolve_name(owner)
    if hasattr(found, name):
        return True
    if inspect.ismodule(found):
        return any(module.name == name for module in pkgutil.iter_modules(getattr(found, "__path__", [])))
    return re.search(rf"\b{name}\b", inspect.getsource(found)) is not None


@pytest.mark.parametrize("owner", PRIVATE)
def test_they_are_still_there(owner):
    assert [name for name in PRIVATE[owner].split() if not has(owner, name)] == []


def test_the_files_are_still_there():
    assert [pkgutil.resolve_name(name).__name__ for name in FILES] == list(FILES)


def test_the_list_is_the_sources():
    used, own = set(), set()
    for path in Path(hf_fsdp2_trainer.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name):
                    overrides = path.name == "core.py" and name.startswith("_") and has("transformers.Trainer", name)
                    (used if overrides else own).add(name)
                case ast.Name(name, ast.Store()):
                    own.add(name)
                case ast.Attribute(_, name) | ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                    used.add(name)
                case ast.alias(name) | ast.ImportFrom(str(name), _, 0):
                    used.update(name.split("."))
    listed = {name for names in PRIVATE.values() for name in names.split()}
    private = {name for name in used if re.match("_[a-zA-Z]", name)} - STANDARD_LIBRARY
    assert private - own - listed == set()
    assert listed - private == set()
