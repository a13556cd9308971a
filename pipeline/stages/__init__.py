"""What happens to examples on their way to a batch."""
