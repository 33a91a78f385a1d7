"""The training input: how it is built, where it stands, and how a resume gets back there."""
