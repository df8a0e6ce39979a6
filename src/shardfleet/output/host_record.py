"""Which host serves a run, as its output records it. The record with the highest number counts."""

from collections.abc import Iterator

from pydantic import BaseModel, Field, ValidationError

from shardfleet.output.numbered_files import NumberedFiles
from shardfleet.spec.shard_spec import PRIVATE
from shardfleet.storage.base import Store
from shardfleet.text.display import one_line


class SharedEndpoint(BaseModel):
    """Where shared servers listen."""

    addresses: list[str] = Field(max_length=16)
    ports: dict[str, int]  # "amqp" and "redis", and "metrics" once they are ready
    fingerprint: str  # of the secret that lets a host in
    ready: bool = False
    peers: int = 0  # other hosts that are using the servers


class HostRecord(BaseModel):
    """Outputs get copied and published, so it holds no secret."""

    format: int = 1
    servers: str = Field(pattern=r"^[0-9a-f]{16}$")  # names one RabbitMQ and Redis
    host: str
    job: str | None = None
    pid: int = Field(gt=0, lt=2**31)
    pid_space: str = ""
    stale_after: float = Field(gt=0)
    beat: int = 0  # the sign of life, since clocks may differ
    at: float = 0  # by that host's clock, so only ever a hint
    endpoint: SharedEndpoint | None = None  # None while the servers listen on loopback only
    queue_in_redis: bool = False  # never so with an endpoint, and so not signed
    signature: str = ""  # of a record with an endpoint

    @property
    def signed_text(self) -> bytes:
        return self.model_dump_json(exclude={"signature", "queue_in_redis"}).encode()

    @property
    def who(self) -> str:
        return one_line(self.host + (f" (job {self.job})" if self.job else ""))[:200]


FOLDER = f"{PRIVATE}/hosts"
_LARGEST = 64 * 1024


class HostRecords:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._files = NumberedFiles(store, FOLDER)

    def newest_first(self) -> Iterator[tuple[int, HostRecord | None]]:
        """Each with its number. None stands for a file that is not a record."""
        for number in self._files.numbers():
            try:
                with self._store.open(self._files.name(number)) as file:
                    record = HostRecord.model_validate_json(file.read(_LARGEST))
            except FileNotFoundError:
                continue
            except ValidationError:
                record = None
            yield number, record

    def newest(self) -> HostRecord | None:
        return next((record for _, record in self.newest_first() if record), None)

    def create(self, number: int, record: HostRecord) -> bool:
        """False if another host was quicker."""
        return self._files.append(number, record.model_dump_json(indent=2).encode(), keep=1)

    def rewrite(self, number: int, record: HostRecord) -> None:
        self._store.write(self._files.name(number), record.model_dump_json(indent=2).encode())

    def delete_up_to(self, last: int) -> None:
        self._files.delete([number for number in self._files.numbers() if number <= last])
