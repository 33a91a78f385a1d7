"""Carries an earlier run's weights into a model whose columns or vocabularies have changed.

A run records what each row of its tables and first layers stands for (`blocks`, `layouts`, `flow`).
A later run matches its own rows with those (`plan`), and loads them (`loading`).
"""
