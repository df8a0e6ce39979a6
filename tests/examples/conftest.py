import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError


@pytest.fixture(scope="session")
def need_model():
    def need(model, file):
        try:
            hf_hub_download(model, file)
        except (HfHubHTTPError, LocalEntryNotFoundError):
            pytest.skip(f"{model} is not cached and cannot be downloaded")

    return need
