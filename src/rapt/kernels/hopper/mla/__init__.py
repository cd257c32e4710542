"""The Hopper kernel for a paged latent cache."""
