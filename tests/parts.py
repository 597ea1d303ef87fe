"""The objects that a trainer owns. Their names are mangled, so that none collides with a subclass's."""


def part(trainer, name):
    return getattr(trainer, f"_FSDP2Trainer__{name}")
