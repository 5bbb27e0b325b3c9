import pytest


@pytest.fixture(autouse=True)
def minari_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(directory := tmp_path / "minari"))
    return directory


@pytest.fixture(autouse=True)
def isolate_inspect_data(tmp_path_factory, monkeypatch):
    """Keep Inspect's trace logs out of the user's data directory."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / "data"))
