SCRIPT = """
    import numpy as np, polyfuse as pf

    print(pf.compile(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"))(x=np.ones(2)))
"""


def test_damaged_caches_of_loopy_and_pyopencl_cost_a_warning(run_python, tmp_path):
    run_python("import polyfuse", XDG_CACHE_HOME=tmp_path)
    databases = list(tmp_path.glob("pytools/*.sqlite"))
    assert any("loopy" in path.name for path in databases)
    for path in databases:
        path.write_bytes(path.read_bytes()[:1000])
    result = run_python(SCRIPT, XDG_CACHE_HOME=tmp_path)
    assert result.stdout == "[2. 2.]\n"
    assert "loopy can't open its own disk cache" in result.stderr


def test_a_user_cache_folder_that_cannot_be_written(run_python, tmp_path):
    (tmp_path / "file").write_text("")
    result = run_python(SCRIPT, XDG_CACHE_HOME=tmp_path / "file", POLYFUSE_CACHE_DIR="")
    assert result.stdout == "[2. 2.]\n"
    assert "Can't write to the cache" in result.stderr


def test_importing_polyfuse_changes_nothing_in_its_libraries(run_python):
    run_python("""
        import os, signal, sys
        import islpy, loopy, ml_dtypes, numpy, pymbolic, pyopencl.array, pytools

        def state():
            found = {"environment": str(os.environ)}
            found |= {number: signal.getsignal(number) for number in signal.valid_signals()}
            for name, module in list(sys.modules.items()):
                if name.startswith(("islpy", "loopy", "numpy", "pymbolic", "pyopencl", "pytools")):
                    for key, value in vars(module).items():
                        found[name, key] = id(value)
                        for member in vars(value).items() if isinstance(value, type) else ():
                            found[name, key, member[0]] = id(member[1])
            return found

        before = state()
        import polyfuse
        after = state()
        assert not before.items() - after.items()
        # A package gains the modules that are loaded, but no class gains a member.
        assert not [key for key in after.keys() - before.keys() if key[:2] in before]
    """)
