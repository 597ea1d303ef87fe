"""`python -m hf_fsdp2_trainer.check [RECIPE]`, the form that torchrun and accelerate can launch."""

import sys

from .cli import main

if __name__ == "__main__":
    main(["check", *sys.argv[1:]])
