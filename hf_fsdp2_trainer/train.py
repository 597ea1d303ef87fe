"""`python -m hf_fsdp2_trainer.train RECIPE`, the form that torchrun and accelerate can launch."""

import sys

from .cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
