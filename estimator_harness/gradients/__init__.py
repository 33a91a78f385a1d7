"""The one path that gradients take, with an adapter for each family of optimizers."""
