"""Keeps the tests away from the user's cache, its settings, and the tuning database."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parent.parent
CACHE_SETTINGS = [
    "POLYFUSE_NO_CACHE",
    "LOOPY_NO_CACHE",
    "CG_NO_CACHE",
    "POLYFUSE_ABORT_ON_CACHE_MISS",
    "LOOPY_ABORT_ON_CACHE_MISS",
    "POLYFUSE_CACHE_MAX_MB",
]
for setting in CACHE_SETTINGS:
    os.environ.pop(setting, None)
# For doctests and for fixtures that outlive a test, which `_private_results` doesn't reach.
_shared_results = tempfile.TemporaryDirectory(prefix="polyfuse-tests-")
os.environ["POLYFUSE_TUNING_DB"] = os.path.join(_shared_results.name, "tuning.sqlite")


@pytest.fixture(autouse=True)
def _private_environment():
    """A local Dask cluster leaves OMP_NUM_THREADS=1 set, which later tests' processes would get."""
    before = set(os.environ)
    yield
    for name in set(os.environ) - before:
        del os.environ[name]


@pytest.fixture(autouse=True)
def _private_results(monkeypatch):
    """One test's winners must not change what `jit` does in the next."""
    with tempfile.TemporaryDirectory(prefix="polyfuse-tests-") as folder:
        monkeypatch.setenv("POLYFUSE_TUNING_DB", os.path.join(folder, "tuning.sqlite"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POLYFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_saved_binaries(request, monkeypatch):
    """Asking PoCL for a binary compiles it again, which would take a fifth of the suite's time."""
    if request.path.parent.name not in ("runtime", "cuda", "tune", "cli"):
        monkeypatch.setattr(
            "polyfuse.runtime.variants.Variant.save_binary",
            lambda variant: setattr(variant, "awaits_saving", False),
        )


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A background job inherits an ignored SIGINT, and the tests of Ctrl-C would then hang."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(params=["host", "cpu"])
def launcher(request, monkeypatch):
    """Runs a test on the host launcher, and again through PyOpenCL."""
    monkeypatch.setenv("POLYFUSE_DEVICE", "" if request.param == "host" else request.param)
    return request.param


@pytest.fixture
def run_python():
    """Runs a script in a new process with more environment variables, and returns the result."""

    def run(script, *, check=True, **environment):
        result = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            env={**os.environ, "PYTHONPATH": str(REPOSITORY)}
            | {name: str(value) for name, value in environment.items()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0 or not check, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def oclgrind(tmp_path_factory):
    """The environment variables under which a new process runs its kernels on Oclgrind."""
    libraries = sorted(Path("/usr/lib").glob("oclgrind/liboclgrind-rt-icd.so"))
    if not libraries:
        pytest.skip("Oclgrind is not installed")
    vendors = tmp_path_factory.mktemp("vendors")
    (vendors / "oclgrind.icd").write_text(f"{libraries[0]}\n")
    return {
        "OCL_ICD_VENDORS": str(vendors),
        "POLYFUSE_DEVICE": "oclgrind",
        "OCLGRIND_DATA_RACES": "1",
        # Its optimiser turns `mask ? 1 : 0` into a widening of 1-bit lanes, which it runs as 255.
        "OCLGRIND_BUILD_OPTIONS": "-cl-opt-disable",
    }
