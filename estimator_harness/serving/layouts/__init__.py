"""Shows from a graph that a batch gives each row what the row would get alone.

Each tensor gets a layout (`kinds`), which says how its value for a batch is made of its values for
single rows. A rule (`dense`, `shaping`, `sizes`, `sparse`) gives the layouts of an op's outputs
from those of its inputs, and `analysis` applies the rules in order. They are an allow list: an op
with no rule, or in a form that its rule does not know, has an unknown layout, and so has all that
follows it.
"""
