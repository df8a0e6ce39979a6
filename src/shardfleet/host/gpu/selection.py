"""Which cards this process may use, and the variables that show a handler only its own."""

import re
from collections.abc import Mapping, Sequence

from shardfleet.host.scheduler import was_granted_no_gpu
from shardfleet.spec.errors import UsageError
from shardfleet.spec.gpu import Gpu
from shardfleet.text.display import one_line

_CUDA = "CUDA_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"
_ROCR = "ROCR_VISIBLE_DEVICES"
_MIG = "MIG-"
_NEIGHBOUR_SHARE = 0.08  # of a card's memory; drivers and desktops take less
_INDEX = re.compile(r"[0-9]{1,6}")
_RANGE = re.compile(r"([0-9]{1,4})-([0-9]{1,4})")


def usable_gpus(gpus: Sequence[Gpu], environ: Mapping[str, str], wanted: str | None) -> list[Gpu]:
    """The cards that are up, left visible by the inherited variables, and in the `--gpus` list `wanted`."""
    visible = _visible(gpus, environ)
    if wanted is None and was_granted_no_gpu(environ):
        return []
    if wanted is None or wanted.strip().lower() == "all":
        return [gpu for gpu in visible if gpu.up]
    chosen: list[Gpu] = []
    for entry in _entries(wanted):
        named = _by_index_or_uuid(gpus, entry)
        if not named:
            raise UsageError(
                f"--gpus: `{one_line(entry)}` is not one of this machine's GPUs.", _listing(gpus)
            )
        allowed = [gpu for gpu in named if gpu in visible]
        if not allowed:
            inherited = " ".join(
                f"{name}={environ[name]}" for name in (_ROCR, _HIP, _CUDA) if name in environ
            )
            raise UsageError(
                f"--gpus: GPU {one_line(entry)} is hidden by {one_line(inherited)}.",
                "--gpus takes the machine's own indices. Choose a visible card, or unset the variable.",
            )
        chosen += [gpu for gpu in allowed if gpu.up and gpu not in chosen]
    if not chosen:
        raise UsageError(f"--gpus: `{one_line(wanted)}` names no working GPU.", _listing(gpus))
    return chosen


def _by_index_or_uuid(gpus: Sequence[Gpu], entry: str) -> list[Gpu]:
    if _INDEX.fullmatch(entry):
        return [gpu for gpu in gpus if gpu.index == int(entry)]
    return _named(gpus, entry)


def _entries(wanted: str) -> list[str]:
    entries = []
    for entry in wanted.replace(",", " ").split():
        span = _RANGE.fullmatch(entry)
        if span and int(span[1]) <= int(span[2]):
            entries += [str(number) for number in range(int(span[1]), int(span[2]) + 1)]
        else:
            entries.append(entry)
    return entries


def _listing(gpus: Sequence[Gpu]) -> str:
    if not gpus:
        return "No GPU was found here. Leave out --gpus to run on the CPU."
    cards = ", ".join(f"{gpu.index} ({gpu.uuid}{'' if gpu.up else ', down'})" for gpu in gpus)
    return f"Give indices, ranges such as 0-3, or UUIDs, from: {one_line(cards)}."


def _named(gpus: Sequence[Gpu], prefix: str) -> list[Gpu]:
    """Return the card whose UUID starts with `prefix`, or nothing if several do."""
    exact = [gpu for gpu in gpus if gpu.uuid.lower() == prefix.lower()]
    matching = exact or [gpu for gpu in gpus if prefix and gpu.uuid.lower().startswith(prefix.lower())]
    return matching if len(matching) == 1 else []


def _visible(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    if any(gpu.vendor == "amd" for gpu in gpus):
        # HIP counts within what ROCR leaves, and reads CUDA's variable when its own is unset.
        left_by_rocr = _narrowed(gpus, environ.get(_ROCR))
        return _narrowed(left_by_rocr, environ.get(_HIP, environ.get(_CUDA)))
    return _narrowed(gpus, environ.get(_CUDA))


def _narrowed(gpus: Sequence[Gpu], variable: str | None) -> list[Gpu]:
    """Apply a visibility variable as the runtimes do: in its order, up to the first entry that names no new card."""
    if variable is None or not gpus:
        return list(gpus)
    indices = list(dict.fromkeys(gpu.index for gpu in gpus))  # MIG slices share their card's
    kept: list[Gpu] = []
    for entry in map(str.strip, variable.split(",")):
        if _INDEX.fullmatch(entry):
            named = [gpu for gpu in gpus if int(entry) < len(indices) and gpu.index == indices[int(entry)]]
        else:
            named = _named(gpus, entry)
        if not named and entry.startswith(_MIG):
            # CUDA may well accept it, so going on with no GPU would be a silent fall to the CPU.
            raise UsageError(
                f"{_CUDA} names the MIG slice {one_line(entry)}, which the driver does not list.",
                "Use the slice's MIG-... UUID as `nvidia-smi -L` shows it.",
            )
        if not named or named[0] in kept:
            break
        kept += named
    return kept


def is_shared(cards: Sequence[Gpu]) -> bool:
    """Whether someone else uses these cards, given readings taken while we hold nothing on them."""
    return any(
        card.memory_total and (card.memory_used or 0) > _NEIGHBOUR_SHARE * card.memory_total for card in cards
    )


def room_on(cards: Sequence[Gpu]) -> int | None:
    return min((card.memory_free for card in cards if card.memory_free is not None), default=None)


def pinning(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> dict[str, str | None]:
    """The variables to set, or with None to unset, so that a process sees exactly these cards."""
    # A MIG slice has no index of its own. Other cards go by index, since some libraries reject UUIDs.
    devices = ",".join(gpu.uuid if gpu.uuid.startswith(_MIG) else str(gpu.index) for gpu in gpus)
    if not gpus:
        settings = {_CUDA: "", _ROCR: ""}
    elif gpus[0].vendor == "amd":
        settings = {_ROCR: devices}
    else:
        settings = {_CUDA: devices, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    # The variables stack, so an inherited one would narrow ours a second time.
    cleared: dict[str, str | None] = {name: None for name in (_CUDA, _HIP, _ROCR) if name in environ}
    return cleared | settings
