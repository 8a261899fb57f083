"""Builds an export with a C compiler, and calls it."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import polyfuse as pf
from polyfuse.codegen.interface import Signature
from polyfuse.export.files import exported_files, write_files
from polyfuse.export.interface import program_code
from polyfuse.export.kernel_code import KernelCode
from polyfuse.runtime.devices import get_device
from polyfuse.target import NAMED_TARGETS
from tests.cuda import host_build

STRICT_C = ["gcc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
C_COMPILERS = {"gcc": ["gcc", "-fopenmp"], "clang": ["clang"]}
C_OPTIONS = ["-O2", "-march=native", "-Wall", "-Werror", "-Wno-unused", "-Wno-pass-failed"]


def c_compiler(name):
    if shutil.which(name) is None:
        pytest.skip(f"{name} is not installed")
    return [*C_COMPILERS[name], *C_OPTIONS]


def opencl_library():
    """Linker options for the OpenCL loader that PyOpenCL uses, which knows where PoCL is."""
    if not Path("/usr/include/CL/cl.h").exists():
        pytest.skip("OpenCL's headers are not installed")
    path = re.search(r"/\S*libOpenCL\S*", Path("/proc/self/maps").read_text())[0]
    return [path, f"-Wl,--disable-new-dtags,-rpath,{Path(path).parent}"]


class Export:
    """Calls NAME_run as its header declares it. It takes NumPy arrays, and updates them."""

    def __init__(self, kernel, language, folder, parameters=None, **signature):
        """`language` is "opencl", "cuda" or a C compiler. With `parameters` it takes a program."""
        target = NAMED_TARGETS["cuda"] if language == "cuda" else get_device("cpu").target
        target = pf.Target(language="c") if language in C_COMPILERS else target
        if parameters is None:
            files = exported_files(KernelCode(kernel, Signature(**signature), target))
        else:
            files = exported_files(program_code(kernel, parameters, target))
        *source, header, host = files
        self._handles = [None] * (language == "cuda")
        self._name, self._is_opencl = header.removesuffix(".h"), language == "opencl"
        self._parameters = re.search(r"_run\((.*?)\);", files[header], re.DOTALL)[1].split(",")
        write_files(folder, files)
        if self._is_opencl:
            command = [*STRICT_C, "-shared", "-fPIC", host, *opencl_library(), "-o", "export.so"]
            subprocess.run(command, cwd=folder, check=True)
            self._library, self.queue = ctypes.CDLL(folder / "export.so"), get_device("cpu").queue
            self._program = ctypes.c_void_p()
            owners = (ctypes.c_void_p(x.int_ptr) for x in (self.queue.context, self.queue.device))
            assert self._call("build", *owners, ctypes.byref(self._program)) == 0
        elif language in C_COMPILERS:
            command = [*c_compiler(language), "-shared", "-fPIC", host, "-lm", "-o", "export.so"]
            subprocess.run(command, cwd=folder, check=True)
            self._library = ctypes.CDLL(folder / "export.so")
        else:
            text = files[host].replace(f'#include "{source[0]}"', files[source[0]])
            headers = Path(host_build.__file__).with_name("include")
            self._library = host_build.load(host_build.build(text, f"-I{folder}", f"-I{headers}"))

    def _call(self, function, *arguments):
        return self._library[f"{self._name}_{function}"](*arguments)

    def __call__(self, **arguments):
        """The message for the status."""
        pointer, on_device = ctypes.c_void_p, {}
        passed = (
            [self._program, pointer(self.queue.int_ptr)] if self._is_opencl else [*self._handles]
        )
        for parameter in self._parameters[len(passed) :]:
            *type_, name = re.findall(r"[\w*]+", parameter.replace("*", "* ").replace("[2]", ""))
            value = arguments[name.rstrip("_")]
            if isinstance(value, cl.Buffer):
                passed.append(pointer(value.int_ptr))
            elif type_ == ["cl_mem"]:
                if value.size and id(value) not in on_device:
                    on_device[id(value)] = value, cl_array.to_device(self.queue, value)
                passed.append(pointer(on_device[id(value)][1].data.int_ptr) if value.size else None)
            elif isinstance(value, np.ndarray):
                passed.append(value.ctypes)
            else:
                passed.append(getattr(ctypes, f"c_{type_[0].removesuffix('_t')}")(value))
        status = self._call("run", *passed)
        for value, copy in on_device.values():
            value[...] = copy.get()
        message = self._library[f"{self._name}_message"]
        message.restype = ctypes.c_char_p
        return message(status).decode()
