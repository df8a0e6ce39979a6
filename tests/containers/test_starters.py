"""What `init compose` and `init kubernetes` write, on a real engine, in a folder that is no checkout."""

import os
import re
import shutil
import sys

import pyarrow.parquet as pq
import pytest
import yaml

from shardfleet.host.ports import free_port
from shardfleet.servers.compose.stack import USUAL_PORTS
from shardfleet.servers.local.installer import ensure_servers_installed
from tests.containers.images import EXTRAS, ROOT, run
from tests.containers.stack import Checkout, compose_program
from tests.support.hosts import record_of
from tests.support.project import Project
from tests.support.waiting import PATIENCE, wait_for
from tests.test_docs import script_of

pytestmark = pytest.mark.timeout(1200)


def free_ports():
    ports = set()
    while len(ports) < len(USUAL_PORTS):
        ports.add(free_port())
    return dict(zip(USUAL_PORTS, ports, strict=True))


@pytest.fixture(scope="module")
def stack(engine, images, tmp_path_factory):
    stack = Checkout(tmp_path_factory.mktemp("project"), patterns=())
    project = stack.project = Project(stack.folder, None)
    project.setup(3, 'note("env", own=os.environ.get("GREETING"), owners=os.environ.get("REDIS_PASSWORD"))')
    project.write("requirements.txt", "docker\n")
    stack.set(**images, **free_ports())
    stack.set(GREETING="hello there", SHARDFLEET_EXTRAS=EXTRAS, SHARDFLEET_IMPORT_SECONDS=10)
    assert "docker compose build consumer" in stack.run(sys.executable, "-m", "shardfleet", "init", "compose")
    stack.image = f"{stack.values['COMPOSE_PROJECT_NAME']}-app"
    stack.compose("build", "consumer")
    yield stack
    run("docker", "rmi", stack.image)


def test_the_stack_runs_the_users_handler_and_is_unhealthy_while_that_cannot_be_imported(stack):
    project, good = stack.project, (stack.folder / "h.py").read_text()
    project.write("h.py", "import not_in_requirements\n")
    try:
        with pytest.raises(AssertionError, match="unhealthy"):
            stack.compose("up", "--detach", "--wait", "consumer")
        assert "not_in_requirements" in stack.compose("logs", "consumer")
        (stack.folder / "h.py").write_text(good)
        stack.compose("restart", "consumer")
        assert "complete" in stack.compose("run", "--rm", "producer", "--wait")
    finally:
        stack.compose("down", "--volumes", "--timeout=1")
    project.assert_complete([f"s00{n}.txt" for n in range(3)])
    assert {(row["own"], row["owners"]) for row in project.notes("env")} == {("hello there", "")}


def test_three_containers_with_the_jobs_command_and_environment_share_a_run(stack, engine, tmp_path):
    project = Project(tmp_path / "job", None)
    shards = project.setup(9, "gate(shard=shard)", stale_after=5, requires={"gpus": 0})
    project.cli("init", "kubernetes")
    [pod, secret] = [
        yaml.safe_load((project.folder / f"kubernetes/{name}.yaml").read_text()) for name in ("job", "secret")
    ]
    pod = pod["spec"]["template"]["spec"]
    [spec], user = pod["containers"], pod["securityContext"]
    project.folder.chmod(0o777)
    # In place of the image's `services install`, which needs the internet.
    servers = ensure_servers_installed(print)
    mounts = [
        f"{project.folder}:{spec['workingDir']}",
        f"{servers}:/var/cache/job/shardfleet/{servers.name}:ro",
    ]
    # conda's scripts name the folder that they were installed in, and the image's /root is closed to this user.
    (tmp_path / "root").mkdir(mode=0o755)
    mounts += [f"{tmp_path / 'root'}:/root", f"{servers}:{servers}:ro"]
    network = engine.networks.create(f"shardfleet-test-{os.getpid()}", internal=True)
    pods = []
    try:
        for _ in range(3):
            pods.append(
                engine.containers.run(
                    stack.image, ["sh", "-c", 'SHARDFLEET_ADDRESS=$(hostname -i) exec "$@"', "pod", *spec["command"]],
                    environment=secret["stringData"], user=f"{user['runAsUser']}:{user['runAsGroup']}",
                    working_dir=spec["workingDir"], volumes=mounts, network=network.name, cap_drop=["ALL"],
                    security_opt=["no-new-privileges"], init=True, detach=True,
                )
            )  # fmt: skip
        project.wait_starts(3)
        [server] = [one for one in pods if one.id.startswith(record_of(project).host)]
        server.kill()
        wait_for(
            lambda: (now := record_of(project)) and not server.id.startswith(now.host), "another pod to serve"
        )
        project.open_gate()
        assert [one.wait(timeout=PATIENCE)["StatusCode"] for one in pods if one is not server] == [0, 0]
    finally:
        for one in pods:
            print(one.logs().decode())
            one.remove(force=True)
        network.remove()
    project.assert_complete(shards)
    assert project.starts().total() == len(shards) + 1


def test_the_guide_to_a_pool(stack, images, tmp_path):
    """With its packages in a folder, since containers here may have no network. Grafana has no stand-in."""
    pool = Checkout(tmp_path / "pool", patterns=())
    wheels = pool.folder / "data/wheels"
    for version in ("23.2", "24.2", "25.0"):
        run(sys.executable, "-m", "pip", "download", "--dest", wheels, f"packaging=={version}")
    offline = {"UV_FIND_LINKS": str(wheels), "UV_OFFLINE": "1"}
    pool.set(**images, **free_ports(), **offline, SHARDFLEET_EXTRAS=EXTRAS)
    shutil.copy(
        stack.folder / "requirements.txt", pool.folder
    )  # so that the image's layers are there already
    script = script_of(ROOT / "docs/guides/pool.md").replace("docker compose", str(compose_program()))
    script = script.replace("consumer=4", "consumer=4 consumer")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    try:
        said = run("bash", "-ec", script, cwd=tmp_path, env=pool.env | offline | {"PATH": path})
        wait_for(
            lambda: all((pool.folder / f"data/{name}/_SUCCESS").exists() for name in ("old", "new")), "all"
        )
        logs = pool.compose("logs", "consumer")
    finally:
        pool.compose("down", "--volumes", "--timeout=1")
        run("docker", "rmi", f"{pool.values['COMPOSE_PROJECT_NAME']}-app")

    for output, versions in {"old": ["23.2"], "new": ["25.0"], "both/second": ["24.2", "23.2"]}.items():
        assert pq.read_table(pool.folder / f"data/{output}/data")["versions"].to_pylist() == [versions] * 40
    assert re.search(r"(?m)^new +\w+ +gpus +\S+ +5 ", said)
    assert logs.count("Serving the pool gpus") == 4
    assert len(list(pool.folder.glob("data/.cache/shardfleet/pool/environments/*/built"))) == 3
