"""The scores of DeepSeek's indexer."""
