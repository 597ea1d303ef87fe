"""Only what torch says about torchao's own imports is kept from the user."""

import enum
import logging
import subprocess
import sys

import pytest
from torch.utils import _pytree

import hf_fsdp2_trainer  # noqa: F401


@pytest.mark.parametrize(("module", "shown"), [("torchao.quantization", False), ("my_script", True)])
def test_the_enum_warning_is_hidden_for_torchao_alone(module, shown):
    record = logging.makeLogRecord({"msg": "%s: register_constant()", "args": (enum.Enum("A", "a", module=module),)})
    assert bool(_pytree.log.filter(record)) == shown


def test_the_filter_is_in_place_before_torch_is_imported():
    code = "import logging, sys, hf_fsdp2_trainer\n"
    code += "print(len(logging.getLogger(sys.argv[1]).filters), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, _pytree.log.name], text=True) == "1 False\n"
