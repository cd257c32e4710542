"""What the drop-ins for FlashInfer's wrappers share."""
