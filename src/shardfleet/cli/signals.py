"""SIGTERM unwinds a command just as Ctrl-C does, so that one clean-up path serves both."""

import signal


class TerminatedError(KeyboardInterrupt):
    pass


def unwind_on_signals() -> None:
    def terminated(*_: object) -> None:
        # Schedulers may repeat it, and only a person's Ctrl-C should cut the grace period short.
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise TerminatedError

    signal.signal(signal.SIGTERM, terminated)
    signal.signal(signal.SIGINT, signal.default_int_handler)
