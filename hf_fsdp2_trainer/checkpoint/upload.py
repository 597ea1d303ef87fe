"""Uploads during training, for `push_to_hub`."""

from functools import partial
from pathlib import Path

from transformers import TrainingArguments, utils
from transformers.utils import PushInProgress


def should_upload(args: TrainingArguments, running: PushInProgress | None) -> bool:
    return args.hub_strategy != "end" and (args.hub_always_push or running is None or running.is_done())


def upload(repo: str, args: TrainingArguments, checkpoint: Path, step: int) -> PushInProgress:
    """Start pushing the model in `output_dir` and, if `hub_strategy` says so, the checkpoint."""
    hub = {"repo_id": repo, "token": args.hub_token, "revision": args.hub_revision, "run_as_future": True}
    push, message = partial(utils.hf_api().upload_folder, **hub), f"Training in progress, step {step}"
    jobs = [push(folder_path=args.output_dir, ignore_patterns=["_*", "checkpoint-*"], commit_message=message)]
    if args.hub_strategy in ("checkpoint", "all_checkpoints"):
        name = "last-checkpoint" if args.hub_strategy == "checkpoint" else checkpoint.name
        message += ", checkpoint"
        # A run on fewer ranks writes fewer shards than the one whose checkpoint it replaces.
        jobs.append(push(folder_path=checkpoint, path_in_repo=name, delete_patterns="shard-*", commit_message=message))
    return PushInProgress(jobs)
