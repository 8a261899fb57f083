import pytest

from tests.property.schedules import check_schedule


@pytest.mark.parametrize("seed", range(6))
def test_a_random_kernel_keeps_its_results_and_its_steps_replay(seed):
    check_schedule(seed, "cpu")
