"""The native CPU kernels for embeddings, and the rewrite that has a session run them.

The graph that the model has built is never changed. For each set of fetches, `patterns` finds the
ops that a kernel can stand in for, `plan` groups them, `twin` adds a second version of the affected
ops to the graph, and `session` runs that version. The kernels themselves are in `native/`.
"""
