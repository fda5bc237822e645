"""From a PyTorch module to a forward graph that keeps what training needs."""
