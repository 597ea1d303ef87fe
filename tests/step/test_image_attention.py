import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from hf_fsdp2_trainer.data.batch.loader import MicroBatch
from hf_fsdp2_trainer.step.image_attention import attend_within_images, with_image_spans


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.booleans(), max_size=12), min_size=1, max_size=3),
    st.none() | st.integers(1, 8),
    st.sampled_from([1, 2, 4]),
)
def test_it_is_attention_under_the_whole_mask(examples, window, key_heads):
    lengths = torch.tensor([len(each) + 1 for each in examples])
    is_image = torch.tensor([flag for each in examples for flag in (False, *each)])
    batch = with_image_spans(MicroBatch({"input_ids": is_image.long()[None]}, tuple(lengths.tolist()), None, None), 1)

    places, owner, run = torch.arange(len(is_image)), torch.repeat_interleave(lengths), (~is_image).cumsum(0)
    near = (owner[:, None] == owner) & (places[:, None] - places < (window or len(places)))
    causal = places[:, None] >= places
    one_image = (run[:, None] == run) & is_image[:, None] & is_image
    inputs = [
        torch.randn(1, heads, len(places), 4, dtype=torch.float64, requires_grad=True)
        for heads in (4, key_heads, key_heads)
    ]

    def attend(mask):
        return scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True).transpose(1, 2)

    ours = attend_within_images(attend(near & causal), *inputs, batch.images, 0.0, 0.3, window)
    theirs = attend(near & (causal | one_image))
    torch.testing.assert_close(ours, theirs)
    grad = torch.randn_like(ours)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(theirs, inputs, grad))
