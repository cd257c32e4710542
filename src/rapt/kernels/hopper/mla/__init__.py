"""The Hopper MLA kernel, over a paged latent cache."""
