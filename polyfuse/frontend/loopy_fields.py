"""What becomes of each field of loopy's classes: it is honoured, has no bearing, or is refused."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from polyfuse.adapter import Options
from polyfuse.errors import KernelError, unknown_name


class Fields(NamedTuple):
    """Names, with spaces between them."""

    honoured: str = ""
    no_bearing: str = ""
    """The results are the same whatever these are."""
    refused: str = ""
    """A value that could change the results is an error that names the field."""

    @property
    def names(self) -> set[str]:
        return set(" ".join(self).split())


_ARRAY = "name dtype shape dim_tags offset order tags"
# The fields that order instructions go through loopy's own linearization.
_INSTRUCTION = (
    "id happens_after depends_on depends_on_is_final groups conflicts_with_groups priority "
    "within_inames within_inames_is_final predicates tags"
)
FIELDS = {
    "TranslationUnit": Fields("callables_table entrypoints", "target"),
    "LoopKernel": Fields(
        "domains instructions args assumptions temporary_variables inames substitutions options "
        "tags name preambles preamble_generators linearization loop_priority index_dtype "
        "symbol_manglers",
        "target state iname_slab_increments applied_iname_rewrites silenced_warnings "
        "overridden_get_grid_sizes_for_insn_ids",
    ),
    "Options": Fields(
        "insert_gbarriers disable_global_barriers return_dict write_code",
        "annotate_inames trace_assignments trace_assignment_values skip_arg_checks no_numpy "
        "cl_exec_manage_array_events write_wrapper allow_fp_reordering "
        "allow_terminal_colors check_dep_resolution enforce_variable_access_ordered "
        "enforce_array_accesses_within_bounds",
        "edit_code build_options",
    ),
    "ArrayArg": Fields(
        f"{_ARRAY} is_input is_output _separation_info", "dim_names alignment address_space"
    ),
    "ConstantArg": Fields(_ARRAY, "dim_names alignment is_input is_output"),
    "ImageArg": Fields(
        "name dtype shape tags", "dim_tags offset order dim_names alignment is_input is_output"
    ),
    "ValueArg": Fields("name dtype tags", "approximately is_input is_output"),
    "TemporaryVariable": Fields(
        f"{_ARRAY} address_space base_indices base_storage storage_shape initializer",
        "dim_names alignment read_only _base_storage_access_may_be_aliasing",
    ),
    "Iname": Fields("name tags"),
    "SubstitutionRule": Fields("name arguments expression"),
    "Assignment": Fields(
        f"{_INSTRUCTION} assignee expression temp_var_type atomicity", "no_sync_with"
    ),
    "CallInstruction": Fields(
        f"{_INSTRUCTION} assignees expression temp_var_types", "no_sync_with"
    ),
    "BarrierInstruction": Fields(f"{_INSTRUCTION} synchronization_kind", "no_sync_with mem_kind"),
    "NoOpInstruction": Fields(_INSTRUCTION, "no_sync_with"),
    "CInstruction": Fields(
        f"{_INSTRUCTION} code iname_exprs read_variables assignees", "no_sync_with"
    ),
    "ArrayDimImplementationTag": Fields(
        "FixedStrideArrayDimTag ComputedStrideArrayDimTag SeparateArrayArrayDimTag",
        "VectorArrayDimTag",
    ),
    "InameImplementationTag": Fields(
        "GroupInameTag LocalInameTag AutoFitLocalInameTag VectorizeTag UnrolledIlpTag "
        "LoopedIlpTag UnrollTag UnrollHintTag",
        "ForceSequentialTag InOrderSequentialSequentialTag",
    ),
    # In `pf.make_kernel`, the text and `dep=` alone order the statements.
    "make_kernel": Fields(
        "domains instructions kernel_data temporary_variables substitutions preambles "
        "preamble_generators default_order default_offset assumptions options fixed_parameters "
        "name tags loop_priority symbol_manglers",
        "silenced_warnings target seq_dependencies lang_version index_dtype "
        "iname_slab_increments applied_iname_rewrites",
    ),
    "instruction options": Fields(
        "id id_prefix dup dep dep_query inames if tags atomic",
        "priority groups conflicts nosync nosync_query mem_kind",
    ),
}
# The other options of a compiler permit less accurate results, but don't ask for them.
_CHANGES_THE_PROGRAM = re.compile(r"(?<!\S)(-[DIU]\s*\S+|-include|-cl-single-precision-constant)")


def check_options(options: Any) -> None:
    """Loopy passes over a misspelt option."""
    if isinstance(options, str):
        options = [option.partition("=")[0].strip() for option in options.split(",") if option]
    known = FIELDS["Options"].names | Options._legacy_options_map.keys()
    for name in options if isinstance(options, Iterable) else ():
        if name not in known:
            raise KernelError(unknown_name("option", name, FIELDS["Options"].names))


def check_fields(entry: Any) -> None:
    """Refuse what a loopy kernel asks for and polyfuse can't do."""
    options = entry.options.build_options or ()
    if found := _CHANGES_THE_PROGRAM.search(options if type(options) is str else " ".join(options)):
        raise KernelError(f"`{found[0]}` in build_options is not supported. Use `preambles=`.")
    if entry.options.edit_code:
        raise KernelError("The option edit_code is not supported. See pf.generate_code.")
