"""The cases for DeepSeek-V4: sparse attention, the indexer, the small kernels and the whole layer."""
