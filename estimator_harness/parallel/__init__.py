"""One data-parallel step, whose meaning is the step that one worker takes on the global batch.

The model_fn builds its usual graph, the plain graph, on the global batch. `plan` finds where each
tensor's rows are, `rewrite` builds a second graph that computes on slices, and `step` runs that
one for as long as `check` finds that the two agree.
"""
