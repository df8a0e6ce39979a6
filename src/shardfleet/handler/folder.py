"""What an output folder may hold: plain files that a bucket could hold too."""

import os
import shutil
from collections.abc import Iterator
from itertools import islice

from shardfleet.spec.errors import CallError
from shardfleet.spec.shard_spec import MAX_FILES_PER_FOLDER, SUCCESS, name_problem
from shardfleet.text.display import one_line


def files_in(folder: str) -> list[str]:
    """The folder's files. Raises CallError unless it can be committed. A link to a folder inside it becomes a copy."""
    if os.path.islink(folder) or not os.path.isdir(folder):
        raise CallError("no_output", "shard.output is no longer a folder.", "Write files into it.")
    files = list(islice(_walk(folder, folder), MAX_FILES_PER_FOLDER + 1))
    if not files:
        raise CallError(
            "no_output",
            "The handler left shard.output empty.",
            "Write a file into that folder, even an empty one.",
        )
    if len(files) > MAX_FILES_PER_FOLDER:
        raise CallError(
            "permanent", f"shard.output holds over {MAX_FILES_PER_FOLDER:,} files.", "Pack them into a tar."
        )
    return files


def _walk(top: str, folder: str) -> Iterator[str]:
    mode = os.stat(folder).st_mode
    if mode & 0o700 != 0o700:  # or it could be neither moved nor deleted
        os.chmod(folder, mode | 0o700)
    for entry in list(os.scandir(folder)):
        name = entry.path[len(top) + 1 :]
        if flaw := name_problem(name.replace(SUCCESS, "_")):
            raise _refusal(name, flaw, "Rename it.")
        if entry.is_symlink():
            _settle_link(top, name)
        if os.path.isdir(entry.path):
            yield from _walk(top, entry.path)
        elif os.path.isfile(entry.path):
            yield entry.path
        else:
            raise _refusal(name, "is neither a file nor a folder", "Put it in shard.scratch.")


def _settle_link(top: str, name: str) -> None:
    link = f"{top}/{name}"
    target = os.path.realpath(link)
    if not target.startswith(f"{os.path.realpath(top)}/") or not os.path.exists(target):
        raise _refusal(name, "is a link to nothing inside the folder", "Copy the file in its place.")
    if os.path.isdir(target):
        below = (
            os.path.join(folder, one) for folder, names, files in os.walk(target) for one in names + files
        )
        if any(map(os.path.islink, below)):  # which could lead round in a circle
            raise _refusal(name, "is a link to a folder that holds links", "Copy the folder in its place.")
        os.unlink(link)
        shutil.copytree(target, link)


def _refusal(name: str, flaw: str, fix: str) -> CallError:
    return CallError("permanent", f"In shard.output, `{one_line(name)[:200]}` {flaw}.", fix)
