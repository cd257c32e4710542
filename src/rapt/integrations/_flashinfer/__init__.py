"""What the drop-ins for FlashInfer's two paged wrappers share."""
