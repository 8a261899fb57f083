"""Loopy's protocol for the functions that a kernel calls."""

from loopy import PreambleInfo
from loopy.codegen import SeenFunction
from loopy.library.random123 import get_random123_callables
from loopy.symbolic import ResolvedFunction, SubArrayRef
from loopy.translation_unit import make_clbl_inf_ctx
