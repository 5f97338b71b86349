"""Language models in plain JAX, for a mesh with the axes "data" and "model"."""
