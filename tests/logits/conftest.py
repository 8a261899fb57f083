import pytest

from polyfuse.logits import LogitsPipe


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def make_pipe(request):
    return lambda ops, input_type=None: LogitsPipe(ops, input_type, request.param)
