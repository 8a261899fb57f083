"""The kernel for any run of the built-in operators, and its schedules.

Every filter keeps the values above some level, so a run of them comes down to one number per row,
the `bar`. Nothing is sorted or copied. A row is read in blocks, and the first pass notes each
block's largest value, so that later passes skip the blocks that lie wholly below their level.
"""
