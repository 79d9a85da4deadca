"""The tests' own hold on the product."""

import pytest

from tests.processes import run_ranks
from tests.seams import INTERNALS, internal


@pytest.mark.parametrize("role", INTERNALS)
def test_each_internal_name_resolves(role):
    assert internal(role) is not None


def test_a_fault_that_never_strikes_fails_its_test(project):
    with pytest.raises(AssertionError, match="kill_at_step:0:1 never struck"):
        run_ranks(project.file, "--phase", "check", fault="kill_at_step:0:1")
