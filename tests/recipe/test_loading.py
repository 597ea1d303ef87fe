import pytest

from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.errors import UserError


@pytest.mark.parametrize("override", ["lora.r=1000000000", f"lora.r={10**30}", "lora.rank_pattern={q_proj: 99999999}"])
def test_a_huge_lora_rank_gets_a_message(override):
    with pytest.raises(UserError, match="from 1 to 16,384"):
        load_recipe("quickstart", [override]).peft_config()
