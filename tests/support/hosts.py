"""Several hosts of one run, on this machine: each is a command with a home of its own."""

import signal
from contextlib import suppress

import psutil

from shardfleet.host.processes import is_alive
from shardfleet.output.host_record import HostRecords
from tests.support.waiting import wait_for


class Host:
    def __init__(self, project, name, *flags, env=None):
        self.home = str(project.folder / f"home-{name}")
        self.env = {"SHARDFLEET_HOME": self.home, **(env or {})}
        self._project, self._flags = project, flags
        self.start()

    def start(self):
        self.command = self._project.start("run", "run.toml", *self._flags, env=self.env)

    def processes(self, only=""):
        """Those whose name has `only` in it. The servers lack the command's variables, but live in its home."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                places = (
                    process.cwd(),
                    *process.cmdline()[-1:],
                    f"{process.environ().get('SHARDFLEET_HOME')}/",
                )
                is_ours = any(place.startswith(f"{self.home}/") for place in places)
                if is_ours and only in process.name() and is_alive(process):
                    found.append(process)
        return found

    def send(self, number, only=""):
        for process in self.processes(only):
            with suppress(psutil.Error):
                process.send_signal(number)

    def kill(self):
        def none_left():
            self.send(signal.SIGKILL)
            return not self.processes()

        self.send(signal.SIGSTOP)  # so that none can tidy up after another
        wait_for(none_left, "the host's processes to go")
        self.command.wait()


def record_of(project):
    return HostRecords(project.records.store).newest()


def serving(project, hosts):
    """The host whose servers are up."""

    def find():
        record = record_of(project)
        is_up = record and (record.endpoint is None or record.endpoint.ready)
        return is_up and next(
            (one for one in hosts if one.command.pid == record.pid and one.command.poll() is None), None
        )

    return wait_for(find, "a host to serve")
