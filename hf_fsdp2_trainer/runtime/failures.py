"""Telling a failure once on each machine. When one rank fails, the others' collectives fail next."""

import contextlib
import fcntl
import os
import re
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from .console import console, printable
from .errors import Failure

REPORT = "HF_FSDP2_FAILURE_FILE"
"""Names the file in which the first rank of a machine to end early leaves its exit code."""

# gloo raises a plain RuntimeError, so only the text tells. Then come the rendezvous and NCCL.
_LOST_PEER = re.compile(
    r"gloo/transport.*(by peer|Broken pipe|Timed out|Read error|Socket closed|[cC]onnect)"
    r"|clients joined|client socket has (timed out|failed to connect)|wait timeout after|Connection was likely closed"
    r"|ncclRemoteError|remote process exited"
)


class LostPeer(Failure, RuntimeError):
    """Another rank has died or gone silent."""

    on_one_rank = True

    def __str__(self) -> str:
        return (
            f"{self.args[0]}: see the other ranks' output, then run the same command again "
            "(with a higher training.ddp_timeout, if one was only slow)."
        )


@contextlib.contextmanager
def naming_lost_peers() -> Iterator[None]:
    """Turn a collective's failure into `LostPeer`. Its traceback only says where this rank happened to be."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, LostPeer) or not _LOST_PEER.search(str(error)):
            raise
        # Its first sentence, less the place in torch's source, may have the other node's address.
        detail = re.sub(r"\[[^]]*\.(cc|cpp|h):\d+\] *", "", re.split(r"\. |\n", str(error))[0]).rstrip(".")
        raise LostPeer(f"rank {os.environ.get('RANK', 0)} has lost another rank ({detail})") from None


def report(error: BaseException) -> int:
    """Show the error, unless another rank of this machine has shown its own. Returns the first one's exit code."""
    if not isinstance(error, Failure):
        return tell_once("".join(traceback.format_exception(error)).rstrip(), 1)
    if isinstance(error, LostPeer):
        time.sleep(0.5)  # the launcher may know what became of it
    return tell_once(f"error: {error}", error.exit_code, on_every_rank=not error.on_one_rank)


def abort(error: Failure) -> NoReturn:
    """End the process from a thread. The main one is inside a collective, and can't be interrupted."""
    try:
        console.show_cursor()  # the progress bar has hidden it
        report(error)
    finally:
        os._exit(error.exit_code)


def tell_once(text: str, code: int, *, on_every_rank: bool = False, path: Path | None = None) -> int:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ValueError):  # on a full disk, each rank speaks
            if path := path or _report_file():
                file = stack.enter_context(path.open("a+b", buffering=0))
                fcntl.flock(file, fcntl.LOCK_EX)  # the others wait, since a launcher kills all when one exits
                if first := path.read_bytes():
                    return int(first)
                file.write(b"%d" % code)
        if path or not on_every_rank or os.environ.get("LOCAL_RANK", "0") == "0":
            console.print(printable(text))
    return code


def _report_file() -> Path | None:
    if REPORT in os.environ:
        return Path(os.environ[REPORT])
    own = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # torchrun's ATTEMPT/RANK/error.json
    return own.parents[1] / "hf-fsdp2-failure" if own.name == "error.json" and own.parent.is_dir() else None
