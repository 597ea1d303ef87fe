"""Only what torch says about torchao's own imports is kept from the user."""

import enum
import logging

import pytest
from torch.utils import _pytree

import hf_fsdp2_trainer.runtime  # noqa: F401


@pytest.mark.parametrize(("module", "shown"), [("torchao.quantization", False), ("my_script", True)])
def test_the_enum_warning_is_hidden_for_torchao_alone(module, shown):
    record = logging.makeLogRecord({"msg": "%s: register_constant()", "args": (enum.Enum("A", "a", module=module),)})
    assert bool(_pytree.log.filter(record)) == shown
