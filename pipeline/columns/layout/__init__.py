"""Examples laid out in packed rows and batches."""
