import pytest


def sweep(values, quick):
    """Return a test's parameters, of which `make test` runs only those in `quick`, and `make test-all` the others."""
    assert all(value in values for value in quick)
    return [value if value in quick else pytest.param(value, marks=pytest.mark.exhaustive) for value in values]
