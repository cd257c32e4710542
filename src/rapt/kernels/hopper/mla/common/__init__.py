"""The steps of a kernel whose keys are 512 or 576 wide and begin with their values: the sparse one, and the latent one.

The fp32 output of 64 rows fills the registers of two warpgroups. So a third computes the weights for both, while they
are busy with the block before, and a fourth copies the keys. Each kernel has its own loops around these steps.
"""
