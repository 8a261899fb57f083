"""Loopy's tags of loops."""

from loopy.kernel.data import (
    AutoLocalInameTagBase,
    GroupInameTag,
    IlpBaseTag,
    Iname,
    InameImplementationTag,
    LocalInameTag,
    LoopedIlpTag,
    UnrolledIlpTag,
    UnrollHintTag,
    UnrollTag,
    VectorizeTag,
    parse_tag,
)
