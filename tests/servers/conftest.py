import pytest

from shardfleet.servers.local.folder import HostFolder
from shardfleet.servers.local.servers import LocalServers


@pytest.fixture
def host(tmp_path, monkeypatch):
    """This host's folder in a fresh home with an awkward name."""
    home = tmp_path / "Zoë's home #1"
    monkeypatch.setenv("SHARDFLEET_HOME", str(home))
    yield HostFolder.in_home(home)
    LocalServers(home).stop(force=True)
