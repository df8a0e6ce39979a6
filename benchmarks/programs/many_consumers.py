"""Many consumers as threads of one process. Each has its own connections and its own handler process."""

import os
import sys
import threading
from pathlib import Path

from shardfleet import Run
from shardfleet.consumer.io.log_tail import LogTail
from shardfleet.consumer.loop import Consumer
from shardfleet.consumer.spec import ConsumerSpec
from shardfleet.host.machine import host_name, total_memory
from shardfleet.output.records import records_of
from shardfleet.queue.urls import ServerUrls


def main(run_file: str, count: int) -> None:
    run = Run.load(run_file)
    run_id = records_of(run).require_run().run_id
    urls = ServerUrls(os.environ["SHARDFLEET_AMQP_URL"], os.environ["SHARDFLEET_REDIS_URL"])
    threads = []
    for name in (f"crowd-{os.getpid()}-{number}" for number in range(count)):
        scratch = Path(os.environ["SHARDFLEET_SCRATCH"], name)
        spec = ConsumerSpec(
            id=name,
            slot=name,
            run=run,
            run_id=run_id,
            urls=urls,
            scratch=scratch,
            host=host_name(),
            memory_share=total_memory(),
        )
        threads.append(threading.Thread(target=Consumer(spec, LogTail(print)).run))
        threads[-1].start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
