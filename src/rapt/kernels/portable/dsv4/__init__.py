"""The kernels of a DeepSeek-V4 layer, other than attention and the indexer."""
