import pytest

from tests.pool.packages import Packages
from tests.pool.team import Team


@pytest.fixture
def team_on(project_on, monkeypatch):
    def make(urls):
        team = Team(project_on(urls))
        for name, value in team.packages.env.items():
            monkeypatch.setenv(name, value)
        return team

    return make


@pytest.fixture
def team(team_on, servers):
    return team_on(servers)


@pytest.fixture
def packages(tmp_path, monkeypatch):
    packages = Packages(tmp_path / "packages")
    for name, value in packages.env.items():
        monkeypatch.setenv(name, value)
    return packages
