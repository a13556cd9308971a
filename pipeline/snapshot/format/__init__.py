"""How a snapshot's rows are laid out in files."""
