import pytest

from shardfleet.fleet import preflight
from shardfleet.spec.errors import UsageError
from shardfleet.spec.run import Run


def test_the_credentials_for_inputs_are_forwarded_like_the_others(monkeypatch):
    name, secret = "SHARDFLEET_INPUT_AWS_SECRET_ACCESS_KEY", "the-source-buckets"
    monkeypatch.setenv(name, secret)

    def run_with(env):
        return Run(
            handler="h.py:f", input="s3://source", output="out", fleet={"provider": "local", "env": env}
        )

    with pytest.raises(UsageError, match=f"The machines need .*{name}"):
        preflight.check_run(run_with([]))
    fleet = run_with([name]).fleet
    assert preflight.forwarded(fleet) == {name: secret} and secret in preflight.secrets_at_hand(fleet)
