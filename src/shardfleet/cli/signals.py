"""SIGTERM and SIGUSR1 unwind a command just as Ctrl-C does, so that one clean-up path serves all three."""

import signal
import sys
import threading

_STOPS = (signal.SIGTERM, signal.SIGUSR1)  # the second is Slurm's usual warning


class TerminatedError(KeyboardInterrupt):
    pass


def _terminated(*_: object) -> None:
    # Schedulers may repeat it, and only a person's Ctrl-C should cut the grace period short.
    for number in _STOPS:
        signal.signal(number, lambda *_: None)
    raise TerminatedError


def _deliver_again(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that strikes inside a finaliser, and the command would carry on."""
    if not issubclass(lost.exc_type, KeyboardInterrupt):
        sys.__unraisablehook__(lost)
        return
    number = signal.SIGINT
    if issubclass(lost.exc_type, TerminatedError):
        number = signal.SIGTERM
        signal.signal(number, _terminated)
    again = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), number])  # not in this hook
    again.daemon = True
    again.start()


def unwind_on_signals() -> None:
    for number in _STOPS:
        signal.signal(number, _terminated)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.unraisablehook = _deliver_again
