"""What the drop-ins for FlashAttention 2 and 3 share."""
