"""What is asked: shapes, masks, hardware, validation and errors. Private, and free of Triton."""
