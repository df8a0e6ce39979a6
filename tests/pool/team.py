"""A pool's hosts, and jobs in folders of their own. Handlers leave their notes in the project's folder."""

import json
import secrets
import textwrap

from shardfleet import Run
from shardfleet.api.checked_plans import checked_plans
from shardfleet.api.publish import publish_plans
from shardfleet.output.records import records_of
from shardfleet.planning.choices import Choices
from shardfleet.queue.ledger.client import Ledger
from shardfleet.views.status import status_on
from tests.pool.packages import Packages
from tests.support.cards import Cards
from tests.support.project import MARK, PRELUDE, toml_value
from tests.support.waiting import wait_for

_PRELUDE = PRELUDE.replace("Path(__file__).parent", f"Path(os.environ[{MARK!r}])")
# It waits for a gate of its own, or for its job's.
GATED = """
def f(shard):
    note("start", job=JOB, shard=shard.id, attempt=shard.attempt, card=os.environ.get("CUDA_VISIBLE_DEVICES"))
    while not any((HERE / f"gate-{name}").exists() for name in (JOB, f"{JOB}-{shard.id}")):
        shard.progress(0)
        time.sleep(0.02)
    finish(shard)
"""


class Team:
    def __init__(self, project):
        self.project = project
        self.pool = f"pool-{secrets.token_hex(4)}"
        self.packages = Packages(project.folder / "packages")
        self.cache = project.folder / "cache"
        project.env |= self.packages.env | {"XDG_CACHE_HOME": str(self.cache)}

    def cards(self, count):
        folder = self.project.folder / f"cards-{secrets.token_hex(2)}"
        folder.mkdir()
        return Cards(folder, count)

    def host(self, *words, env=None):
        return self.project.start("consume", "--pool", self.pool, *words, env=env)

    def job(self, name, source=GATED, **keys):
        return Job(self, name, source, keys)

    def environments(self):
        return [built.parent for built in self.cache.glob("shardfleet/pool/environments/*/built")]


class Job:
    def __init__(self, team, name, source, keys):
        self.name = name
        self.project = project = team.project
        self.folder = project.folder / name
        self.out = project.folder / f"out-{name}"
        self.file = f"{name}/run.toml"
        self.write(source)
        defaults = {
            "name": name,
            "output": str(self.out),
            "pool": team.pool,
            "retry_delay": 0,
            "backups": False,
        }
        defaults |= {} if "steps" in keys or "command" in keys else {"handler": "h.py:f"}
        defaults |= {} if "input" in keys else {"num_shards": 2}
        lines = [f"{key} = {toml_value(value)}\n" for key, value in (defaults | keys).items()]
        project.write(self.file, "".join(lines))
        self.run = Run.load(project.folder / self.file)

    def write(self, source):
        self.project.write(f"{self.name}/h.py", f"{_PRELUDE}JOB = {self.name!r}\n{textwrap.dedent(source)}")

    def publish(self, choices=None, **keys):
        """In this process, which spares an interpreter's start."""
        run = Run.load(self.project.folder / self.file, **keys)
        with checked_plans(run, choices or Choices()) as plans:
            publish_plans(plans, self.project.urls)
        return self

    @property
    def records(self):
        return records_of(self.out)

    def status(self):
        with Ledger(self.project.urls) as server:
            return status_on(server, self.out)

    def wait(self, condition, what):
        return wait_for(
            lambda: (status := self.status()) and condition(status) and status, f"{self.name} {what}"
        )

    def wait_end(self, state="complete"):
        status = self.wait(lambda status: status.ended, "to end")
        assert status.state == state, status.reason
        return status

    def wait_why(self, words):
        return self.wait(lambda status: words in (status.pool.why or ""), f"to wait with {words!r}").pool

    def notes(self, kind="start"):
        return [row for row in self.project.notes(kind) if row["job"] == self.name]

    def wait_starts(self, count):
        wait_for(lambda: len(self.notes()) >= count, f"{count} starts of {self.name}")
        return self.notes()

    def let_through(self, shard=None):
        self.project.open_gate(f"{self.name}-{shard}" if shard else self.name)

    def rows(self, step=""):
        files = sorted((self.out / step).glob("data/*.jsonl"))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]
