"""Batch scoring: files of rows, through a SavedModel, into a file of predictions.

A reader yields `Chunk`s of cells. `columns` converts those to the `Rows` that a `Signature` takes,
`batching` runs them through it, and a writer takes the outputs.
"""
