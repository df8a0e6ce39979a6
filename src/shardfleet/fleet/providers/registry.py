"""From a provider's name to the provider."""

from shardfleet.fleet.providers.base import Provider
from shardfleet.fleet.providers.docker import Docker
from shardfleet.fleet.providers.local import Local
from shardfleet.fleet.providers.runpod import RUNPOD, RunPod
from shardfleet.fleet.providers.vast import VAST, Vast
from shardfleet.servers.settings import load_settings
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run
from shardfleet.text.display import one_line, suggestion

NAMES = ("local", "docker", "vast", "runpod")
VENDORS = {"vast": VAST, "runpod": RUNPOD}


def open_provider(name: str, run: Run | None = None) -> Provider:
    """Open a provider. Without a run it can list, restart and destroy, but not rent."""
    fleet = run.fleet if run else None
    vram = run.requires.free_vram if run else None
    match name:
        case "local":
            return Local(load_settings().home / "machines")
        case "docker":
            return Docker(fleet, bool(run and run.requires.needs_gpu))
        case "vast":
            return Vast(fleet, vram)
        case "runpod":
            return RunPod(fleet, vram)
    raise UsageError(
        f"There is no provider `{one_line(name)}`.", suggestion(name, NAMES) or f"Use: {', '.join(NAMES)}."
    )
