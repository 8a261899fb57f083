"""The generator, the schedules, and the memory that the kernels need."""

import pickle

import numpy as np

import polyfuse as pf
from polyfuse.logits import LOGITS, LogitsPipe, TopK
from polyfuse.logits.kernels import philox
from tests.logits.cases import PIPELINES, per_row, random_rows
from tests.logits.exact import exact

# Oclgrind is slow, and PoCL's build time grows quickly with the levels of a reduction's tree.
SMALL_GPU = pf.Target(kind="gpu", max_group_size=2)


def test_philox_gives_the_known_answers_of_its_authors():
    words = philox.random_words("key[i]", tuple(f"counter[i,{n}]" for n in range(4)))
    stores = [f"y[i,{n}] = word{n}" for n in range(4)]
    kernel = pf.make_kernel(["{[i]: 0<=i<n}", philox.DOMAIN], ["for i", words, *stores, "end"])
    digits_of_pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]
    counter = np.uint32([[0] * 4, [2**32 - 1] * 4, digits_of_pi])
    key = np.uint64([0, 2**64 - 1, 0x299F31D0_A4093822])
    assert pf.compile(kernel)(counter=counter, key=key).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


def test_on_a_cpu_a_draw_is_one_launch_of_vector_code_without_scratch_buffers():
    ops, rows = PIPELINES["in sequence"][1], random_rows(LOGITS, (2, 1000))
    pipe, values = LogitsPipe(ops), per_row(ops, 2)
    ((stage, arguments),) = pipe._calls(values)
    variant = stage.function(rows.shape, arguments).variant(x=rows, **arguments)
    assert len(variant.generated.schedule) == 1
    assert not variant.generated.scratch and not variant.generated.notes
    assert variant.kernel.nest.tags["token"] == "vec"
    assert {step.evidence for step in variant.kernel.steps} == {"proved"}


def test_a_filter_that_is_scheduled_for_a_gpu_runs_on_the_default_device():
    pipe, rows = LogitsPipe([TopK()], LOGITS), np.round(random_rows(LOGITS, (3, 700)), 1)
    ks = np.int32([1, 40, 699])
    (kernel,) = pipe.kernels(rows, SMALL_GPU, top_k=ks)
    assert "l.0" in kernel.nest.tags.values()
    assert (pf.compile(kernel)(x=rows, top_k=ks).y == exact(pipe.ops, rows, top_k=ks)).all()


def test_a_gpu_schedule_has_no_races_and_draws_the_ids_of_the_cpu(oclgrind, run_python, tmp_path):
    ops, rows = PIPELINES["in sequence"][1], random_rows(LOGITS, (5, 300))
    rows[1, :290] = -np.inf
    values = per_row(
        ops, 5, temperature=[1, 1, 0, 2, 1], top_k=[40, 3, 9, 999, 1], top_p=[0.3, 1, 0.5, 0.1, 0.9]
    )
    pipe = LogitsPipe(ops)
    (kernel,) = pipe.kernels(rows, SMALL_GPU, **values)
    expected = [*pipe(rows, **values, seed=5)[:4], -1]
    rows[4, 7] = np.nan
    arguments = {"x": rows, **pipe._calls({**values, "seed": 5})[0][1]}
    (tmp_path / "call").write_bytes(pickle.dumps((kernel, arguments)))
    script = f"""
        import pickle, polyfuse as pf
        kernel, arguments = pickle.load(open({str(tmp_path / "call")!r}, "rb"))
        print(*pf.compile(kernel)(**arguments))
    """
    result = run_python(script, **oclgrind)
    assert result.stderr == "" and list(map(int, result.stdout.split())) == expected
