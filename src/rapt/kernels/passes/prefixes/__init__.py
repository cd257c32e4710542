"""Shared prefixes: requests whose tables begin with the same pages read those pages together.

`grouping` finds *groups* of such requests, its *members*. To the planner a group is one more request, whose tokens are
the members' and whose keys are the prefix, and each member has only the keys after it, its *tail*. Both kinds of tile
keep their results in fp32, and the combine kernel ends with `merge`.

The members' tokens are numbered group by group, as *places*. A group's first token is its place less the capacity, so
that kernels know it by its sign.
"""
