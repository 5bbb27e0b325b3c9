"""The test configuration: temporary directories, and warnings as errors."""

import tempfile
import warnings
from pathlib import Path

import pytest

from fairgrid.files import get_cache_directory


def test_working_directory_and_the_cache_are_temporary():
    temporary_root = Path(tempfile.gettempdir()).resolve()
    assert Path.cwd().parent == temporary_root and not list(Path.cwd().iterdir())
    assert get_cache_directory().resolve().is_relative_to(temporary_root)


@pytest.mark.parametrize("module", ["fairgrid", "fairgrid.suite.workers", "robocourier.env", __name__])
def test_our_warnings_are_errors(module):
    with pytest.raises(DeprecationWarning, match="deprecated"):
        warnings.warn_explicit("deprecated", DeprecationWarning, "source.py", 1, module=module)
