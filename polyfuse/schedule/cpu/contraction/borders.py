"""The rule for a convolution that skips its terms at the border of the image."""

from __future__ import annotations

from polyfuse.analysis.contractions import is_rectangular
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.contraction.depthwise import DepthwiseWindow
from polyfuse.schedule.cpu.contraction.joined import JoinedContraction
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, NestRule
from polyfuse.target import Target
from polyfuse.transform import pad_window
from polyfuse.transform.reductions.padding import skipped_image


class PaddedWindow(NestRule, CPUScheduleRule):
    """Over a padded copy the loops are rectangular, and the rules for convolutions take them."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        ragged = [x for x in nest.contractions if len(x.depth) > 1 and not is_rectangular(x)]
        if len(ragged) != 1 or nest.enclosing or skipped_image(ragged[0].update) is None:
            return "it has no window of constant lengths that skips the border of an array"
        (found,) = ragged
        kept = [iname for iname in found.update.loops if iname not in found.depth]
        kernel = pad_window(directives.nested(kernel, [*kept, *found.depth]), ",".join(found.depth))
        nests = LoopNest.all(kernel, nest.layouts)
        last = next(n for n, each in enumerate(nests) if found.depth[0] in each.inames)
        rules = JoinedContraction(), DepthwiseWindow()
        if (tiled := directives.by_first_rule(rules, kernel, target, nests[last - 1])) is None:
            return "no rule for a convolution takes it with a padded image"
        # The sums that are NaN are too rare to be worth a schedule.
        return directives.tagged(
            tiled, directives.group_tags(nest.independent[:-1] or nest.independent)
        )
